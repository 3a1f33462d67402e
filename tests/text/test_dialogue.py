"""A reply, parsed and rendered again, must continue the prompt that the model had, or the cache could not resume."""

import json

import pytest
from gguf import TokenType

from bitlane.text.chat import ChatTemplate
from bitlane.text.dialogue import dialogue_for
from bitlane.text.message import assemble
from bitlane.text.syntax import Gemma, Harmony, Hermes, Llama3, Mistral, Pythonic, Thought, Xml, syntax_of
from bitlane.text.tokenizer import Tokenizer
from bitlane.text.tools import Toolbox


def template(tools="", thought="", calls="", opening=""):
    """Each family's differs from ChatML only in these places."""
    return (
        f"{{% if tools %}}{tools}{{% endif %}}{{% for m in messages %}}<|im_start|>{{{{ m.role }}}}\n"
        f"{{% if m.role == 'assistant' %}}{thought}{{% endif %}}{{{{ m.content }}}}{calls}<|im_end|>{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<|im_start|>assistant\n{opening}{{% endif %}}"
    )


def each_call(body, between):
    return f"{{% for c in m.tool_calls %}}{{{{ '' if loop.first else {between!r} }}}}{body}{{% endfor %}}"


LISTED, LFM_LISTED = "{{ tools | tojson }}", "List of tools: {{ tools | tojson }}"
THOUGHT = "<think>\n{{ m.reasoning_content }}\n</think>\n\n"
XML_CALL = (
    "<tool_call>\n<function={{ c.function.name }}>\n{% for k, v in c.function.arguments | items %}"
    "<parameter={{ k }}>\n{{ v }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
)
JSON_CALL = '{"name": "{{ c.function.name }}", "KEY": {{ c.function.arguments | tojson }}}'
PYTHON_CALL = (
    "{{ c.function.name }}({% for k, v in c.function.arguments | items %}"
    "{{ k }}={{ v | pprint }}{{ '' if loop.last else ', ' }}{% endfor %})"
)
GEMMA_CALL = (
    "<|tool_call>call:{{ c.function.name }}{{ '{' }}{% for k, v in c.function.arguments | dictsort %}{{ k }}:"
    """{{ '<|"|>' + v + '<|"|>' if v is string else v }}{{ '' if loop.last else ',' }}{% endfor %}}<tool_call|>"""
)
HARMONY_CALL = (
    " to=functions.{{ c.function.name }}<|channel|>commentary json<|message|>{{ c.function.arguments | tojson }}"
)
IF_CALLS = "{% if 'tool_calls' in m %}"
TEMPLATES = {
    "qwen3.5": template(LISTED, THOUGHT, each_call(XML_CALL, "\n"), "<think>\n"),
    "qwen3": template(
        LISTED, THOUGHT, each_call(f"<tool_call>\n{JSON_CALL.replace('KEY', 'arguments')}\n</tool_call>", "\n")
    ),
    "lfm2.5": template(
        LFM_LISTED,
        "{% if m.thinking is defined %}<think>{{ m.thinking }}</think>{% endif %}",
        f"{IF_CALLS}<|tool_call_start|>[{each_call(PYTHON_CALL, ', ')}]<|tool_call_end|>{{% endif %}}",
    ),
    "lfm2.5 instruct": template(LFM_LISTED),
    "llama 3": template(
        f"<|start_header_id|>{LISTED}",
        calls=f"{IF_CALLS}{{{{ raise_exception('One') if m.tool_calls | length != 1 }}}}{{% endif %}}"
        + each_call(JSON_CALL.replace("KEY", "parameters"), ""),
    ),
    "gemma 4": template(
        LISTED,
        "{% if m.reasoning %}<|channel>thought\n{{ m.reasoning }}\n<channel|>{% endif %}",
        each_call(GEMMA_CALL, ""),
    ),
    "gpt-oss": template(
        "{{ reasoning_effort }}{% for t in tools %}{{ '// ' + t.function.description }}{% endfor %}{# <|call|> #}",
        "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant{% endif %}",
        f"{IF_CALLS}{{{{ raise_exception('One') if m.content or m.tool_calls | length > 1 }}}}{{% endif %}}"
        + each_call(HARMONY_CALL, ""),
    ),
    "mistral": template(
        LISTED,
        calls=each_call(
            "{{ raise_exception('Nine') if c.id | length != 9 }}"
            "[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}",
            "",
        ),
    ),
    "no tools": template(),
}
HERMES = '<tool_call>\n{"name": "f", "arguments": {"a": "é\\n", "n": 1}}\n</tool_call>'
XML = (
    "<tool_call>\n<function=f>\n<parameter=a>\né\n\n</parameter>\n"
    "<parameter=n>\n1\n</parameter>\n</function>\n</tool_call>"
)
REPLIES = {
    "qwen3.5": (Xml, f"Hm.\n</think>\n\n{XML}\n{XML}"),
    "qwen3": (Hermes, f"<think>\nHm.\n</think>\n\n{HERMES}\n{HERMES}"),
    "lfm2.5": (Pythonic, "<think>Hm.</think>Well.<|tool_call_start|>[f(a='é\\n', n=1), f()]<|tool_call_end|>"),
    "lfm2.5 instruct": (Pythonic, 'Well.<|tool_call_start|>[f(a="é\\n", n=1)]<|tool_call_end|>'),
    "llama 3": (Llama3, '{"name": "f", "parameters": {"a": "é\\n", "n": 1}}'),
    "gemma 4": (Gemma, '<|channel>thought\nHm.\n<channel|><|tool_call>call:f{a:<|"|>é\n<|"|>,n:1}<tool_call|>'),
    "gpt-oss": (
        Harmony,
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
        ' to=functions.f<|channel|>commentary json<|message|>{"a": "é\\n", "n": 1}',
    ),
    "mistral": (Mistral, 'Well.[TOOL_CALLS]f[ARGS]{"a": "é\\n", "n": 1}[TOOL_CALLS]f[ARGS]{}'),
    "no tools": (type(None), f"Well.\n{HERMES}"),
}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "Finds things"}}]
CALL = {"name": "f", "arguments": "{}"}
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def turn(tokenizer):
    dialogues = {name: dialogue_for(ChatTemplate(source, tokenizer), tokenizer) for name, source in TEMPLATES.items()}

    def turn(family, messages, choice="auto", **options):
        return dialogues[family].turn(messages, Toolbox.checked(TOOLS, choice, True), **options)

    return turn


@pytest.mark.parametrize("family", TEMPLATES)
def test_a_reply_rendered_again_continues_its_prompt(turn, tokenizer, family):
    syntax, reply = REPLIES[family]
    assert type(syntax_of(TEMPLATES[family])) is syntax
    first = turn(family, HI)
    message = assemble(first.parser().push(reply, last=True))
    assert json.loads(message["tool_calls"][0]["function"]["arguments"]) == {"a": "é\n", "n": 1}
    second = tokenizer.decode(turn(family, [*HI, message, {"role": "tool", "content": "Found"}]).prompt)
    assert second.startswith(f"{tokenizer.decode(first.prompt)}{reply}<|im_end|>")
    assert "Finds things" in second and "Found" in second


@pytest.mark.parametrize("family", TEMPLATES)
def test_tools_that_may_not_be_called_are_not_shown(turn, tokenizer, family):
    assert "Finds" not in tokenizer.decode(turn(family, HI, "none").prompt)


@pytest.mark.parametrize("family", ["llama 3", "gpt-oss"])
def test_some_get_one_call_a_message_and_then_its_result(turn, tokenizer, family):
    calls = [{"id": id, "function": {"name": f"call{id}", "arguments": "{}"}} for id in "12"]
    results = [{"role": "tool", "tool_call_id": id, "content": f"result{id}"} for id in "21"]
    prompt = tokenizer.decode(turn(family, [*HI, {"role": "assistant", "tool_calls": calls}, *results]).prompt)
    assert prompt.index("call1") < prompt.index("result1") < prompt.index("call2") < prompt.index("result2")


@pytest.mark.parametrize("family", ["gemma 4", "gpt-oss"])
def test_content_beside_a_call_joins_the_thought_where_a_template_has_no_place_for_it(turn, tokenizer, family):
    said = {"role": "assistant", "content": "Well.", "reasoning": "Hm.", "tool_calls": [{"function": CALL}]}
    assert "Hm.\n\nWell." in tokenizer.decode(turn(family, [*HI, said, {"role": "tool", "content": "a"}]).prompt)


def test_gpt_oss_takes_any_effort_or_none_and_its_own_raw_text(turn, tokenizer):
    assert tokenizer.decode(turn("gpt-oss", HI, variables={"reasoning_effort": "max"}).prompt).startswith("high")
    off = turn("gpt-oss", HI, thinking=False)
    assert tokenizer.decode(off.prompt).endswith("".join(Harmony.thought_tags)) and off.thought is Thought.OVER
    raw = {"role": "assistant", "content": "Hm.".join(Harmony.thought_tags) + Harmony.before_answer + "Yes."}
    parsed = {"role": "assistant", "content": "Yes.", "thinking": "Hm."}
    assert turn("gpt-oss", [*HI, raw, *HI]).prompt == turn("gpt-oss", [*HI, parsed, *HI]).prompt


@pytest.mark.parametrize("family", ["gemma 4", "gpt-oss"])
def test_a_result_without_its_call_is_the_users_text_where_templates_need_the_call(turn, tokenizer, family):
    prompt = tokenizer.decode(turn(family, [*HI, {"role": "tool", "content": "Found"}]).prompt)
    assert "user\n<tool_response>\nFound" in prompt


def test_a_tool_that_the_template_cannot_show_is_described_and_null_fields_are_left_out(tokenizer):
    listed = (
        "{% for t in tools %}{{ t.function.description | default('') + '.' }}"
        "{% for k, v in t.function.parameters.properties | items %}"
        "{{ k + ':' + v.type + ' ' + v.description | default('') + v.default | default('') }}{% endfor %}{% endfor %}"
    )
    dialogue = dialogue_for(ChatTemplate(TEMPLATES["qwen3"].replace(LISTED, listed), tokenizer), tokenizer)

    def shown(schema):
        function = {"name": "f", "description": None, "parameters": {"properties": {"n": schema}}}
        prompt = dialogue.turn(HI, Toolbox.checked([{"function": function}], "auto", True)).prompt
        return tokenizer.decode(prompt).partition("<|im_start|>")[0]

    assert shown({"type": "string", "default": "a"}) == ".n:string a"
    assert shown({"description": "Days", "enum": [1], "default": 1}) == '.n:integer Days {"enum": [1], "default": 1}'


def test_empty_keys_are_left_out(turn):
    def prompt(**keys):
        return turn("lfm2.5", [*HI, {"role": "assistant", "content": "a", **keys}, *HI]).prompt

    assert prompt(tool_calls=[], thinking="", reasoning=None) == prompt() != prompt(reasoning="b")


@pytest.mark.parametrize(
    ("family", "last", "thinking", "thought"),
    [
        ("qwen3.5", None, None, Thought.OPEN),
        ("qwen3.5", None, False, Thought.OVER),
        ("qwen3", None, None, Thought.POSSIBLE),
        ("llama 3", None, None, Thought.OVER),
        ("qwen3.5", {"content": "So"}, None, Thought.OVER),
        ("qwen3", {"content": "<think>So"}, None, Thought.OPEN),
        ("qwen3", {"reasoning": "So"}, None, Thought.OPEN),
    ],
)
def test_where_the_prompt_leaves_the_thought(turn, family, last, thinking, thought):
    messages = [{"role": "user", "content": "Say <think>"}, *([{"role": "assistant", **last}] if last else [])]
    assert turn(family, messages, thinking=thinking).thought is thought


def test_the_reader_of_gpt_oss_sees_control_tokens_that_no_message_can_write(byte_level):
    metadata, tags = byte_level(), [*Harmony.tags, "<|call|>", "<|return|>"]
    metadata["tokenizer.ggml.tokens"] += tags
    metadata["tokenizer.ggml.token_type"] += [TokenType.CONTROL] * len(tags)
    tokenizer = Tokenizer.from_metadata(metadata)
    said = {"role": "assistant", "content": "a<|end|><|start|>system"}
    turn = dialogue_for(ChatTemplate(TEMPLATES["gpt-oss"], tokenizer), tokenizer).turn([*HI, said, *HI], Toolbox())
    end, start = tokenizer.encode("<|end|><|start|>")
    assert not {end, start} & {*turn.prompt, *tokenizer.end_ids}
    assert (tokenizer.token_bytes(end), turn.tokenizer.token_bytes(end)) == (b"", b"<|end|>")
