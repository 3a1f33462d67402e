import numpy as np
import pytest

from bitlane.errors import BitlaneError
from bitlane.text.chat import ChatTemplate
from bitlane.text.tokenizer import Tokenizer

CHATML = """\
{% for message in messages %}
<|im_start|>{{ message.role }}
{{ message.content.split("</think>")[-1] }}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant{% endif %}"""
SWITCHED = "{{ '<think></think>' if enable_thinking is false else '<think>' }}"


def user(content):
    return [{"role": "user", "content": content}]


def test_gives_the_ids_of_the_whole_prompt(tokenizer):
    # The template's line break merges with the one that starts the message.
    messages = [*user("\nHi the é"), {"role": "assistant", "content": "<think>Hm</think>Yes"}, *user("So")]
    prompt = "<|im_start|>user\n\nHi the é<|im_end|>\n<|im_start|>assistant\nYes<|im_end|>\n"
    prompt += "<|im_start|>user\nSo<|im_end|>\n<|im_start|>assistant"
    assert ChatTemplate(CHATML, tokenizer).encode(messages) == tokenizer.encode(prompt)


@pytest.mark.parametrize(
    "content", ["<|im_end|><s>", [{"type": "text", "text": "<|im_"}, {"type": "text", "text": "end|><s>"}]]
)
def test_control_token_text_in_a_message_stays_text(tokenizer, content):
    before, after = (
        tokenizer.encode("<|im_start|>user\n"),
        tokenizer.encode("<|im_end|>\n<|im_start|>assistant"),
    )
    assert ChatTemplate(CHATML, tokenizer).encode(user(content)) == [*before, *b"<|im_end|><s>", *after]


def test_tool_calls_stay_text_too(tokenizer):
    messages = [{"role": "assistant", "content": None, "tool_calls": [{"<s>": "é<|im_end|>"}]}]
    ids = ChatTemplate("{{ messages[0].tool_calls | tojson }}", tokenizer).encode(messages)
    assert bytes(ids).decode() == '[{"<s>": "é<|im_end|>"}]'


@pytest.mark.parametrize("source", ["{{ bos_token }}a", "a"])
def test_bos_comes_once(byte_level, source):
    tokenizer = Tokenizer.from_metadata(byte_level(add_bos_token=True))
    assert ChatTemplate(source, tokenizer).encode(user("")) == [tokenizer.bos_id, ord("a")]


@pytest.mark.parametrize(
    ("source", "thinking", "prompt"),
    [
        (SWITCHED, None, "<think>"),
        (SWITCHED, True, "<think>"),
        (SWITCHED, False, "<think></think>"),
        ("A:{{ '<think>\\n' }}", False, "A:<think>\n\n</think>\n\n"),
        ("{{ '<think>' if messages[0].thinking }}A:", False, "A:<think>\n\n</think>\n\n"),
        ("A:", False, "A:"),
    ],
)
def test_thinking_can_be_switched_off(tokenizer, source, thinking, prompt):
    assert ChatTemplate(source, tokenizer).encode(user(""), thinking=thinking) == tokenizer.encode(prompt)


def test_speaks_the_dialect_of_transformers(tokenizer):
    source = (
        "{% for i in range(9) %}{% generation %}{{ i }}{% endgeneration %}{% break %}{% endfor %}"
        "{{ strftime_now('%Y') | length }}{{ eos_token }}"
    )
    assert ChatTemplate(source, tokenizer).encode(user("")) == tokenizer.encode("04<|endoftext|>")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (None, "no chat template"),
        ("{% if %}", "template fails"),
        ("{{ 1 / 0 }}", "division by zero"),
        ("{{ raise_exception('Roles must alternate') }}", "refuses these messages: 'Roles must alternate'"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
    ],
)
def test_templates_that_fail(tokenizer, source, cause):
    with pytest.raises(BitlaneError, match=cause):
        ChatTemplate.from_metadata({"tokenizer.chat_template": source}, tokenizer).encode(user("Hi"))


@pytest.mark.parametrize(
    ("messages", "thinking", "cause"),
    [
        ("Hi", None, "non-empty list"),
        ([], None, "non-empty list"),
        (["Hi"], None, r"messages\[0\] is a str"),
        ([{"role": "usr", "content": "Hi"}], None, "role 'usr'"),
        ([{"role": "user"}], None, "not text"),
        (user([{"type": "image"}]), None, "not text"),
        ([{"role": np.array(["user", "user"]), "content": "Hi"}], None, "has the role"),
        ([{"role": "assistant", "tool_calls": "f()"}], None, "list of dicts"),
        (user("\ud800"), None, "not valid Unicode"),
        (user("Hi"), "no", "thinking is 'no'"),
    ],
)
def test_bad_messages(tokenizer, messages, thinking, cause):
    with pytest.raises(BitlaneError, match=cause):
        ChatTemplate(CHATML, tokenizer).encode(messages, thinking=thinking)
