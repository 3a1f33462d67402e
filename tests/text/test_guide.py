"""Replies drawn at random under a grammar, as the worst of models would write them."""

import json
import random

import jsonschema
import numpy as np
import pytest

from bitlane.errors import BitlaneError
from bitlane.text.grammars import Grammars
from bitlane.text.guide import Guide
from bitlane.text.message import assemble
from bitlane.text.parser import ReplyParser
from bitlane.text.syntax import Gemma, Harmony, Hermes, Llama3, Mistral, Pythonic, Thought, Xml
from bitlane.text.tokenizer import Tokenizer
from bitlane.text.tools import Toolbox

SYNTAXES = [Xml, Hermes, Pythonic, Llama3, Gemma, Harmony, Mistral]
RAW_TEXT_ENDS = {Xml: "\n</parameter>\n", Gemma: '<|"|>'}
OPEN, POSSIBLE, OVER = Thought
PLACE = {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"], "additionalProperties": False}
PARAMETERS = {
    "type": "object",
    "$defs": {"Place": PLACE},
    "properties": {
        "text": {"type": "string"},
        "short": {"type": "string", "minLength": 1, "maxLength": 3},
        "code": {"type": "string", "pattern": "^\\d{2}$"},
        "unit": {"enum": ["it's", "1", 2]},
        "exact": {"type": "boolean"},
        "count": {"anyOf": [{"type": "integer", "minimum": 1, "maximum": 9}, {"type": "null"}]},
        "places": {"type": "array", "items": {"$ref": "#/$defs/Place"}, "maxItems": 2},
    },
    "required": ["count", "text"],
    "additionalProperties": False,
}


def tool(name, parameters=None, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


TOOLS = [tool("edit", PARAMETERS), tool("edit.all")]


@pytest.fixture(scope="module")
def grammars(byte_level):
    tokenizer = Tokenizer.from_metadata(byte_level(["\n\n", '">', "></", "');", "k>No"]))
    return Grammars(tokenizer, len(tokenizer) + 40)


@pytest.fixture
def reply(grammars):
    """Writes `start` as far as the masks allow, then draws tokens, mostly those that bring the end nearer."""
    tokenizer = grammars.tokenizer

    def write(
        syntax, start="", thought=OVER, tools=None, choice="auto", parallel=True, schema=None, budget=None, seed=0
    ):
        toolbox, generator = Toolbox.checked(tools, choice, parallel), random.Random(seed)
        guide = Guide(grammars, syntax(), thought, toolbox, schema, budget)
        wanted, text = tokenizer.encode(start), b""
        for _ in range(3000):
            mask = guide.mask()
            allowed = range(256) if mask is None else np.unpackbits(mask.view(np.uint8), bitorder="little").nonzero()[0]
            if mask is None and not wanted:
                break
            if wanted and (mask is None or wanted[0] in allowed):
                token = wanted.pop(0)
            else:
                wanted, token = [], int(generator.choice(allowed))
                if len(allowed) > 100 and generator.random() < 0.2:
                    closing = RAW_TEXT_ENDS.get(syntax) if ord("\n") in allowed else None
                    wanted = tokenizer.encode(closing or generator.choice("'\""))
            if token in tokenizer.end_ids:
                break
            guide.advance(token)
            text += tokenizer.token_bytes(token)
        else:
            pytest.fail(f"no end to {text}")
        return assemble(ReplyParser(syntax(), thought, toolbox.tools).push(text.decode(), last=True))

    return write


def calls(message):
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in message["tool_calls"]]


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_a_required_call_comes_first_and_fits_its_schema(reply, syntax):
    seen = set()
    for seed in range(25):
        message = reply(syntax, "Hello", tools=TOOLS, choice="required", seed=seed)
        assert message["content"] == ""
        for name, arguments in calls(message):
            jsonschema.validate(arguments, PARAMETERS if name == "edit" else {"const": {}})
            seen |= {name, *arguments}
    assert seen >= {"edit", "edit.all", "places", "unit"}


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_a_named_tool_is_called_once(reply, syntax):
    start = syntax().write([("edit.all", {})] * 2)
    assert calls(reply(syntax, start, tools=TOOLS, choice=tool("edit.all"))) == [("edit.all", {})]


@pytest.mark.parametrize("syntax", [Xml, Pythonic, Gemma])
def test_parameters_come_in_any_order(reply, syntax):
    wanted = [("edit", {"exact": True, "count": None, "text": "a\n<b>", "code": "07"})]
    assert calls(reply(syntax, syntax().write(wanted), tools=TOOLS, choice="required")) == wanted


@pytest.mark.parametrize("syntax", [Xml, Hermes, Pythonic, Gemma])
def test_a_free_reply_is_held_to_one_call_if_asked(reply, syntax):
    start = "Well.\n" + syntax().write([("edit", {"any": [1]}), ("edit.all", {})])
    assert len(calls(reply(syntax, start, tools=TOOLS))) == 2
    message = reply(syntax, start, tools=TOOLS, parallel=False)
    assert (message["content"], calls(message)) == ("Well.", [("edit", {"any": [1]})])


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_a_strict_tool_leaves_prose_free_and_checks_its_call(reply, syntax):
    tools = [tool("edit", PARAMETERS, strict=True)]
    assert reply(syntax, "No <tool_call> here", tools=tools) == {"role": "assistant", "content": "No <tool_call> here"}
    (_, arguments), *_ = calls(reply(syntax, syntax().write([("edit", {"wrong": 1})]), tools=tools))
    jsonschema.validate(arguments, PARAMETERS)


@pytest.mark.parametrize("start", ["<|python_tag|>{", '{"type": "function", ', "\n{"])
def test_a_strict_tool_is_checked_however_llama_starts_its_call(reply, start):
    written = start + '"name": "edit", "parameters": {"wrong": 1}}'
    ((_, arguments),) = calls(reply(Llama3, written, tools=[tool("edit", PLACE, strict=True)]))
    jsonschema.validate(arguments, PLACE)


@pytest.mark.parametrize(("thought", "start"), [(OPEN, "Hm {\n</think>"), (POSSIBLE, "<think>\nHm {\n</think>")])
def test_the_grammar_starts_after_the_thought(reply, thought, start):
    message = reply(Hermes, start + "\n\nHello", thought, schema=PLACE)
    assert message["reasoning_content"] == "Hm {"
    jsonschema.validate(json.loads(message["content"]), PLACE)
    message = reply(Xml, start + "Hello", thought, tools=TOOLS, choice="required")
    assert (message["reasoning_content"], message["content"]) == ("Hm {", "") and calls(message)


@pytest.mark.parametrize("syntax", [Gemma, Harmony])
@pytest.mark.parametrize("budget", [None, 2])
def test_other_tags_end_a_thought_too(reply, syntax, budget):
    start = "Hm".join(syntax.thought_tags) + "Hello"
    message = reply(syntax, start, POSSIBLE, schema=PLACE, budget=budget)
    assert message["reasoning_content"] == "Hm" and "x" in json.loads(message["content"])
    message = reply(syntax, start, POSSIBLE, tools=TOOLS, choice="required", budget=budget)
    assert (message["reasoning_content"], message["content"]) == ("Hm", "") and calls(message)


def test_no_token_takes_the_answer_past_the_grammar(grammars):
    overshooting = next(id for id in range(256, 300) if grammars.tokenizer.token_bytes(id) == b"k>No")
    guide = Guide(grammars, Hermes(), OPEN, Toolbox(), PLACE, None)
    for text, is_allowed in ((b"So </th", 1), (b"in", 0)):
        for token in grammars.tokens(text):
            guide.advance(token)
        assert guide.mask()[overshooting // 32] >> overshooting % 32 & 1 == is_allowed


def test_masks_that_are_computed_together_are_as_when_alone(grammars):
    def guides():
        return [Guide(grammars, Hermes(), OVER, Toolbox(), {"const": [0, number]}, None) for number in range(6)]

    def step(guide):
        guide.advance(int(np.unpackbits(guide.mask().view(np.uint8), bitorder="little").argmax()))
        return guide.mask().tolist()

    alone, together = [[step(guide) for _ in range(5)] for guide in guides()], guides()
    masks = [guide.mask() for guide in together]
    for place in range(5):
        for guide, mask in zip(together, masks, strict=True):
            guide.advance(int(np.unpackbits(mask.view(np.uint8), bitorder="little").argmax()))
        masks = [guide.mask() for guide in together]
        assert [mask.tolist() for mask in masks] == [each[place] for each in alone]
    assert alone[0] != alone[1]


def test_a_model_that_may_think_need_not(reply):
    assert reply(Hermes, '{"x": 12}', POSSIBLE, schema=PLACE) == {"role": "assistant", "content": '{"x": 12}'}


def test_a_required_call_may_end_the_thought(reply):
    message = reply(Xml, "Hm\n<tool_call>\n<function=none>", OPEN, tools=TOOLS, choice="required")
    assert message["reasoning_content"] == "Hm" and calls(message)[0][0].startswith("edit")


def test_a_thought_cannot_end_the_reply_before_a_forced_answer(reply):
    assert "x" in json.loads(reply(Hermes, "Hm<|im_end|>", OPEN, schema=PLACE, budget=2)["content"])


@pytest.mark.parametrize(("thought", "start"), [(OPEN, "abcdefg"), (POSSIBLE, "<think>abcdefg")])
def test_the_budget_closes_the_thought(reply, thought, start):
    message = reply(Hermes, start, thought, schema=PLACE, budget=3)
    assert message["reasoning_content"] == "abc" and "x" in json.loads(message["content"])
    assert reply(Hermes, start, thought, budget=0) == {"role": "assistant", "content": ""}


def test_the_budget_leaves_the_answer_alone(reply):
    assert reply(Hermes, "a</think>bcdefg", OPEN, budget=3)["content"] == "bcdefg"


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_with_tools_and_a_schema_either_may_come(reply, syntax):
    assert reply(syntax, syntax.before_answer + '{"x": 1}', tools=TOOLS, schema=PLACE)["content"] == '{"x": 1}'
    assert calls(reply(syntax, syntax().write([("edit.all", {})]), tools=TOOLS, schema=PLACE)) == [("edit.all", {})]


ODD = [
    {"properties": {"a": {"type": "string", "maxLength": 2**53}}},
    {"properties": {"a": {"type": "object", "properties": {}}, "b": {}}},
    {"properties": {"a": {"type": "text"}, "b": {"type": "string", "minLength": "one"}}},
    {"properties": {"a": {"type": "string", "pattern": "(?=x)"}, "b": {"not": {}}}},
    {"properties": {"a": {"$ref": "#/$defs/missing"}, "b": {"$ref": "#"}, "c": {"enum": []}}},
    {"properties": {f"p{index}": {"type": "null"} for index in range(70)}},
    {"properties": 3, "required": "a"},
]


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_odd_tools_do_not_fail_the_request_or_loosen_the_others(reply, syntax):
    tools = [*TOOLS, *(tool(f"odd{index}", parameters) for index, parameters in enumerate(ODD))]
    start = syntax().write([("edit", {"wrong": 1})])
    jsonschema.validate(calls(reply(syntax, start, tools=tools, choice="required", parallel=False))[0][1], PARAMETERS)
    with pytest.raises(BitlaneError, match="strict tool 'odd' cannot be enforced"):
        reply(syntax, tools=[tool("odd", ODD[3], strict=True)])


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "objekt"}, "Invalid type: objekt"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"$ref": "#"}, "allows no value"),
        ({"$ref": "#/$defs/a"}, "does not exist"),
    ],
)
def test_a_bad_schema_is_refused_with_its_cause(reply, schema, cause):
    with pytest.raises(BitlaneError, match=f"the schema cannot be enforced: [^\n|]*{cause}[^\n|]*$"):
        reply(Hermes, schema=schema)


@pytest.mark.parametrize("syntax", SYNTAXES)
@pytest.mark.parametrize("strict", [False, True])
def test_a_huge_max_length_lets_a_string_end(reply, syntax, strict):
    parameters = {"properties": {"a": {"type": "string", "minLength": 1, "maxLength": 10**6}}, "required": ["a"]}
    wanted = [("f", {"a": "<b>\n"})]
    assert (
        calls(reply(syntax, syntax().write(wanted), tools=[tool("f", parameters, strict=strict)], choice=tool("f")))
        == wanted
    )


@pytest.mark.parametrize("syntax", [Xml, Hermes])
def test_an_agents_hundred_kilobytes_of_tools_are_enforced(reply, syntax):
    tools = [tool(f"mcp__tool{index}", PARAMETERS, description="Edits. " * 40) for index in range(120)]
    assert len(json.dumps(tools)) > 100_000
    start = syntax().write([("mcp__tool77", {"wrong": 1})])
    ((name, arguments),) = calls(reply(syntax, start, tools=tools, choice="required", parallel=False))
    assert name == "mcp__tool77"
    jsonschema.validate(arguments, PARAMETERS)
