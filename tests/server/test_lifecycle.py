"""Clients that leave, stall or crowd, and a server that stops."""

import signal
import socket

import anthropic
import openai
import pytest

COMPLETIONS, CANCELLED = "/v1/completions", 'replies_total{finish_reason="cancelled"}'
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def narrow(serve, reciter):
    return serve("-m", reciter, "-c", 2**17, "-np", 1, "--max-queue", 3, "--timeout", 1)


@pytest.fixture
def endless(script):
    return {"prompt": "a", **script("endless")}


def read_all(client):
    return b"".join(iter(lambda: client.recv(2**20), b""))


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels_a_running_a_waiting_and_a_reading_request(narrow, endless, stream):
    before = narrow.metric(CANCELLED)
    with narrow.begin(COMPLETIONS, endless | {"stream": stream, "n": 2}):
        narrow.wait_for_queue(2)
        narrow.begin(COMPLETIONS, {"prompt": "a" * 130_000, "stream": stream}).close()
        narrow.wait_for(lambda: narrow.metric(CANCELLED) == before + 1)
    narrow.wait_for(lambda: narrow.metric(CANCELLED) == before + 3)
    with narrow.begin(COMPLETIONS, {"prompt": "a" * 130_000, "stream": stream}):
        narrow.wait_for_queue(1)
    narrow.wait_for(lambda: narrow.metric(CANCELLED) == before + 4)
    assert narrow.ask(COMPLETIONS, {"prompt": "a"}).json["choices"][0]["finish_reason"] == "stop"
    assert "Traceback" not in narrow.log.read_text()


def test_a_full_queue_says_when_to_retry(narrow, endless):
    with narrow.begin(COMPLETIONS, endless | {"n": 3}):
        narrow.wait_for_queue(3)
        with pytest.raises(openai.RateLimitError) as raised:
            narrow.openai.chat.completions.create(model="any", messages=HI, stream=True)
        assert raised.value.response.headers["retry-after"] == "1"
        with pytest.raises(anthropic.RateLimitError, match="rate_limit_error"):
            narrow.anthropic.messages.create(model="any", messages=HI, max_tokens=1)
        assert narrow.ask("/health").status == 200
    narrow.wait_for_queue(0)
    assert narrow.ask(COMPLETIONS, {"prompt": "a", "n": 4}).status == 400  # it could never fit


def test_stalled_clients_hold_nobody_up_and_are_dropped(narrow, endless):
    before = narrow.metric(CANCELLED)
    with narrow.begin(COMPLETIONS, endless | {"stream": True, "logprobs": 9}):
        with narrow.begin(COMPLETIONS, {}, length=100) as unfinished:
            assert narrow.ask(COMPLETIONS, {"prompt": "a"}).status == 200
            assert unfinished.recv(12) == b"HTTP/1.1 408"
        narrow.wait_for_queue(0)
        assert narrow.metric(CANCELLED) == before + 1


def test_a_stream_is_pinged_and_a_stalled_one_does_not_hold_up_sigterm(serve, reciter, script):
    program = "import bitlane.cli, bitlane.server.exchange as e; e.PING_SECONDS = 0.002; bitlane.cli.main()"
    sizes = ("-c", 2**17, "-np", 1, "--shutdown-timeout", 0, "--timeout", 600)
    server = serve("-m", reciter, *sizes, program=("-c", program))
    asked = {"model": "any", "messages": HI, "max_tokens": 10**6, "extra_body": script("endless")}
    for create in (server.anthropic.messages.create, server.openai.chat.completions.create):
        with create(**asked, stream=True) as stream:
            assert ": ping" in stream.response.iter_lines()
        with create(**asked | {"max_tokens": 50}, stream=True) as stream:  # the packages pass over them
            assert "on and" in str(list(stream))

    echoed = {"stream": True, "input": "a", "metadata": {"note": "a" * 2**23}}  # more than sockets hold
    with server.begin("/v1/responses", script("endless") | echoed) as stalled:
        server.wait_for(lambda: b"response.created" in stalled.recv(2**16, socket.MSG_PEEK))
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0


FAILING = """
import os, bitlane.cli, bitlane.engine
chosen = bitlane.engine.Runner.chosen
def fail_if_told(runner):
    if os.path.exists(os.environ["FAULT"]):
        raise bitlane.BitlaneError("the device was lost")
    return chosen(runner)
bitlane.engine.Runner.chosen = fail_if_told
bitlane.cli.main()
"""


def test_a_failed_device_shows_in_health_and_sigterm_lets_replies_finish(serve, reciter, endless, tmp_path):
    fault = tmp_path / "fault"
    sizes = ("-c", 2**17, "-np", 2, "--shutdown-timeout", 2)
    server = serve("-m", reciter, *sizes, program=("-c", FAILING), FAULT=str(fault))
    fault.touch()
    with pytest.raises(openai.InternalServerError, match="device was lost"):
        server.openai.chat.completions.create(model="any", messages=HI)
    assert server.ask("/health").status == 503
    fault.unlink()
    assert [server.ask(COMPLETIONS, {"prompt": "a"}).status, server.ask("/health").status] == [200, 200]

    short = endless | {"max_tokens": 100, "stream": True}
    with server.begin(COMPLETIONS, endless) as long:
        server.wait_for_queue(1)
        with server.begin(COMPLETIONS, short) as brief:
            assert brief.recv(12) == b"HTTP/1.1 200"
            server.process.send_signal(signal.SIGTERM)
            assert b"[DONE]" in read_all(brief)
        assert read_all(long).startswith(b"HTTP/1.1 503")
    assert server.process.wait(30) == 0 and "Traceback" not in server.log.read_text()
