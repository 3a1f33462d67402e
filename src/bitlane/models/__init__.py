"""The architectures: one file each, written in plain ops."""

from collections.abc import Callable

from bitlane.errors import BitlaneError
from bitlane.models import lfm2, llama, mamba, qwen3, qwen35, qwen35moe
from bitlane.models.decoder import Decoder
from bitlane.models.parameters import Parameters

ARCHITECTURES: dict[str, Callable[[Parameters], Decoder]] = {
    "llama": llama.build,
    "qwen3": qwen3.build,
    "qwen35": qwen35.build,
    "qwen35moe": qwen35moe.build,
    "lfm2": lfm2.build,
    "mamba": mamba.build,
}


def build(parameters: Parameters) -> Decoder:
    if parameters.architecture not in ARCHITECTURES:
        raise BitlaneError(
            f"{parameters.file.path} has the architecture {parameters.architecture!r:.40}; "
            f"give a model of one of {', '.join(ARCHITECTURES)}"
        )
    return ARCHITECTURES[parameters.architecture](parameters)
