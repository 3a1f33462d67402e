"""The architectures: one file each, written in plain ops."""

from collections.abc import Callable
from dataclasses import replace

from bitlane.errors import BitlaneError
from bitlane.models import (
    blackmamba,
    gemma3,
    gemma4,
    gpt_oss,
    lfm2,
    lfm2moe,
    llama,
    lora,
    mamba,
    mistral3,
    nemotron_h_moe,
    qwen2,
    qwen3,
    qwen3moe,
    qwen35,
    qwen35moe,
    zamba,
)
from bitlane.models.decoder import Decoder
from bitlane.models.layouts import plain_adapter, plain_layout
from bitlane.models.parameters import Parameters

ARCHITECTURES: dict[str, Callable[[Parameters], Decoder]] = {
    "llama": llama.build,
    "mistral3": mistral3.build,
    "qwen2": qwen2.build,
    "qwen3": qwen3.build,
    "qwen3moe": qwen3moe.build,
    "qwen35": qwen35.build,
    "qwen35moe": qwen35moe.build,
    "gemma3": gemma3.build,
    "gemma4": gemma4.build,
    "gpt-oss": gpt_oss.build,
    "lfm2": lfm2.build,
    "lfm2moe": lfm2moe.build,
    "nemotron_h_moe": nemotron_h_moe.build,
    "mamba": mamba.build,
    "zamba": zamba.build,
    "blackmamba": blackmamba.build,
}


def build(parameters: Parameters) -> Decoder:
    """Every tensor and key that would change the result is used, or refused by name."""
    architecture = parameters.keys.architecture
    if architecture not in ARCHITECTURES:
        raise BitlaneError(
            f"{parameters.file.path} has the architecture {architecture!r:.40}; "
            f"give a model of one of {', '.join(ARCHITECTURES)}"
        )
    p = replace(parameters, file=plain_layout(parameters.file))
    for adapter in p.adapters:
        lora.require_fitting(p, adapter)
    p = replace(p, adapters=[replace(each, file=plain_adapter(each.file, p.file)) for each in p.adapters])
    decoder = ARCHITECTURES[architecture](p)
    depth = decoder.settings.depth
    p.refuse_unused(skipped_blocks=range(depth, depth + decoder.settings.prediction_blocks))
    for adapter in p.adapters:
        lora.refuse_unused(p, adapter)
    return decoder
