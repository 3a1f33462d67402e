"""What the engine asks of a drafter. It is either a search of the host's, or a model beside the target."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from bitlane import ops
from bitlane.errors import BitlaneError
from bitlane.files.gguf_file import GgufFile
from bitlane.ops.sample import RECORD_WORDS
from bitlane.tensor import I32, Tensor

LONGEST_DRAFT = 16


class Drafter(ABC):
    NAME: str
    longest = LONGEST_DRAFT  # that a draft can be
    usual = LONGEST_DRAFT  # and that it is, at most, unless a length is given


class Search(Drafter):
    @abstractmethod
    def propose(self, history: str, most: int) -> list[int]:
        """The history has a character for each token."""


class Pass(NamedTuple):
    """A run of a drafter's model, over the same count of rows for each sequence. The first has its latest token."""

    tokens: Tensor
    batch: ops.Batch
    whole: ops.Batch  # in which every row is at the last position of its span, and so sees all of it
    draws: Tensor  # a greedy one for each row

    def best(self, logits: Tensor, out: Tensor | None = None) -> Tensor:
        out = out or Tensor.empty(logits.shape[:1], I32)
        ops.sample(logits, self.draws[: RECORD_WORDS * out.size], out)
        return out


class Proposal(NamedTuple):
    tokens: Tensor  # (sequences, drafts)
    confidences: Tensor | None = None  # likewise, as logits


class Network(Drafter):
    """Its caches and states lie in the target's pages and slots, so they are shared and rolled back with those."""

    taps: Sequence[int] = ()  # the target's streams that it reads, by the layer that each enters
    is_block = False  # one pass gives a whole draft; else each gives one token
    has_confidence = False
    follows_cheaply = True
    filler = 0  # the token of the rows after a sequence's first

    def rows_for(self, length: int) -> int:
        """Of one sequence in a pass, when drafts are at most so long."""
        return 1

    @abstractmethod
    def follow(self, streams: Sequence[Tensor], batch: ops.Batch) -> None:
        """Reads the rows that the target has read. This replaces whatever its own passes left at their positions."""

    @abstractmethod
    def propose(self, rows: Pass) -> Proposal: ...


def misfit(file: GgufFile, target: GgufFile, cause: str) -> BitlaneError:
    return BitlaneError(f"the drafter {file.path} does not fit {target.path}: {cause}; give one that was made for it")


def require_same_tokens(file: GgufFile, target: GgufFile) -> None:
    """As in llama.cpp, the first few may be spelt otherwise, and one list may have some spare ones at its end."""
    first, spare = 5, 128
    own, theirs = (each.metadata.get("tokenizer.ggml.tokens") or [] for each in (file, target))
    if not (own and theirs):
        return
    if abs(len(own) - len(theirs)) > spare:
        raise misfit(file, target, f"it has {len(own):,} tokens, and the model {len(theirs):,}")
    for id, (mine, other) in enumerate(zip(own[first:], theirs[first:], strict=False), first):
        if mine != other:
            raise misfit(file, target, f"its token {id} is {mine!r:.40}, and the model's {other!r:.40}")
