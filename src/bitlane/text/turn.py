"""A prompt, with what it takes to read and to guide the reply that follows it."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from bitlane.text.grammar import Constraint
from bitlane.text.parser import ReplyParser
from bitlane.text.schemas import Schema
from bitlane.text.syntax import Hermes, Syntax, Thought
from bitlane.text.tokenizer import Tokenizer
from bitlane.text.tools import Toolbox

if TYPE_CHECKING:
    from bitlane.text.grammars import Grammars


@dataclass(frozen=True)
class Turn:
    """By default, that of plain text: no thought and no tools."""

    prompt: list[int]
    tokenizer: Tokenizer  # in which the tags of `syntax` print
    syntax: Syntax = field(default_factory=Hermes)
    thought: Thought = Thought.OVER
    toolbox: Toolbox = field(default_factory=Toolbox)
    thinking_budget: int | None = None

    def parser(self) -> ReplyParser:
        return ReplyParser(self.syntax, self.thought, self.toolbox.tools)


class Guides:
    """Makes the constraints of a model with so many logits. llguidance is loaded for the first that is needed."""

    def __init__(self, rows: int) -> None:
        self._rows = rows
        self._grammars: dict[Tokenizer, Grammars] = {}

    def guide(self, turn: Turn, schema: Schema | None) -> Constraint | None:
        has_budget = turn.thinking_budget is not None and turn.thought is not Thought.OVER
        if schema is None and not turn.toolbox.needs_grammar and not has_budget:
            return None
        from bitlane.text.grammars import Grammars
        from bitlane.text.guide import Guide

        if turn.tokenizer not in self._grammars:
            self._grammars[turn.tokenizer] = Grammars(turn.tokenizer, self._rows)
        grammars = self._grammars[turn.tokenizer]
        return Guide(grammars, turn.syntax, turn.thought, turn.toolbox, schema, turn.thinking_budget)
