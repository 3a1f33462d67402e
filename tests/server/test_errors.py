"""Bad input is a 4xx in the protocol's own shape, before any stream opens."""

import codecs
import gzip
import json
import random

import openai
import pytest
from pydantic import ValidationError

from bitlane.server.app import POSTS
from bitlane.server.errors import ApiError

CHAT, COMPLETIONS, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
HI = [{"role": "user", "content": "Hi"}]
GOOD = {
    CHAT: {"messages": HI, "max_tokens": 2},
    COMPLETIONS: {"prompt": "Hi", "max_tokens": 2},
    RESPONSES: {"input": "Hi", "max_output_tokens": 2},
    MESSAGES: {"messages": HI, "max_tokens": 2},
    f"{MESSAGES}/count_tokens": {"messages": HI},
    "/tokenize": {"content": "Hi"},
    "/detokenize": {"tokens": [1]},
}


def parts(*content):
    return [{"role": "user", "content": list(content)}]


def schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}}


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


def message_of(answer, path, status=400):
    assert answer.status == status, answer.text
    if path.startswith(MESSAGES):
        assert answer.json["type"] == "error" and answer.json["error"].keys() == {"type", "message"}
    else:
        assert answer.json.keys() == {"error"} and answer.json["error"].keys() == {"message", "type", "param", "code"}
    return answer.json["error"]["message"]


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        (CHAT, {"messages": None}, "messages: Field required"),
        (CHAT, {"messages": []}, "non-empty"),
        (CHAT, {"messages": [{"role": "robot", "content": ""}]}, "robot"),
        (CHAT, {"messages": [{"role": "user", "content": "\ud83d"}]}, "Unicode"),
        (CHAT, {"messages": parts({"type": "image_url", "image_url": {"url": "data:,"}})}, "only text"),
        (CHAT, {"temperature": "hot"}, "temperature"),
        (CHAT, {"top_p": 2}, "top_p"),
        (CHAT, {"max_tokens": -5}, "max_tokens"),
        (CHAT, {"max_tokens": 1.5}, "max_tokens"),
        (CHAT, {"messages": HI * 2049}, "2049 tokens > 2048 maximum"),
        (CHAT, {"messages": HI * 2**16}, "limit of 65,536"),
        (CHAT, {"n": 129}, "n: "),
        (CHAT, {"stop": ["a"] * 65}, "stop"),
        (CHAT, {"logit_bias": {"99999": 1}}, "99999"),
        (CHAT, {"top_logprobs": 2}, "needs logprobs"),
        (CHAT, {"logprobs": True, "top_logprobs": 10**6}, "logprobs"),
        (CHAT, {"tools": [{"type": "function"}]}, "tools[0]"),
        (CHAT, {"tool_choice": "required"}, "no tools"),
        (CHAT, {"tool_choice": {"type": "function", "function": {"name": "f"}}}, "not in tools"),
        (CHAT, {"response_format": {"type": "xml"}}, "response_format"),
        (CHAT, schema({"type": "objekt"}), "objekt"),
        (CHAT, schema({"description": "a" * 2**20}), "limit of 1 MiB"),
        (CHAT, schema(nested(70)), "limit of 64"),
        (CHAT, {"reasoning_effort": "some"}, "reasoning_effort"),
        (CHAT, {"chat_template_kwargs": {"messages": []}}, "messages"),
        *((CHAT, {name: value}, f"{name} is not supported") for name, value in [
            ("functions", [{"name": "f"}]), ("modalities", ["audio"]), ("web_search_options", {}), ("verbosity", "low"),
            ("grammar", "root ::= 'a'"), ("mirostat", 2),
        ]),
        (COMPLETIONS, {"prompt": []}, "prompt"),
        (COMPLETIONS, {"prompt": [[1], [10**6]]}, "out of range"),
        (COMPLETIONS, {"prompt": ["a"] * 65, "n": 2}, "limit is 128"),
        (COMPLETIONS, {"echo": True, "logprobs": 21}, "is 20"),
        (COMPLETIONS, {"suffix": "end"}, "suffix"),
        (COMPLETIONS, {"best_of": 3}, "best_of"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"background": True}, "background"),
        (RESPONSES, {"reasoning": {"mode": "pro"}}, "mode"),
        (RESPONSES, {"input": []}, "input"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "1"}]}, "input.0"),
        (RESPONSES, {"input": parts({"type": "input_image", "image_url": "data:,"})}, "only text"),
        (RESPONSES, {"tool_choice": {"type": "web_search"}}, "tool_choice"),
        (MESSAGES, {"max_tokens": None}, "max_tokens: Field required"),
        (MESSAGES, {"messages": parts({"type": "image", "source": {}})}, "only text"),
        (MESSAGES, {"messages": parts({"type": "tool_result", "content": [{"type": "image"}]})}, "only text"),
        (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "Anthropic's own"),
        (MESSAGES, {"thinking": {"type": "deep"}}, "thinking.type"),
        (MESSAGES, {"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}, "context_management"),
        (f"{MESSAGES}/count_tokens", {"messages": 1}, "messages"),
        ("/tokenize", {"content": None}, "no text"),
        ("/detokenize", {"tokens": [-1]}, "token id"),
    ],
    ids=lambda value: str(value)[:40],
)  # fmt: skip
def test_a_bad_field_is_named(server, path, fields, cause):
    assert cause in message_of(server.ask(path, GOOD[path] | fields | {"stream": True}), path)


def test_samplers_that_are_off_are_let_through(server):
    assert server.ask(CHAT, GOOD[CHAT] | {"mirostat": 0, "grammar": "", "typical_p": 1.0, "top_k": -1}).status == 200


@pytest.mark.parametrize("path", [CHAT, MESSAGES])
@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b'{"a": NaN}', b'{"a": 1e999}', b'{"a": "\xff"}', b"[" * 10**5], ids=lambda b: str(b[:9])
)
def test_a_body_that_is_no_json_object(server, path, body):
    assert "the body" in message_of(server.ask(path, body), path)


def test_a_byte_order_mark_is_harmless(server):
    assert server.ask(CHAT, codecs.BOM_UTF8 + json.dumps(GOOD[CHAT]).encode()).status == 200


def test_a_whole_number_may_be_written_with_a_point(server):
    answer = server.ask(CHAT, GOOD[CHAT] | {"max_tokens": 2.0, "n": 2.0, "top_k": 40.0, "seed": 1.0})
    assert answer.json["usage"]["completion_tokens"] == 4


def test_a_compressed_body_is_named_as_such(server):
    answer = server.ask(CHAT, gzip.compress(json.dumps(GOOD[CHAT]).encode()), {"Content-Encoding": "gzip"})
    assert "gzip" in message_of(answer, CHAT, 415)


@pytest.mark.parametrize("path", POSTS)
def test_only_the_first_bad_item_of_a_field_is_reported(path):
    """Millions of them fit in a body."""
    for name in POSTS[path].model_fields:
        for junk in ([None] * 9, dict.fromkeys("abcdefghi")):
            try:
                POSTS[path].model_validate({name: junk})
            except ValidationError as error:
                assert sum(each["loc"][:1] == (name,) for each in error.errors()) <= 2, name
            except ApiError as error:
                assert error.param == name


def test_a_vast_body_is_refused_declared_or_chunked(server):
    with server.begin(CHAT, {}, length=2**24 + 1) as client:
        assert client.recv(12) == b"HTTP/1.1 413"
    answer = server.ask(MESSAGES, iter([b" " * 2**20] * 17))
    assert "16 MiB" in message_of(answer, MESSAGES, 413) and answer.json["error"]["type"] == "request_too_large"


@pytest.mark.parametrize("size", [2049, 2**23])
def test_a_prompt_past_the_context(server, size):
    with pytest.raises(openai.BadRequestError) as raised:
        server.openai.completions.create(model="any", prompt="a" * size, stream=True)
    assert raised.value.code == "context_length_exceeded"


def test_a_reference_is_never_fetched(server):
    asked = 'requests_total{path="/tokenizer_info",status="200"}'
    before = server.metric(asked)
    answer = server.ask(CHAT, GOOD[CHAT] | schema({"$ref": f"{server.url}/tokenizer_info"}))
    assert "does not fetch" in message_of(answer, CHAT) and server.metric(asked) == before


def test_wrong_paths_and_methods(server):
    assert "/v1/embeddings" in message_of(server.ask("/v1/embeddings", {}), CHAT, 404)
    assert "GET" in message_of(server.ask(MESSAGES), MESSAGES, 405)


def test_no_damaged_request_is_a_server_error(server, weather):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    blocks = [{"type": "thinking", "thinking": "a"}, {"type": "tool_use", "id": "1", "name": "weather", "input": {}}]
    items = [
        {"type": "reasoning", "summary": []},
        {"type": "function_call", "name": "a", "call_id": "1", "arguments": "{}"},
    ]
    rich = {
        CHAT: {
            "messages": [*HI, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "a"}],
            "tools": [{"type": "function", "function": weather | {"strict": True}}],
            "tool_choice": {"type": "function", "function": {"name": "weather"}},
            "chat_template_kwargs": {"enable_thinking": False},
        },
        COMPLETIONS: {"prompt": [[1, 2]], "echo": True, "logprobs": 1, "seed": 1, "stop": ["a"], "top_k": 1, "min_p": 0}
        | {"logit_bias": {"1": 1}, "repeat_penalty": 1, **schema(weather["parameters"])},
        RESPONSES: {
            "input": [*parts({"type": "input_text", "text": "a"}), *items],
            "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "function", **weather}]}],
            "tool_choice": {
                "type": "allowed_tools",
                "mode": "required",
                "tools": [{"type": "function", "name": "n__weather"}],
            },
        },
        MESSAGES: {
            "system": [{"type": "text", "text": "a"}],
            "messages": [
                *HI,
                {"role": "assistant", "content": blocks},
                *parts({"type": "tool_result", "content": "a"}),
            ],
            "tools": [{"name": "weather", "input_schema": weather["parameters"]}],
            "tool_choice": {"type": "any"},
            "thinking": {"type": "enabled", "budget_tokens": 0},
        },
    }
    generator, junk = (
        random.Random(0),
        [None, True, -1, 0.5, 10**30, 1e300, "", "x", "\ud800", [], [[]], [None], {}, {"type": {}}],
    )

    def damaged(value):
        if not isinstance(value, dict | list) or not value or generator.random() < 0.15:
            return generator.choice(junk)
        copy, key = value.copy(), generator.choice(list(value) if isinstance(value, dict) else range(len(value)))
        copy[key] = damaged(copy[key])
        return copy

    for path, fields in rich.items():
        assert server.ask(path, GOOD[path] | fields).status == 200
        for _ in range(100):
            if isinstance(body := damaged(fields), dict):
                assert server.ask(path, GOOD[path] | body).status in (200, 400), body
