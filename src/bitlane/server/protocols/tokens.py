"""/tokenize and /detokenize, with the fields of both llama-server and lm-eval."""

from typing import Annotated

from pydantic import Field

from bitlane.engine import Model
from bitlane.server.errors import ApiError
from bitlane.server.protocols.base import Query, first
from bitlane.server.settings import MAX_TOKENIZED, ServerSettings
from bitlane.server.wire import Json


class TokenizeRequest(Query):
    content: str | None = None
    prompt: str | None = None
    add_special: bool | None = None
    add_special_tokens: bool | None = None
    parse_special: bool = True
    with_pieces: bool = False

    def answer(self, model: Model, settings: ServerSettings) -> Json:
        if (text := first(self.content, self.prompt)) is None:
            raise ApiError("there is no text to tokenize; give content or prompt", "content")
        # Each field keeps its own server's default: llama-server adds no BOS to `content`.
        special = first(self.add_special, self.add_special_tokens, self.content is None)
        ids = model.tokenize(text, add_bos=None if special else False, special=self.parse_special, limit=MAX_TOKENIZED)
        tokens = [{"id": id, "piece": _piece(model.token_bytes(id))} for id in ids] if self.with_pieces else ids
        return {"tokens": tokens, "count": len(ids)}


class DetokenizeRequest(Query):
    tokens: Annotated[list[int], Field(max_length=MAX_TOKENIZED, fail_fast=True)]

    def answer(self, model: Model, settings: ServerSettings) -> Json:
        return dict.fromkeys(("content", "prompt"), model.detokenize(self.tokens))


def _piece(spelled: bytes) -> str | list[int]:
    try:
        return spelled.decode()
    except UnicodeDecodeError:
        return list(spelled)
