"""Schemas and tools to llguidance's matchers, over a model's vocabulary."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache, lru_cache

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from bitlane.errors import BitlaneError
from bitlane.text.masks import Masks
from bitlane.text.schemas import Schema, json_rule, literal
from bitlane.text.syntax import Syntax
from bitlane.text.tokenizer import Tokenizer
from bitlane.text.tools import Tool, Toolbox

_LIMITS = LLParserLimits(verbose_errors=False)  # verbose errors quote the reply
# Sets of tokens that a mask takes whole. llguidance's own are too few for the end of a string with a `maxLength`.
_SLICES = [
    r"[\x20\x0A\x0D\x09]+",
    *(rf'[^"\\\x00-\x1F\x7F]{{1,{length}}}' for length in (2, 3, 4, 5, 6, 8, 10, 14, 30, "")),
]
_SPACE = r"SPACE: /[ \n]{1,2}/"


class Grammars:
    """Making one takes about a second. `rows` is the number of the model's logits."""

    def __init__(self, tokenizer: Tokenizer, rows: int) -> None:
        if not tokenizer.end_ids:
            raise BitlaneError("the model has no end token, so a grammar cannot end its reply; use another file")
        self.tokenizer = tokenizer
        vocabulary = _Vocabulary(tokenizer, rows)
        self._vocabulary, self._printed = vocabulary.for_llguidance, vocabulary.tokens
        self._compiled = lru_cache(16)(self._compile)  # an agent sends the same tools with every turn
        self._in_thought, self._overlapping = cache(self._thought_mask), cache(self._tokens_past)
        self._words = -(-rows // 32)  # of a mask
        self.masks = Masks(self._words)

    def only(self, ids: Iterable[int]) -> NDArray[np.int32]:
        allowed = np.zeros(self._words * 32, bool)
        allowed[list(ids)] = True
        return np.packbits(allowed, bitorder="little").view(np.int32)

    def in_thought(self, closing: str, text: str) -> NDArray[np.int32]:
        """The tokens that may follow `text` if a forced answer is still to come: no end, and none that starts it."""
        written = next(size for size in reversed(range(len(closing))) if text.endswith(closing[:size]))
        return self._in_thought(closing.encode(), written)

    def _thought_mask(self, closing: bytes, written: int) -> NDArray[np.int32]:
        rests = {id: (closing[:written] + self._printed[id]).partition(closing)[2] for id in self._overlapping(closing)}
        return ~self.only(
            [*self.tokenizer.end_ids, *(id for id, rest in rests.items() if rest[2:] or rest.strip(b" \n"))]
        )

    def _tokens_past(self, closing: bytes) -> list[int]:
        """Those that may go on past the tag's end."""
        return [id for id, text in enumerate(self._printed) if closing[-2:] in text[:-1]]

    def tokens(self, text: bytes) -> list[int]:
        return self._vocabulary.tokenize_bytes(text)

    def matcher(self, syntax: Syntax, toolbox: Toolbox, schema: Schema | None, thinks: bool) -> LLMatcher:
        """For an answer in `schema`, or calls. If the model `thinks`, also for the tags of a thought."""
        opening, closing = map(literal, syntax.thought_tags)
        answers = {"json": schema is not None and not toolbox.required, "calls": bool(toolbox.tools)}
        rules = [
            f"start: {opening} | ({closing} SPACE?)? answer" if thinks else "start: answer",
            f"answer: {' | '.join(name for name, allowed in answers.items() if allowed)}",
            _SPACE,
        ]
        if schema is not None:
            rules.append(f"json: {literal(syntax.before_answer)} {json_rule(schema)}")
            if cause := _cause(self._compiled(f"start: {json_rule(schema)}")):
                raise BitlaneError(f"the schema cannot be enforced: {cause}; change that part of it")
        # A call that the model makes of its own accord is held to its schema only if the tool asks for that.
        tools = [tool if toolbox.required or tool.strict else tool.loosened() for tool in toolbox.tools.values()]
        for attempt in (tools, (self._enforceable(syntax, tool) for tool in tools)):
            try:
                matcher = self._compiled("\n".join([*rules, *_calls_rules(syntax, list(attempt), toolbox.parallel)]))
            except _OddTool:
                continue
            if not (cause := _cause(matcher)):
                return matcher.deep_copy()
        raise BitlaneError(f"the tools cannot be enforced: {cause}; give fewer or simpler ones")

    def _enforceable(self, syntax: Syntax, tool: Tool) -> Tool:
        """One odd tool must not fail the request, unless it is strict."""
        try:
            cause = _cause(self._compile("\n".join(["start: calls", _SPACE, *_calls_rules(syntax, [tool], False)])))
        except _OddTool as error:
            cause = str(error)
        if cause and tool.strict:
            raise BitlaneError(f"the strict tool {tool.name!r} cannot be enforced: {cause}; change it, or drop strict")
        return tool.loosened() if cause else tool

    def _compile(self, lark: str) -> LLMatcher:
        matcher = LLMatcher(self._vocabulary, LLMatcher.grammar_from_lark(lark), log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # some faults show only here
        return matcher


class _OddTool(Exception):
    """Its schema is not one that Lark can be written for."""


def _calls_rules(syntax: Syntax, tools: list[Tool], several: bool) -> Iterator[str]:
    if tools:
        yield from syntax.calls_rules(several)
        yield f"call: {' | '.join(f'tool_{index}' for index in range(len(tools)))}"
    for index, tool in enumerate(tools):
        try:
            yield from syntax.call_rules(f"tool_{index}", tool)
        except (TypeError, ValueError) as error:
            raise _OddTool(error) from error


def _cause(matcher: LLMatcher) -> str:
    """The error, without its place in the Lark and the excerpt of that."""
    message = re.sub(r"^at \S+: (failed to compile JSON schema: )?|\n +\d+ \| .*", "", matcher.get_error(), flags=re.S)
    return "it allows no value" if message.startswith("NoExtension") else " ".join(message.split())[:300]


class _Vocabulary:
    """Grammars see what the parser sees: a marker that prints is text, and a token that prints nothing is special."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, rows: int) -> None:
        self._tokenizer, ends = tokenizer, sorted(tokenizer.end_ids)
        printed = [b"" if id in tokenizer.end_ids else tokenizer.token_bytes(id) for id in range(rows)]
        self.tokens = [text or b"\xff<%d>" % id for id, text in enumerate(printed)]
        self.special_token_ids = [id for id, text in enumerate(printed) if not text]
        self.eos_token_id = ends[0]
        self._greedy: Callable[[str], list[int]] = lambda _: []  # the wrapper makes a trial call
        self.for_llguidance = LLTokenizer(TokenizerWrapper(self), eos_token=ends, slices=_SLICES)
        self._greedy = self.for_llguidance.greedy_tokenize

    def __call__(self, text: str) -> list[int]:
        """The tokens of text that a grammar forces. Where they would print otherwise, the longest fits serve."""
        ids = self._tokenizer.encode(text, add_bos=False)
        return ids if b"".join(self.tokens[id] for id in ids) == text.encode() else self._greedy(text)
