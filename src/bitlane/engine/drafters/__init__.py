"""Drafters guess a reply's next tokens, which the target then checks in one step. There is a file for each kind."""

from dataclasses import replace
from typing import Literal, TypeAlias

from bitlane.engine.drafters.base import Drafter, Network, Search, misfit, require_same_tokens
from bitlane.engine.drafters.dflash import DFlash
from bitlane.engine.drafters.dspark import DSpark
from bitlane.engine.drafters.mtp import Mtp
from bitlane.engine.drafters.ngram import Ngram
from bitlane.engine.drafters.small_model import SmallModel
from bitlane.errors import BitlaneError
from bitlane.files.gguf_file import DRAFTER_ARCHITECTURES, GgufFile, is_drafter, read_gguf
from bitlane.files.hub import resolve_model
from bitlane.models.decoder import Decoder
from bitlane.models.keys import Keys, unsupported
from bitlane.models.parameters import Parameters

__all__ = ["Drafter", "Network", "Search", "Source", "build", "find"]

Source: TypeAlias = GgufFile | Literal["ngram"] | None


def find(draft: object, target: GgufFile) -> Source:
    """From the option `draft`."""
    if draft is None or draft == "ngram":
        return "ngram" if draft else None
    if draft not in ("auto", "mtp"):
        return read_gguf(resolve_model(draft, drafter=True))  # type: ignore[arg-type]
    if any(name.endswith(".nextn.eh_proj.weight") for name in target.stored):
        return target
    if draft == "mtp":
        raise BitlaneError(f"{target.path} has no MTP block; name a file that has it with -md (draft=)")
    return None


def build(source: Source, of_target: Parameters, target: Decoder) -> Drafter | None:
    """Its needs join the target's, on the device of the last layer."""
    if not isinstance(source, GgufFile):
        return Ngram() if source else None
    p = replace(of_target, file=source, window_pages=0, adapters=(), needs=[], used=set())
    kind = _kind_of(source, of_target.file, target)
    drafter = kind(p, target)
    if isinstance(drafter, DFlash):
        p.refuse_unused(skipped_blocks=range(0))
    of_target.needs.extend(replace(need, layer=target.settings.depth - 1) for need in p.needs)
    return drafter


def _kind_of(file: GgufFile, target_file: GgufFile, target: Decoder) -> type[DFlash | Mtp | SmallModel]:
    if file is target_file:
        return Mtp
    keys, s = Keys(file), target.settings
    if keys.architecture in DRAFTER_ARCHITECTURES and keys.architecture != "dflash":
        raise unsupported(file, f"the drafter design {keys.architecture}")
    require_same_tokens(file, target_file)
    if not is_drafter(file):
        return SmallModel
    if (width := keys.count("embedding_length")) != s.width:
        raise misfit(file, target_file, f"it is {width} wide, and the model {s.width}")
    own, theirs = (each.metadata.get("tokenizer.ggml.pre") for each in (file, target_file))
    if own and theirs and own != theirs:
        raise misfit(file, target_file, f"its tokenizer is {own!r:.40}, and the model's {theirs!r:.40}")
    if keys.architecture != "dflash":
        if keys.architecture != Keys(target_file).architecture or keys.count("block_count") != s.depth + 1:
            made_for = f"a {keys.architecture} of {keys.count('block_count') - 1} layers"
            raise misfit(file, target_file, f"it is the MTP block of {made_for}")
        return Mtp
    taps = keys.value("target_layers")
    if not (isinstance(taps, list) and taps and all(tap in range(s.depth + 1) for tap in taps)):
        raise misfit(file, target_file, f"it reads the layers {taps!r:.80}, and the model has {s.depth}")
    return DSpark if "markov_w1.weight" in file.stored else DFlash
