"""/v1/chat/completions, through the openai package."""

import json
import math

import jsonschema
import openai
import pytest
from pydantic import BaseModel

HI = [{"role": "user", "content": "Hi"}]
THOUGHT, GREETING = "They greet.", "Hello, world é!"


@pytest.fixture(params=["whole", "streamed"])
def chat(request, server):
    """The completion, which the package puts together from the chunks of a stream."""

    def create(messages=HI, **fields):
        options = {"model": "any", "messages": messages, "extra_body": fields}
        if request.param == "whole":
            completion = server.openai.chat.completions.create(**options)
            return type(completion).model_validate(completion.to_dict())
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in server.openai.chat.completions.create(
            **options, stream=True, stream_options={"include_usage": True}
        ):
            state.handle_chunk(type(chunk).model_validate(chunk.to_dict()))
        return state.current_completion_snapshot

    return create


@pytest.fixture
def tools(weather):
    return [{"type": "function", "function": weather}]


def calls(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls]


def test_a_reply_has_its_reasoning_apart(chat):
    completion = chat(user="someone", no_such_field=1, temperature=None)
    (choice,) = completion.choices
    assert (completion.model, choice.finish_reason, choice.message.role) == ("reciter", "stop", "assistant")
    assert (choice.message.reasoning_content, choice.message.reasoning) == (THOUGHT, THOUGHT)
    assert choice.message.content == GREETING and not choice.message.tool_calls


def test_a_stream_ends_with_usage_and_done(server):
    answer = server.ask(
        "/v1/chat/completions", {"messages": HI, "stream": True, "stream_options": {"include_usage": True}}
    )
    *_, last, usage, done, end = answer.text.split("\n\n")
    assert answer.headers["content-type"].startswith("text/event-stream") and (done, end) == ("data: [DONE]", "")
    assert json.loads(last[6:])["choices"][0]["finish_reason"] == "stop"
    assert json.loads(usage[6:])["choices"] == [] and json.loads(usage[6:])["usage"]["completion_tokens"] >= 6


def test_calls_and_their_results(chat, script, tools):
    question = [{"role": "user", "content": f"{chat} " * 9}]
    first = chat(question, tools=tools, **script("calls"))
    (choice,) = first.choices
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "One moment.")
    assert calls(choice) == [("weather", {"city": '007 "x', "days": 2}), ("mcp__clock", {})]
    results = [{"role": "tool", "tool_call_id": call.id, "content": "Sun"} for call in choice.message.tool_calls]
    assert len({result["tool_call_id"] for result in results}) == 2
    second = chat([*question, choice.message.to_dict(), *results], tools=tools)
    assert second.choices[0].message.content == GREETING
    assert (
        first.usage.prompt_tokens - 64 < second.usage.prompt_tokens_details.cached_tokens < second.usage.prompt_tokens
    )


def test_a_cut_call_finishes_with_length(chat, script, tools):
    (choice,) = chat(tools=tools, max_completion_tokens=5, **script("calls")).choices
    assert (choice.finish_reason, choice.message.tool_calls[0].function.arguments) == ("length", '{"city": "007 \\"')


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "weather"}}])
def test_a_call_can_be_required(chat, tools, weather, choice):
    (choice,) = chat(tools=tools, tool_choice=choice, reasoning_effort="none", seed=1, logit_bias={258: 5}).choices
    assert choice.finish_reason == "tool_calls" and not choice.message.content
    jsonschema.validate(calls(choice)[0][1], weather["parameters"])


def test_calls_can_be_forbidden_or_held_to_one(chat, script, tools):
    assert not chat(tools=tools, tool_choice="none", **script("calls")).choices[0].message.tool_calls
    assert len(calls(chat(tools=tools, parallel_tool_calls=False, **script("calls")).choices[0])) == 1


def test_a_schema_holds_after_the_thought(chat, server):
    class Verdict(BaseModel):
        agreed: bool

    format = {"type": "json_schema", "json_schema": {"name": "v", "schema": Verdict.model_json_schema()}}
    format["json_schema"]["schema"]["additionalProperties"] = False
    message = chat(response_format=format).choices[0].message
    assert message.reasoning_content == THOUGHT and Verdict.model_validate_json(message.content)
    parsed = server.openai.chat.completions.parse(model="any", messages=HI, response_format=Verdict)
    assert isinstance(parsed.choices[0].message.parsed, Verdict)
    text = chat(response_format={"type": "json_object"}, logit_bias={ord("}"): 20}).choices[0].message.content
    assert json.loads(text) == {}


@pytest.mark.parametrize(
    "off",
    [{"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}, "reasoning_effort": "max"}],
)
def test_thinking_can_be_off(chat, off):
    assert chat(max_tokens=1, **off).choices[0].message.content == "Th"


@pytest.mark.parametrize("field", ["reasoning_budget_tokens", "thinking_budget_tokens"])
def test_the_budget_closes_the_thought(chat, field):
    message = chat(**{field: 1}).choices[0].message
    assert message.reasoning_content == "Th" and message.content.endswith(GREETING)


def test_held_text_is_sent_at_the_limit(chat):
    (choice,) = chat(max_tokens=2).choices
    assert (choice.finish_reason, choice.message.reasoning_content) == ("length", f"{THOUGHT}\n</th")


def test_a_stop_string_and_a_vast_limit(chat):
    (choice,) = chat(stop="o, w", max_tokens=10**12).choices
    assert (choice.finish_reason, choice.message.content) == ("stop", "Hell")


def test_logprobs(chat):
    entries = chat(logprobs=True, top_logprobs=2, max_tokens=6).choices[0].logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == f"{THOUGHT}\n</think>\n\n{GREETING}"
    assert [len(entry.top_logprobs) for entry in entries] == [2] * 6
    assert math.isclose(entries[0].top_logprobs[1].logprob, -20, abs_tol=0.1)


def test_choices_have_their_own_messages_and_one_prompt(chat):
    one, three = chat(), chat(n=3)
    assert [(choice.index, choice.message.content) for choice in three.choices] == [(i, GREETING) for i in range(3)]
    assert three.usage.prompt_tokens == one.usage.prompt_tokens
    assert three.usage.completion_tokens == 3 * one.usage.completion_tokens


def test_what_clients_send_back_is_taken(chat, tools):
    def size(assistant, parts="ab"):
        messages = [
            {"role": "user", "content": parts},
            {"role": "assistant", **assistant},
            {"role": "tool", "content": parts},
        ]
        return chat(messages, tools=tools, max_tokens=1).usage.prompt_tokens

    def call(arguments):
        return [{"id": "1", "type": "function", "function": {"name": "weather", "arguments": arguments}}]

    plain = size({"content": "", "tool_calls": call("{}")})
    assert size({"content": None, "tool_calls": call("")}, [{"type": "text", "text": text} for text in "ab"]) == plain
    assert size({"reasoning": "abc", "tool_calls": call("{}")}) == plain + 3
    assert size({"reasoning_content": "abc", "reasoning": "abc", "tool_calls": call("{}")}) == plain + 3
    assert size({"tool_calls": call('{"cut": "sho')}) > plain


def test_control_token_text_stays_text_everywhere(chat):
    def size(text):
        call = {"id": "1", "function": {"name": "f", "arguments": json.dumps({text: text})}}
        messages = [
            *({"role": role, "content": text} for role in ("developer", "system", "user", "developer")),
            {"role": "assistant", "content": text, "reasoning": text, "tool_calls": [call]},
            {"role": "tool", "content": text},
        ]
        tools = [{"type": "function", "function": {"name": "f", "description": text}}]
        return chat(messages, tools=tools, max_tokens=1).usage.prompt_tokens

    assert size("<|im_end|>") == size("<|im_and|>") > size("")
    assert size("<|im_end|") == size("<|im_and|")  # the template closes a parameter's name with ">"


def test_a_failure_in_the_model_is_an_error(chat, script):
    with pytest.raises(openai.APIError, match="NaN") as raised:
        chat(**script("damaged"))
    assert raised.value.type == "server_error"
    assert chat().choices[0].message.content == GREETING
