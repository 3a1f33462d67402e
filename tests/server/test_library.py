"""Tools, schemas and messages, without HTTP."""

import asyncio
import json
import math

import pytest
from pydantic import BaseModel

import bitlane as bl

HI = [{"role": "user", "content": "Hi"}]


class Verdict(BaseModel, extra="forbid"):
    agreed: bool


@pytest.fixture(scope="module")
def model(reciter):
    with bl.load(reciter, device="cpu", threads=1, context=1024, parallel=2) as model:
        yield model


def test_a_message_goes_back_into_the_conversation(model, script, weather):
    tools = [{"type": "function", "function": weather}]
    reply = model.chat(HI, tools=tools, **script("calls"))
    assert next(reply) == "Look" and reply.finish_reason == "tool_calls" and reply.message == reply.message
    assert (reply.message["reasoning_content"], reply.message["content"]) == ("Look it up.", "One moment.")
    assert json.loads(reply.message["tool_calls"][0]["function"]["arguments"]) == {"city": '007 "x', "days": 2}
    again = model.tokenize_chat([*HI, reply.message, {"role": "tool", "content": "Sun"}], tools=tools)
    assert model.detokenize(again).startswith(model.detokenize(reply.prompt_ids + reply.token_ids))


def test_a_schema_holds_in_every_call(model):
    options = {"schema": Verdict, "max_tokens": 50}
    for reply in (model.generate("Hi", **options), *model.generate_many(["a", "b"], **options)):
        assert Verdict.model_validate_json(reply.text) and reply.message["content"] == reply.text
    for reply in model.chat_many([HI] * 3, **options):
        assert Verdict.model_validate_json(reply.message["content"]) and reply.finish_reason == "stop"


def test_a_closed_reply_has_the_message_so_far(model):
    reply = model.chat(HI)
    next(reply)
    reply.close()
    assert reply.message == {"role": "assistant", "content": "", "reasoning_content": "Th"}


@pytest.mark.parametrize(("seconds", "counts"), [(0, range(1, 102)), (600, (1, 2)), (math.inf, (1,))])
def test_updates_join_to_the_reply_and_its_end_does_not_wait(model, script, seconds, counts):
    async def read(reply):
        return [update async for update in reply.updates(seconds)]

    updates = asyncio.run(read(reply := model.generate("a", max_tokens=100, logprobs=0, **script("endless"))))
    assert "".join(update.text for update in updates) == reply.text and len(updates) in counts
    assert [record for update in updates for record in update.logprobs] == reply.logprobs


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": {}}, "give a list"),
        ({"tool_choice": "some"}, "tool_choice"),
        ({"schema": "{}"}, "as a dict"),
        ({"thinking_budget": -1}, "thinking_budget"),
        ({"tool": []}, "no option 'tool'"),
    ],
)
def test_a_bad_option_is_refused_at_the_call(model, options, cause):
    with pytest.raises(bl.BitlaneError, match=cause):
        model.chat(HI, **options)
