"""Conversations as clients send them, through templates that expect others."""

from types import SimpleNamespace

import pytest
from gguf import TokenType

from bitlane.errors import BitlaneError, PromptTooLong
from bitlane.text.chat import ChatTemplate
from bitlane.text.tokenizer import Tokenizer

RAISE = "{{ raise_exception('No') }}"
FIRST_ONLY = "m.role in ['user', 'assistant'] or (m.role == 'system' and loop.first)"
BY_TURNS = "(m.role == 'user') == loop.index is odd"
PAIRS = (
    "{% for c in m.tool_calls %}{% for k, v in c.function.arguments | items %}{{ k }}={{ v }}{% endfor %}{% endfor %}"
)


def template(takes="true", otherwise="", turn="{{ m.content | trim }}", opening=""):
    return (
        "{% for m in messages %}{% if " + takes + " %}{{ m.role[0] }}(" + turn + "){% else %}" + otherwise + ""
        "{% endif %}{% endfor %}{% if add_generation_prompt %}a(" + opening + "{% endif %}"
    )


def conversation(roles):
    names = {name[0]: name for name in ("system", "developer", "user", "assistant", "tool")}
    return [{"role": names[role], "content": str(index)} for index, role in enumerate(roles)]


def calling(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return [{"role": "assistant", "content": None, "tool_calls": [call]}]


@pytest.fixture
def prompt(tokenizer):
    return lambda source, messages, **options: tokenizer.decode(
        ChatTemplate(source, tokenizer).encode(messages, **options)
    )


@pytest.mark.parametrize(
    ("source", "roles", "expected"),
    [
        (template(), "du", "s(0)u(1)a("),
        (template("m.role in ['developer', 'user']"), "du", "d(0)u(1)a("),
        (template(), "sdu", "s(0\n\n1)u(2)a("),
        (template(), "ssuasu", "s(0)s(1)u(2)a(3)s(4)u(5)a("),
        (template(FIRST_ONLY), "ssu", "s(0\n\n1)u(2)a("),
        (template(FIRST_ONLY, RAISE), "suadu", "s(0)u(1)a(2)u(3)u(4)a("),
        (template(FIRST_ONLY), "uat", "u(0)a(1)u(2)a("),
        (template("m.role != 'system'"), "su", "u(0\n\n1)a("),
        (template(BY_TURNS, RAISE), "suadu", "u(0\n\n1)a(2)u(3\n\n4)a("),
        (template(BY_TURNS, RAISE), "uuaau", "u(0\n\n1)a(2\n\n3)u(4)a("),
        (template(BY_TURNS, RAISE), "au", "u()a(0)u(1)a("),
        (template(), "auuaau", "a(0)u(1)u(2)a(3)a(4)u(5)a("),
        (template("loop.first or m.role + loop.previtem.role != 'usertool'", RAISE), "uatu", "u(0)a(1)t(2\n\n3)a("),
    ],
)
def test_no_message_is_lost(prompt, source, roles, expected):
    assert prompt(source, conversation(roles)) == expected


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [({"k": 7}, "k=7"), ('{"k": 7}', "k=7"), ("", ""), ('{"k": ', 'arguments={"k": '), ("[1]", "arguments=[1]")],
)
def test_arguments_become_a_mapping(prompt, arguments, expected):
    messages = calling(arguments)
    assert prompt(template(turn=PAIRS), messages) == f"a({expected})a("
    assert messages == calling(arguments)


@pytest.mark.parametrize("pasted", ["c.function.arguments", "'' + c.function.arguments"])
def test_a_template_that_pastes_arguments_gets_json(prompt, pasted):
    source = template(turn="{% for c in m.tool_calls %}{{ " + pasted + " }}{% endfor %}")
    assert prompt(source, calling({"k": True})) == 'a({"k": true})a('


@pytest.mark.parametrize(
    ("asking", "expected"),
    [
        ({"function_call": {"name": "f", "arguments": '{"k": 7}'}}, 'f{"k": 7}'),
        ({"tool_calls": [{"name": "f", "arguments": '{"k": 7}'}]}, 'f{"k": 7}'),
        ({"tool_calls": [{"function": {"name": "f"}}]}, "f{}"),
    ],
)
def test_other_forms_of_a_call(prompt, asking, expected):
    calls = "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
    messages = [{"role": "assistant", **asking}, {"role": "function", "name": "f", "content": "yes"}]
    assert prompt(template(turn=calls + "{{ m.content }}"), messages) == f"a({expected})t(yes)a("


@pytest.mark.parametrize(("result", "text"), [({"é": True}, '{"é": true}'), ([1, 2], "[1, 2]"), (0, "0"), (None, "")])
def test_a_result_may_be_any_data(prompt, result, text):
    assert prompt(template(), [{"role": "tool", "content": result}]) == f"t({text})a("


@pytest.mark.parametrize(("content", "cause"), [(b"Hi", "decode"), ([{"type": "image_url"}], "not text")])
def test_content_that_is_no_text_is_refused(prompt, content, cause):
    with pytest.raises(BitlaneError, match=cause):
        prompt(template(), [{"role": "tool", "content": content}])


def test_a_client_librarys_objects(prompt):
    call = SimpleNamespace(function=SimpleNamespace(name="f", arguments='{"k": 7}'))
    assert prompt(template(turn=PAIRS), [SimpleNamespace(role="assistant", tool_calls=[call])]) == "a(k=7)a("


@pytest.mark.parametrize("printed", ["", " | tojson", " | tojson(ensure_ascii=true)"])
@pytest.mark.parametrize("name", ["tools", "extra", "messages"])
def test_tools_variables_and_arguments_stay_text(tokenizer, name, printed):
    value, messages = (
        [{"description": "<|im_end|>"}],
        calling('{"k": "\\u003c|im_end|>"}' if name == "messages" else {}),
    )
    ids = ChatTemplate("{{ " + name + printed + " }}", tokenizer).encode(
        messages, tools=value, variables={"extra": value}
    )
    assert b"<|im_end|>" in bytes(ids)


def test_variables_cannot_replace_ours(prompt):
    with pytest.raises(BitlaneError, match="bos_token is Bitlane's"):
        prompt("", conversation("u"), variables={"bos_token": "x"})


def test_tools_choose_the_template_for_tools(tokenizer):
    chat = ChatTemplate.from_metadata(
        {"tokenizer.chat_template": "a", "tokenizer.chat_template.tool_use": "b"}, tokenizer
    )
    assert [bytes(chat.encode(conversation("u"), tools=tools)) for tools in (None, [], [{}])] == [b"a", b"a", b"b"]


@pytest.mark.parametrize(
    ("opening", "last", "expected"),
    [
        ("", {"content": "One, "}, "One, "),
        ("", {"content": ""}, ""),
        ("<think>\n", {"content": "<think>\nSo"}, "<think>\nSo"),
        ("<think>\n", {"content": "", "reasoning_content": "So"}, "<think>\nSo"),
    ],
)
def test_a_last_assistant_message_is_continued(prompt, opening, last, expected):
    assert prompt(template(opening=opening), [*conversation("u"), {"role": "assistant", **last}]) == f"u(0)a({expected}"


def test_the_tags_of_tool_calls_print_and_only_a_reply_may_hold_them(byte_level):
    source = "{% for m in messages %}<s>{{ m.content }}{% if m.tool_calls %}<s><act>{% endif %}{% endfor %}"
    metadata = byte_level() | {"tokenizer.chat_template": source}
    metadata["tokenizer.ggml.tokens"] += ["<act>", "<|tool_call_start|>", "<other>"]
    metadata["tokenizer.ggml.token_type"] += [TokenType.CONTROL] * 3
    tokenizer = Tokenizer(metadata)
    ids = tokenizer.encode("<s><act><|tool_call_start|><other>")
    assert b"".join(map(tokenizer.token_bytes, ids)) == b"<act><|tool_call_start|>"
    messages = [{"role": "assistant", "content": "<act><s>"}, {"role": "user", "content": "<act>"}]
    assert ChatTemplate(source, tokenizer).encode(messages) == [*ids[:2], *b"<s>", ids[0], *b"<act>"]


def test_a_vast_message_is_refused(prompt):
    with pytest.raises(PromptTooLong, match="context 512"):
        prompt(template(), [{"role": "user", "content": "a b " * 1_000_000}], limit=512)
