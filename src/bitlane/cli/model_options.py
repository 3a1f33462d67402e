"""The options that the commands with a model share."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from typer import Option

from bitlane.backends.registry import driver_starting
from bitlane.cli.flags import BadFlag, require_one
from bitlane.cli.options import Disable, Threads
from bitlane.engine import Runner, Settings
from bitlane.engine.settings import CACHE_TYPES
from bitlane.errors import BitlaneError, OutOfMemory
from bitlane.files.gguf_file import GgufFile, local_path, read_gguf
from bitlane.files.hub import resolve_model
from bitlane.text.chat import TEMPLATE_KEY
from bitlane.text.prompts import read_text

ALL_LAYERS = 2**31 - 1
MODEL_DRAFTERS = frozenset(("draft-simple", "draft-mtp", "draft-dflash", "draft-dspark"))

Model = Annotated[
    str | None, Option("-m", "--model", help="A GGUF file, or owner/repo[:QUANT]. By default, SmolLM2-135M-Instruct.")
]
Repository = Annotated[
    str | None, Option("-hf", "-hfr", "--hf-repo", help="owner/repo[:QUANT] on the Hugging Face hub.")
]
RepositoryFile = Annotated[str | None, Option("-hff", "--hf-file", help="The file to take of that repository.")]
DeviceName = Annotated[str, Option("--device", "-dev", help="One that `bitlane devices` lists, several GPUs, or auto.")]
GpuLayers = Annotated[
    str, Option("-ngl", "--gpu-layers", "--n-gpu-layers", metavar="N|all|auto", help="Layers on the GPU.")
]
CpuMoe = Annotated[int, Option("--n-cpu-moe", "-ncmoe", min=0, help="Keep the experts of N layers on the CPU.")]
GpuMemory = Annotated[str | None, Option(metavar="SIZE", help="Take at most this much of each GPU, such as 12GiB.")]
TensorSplit = Annotated[
    str | None, Option("-ts", "--tensor-split", metavar="N,N", help="Each GPU's share of the layers, such as 3,1.")
]
OpOffload = Annotated[
    bool, Option("--op-offload/--no-op-offload", help="Stream the CPU's weights to the GPU for prompts.")
]
AllCpuMoe = Annotated[bool, Option("--cpu-moe", "-cmoe", help="Keep all experts on the CPU.")]
KeyType = Annotated[str, Option("-ctk", "--cache-type-k", metavar="f16|q8_0", help="The type of the cached keys.")]
ValueType = Annotated[str, Option("-ctv", "--cache-type-v", metavar="f16|q8_0", help="The type of the cached values.")]
MicroBatch = Annotated[
    int | None, Option("-ub", "--ubatch-size", help="Tokens read at once. By default 512, or 2048 on a GPU.")
]
DraftModel = Annotated[
    str | None,
    Option("-md", "--model-draft", "--spec-draft-model", help="A drafter's GGUF file. Its kind is detected."),
]
DraftRepository = Annotated[
    str | None, Option("-hfd", "-hfrd", "--hf-repo-draft", "--spec-draft-hf", help="The same, on the hub.")
]
DraftType = Annotated[
    str | None, Option("--spec-type", metavar="TYPE", help="none, ngram-simple or draft-*. By default, the file's MTP.")
]
DraftLength = Annotated[
    int | None, Option("--spec-draft-n-max", "--draft-max", min=0, help="Tokens in a draft. By default that adapts.")
]
DraftConfidence = Annotated[
    float, Option("--spec-draft-p-min", "--draft-p-min", help="DSpark ends a draft where it is less sure than this.")
]
Lora = Annotated[list[str] | None, Option("--lora", metavar="FILE", help="Apply a GGUF adapter. Repeatable.")]
ScaledLora = Annotated[list[str] | None, Option("--lora-scaled", metavar="FILE:SCALE", help="The same, scaled.")]
TemplateFile = Annotated[str | None, Option("--chat-template-file", help="A Jinja template, in place of the model's.")]
RopeScaling = Annotated[Literal["none", "linear", "yarn"] | None, Option(help="In place of the model's.")]
RopeScale = Annotated[float | None, Option(min=1, help="Stretch the context this many times.")]
RopeBase = Annotated[float | None, Option(min=0, help="In place of the model's.")]
YarnContext = Annotated[int | None, Option(min=0, help="The context before YaRN stretches it.")]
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
    repository_file: RepositoryFile = None
    device: DeviceName = "auto"
    threads: Threads = None
    gpu_layers: GpuLayers = "auto"
    n_cpu_moe: CpuMoe = 0
    cpu_moe: AllCpuMoe = False
    gpu_memory: GpuMemory = None
    tensor_split: TensorSplit = None
    op_offload: OpOffload = Settings.op_offload
    type_k: KeyType = "f16"
    type_v: ValueType = "f16"
    micro_batch: MicroBatch = None
    draft_model: DraftModel = None
    draft_repository: DraftRepository = None
    draft_type: DraftType = None
    draft_max: DraftLength = None
    draft_confidence: DraftConfidence = 0.0
    lora: Lora = None
    lora_scaled: ScaledLora = None
    chat_template_file: TemplateFile = None
    rope_scaling: RopeScaling = None
    rope_scale: RopeScale = None
    rope_freq_base: RopeBase = None
    yarn_orig_ctx: YarnContext = None
    strict: Strict = False
    no_fuse: NoFuse = False
    no_repeatable: NoRepeatable = False
    disable: Disable = None

    def open(self, context: int | None, parallel: int | None = 1) -> Runner:
        settings = self.settings(context, parallel)  # before any download
        with driver_starting(settings.device):
            file = self.file()
        return Runner(file, settings)

    def settings(self, context: int | None, parallel: int | None = 1) -> Settings:
        """As in llama.cpp, -c 0, -t -1 and -ngl -1 ask for the defaults."""
        return Settings(
            device=_device_name(self.device),
            strict=self.strict,
            threads=None if self.threads == -1 else self.threads,
            context=context or None,
            gpu_layers=_layer_count(self.gpu_layers),
            n_cpu_moe=ALL_LAYERS if self.cpu_moe else self.n_cpu_moe,
            gpu_memory=self.gpu_memory,
            tensor_split=_shares(self.tensor_split),
            op_offload=self.op_offload,
            parallel=parallel,
            repeatable=not self.no_repeatable,
            cache_type=(_cache_type("-ctk", self.type_k), _cache_type("-ctv", self.type_v)),
            draft=self._draft(),
            draft_max=self.draft_max,
            draft_confidence=self.draft_confidence,
            lora=self._adapters(),
            micro_batch=self.micro_batch,
            fuse=not self.no_fuse,
            disabled=self.disable or (),
        )

    def file(self) -> GgufFile:
        """With the keys that flags set."""
        template = None if self.chat_template_file is None else read_text(self.chat_template_file)
        if template is not None and not template.strip():
            raise BitlaneError(f"{self.chat_template_file} is empty; give a file with a Jinja template")
        file = read_gguf(resolve_model(self._name()))
        metadata = file.metadata | self._rope_keys(file)
        if template is not None:
            metadata = {key: value for key, value in metadata.items() if not key.startswith(TEMPLATE_KEY)}
            metadata[TEMPLATE_KEY] = template
        return replace(file, metadata=metadata)

    def _name(self) -> str | None:
        require_one("-m", self.model, "-hf", self.repository)
        if self.repository_file is None:
            return self.repository if self.model is None else self.model
        if self.repository is None:
            raise BitlaneError("-hff names a file of a repository; give that with -hf")
        return f"{self.repository.partition(':')[0]}:{self.repository_file}"

    def _draft(self) -> str | None:
        """Of several types, one with a model is taken."""
        require_one("-md", self.draft_model, "-hfd", self.draft_repository)
        named = self.draft_repository if self.draft_model is None else self.draft_model
        if self.draft_type is None:
            return "auto" if named is None else named
        types = set(self.draft_type.split(",")) - {"none"}
        if unknown := {kind for kind in types - MODEL_DRAFTERS if not kind.startswith("ngram")}:
            known = ", ".join(sorted(MODEL_DRAFTERS))
            raise BadFlag(f"--spec-type has {min(unknown)!r}, which Bitlane lacks; give none, ngram-simple, {known}")
        if not types & MODEL_DRAFTERS:
            return "ngram" if types else None
        if named is None and "draft-mtp" in types:
            return "mtp"
        if named is None and (self.repository is None or "draft-simple" in types):
            raise BadFlag(f"--spec-type {self.draft_type} needs a drafter; name it with -md or -hfd")
        return self.repository if named is None else named

    def _rope_keys(self, file: GgufFile) -> dict[str, Any]:
        keys = {"scaling.type": self.rope_scaling, "scaling.factor": self.rope_scale, "freq_base": self.rope_freq_base}
        keys["scaling.original_context_length"] = self.yarn_orig_ctx
        return {f"{file.metadata.get('general.architecture')}.rope.{key}": to for key, to in keys.items() if to}

    def _adapters(self) -> dict[str, float]:
        scales = dict.fromkeys(listed(self.lora), 1.0)
        for entry in listed(self.lora_scaled):
            path, _, scale = entry.rpartition(":")
            if not (path and re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", scale)):
                raise BadFlag(f"--lora-scaled is {entry!r}; give FILE:SCALE, such as style.gguf:0.5")
            scales[path] = float(scale)
        return scales


def listed(values: list[str] | None) -> list[str]:
    """A flag's values, which may be repeated or have commas between them. A file may have a comma in its name."""
    return [
        part.strip()
        for value in values or ()
        for part in (
            [value] if any(local_path(p).is_file() for p in (value, value.rpartition(":")[0])) else value.split(",")
        )
    ]


@contextmanager
def context_set_by(flags: str) -> Iterator[None]:
    """For a command that has no -c, which is the usual remedy for a lack of memory."""
    try:
        yield
    except OutOfMemory as error:
        device, needed, free, remedy = error.args
        raise OutOfMemory(device, needed, free, remedy.replace("-c (context=)", flags)) from None


def _device_name(name: str) -> str:
    """llama.cpp's names are none, CUDA0 and ROCm0."""
    name = re.sub(r"\b(CUDA|ROCm)(\d+)", lambda gpu: f"{'cuda' if gpu[1] == 'CUDA' else 'hip'}:{gpu[2]}", name)
    return "cpu" if name in ("none", "CPU") else name


def _cache_type(flag: str, name: str) -> str:
    if name.lower() not in CACHE_TYPES:
        raise BadFlag(f"{flag} {name:.40} is not implemented; the nearest is {flag} {'f16' if 'f' in name else 'q8_0'}")
    return name.lower()


def _shares(text: str | None) -> list[float] | None:
    """As in llama.cpp, slashes may stand for the commas, and all zeros leave the split open."""
    parts = re.split("[,/]", text or "0")
    if not all(re.fullmatch(r" *(\d{1,18}\.?\d*|\.\d+) *", part) for part in parts):
        raise BadFlag(f"-ts is {text!r}; give a share for each GPU, such as 3,1")
    return shares if any(shares := [float(part) for part in parts]) else None


def _layer_count(text: str) -> int | None:
    if text in ("auto", "-1"):
        return None
    if text != "all" and not re.fullmatch("[0-9]{1,9}", text):
        raise BadFlag(f"-ngl is {text!r}; give a count of layers, all or auto")
    return ALL_LAYERS if text == "all" else int(text)
