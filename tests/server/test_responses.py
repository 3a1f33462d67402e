"""/v1/responses, through the openai package."""

import json

import jsonschema
import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

THOUGHT, GREETING = "They greet.", "Hello, world é!"
EVENT = TypeAdapter(ResponseStreamEvent)
PATCH = {
    "type": "custom",
    "name": "apply_patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.*/"},
}


@pytest.fixture(params=["whole", "streamed"])
def create(request, server):
    def create(input="Hi", **fields):
        options = {"model": "any", "input": input, "extra_body": fields}
        if request.param == "whole":
            return Response.model_validate(server.openai.responses.create(**options).to_dict())
        events = [
            EVENT.validate_python(event.to_dict()) for event in server.openai.responses.create(**options, stream=True)
        ]
        assert (events[0].type, events[0].response.output) == ("response.created", [])
        assert [event.sequence_number for event in events] == list(range(len(events)))
        texts = {}
        for event in events:
            if event.type == "response.output_item.added":
                texts[event.output_index, event.item.id] = ""
            elif event.type.endswith(".delta"):
                texts[event.output_index, event.item_id] += event.delta
        response = events[-1].response
        assert events[-1].type == f"response.{response.status}"
        if response.status != "failed":
            assert texts == {(index, item.id): text_of(item) for index, item in enumerate(response.output)}
            assert [event.item for event in events if event.type == "response.output_item.done"] == response.output
        return response

    return create


def text_of(item):
    return (
        item.content[0].text if hasattr(item, "content") else item.input if hasattr(item, "input") else item.arguments
    )


@pytest.fixture
def tools(weather):
    clock = {"type": "function", "name": "clock", "parameters": None, "strict": False}
    namespace = {"type": "namespace", "name": "mcp__", "description": "Time", "tools": [clock]}
    return [{"type": "function", **weather, "strict": False}, {"type": "web_search"}, namespace, PATCH]


def test_a_reply_has_reasoning_and_a_message(create):
    response = create(instructions="Be kind.", store=False, include=["reasoning.encrypted_content"])
    assert [(item.type, text_of(item)) for item in response.output] == [("reasoning", THOUGHT), ("message", GREETING)]
    assert (response.status, response.output_text) == ("completed", GREETING)
    assert response.usage.total_tokens == response.usage.input_tokens + response.usage.output_tokens


def test_the_stream_helper_of_the_package(server, script, tools):
    with server.openai.responses.stream(
        model="any", input="Hi", extra_body={"tools": tools, **script("calls")}
    ) as stream:
        snapshots = [event.snapshot for event in stream if event.type == "response.output_text.delta"]
        assert snapshots[-1] == stream.get_final_response().output_text == "One moment."


def test_calls_and_their_results(create, server, script, tools):
    question = [{"role": "user", "content": [{"type": "input_text", "text": f"{create} " * 9}]}]
    first = create(question, tools=tools, **script("calls"))
    _, _, *calls = first.output
    assert [(call.namespace, call.name, json.loads(call.arguments)) for call in calls] == [
        (None, "weather", {"city": '007 "x', "days": 2}),
        ("mcp__", "clock", {}),
    ]
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "Sun"} for call in calls]
    second = create([*question, *(item.to_dict() for item in first.output), *results], tools=tools)
    assert second.output_text == GREETING
    assert first.usage.input_tokens - 64 < second.usage.input_tokens_details.cached_tokens < second.usage.input_tokens
    recited = server.ask("/v1/completions", {"prompt": "a", **script("calls")}).json["choices"][0]["text"]
    turns = len(recited) + 2 * (2 + len("tool\nSun\n")) + 2 + len("\nassistant\n<think>\n")
    assert second.usage.input_tokens == first.usage.input_tokens + turns  # the reply is rendered as it was written


def test_a_custom_tool_takes_raw_text(create, script, tools):
    (call,) = create(tools=tools, **script("patch")).output
    assert (call.type, call.name, call.input) == ("custom_tool_call", "apply_patch", "-a\n+b\n")
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Done"}
    assert create([{"role": "user", "content": "Hi"}, call.to_dict(), result], tools=tools).output_text == GREETING


def test_a_named_call_and_a_schema(create, tools, weather):
    (call,) = create(
        tools=tools, tool_choice={"type": "function", "name": "weather"}, reasoning={"effort": "none"}
    ).output
    jsonschema.validate(json.loads(call.arguments), weather["parameters"])
    format = {"type": "json_schema", "name": "w", "schema": weather["parameters"]}
    jsonschema.validate(json.loads(create(text={"format": format}).output_text), weather["parameters"])


def test_the_effort_reaches_the_template(create):
    assert create(reasoning={"effort": "minimal"}).usage.input_tokens == create().usage.input_tokens + len("minimal")


def test_a_namespaces_description_reaches_the_model(create, tools):
    longer = tools[2] | {"description": "Time zones"}
    assert create(tools=[longer]).usage.input_tokens == create(tools=[tools[2]]).usage.input_tokens + len(" zones")


def test_a_cut_reply_is_incomplete(create):
    response = create(max_output_tokens=4)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.output[-1].status, response.output_text) == ("incomplete", "Hello, wor")


def test_a_failure_in_the_model(server, script):
    options = {"model": "any", "input": "Hi", "extra_body": script("damaged")}
    *_, last = server.openai.responses.create(**options, stream=True)
    assert last.type == "response.failed" and "NaN" in last.response.error.message
    with pytest.raises(openai.InternalServerError, match="NaN"):
        server.openai.responses.create(**options)
