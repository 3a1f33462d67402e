"""Holds one reply to its grammar and to its budget for thinking, and leaves it free elsewhere."""

import re
from collections import deque
from typing import Self

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from bitlane.errors import BitlaneError
from bitlane.text.grammars import Grammars
from bitlane.text.schemas import Schema
from bitlane.text.syntax import Syntax, Thought
from bitlane.text.syntax.scanner import NEVER, Match, compiled
from bitlane.text.tools import Toolbox

LONGEST_MARKER = 128


class Guide:
    """A `Constraint`. Thoughts and prose need no mask, so the grammar takes over only at a marker, and then keeps on.

    A forced answer, which is a schema or a required call, starts when the thought ends. Else its JSON would land
    in the reasoning.
    """

    def __init__(
        self,
        grammars: Grammars,
        syntax: Syntax,
        thought: Thought,
        toolbox: Toolbox,
        schema: Schema | None,
        thinking_budget: int | None,
    ) -> None:
        self._grammars, self._syntax, self._thought, self._budget = grammars, syntax, thought, thinking_budget
        self._forced = schema is not None or toolbox.required
        self._call = syntax.trigger if toolbox.tools else NEVER
        self._waiting: LLMatcher | None = None
        if self._forced or toolbox.needs_grammar:
            self._waiting = grammars.matcher(syntax, toolbox, schema, thought is not Thought.OVER)
        self._bound = (
            self._waiting.deep_copy() if self._forced and self._waiting and thought is not Thought.OPEN else None
        )
        self._text = ""  # a character for each byte
        self._closing: deque[int] = deque()
        self._spend_budget(0)

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        bound = self._bound and self._grammars.masks.copy(self._bound)
        vars(twin).update(vars(self), _closing=self._closing.copy(), _bound=bound)
        return twin

    def mask(self) -> NDArray[np.int32] | None:
        if self._closing:
            return self._grammars.only([self._closing[0]])
        if self._bound is None:
            return self._grammars.in_thought(self._syntax.thought_tags[1], self._text) if self._forced else None
        mask = self._grammars.masks.mask(self._bound)
        if self._bound.is_error():
            raise BitlaneError(f"the grammar failed: {self._bound.get_error()!r:.200}; give a simpler schema")
        return mask

    def advance(self, token_id: int) -> None:
        if self._closing:
            self._closing.popleft()
        if self._bound is not None:
            self._grammars.masks.advance(self._bound, token_id)
            if self._thought is Thought.OVER:
                return
        seen, was_thinking = len(self._text), self._thought is Thought.OPEN
        self._text += self._grammars.tokenizer.token_bytes(token_id).decode("latin-1")
        opening, closing = self._syntax.thought_tags
        if self._thought is Thought.POSSIBLE:
            start = self._text.lstrip()
            if start.startswith(opening):
                self._thought, self._bound = Thought.OPEN, None
            elif not opening.startswith(start):
                self._thought = Thought.OVER
        # The tag's last character is left to the grammar, since its token may go on past it.
        if self._thought is Thought.OPEN and (found := self._marker(re.escape(closing[:-1]), seen)):
            self._end_thought(found, self._forced)
        elif self._bound is None and (found := self._marker(self._call, seen)):
            self._end_thought(found, self._waiting is not None)
        self._spend_budget(int(was_thinking))

    def _marker(self, pattern: str, seen: int) -> Match | None:
        """One that the latest token completed."""
        matches = compiled(pattern).finditer(self._text, max(seen - LONGEST_MARKER, 0))
        return next((found for found in matches if found.end() > seen), None)

    def _end_thought(self, marker: Match, bind: bool) -> None:
        """With `bind`, the grammar takes over from the marker on. If it cannot, that was a mere mention."""
        if bind and self._waiting:
            matcher = self._waiting.deep_copy()
            if not matcher.consume_tokens(self._grammars.tokens(self._text[marker.start() :].encode("latin-1"))):
                return
            self._bound = matcher
        self._thought = Thought.OVER

    def _spend_budget(self, tokens: int) -> None:
        if self._budget is not None and self._thought is Thought.OPEN:
            self._budget -= tokens
            if self._budget <= 0:
                self._budget = None
                self._closing.extend(self._grammars.tokens(f"\n{self._syntax.thought_tags[1]}".encode()))
