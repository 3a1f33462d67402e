"""Replies of each family, written for these tests, and the messages that they must become."""

import json
import random
import re

import pytest

from bitlane.text.message import assemble
from bitlane.text.parser import ReplyParser
from bitlane.text.syntax import Gemma, Harmony, Hermes, Llama3, Mistral, Pythonic, Thought, Xml
from bitlane.text.tools import Tool

PARAMETERS = {
    "$defs": {"Code": {"type": "string"}},
    "properties": {
        "text": {"type": "string"},
        "count": {"type": "integer"},
        "exact": {"type": "boolean"},
        "items": {"type": "array"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "code": {"$ref": "#/$defs/Code"},
        "size": {"enum": ["1", "2"]},
    },
}
TOOLS = {name: Tool(name, PARAMETERS) for name in ("edit", "files.read")}
OPEN, POSSIBLE, OVER = Thought
SYNTAXES = [Xml, Hermes, Pythonic, Llama3, Gemma, Harmony, Mistral]


def xml(name="edit", **arguments):
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


def hermes(body):
    return f"<tool_call>\n{body}\n</tool_call>"


def lfm(body):
    return f"<|tool_call_start|>[{body}]<|tool_call_end|>"


def gemma(body):
    return f"<|tool_call>call:{body}<tool_call|>".replace("~", '<|"|>')


def harmony(*messages):
    return "<|end|><|start|>assistant".join(f"{header}<|message|>{body}" for header, body in messages)


ANALYSIS, COMMENTARY, FINAL = (f"<|channel|>{name}" for name in ("analysis", "commentary", "final"))


def edit(**arguments):
    return [("edit", arguments)]


# The syntax, where the prompt left off, the reply; then its reasoning, content and calls.
REPLIES = {
    "no thought": (Xml, POSSIBLE, "  Hi <thin <think> \n", "", "  Hi <thin <think> \n", []),
    "thought opened by the prompt": (Xml, OPEN, "Two\n\nlines\n</think>\n\nYes.", "Two\n\nlines", "Yes.", []),
    "thought opened by the model": (Hermes, POSSIBLE, "<think>\nHm.\n</think>\n\nNo.", "Hm.", "No.", []),
    "thought cut short": (Xml, OPEN, "So </thi", "So </thi", "", []),
    "tags after the thought": (Xml, OPEN, "a</think>Write </think>.", "a", "Write </think>.", []),
    "thinking off": (Hermes, OVER, "<think>a</think>", "", "<think>a</think>", []),
    "xml keeps whitespace": (Xml, OVER, xml(text="\n  a\n\n"), "", "", edit(text="\n  a\n\n")),
    "xml types": (
        Xml,
        OVER,
        xml(size="2", exact="True", text="007", count="7", items='[1, "é"]', code="12", note="None"),
        "",
        "",
        edit(size="2", exact=True, text="007", count=7, items=[1, "é"], code="12", note=None),
    ),
    "xml string or null": (Xml, OVER, xml(note="12"), "", "", edit(note="12")),
    "xml unknown parameters": (Xml, OVER, xml(a="1", b="x y", c="NaN"), "", "", edit(a=1, b="x y", c="NaN")),
    "xml tags in a value": (Xml, OVER, xml(text='"</parameter>\n\\'), "", "", edit(text='"</parameter>\n\\')),
    "xml empty values": (
        Xml,
        OVER,
        xml(text="") + "<tool_call><function=edit><parameter=text>\n</parameter></function></tool_call>",
        "",
        "",
        edit(text="") * 2,
    ),
    "xml all together": (
        Xml,
        OPEN,
        f"Plan.\n</think>\n\nOn it.\n\n{xml(count=1)}\n{xml('files.read')}",
        "Plan.",
        "On it.",
        [*edit(count=1), ("files.read", {})],
    ),
    "a call ends the thought": (Xml, OPEN, f"Now.\n{xml(count=1)}", "Now.", "", edit(count=1)),
    "a mention in a thought": (Xml, OPEN, f"<tool_call> as {xml('x')}</think>a", f"<tool_call> as {xml('x')}", "a", []),
    "a mention in content": (Xml, OVER, "Use <tool_call> tags.", "", "Use <tool_call> tags.", []),
    "a tool that is not there": (Xml, OVER, xml("other", a="b"), "", "", [("other", {"a": "b"})]),
    "hermes": (
        Hermes,
        POSSIBLE,
        "<think>\nx\n</think>\n\nOK\n" + hermes(r'{"name": "edit", "arguments": {"text": "}\"\u00e9</tool_call>\\"}}'),
        "x",
        "OK",
        edit(text='}"é</tool_call>\\'),
    ),
    "hermes twice": (
        Hermes,
        OVER,
        hermes('{"name":"edit","arguments":{"items":[{},[]]}}') + "\n" + hermes('{"name": "files.read"}'),
        "",
        "",
        [*edit(items=[{}, []]), ("files.read", {})],
    ),
    "hermes name last": (
        Hermes,
        OVER,
        hermes('{"arguments": {"a": {}, "name": "}"}, "name": "edit"}'),
        "",
        "",
        edit(a={}, name="}"),
    ),
    "hermes quoted": (Hermes, OVER, hermes(r'{"name": "edit", "arguments": "{\"a\": 1}"}'), "", "", edit(a=1)),
    "hermes mended": (Hermes, OVER, hermes('{"name": "edit", "arguments": {"a": ["1\n2"'), "", "", edit(a=["1\n2"])),
    "hermes without its tag": (Hermes, OVER, '<tool_call>{"name": "edit", "arguments": {}}', "", "", edit()),
    "hermes no call": (Hermes, OVER, hermes('{"a": 1}'), "", hermes('{"a": 1}'), []),
    "lfm": (
        Pythonic,
        POSSIBLE,
        "<think>x</think>" + lfm("edit(text='a', count=-2), files.read()") + "Done.",
        "x",
        "Done.",
        [*edit(text="a", count=-2), ("files.read", {})],
    ),
    "lfm not quite python": (
        Pythonic,
        OVER,
        lfm("edit(from=\"a\nb)]\", exact=true, note=null, a=False, b=None, items=(1, ('x',), {'k': 2.5, 3: []}))"),
        "",
        "",
        edit(exact=True, note=None, a=False, b=None, items=[1, ["x"], {"k": 2.5, "3": []}], **{"from": "a\nb)]"}),
    ),
    "lfm unescaped quotes": (
        Pythonic,
        OVER,
        lfm("edit(text='it's f('x'), 'y'', count=1)"),
        "",
        "",
        edit(text="it's f('x'), 'y'", count=1),
    ),
    "lfm escapes": (
        Pythonic,
        OVER,
        lfm(r"edit(text='\'\"\n\\\d\x41\u00e9\U0001F600')"),
        "",
        "",
        edit(text="'\"\n\\\\dAé😀"),
    ),
    "lfm without its tag": (Pythonic, OVER, "<|tool_call_start|>[edit(text='a')]", "", "", edit(text="a")),
    "gemma": (
        Gemma,
        POSSIBLE,
        "<|channel>thought\nHm.\n<channel|>" + gemma("edit{count:-1.5,text:~a~}") + gemma("files.read{}"),
        "Hm.",
        "",
        [*edit(count=-1.5, text="a"), ("files.read", {})],
    ),
    "gemma answers": (Gemma, POSSIBLE, "<|channel>thought\n<channel|>Use <|tool_call>.", "", "Use <|tool_call>.", []),
    "gemma has no escapes": (Gemma, OVER, gemma('edit{text:~\\n"\n},a:<|~}'), "", "", edit(text='\\n"\n},a:<|')),
    "gemma nested": (
        Gemma,
        OVER,
        gemma('edit{items:[{a b:true,~c~:None},[~~],{"d": "\\u00e9"}],note:null}'),
        "",
        "",
        edit(items=[{"a b": True, "c": None}, [""], {"d": "é"}], note=None),
    ),
    "gemma's call ends the thought": (Gemma, POSSIBLE, "<|channel>thought\nSo" + gemma("edit{}"), "So", "", edit()),
    "harmony answers": (
        Harmony,
        POSSIBLE,
        harmony((ANALYSIS, "Hm."), (FINAL, "An assistant")),
        "Hm.",
        "An assistant",
        [],
    ),
    "harmony calls": (
        Harmony,
        POSSIBLE,
        harmony(
            (ANALYSIS, "Say to=functions.edit"),
            (COMMENTARY, "On it."),
            (f"{COMMENTARY} to=functions.files.read <|constrain|>json", '{"a": "}"}'),
        ),
        "Say to=functions.edit",
        "On it.",
        [("files.read", {"a": "}"})],
    ),
    "harmony recipient first": (Harmony, OVER, harmony((f" to=functions.edit{COMMENTARY} json", "{}")), "", "", edit()),
    "harmony calls in analysis": (Harmony, OVER, harmony((f"{ANALYSIS} to=functions.edit", "")), "", "", edit()),
    "harmony answers in JSON": (Harmony, POSSIBLE, harmony((f"{FINAL} <|constrain|>json", "{}")), "", "{}", []),
    "harmony's odd format": (Harmony, OVER, harmony((f"{FINAL} <|constrain|>JSON", "{}")), "", "{}", []),
    "harmony repeats": (Harmony, OVER, harmony((f"{ANALYSIS} to=edit{COMMENTARY} json", "{}")), "", "", edit()),
    "harmony continued": (Harmony, OVER, " to=be", "", " to=be", []),
    "mistral": (
        Mistral,
        POSSIBLE,
        '[THINK]Hm.[/THINK]On it.[TOOL_CALLS]edit[ARGS]{"text": "[ARGS]}"}[TOOL_CALLS]files.read[ARGS]{}',
        "Hm.",
        "On it.",
        [*edit(text="[ARGS]}"), ("files.read", {})],
    ),
    "mistral's own id": (Mistral, OVER, "[TOOL_CALLS]edit[CALL_ID]a1B2c3D4e[ARGS] {}", "", "", edit()),
    "mistral mentions a call": (Mistral, OVER, "Use [TOOL_CALLS] first.", "", "Use [TOOL_CALLS] first.", []),
    "llama": (Llama3, OVER, '{"name": "edit", "parameters": {"count": 1}}', "", "", edit(count=1)),
    "llama tagged": (Llama3, OVER, '<|python_tag|>{"name": "edit", "parameters": {}}', "", "", edit()),
    "llama typed": (Llama3, OVER, '{"type": "function", "name": "edit", "parameters": {}}', "", "", edit()),
    "llama answers in JSON": (Llama3, OVER, '{"name": "edit", "age": 3}', "", '{"name": "edit", "age": 3}', []),
    "llama names no tool": (Llama3, OVER, '{"name": "a", "parameters": 1}', "", '{"name": "a", "parameters": 1}', []),
    "llama quotes a call": (
        Llama3,
        OVER,
        'A {"name": "edit", "parameters":',
        "",
        'A {"name": "edit", "parameters":',
        [],
    ),
}


def parse(syntax, thought, pieces, tools=TOOLS):
    """The reasoning, the content, the calls with their arguments as text, and whether the calls were whole."""
    parser = ReplyParser(syntax(), thought, tools)
    message = assemble([delta for piece in pieces for delta in parser.push(piece)] + parser.push("", last=True))
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", ())]
    return message.get("reasoning_content", ""), message["content"], calls, parser.called


def cut(text, generator):
    places = sorted(generator.choices(range(len(text) + 1), k=len(text) // 4))
    return [text[start:end] for start, end in zip([0, *places], [*places, len(text)], strict=True)]


@pytest.mark.parametrize("name", REPLIES)
def test_a_reply_gives_one_message_however_it_is_cut(name):
    syntax, thought, text, *expected = REPLIES[name]
    reasoning, content, calls, called = whole = parse(syntax, thought, [text])
    assert [reasoning, content, [(tool, json.loads(arguments)) for tool, arguments in calls]] == expected
    assert called == bool(calls)
    generator = random.Random(0)
    halves = ([text[:place], text[place:]] for place in range(len(text)))
    for pieces in (text, *halves, *(cut(text, generator) for _ in range(10))):
        assert parse(syntax, thought, pieces) == whole, pieces


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_a_long_string_streams_and_a_cut_call_is_not_whole(syntax):
    text = syntax().write(edit(text="one two three"))
    parser = ReplyParser(syntax(), OVER, TOOLS)
    call, arguments = parser.push(text[: text.index(" three")])
    assert (call.kind, call.text, call.id[:5]) == ("call", "edit", "call_")
    assert (arguments.kind, arguments.text) == ("arguments", '{"text": "one two')
    assert not parser.push("", last=True)
    assert not parser.called


def test_without_tools_a_call_is_content():
    assert parse(Xml, OVER, [xml(count=1)], tools={}) == ("", xml(count=1), [], False)


def test_prose_is_not_held_back():
    parser = ReplyParser(Xml(), OPEN, TOOLS)
    assert [parser.push(piece)[0].text for piece in ("a", " b <", "c", "</think>\n\nd")] == ["a", " b", " <c", "d"]


FRAGMENTS = re.findall(r"<[^<>]*>|\w+|.", "".join(reply[2] for reply in REPLIES.values()), re.DOTALL)


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_no_text_raises_or_is_lost(syntax):
    """Damaged replies, with marked words put in, each of which must come out."""
    generator = random.Random(1)
    replies = [reply[2] for reply in REPLIES.values() if reply[0] is syntax]
    for _ in range(300):
        pieces = cut(generator.choice(replies), generator)
        for _ in range(generator.randrange(6)):
            start = generator.randrange(len(pieces) + 1)
            pieces[start : start + generator.randrange(3)] = generator.choices(FRAGMENTS, k=generator.randrange(3))
        words = [f"Ω{index}Ω" for index in range(generator.randrange(3))]
        for word in words:
            pieces.insert(generator.randrange(len(pieces) + 1), word)
        thought = generator.choice(list(Thought))
        parsed = parse(syntax, thought, pieces)
        assert parsed == parse(syntax, thought, ["".join(pieces)]), pieces
        assert all(word in str(parsed) for word in words), pieces
