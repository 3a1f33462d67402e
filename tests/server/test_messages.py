"""/v1/messages, through the anthropic package."""

import json
import re

import anthropic
import jsonschema
import pytest

HI = [{"role": "user", "content": "Hi"}]
THOUGHT, GREETING = "They greet.", "Hello, world é!"


@pytest.fixture(params=["whole", "streamed"])
def create(request, server):
    def create(messages=HI, max_tokens=500, **fields):
        options = {"model": "any", "messages": messages, "max_tokens": max_tokens, "extra_body": fields}
        if request.param == "whole":
            return anthropic.types.Message.model_validate(server.anthropic.messages.create(**options).to_dict())
        with server.anthropic.messages.stream(**options) as stream:
            return stream.get_final_message()

    return create


@pytest.fixture
def tools(weather):
    return [{"name": "weather", "input_schema": weather["parameters"], "cache_control": {"type": "ephemeral"}}]


def prompt_size(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def test_a_reply_has_a_signed_thought_and_text(create):
    message = create(temperature=0, thinking={"type": "adaptive"}, output_config={"effort": "max"})
    thought, text = message.content
    assert (thought.thinking, text.text, message.stop_reason, message.model) == (
        THOUGHT,
        GREETING,
        "end_turn",
        "reciter",
    )
    assert thought.signature and message.usage.output_tokens >= 6


def test_an_omitted_thought_comes_back_in_its_signature(create, script, tools):
    def turn(display):
        options = {"tools": tools, "thinking": {"type": "adaptive", "display": display}}
        blocks = create(**options, **script("calls")).content
        results = [{"type": "tool_result", "tool_use_id": use.id} for use in blocks[2:]]
        history = [*HI, {"role": "assistant", "content": blocks}, {"role": "user", "content": results}]
        return blocks[0].thinking, prompt_size(create(history, **options))

    (shown, size), omitted = turn("summarized"), turn("omitted")
    assert shown == "Look it up." and omitted == ("", size)


def test_a_tools_examples_reach_the_model_and_claude_codes_edits_are_taken(create, tools):
    edits = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
    with_examples = [tools[0] | {"input_examples": [{"city": "a" * 200}]}]
    assert prompt_size(create(tools=with_examples)) > prompt_size(create(tools=tools, context_management=edits)) + 200


def test_the_order_of_events(server, script, tools):
    text = server.ask(
        "/v1/messages", {"messages": HI, "max_tokens": 99, "stream": True, "tools": tools, **script("calls")}
    ).text
    events = re.findall(r"event: (.*)\ndata: (.*)\n\n", text)
    assert len(events) == text.count("data: ") and all(name == json.loads(data)["type"] for name, data in events)
    block = "content_block_start (content_block_delta )+content_block_stop "
    assert re.fullmatch(f"message_start ({block}){{4}}message_delta message_stop", " ".join(name for name, _ in events))


def test_calls_and_their_results(create, server, script, tools):
    question = [{"role": "user", "content": [{"type": "text", "text": f"{create} " * 9}]}]
    first = create(question, tools=tools, **script("calls"))
    _, text, *uses = first.content
    assert (first.stop_reason, text.text) == ("tool_use", "One moment.")
    assert [(use.name, use.input) for use in uses] == [("weather", {"city": '007 "x', "days": 2}), ("mcp__clock", {})]
    results = [
        {"type": "tool_result", "tool_use_id": use.id, "content": [{"type": "text", "text": "Sun"}]} for use in uses
    ]
    history = [*question, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    second = create(history, tools=tools)
    assert second.content[1].text == GREETING and second.usage.cache_read_input_tokens > prompt_size(first) - 64
    counted = server.anthropic.messages.count_tokens(model="any", messages=history, tools=tools)
    assert counted.input_tokens == prompt_size(second)


def test_a_cut_call(create, script, tools):
    message = create(tools=tools, max_tokens=5, **script("calls"))
    assert message.stop_reason == "max_tokens" and isinstance(message.content[-1].input, dict)


@pytest.mark.parametrize(
    "choice", [{"type": "any", "disable_parallel_tool_use": True}, {"type": "tool", "name": "weather"}]
)
def test_a_call_can_be_required(create, tools, weather, choice):
    message = create(tools=tools, tool_choice=choice, thinking={"type": "disabled"}, seed=2)
    (use,) = message.content
    assert message.stop_reason == "tool_use"
    jsonschema.validate(use.input, weather["parameters"])


def test_a_schema_and_a_budget(create, weather):
    format = {"type": "json_schema", "schema": weather["parameters"]}
    thought, text = create(output_config={"format": format}, thinking={"type": "enabled", "budget_tokens": 1}).content
    assert thought.thinking == "Th"
    jsonschema.validate(json.loads(text.text), weather["parameters"])


def test_a_stop_sequence_is_named(create):
    message = create(stop_sequences=["never", "world"])
    assert (message.stop_reason, message.stop_sequence, message.content[1].text) == (
        "stop_sequence",
        "world",
        "Hello, ",
    )


def test_a_last_assistant_message_is_continued(create):
    (text,) = create([*HI, {"role": "assistant", "content": "Well:"}], max_tokens=1).content
    assert text.text == "Th"


def test_the_billing_header_and_a_later_system_message_do_not_spoil_the_cache(create):
    def ask(number, *more):
        system = [
            {"type": "text", "text": text} for text in (f"x-anthropic-billing-header: cch={number};", "Be brief. " * 30)
        ]
        return create([{"role": "user", "content": f"{create} " * 9}, *more], system=system)

    first = ask(1)
    assert prompt_size(ask(22)) == prompt_size(first)
    later = ask(3, {"role": "assistant", "content": "Yes"}, {"role": "system", "content": "Now be long."}, *HI)
    assert later.usage.cache_read_input_tokens > prompt_size(first) - 80


def test_errors(create, script):
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 2048 maximum") as raised:
        create([{"role": "user", "content": "a " * 1100}])
    assert raised.value.body["error"]["type"] == "invalid_request_error"
    with pytest.raises(anthropic.APIStatusError, match="NaN") as raised:
        create(**script("damaged"))
    assert raised.value.body["error"]["type"] == "api_error"


def test_the_list_of_models(server):
    assert [
        anthropic.types.ModelInfo.model_validate(model.to_dict()).id for model in server.anthropic.models.list()
    ] == ["reciter"]
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        server.anthropic.models.retrieve("other")
