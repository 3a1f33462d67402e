"""The options that the commands with a model share."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Annotated, Any

from typer import Option

from bitlane.cli.options import Disable, Threads
from bitlane.engine import Runner, Settings, open_runner
from bitlane.errors import BitlaneError

Model = Annotated[
    str | None, Option("-m", "--model", help="A GGUF file, or owner/repo[:QUANT]. By default, SmolLM2-135M-Instruct.")
]
Repository = Annotated[str | None, Option("-hf", "--hf-repo", help="owner/repo[:QUANT] on the Hugging Face hub.")]
DeviceName = Annotated[str, Option("--device", "-dev", help="One of those that `bitlane devices` lists, or auto.")]
GpuLayers = Annotated[
    int | None,
    Option("-ngl", "--gpu-layers", "--n-gpu-layers", min=-1, help="Layers on the GPU. By default, as many as fit."),
]
CpuMoe = Annotated[int, Option("--n-cpu-moe", "-ncmoe", min=0, help="Keep the experts of N layers on the CPU.")]
MicroBatch = Annotated[
    int | None, Option("-ub", "--ubatch-size", help="Tokens read at once. By default 512, or 2048 on a GPU.")
]
Strict = Annotated[bool, Option("--strict", help="Fail if any op would run off its device.")]
NoFuse = Annotated[bool, Option("--no-fuse", help="Run the model's plain ops.")]
NoRepeatable = Annotated[
    bool, Option("--no-repeatable", help="Let a seeded or greedy request resume from anything that was read before.")
]
Context = Annotated[
    int | None, Option("-c", "--ctx-size", min=0, help="Context length in tokens. By default it suits the memory.")
]


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    model: Model = None
    repository: Repository = None
    device: DeviceName = "auto"
    threads: Threads = None
    gpu_layers: GpuLayers = None
    n_cpu_moe: CpuMoe = 0
    micro_batch: MicroBatch = None
    strict: Strict = False
    no_fuse: NoFuse = False
    no_repeatable: NoRepeatable = False
    disable: Disable = None

    def open(self, context: int | None, parallel: int | None = 1) -> Runner:
        """As in llama.cpp, -c 0, -t -1 and -ngl -1 ask for the defaults."""
        if self.model is not None and self.repository is not None:
            raise BitlaneError("both -m and -hf name a model; give one of them")
        settings = Settings(
            device=self.device,
            strict=self.strict,
            threads=None if self.threads == -1 else self.threads,
            context=context or None,
            gpu_layers=None if self.gpu_layers == -1 else self.gpu_layers,
            n_cpu_moe=self.n_cpu_moe,
            parallel=parallel,
            repeatable=not self.no_repeatable,
            micro_batch=self.micro_batch,
            fuse=not self.no_fuse,
            disabled=self.disable or (),
        )
        return open_runner(self.repository if self.model is None else self.model, settings)


def with_model_options(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer the fields of ModelOptions in place of the command's first parameter."""
    shared = inspect.signature(ModelOptions).parameters
    _, *own = inspect.signature(command).parameters.values()

    def gathered(**given: Any) -> None:
        command(ModelOptions(**{name: given.pop(name) for name in shared}), **given)

    parameters = [*shared.values(), *(parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in own)]
    wrapper = wraps(command)(gathered)
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper
