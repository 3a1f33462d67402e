"""The tokens that a GGUF file lists, and the ids that it names."""

from collections.abc import Mapping
from typing import Any

from gguf import TokenType

from bitlane.errors import BitlaneError

SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}


class TokenList:
    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata = metadata
        if self.key("model", "none") in ("none", "no_vocab"):
            raise BitlaneError("the model has no vocabulary, so it cannot read or write text; use logits or bench")
        self.spellings: list[str] = self.array("tokens", str)
        self.types: list[int] = [TokenType.NORMAL] * len(self.spellings)
        if self.key("token_type") is not None:
            self.types = self.array("token_type", int, len(self.spellings))
        self.ids = {token: id for id, token in enumerate(self.spellings)}
        self.default_ids = SENTENCEPIECE_IDS if self.key("model") == "llama" else {}

    def key(self, name: str, default: Any = None) -> Any:
        return self._metadata.get(f"tokenizer.ggml.{name}", default)

    def array(self, name: str, kind: type | tuple[type, ...], length: int = 0) -> list[Any]:
        values = self.key(name)
        # A GGUF array has one type, so its first item speaks for all.
        if not isinstance(values, list) or len(values) < length or (values and not isinstance(values[0], kind)):
            raise damaged(f"tokenizer.ggml.{name} is missing, too short or of the wrong type")
        return values[: length or None]

    def declared(self, role: str) -> int | None:
        """The id of a role such as "bos"."""
        id = self.key(f"{role}_token_id", -1)
        if not isinstance(id, int):
            raise damaged(f"its {role} token is {id!r:.40}, not an id")
        # Converters write -1 for none, often unsigned.
        return next((id for id in (id, self.default_ids.get(role, -1)) if 0 <= id < len(self.spellings)), None)

    def listed(self, name: str) -> frozenset[int]:
        ids = [] if self.key(name) is None else self.array(name, int)
        return frozenset(id for id in ids if 0 <= id < len(self.spellings))

    def named(self, *spellings: str) -> frozenset[int]:
        return frozenset(self.ids[spelling] for spelling in spellings if spelling in self.ids)


def damaged(cause: str) -> BitlaneError:
    return BitlaneError(f"the model's vocabulary is damaged: {cause}; download or convert the file again")
