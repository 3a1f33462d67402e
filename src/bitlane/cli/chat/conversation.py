"""A chat's messages, and the part of them that fits the context."""

import json
import os
import stat
from bisect import bisect_left
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bitlane.cache import replacing
from bitlane.engine import Model, Reply
from bitlane.errors import BitlaneError, PromptTooLong
from bitlane.files.gguf_file import local_path
from bitlane.text.client_messages import Message, checked_messages
from bitlane.text.prompts import read_text

# Turns go when less than the first share of the context is left for the reply, until the second is. What stays must
# then be read again, so it pays to make room for several turns at once.
LEAST_ROOM, ROOM_MADE = 1 / 4, 1 / 2


class Conversation:
    """Without `turn` options there is no template, and each prompt is continued by itself."""

    def __init__(
        self, model: Model, system: str | None, sampling: Mapping[str, Any], turn: Mapping[str, Any] | None
    ) -> None:
        self._model, self._sampling, self._turn = model, sampling, turn
        self._own_system: list[Message] = [] if system is None else [{"role": "system", "content": system}]
        self._begin([])

    def _begin(self, turns: list[list[Message]], system: list[Message] | None = None) -> None:
        self._system = system or self._own_system
        self._turns = turns  # each is a message of the user's, and those that follow it
        self._asked = [*turns[:-1], turns[-1][:1]] if turns else []  # what the latest reply is to
        self._forgotten = self._retries = 0
        self.is_crowded = False  # the latest reply was cut short, and earlier turns took some of its room
        self._file: Path | None = None

    def check(self, text: str) -> None:
        self._reply([_user(text)], max_tokens=0).close()

    def ask(self, text: str | None) -> tuple[Reply, int]:
        """The reply to a text, or for None a new one to the last, and how many more turns were left out for it.

        The messages stay as they are until the reply is passed to `keep`.
        """
        if text is not None:
            self._asked, self._retries, self.is_crowded = [*self._turns, [_user(text)]], 0, False
        elif self._asked:
            self._retries += 1
        else:
            raise BitlaneError("there is nothing to retry; type a message")
        forgotten = len(self._asked) - 1 if text is None and self.is_crowded else self._first_that_fits()
        seed = self._sampling.get("seed")
        reply = self._reply(self._from(forgotten), seed=None if seed is None else seed + self._retries)
        more, self._forgotten = forgotten - self._forgotten, forgotten
        return reply, more

    def keep(self, reply: Reply) -> None:
        self._turns = [*self._asked[:-1], [*self._asked[-1], reply.message]]
        is_full = reply.usage.prompt_tokens + reply.usage.completion_tokens > self._model.info.context
        self.is_crowded = is_full and self._turn is not None and self._forgotten < len(self._turns) - 1

    def clear(self) -> None:
        self._begin([])

    def save(self, name: str) -> int:
        """All the messages, those left out of the context too. It overwrites only this chat's own file."""
        path, messages = _resolved(name), [*self._system, *(message for turn in self._turns for message in turn)]
        if path != self._file and os.path.lexists(path):
            raise BitlaneError(f"{name} exists, and is not this chat's; give another name")
        try:
            with replacing(path) as partial:
                partial.touch(stat.S_IMODE(path.stat().st_mode) if path.exists() else 0o600)  # a chat is private
                partial.write_text(
                    json.dumps(messages, ensure_ascii=False, indent=2) + "\n", "utf-8", "backslashreplace"
                )
        except OSError as error:
            raise BitlaneError(f"cannot write {name}: {error.strerror}; give another path") from error
        self._file = path
        return len(messages)

    def load(self, name: str) -> int:
        """A system message in the file takes the place of ours, for that chat."""
        try:
            given = json.loads(read_text(local_path(name).absolute()))
        except (ValueError, RecursionError) as error:
            raise BitlaneError(f"{name} is not JSON: {error}; give a file that /save wrote") from error
        system: list[Message] = []
        turns: list[list[Message]] = []
        for message in [] if given == [] else checked_messages(given):
            if not turns and message["role"] in ("system", "developer"):
                system.append(message)
            elif not turns or message["role"] == "user":
                turns.append([message])
            else:
                turns[-1].append(message)
        self._begin(turns, system)
        self._file = _resolved(name)
        return len(given)

    def _from(self, first: int) -> list[Message]:
        return [message for turn in self._asked[first:] for message in turn]

    def _first_that_fits(self) -> int:
        def leaves(share: float, first: int) -> bool:
            context, messages = self._model.info.context, self._system + self._from(first)
            try:
                self._model.tokenize_chat(messages, limit=int(context * (1 - share)), **self._turn or {})
            except PromptTooLong:
                return False
            return True

        last = len(self._asked) - 1
        if self._turn is None or self._forgotten == last or leaves(LEAST_ROOM, self._forgotten):
            return self._forgotten
        return bisect_left(range(last), True, self._forgotten, key=lambda first: leaves(ROOM_MADE, first))

    def _reply(self, messages: list[Message], **changes: Any) -> Reply:
        options = {**self._sampling, **changes}
        if self._turn is None:
            return self._model.generate(messages[-1]["content"], **options)
        return self._model.chat(self._system + messages, **self._turn, **options)


def _user(text: str) -> Message:
    return {"role": "user", "content": text}


def _resolved(name: str) -> Path:
    return Path(os.path.realpath(local_path(name)))
