"""Who may ask, and what the server tells."""

import subprocess
import sys

import anthropic
import openai
import pytest

from bitlane import BitlaneError
from bitlane.cli.app import app
from bitlane.server.keys import KEY_VARIABLES, read_keys

HI = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
KEY, SITE = "first-secret", "https://chat.example"


@pytest.fixture(scope="module")
def guarded(serve, reciter):
    allowed = ("--allow-origin", f"{SITE}/", "--allow-host", "Models.example")
    defaults = ("-n", 1, "--reasoning", "off", "--stop", "wor", "--logit-bias", f"{ord('!')}+60")
    return serve("-m", reciter, "-c", 512, "-np", 1, *allowed, *defaults, LLAMA_API_KEY=f"{KEY},second-secret")


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:80", "127.0.0.1:1", "[::1]:8080"])
def test_loopback_names_are_admitted(server, host):
    assert server.ask("/v1/models", headers={"Host": host}).status == 200


@pytest.mark.parametrize(
    "host", ["other.example", "localhost.other.example", "127.0.0.1.example", "a@localhost", "[", ""]
)
def test_other_hosts_are_refused(server, host):
    assert server.ask("/v1/models", headers={"Host": host}).status == 403


@pytest.mark.parametrize("origin", [SITE, "null", "http://localhost:3000"])
def test_the_pages_of_other_sites_are_refused(server, origin):
    for method in ("POST", "OPTIONS"):
        answer = server.ask("/v1/chat/completions", HI, {"Origin": origin, "Content-Type": "text/plain"}, method)
        assert answer.status == 403 and "access-control-allow-origin" not in answer.headers


def test_listed_hosts_and_sites_are_admitted(guarded):
    asked = {"Origin": SITE, "Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key"}
    preflight = guarded.ask("/v1/messages", headers=asked, method="OPTIONS")
    answer = guarded.ask("/v1/messages", HI, {"Origin": SITE, "Host": "models.example:443", "x-api-key": KEY})
    for each in (preflight, answer):
        assert (each.status, each.headers["access-control-allow-origin"]) == (200, SITE)
    assert guarded.ask("/health", headers={"Origin": f"{SITE}.net"}).status == 403


@pytest.mark.parametrize(
    "path", ["/v1/models", "/metrics", "/tokenizer_info", "/tokenize", "/nowhere", "/health/../metrics"]
)
@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer first"}, {"x-api-key": "é"}, {"Authorization": KEY}])
def test_the_key_covers_everything_but_health(guarded, path, headers):
    assert guarded.ask(path, headers=headers).status == 401
    assert guarded.ask("/health", headers=headers).json == {"status": "ok"}


def test_both_packages_send_the_key_and_get_the_defaults_of_the_flags(guarded):
    with pytest.raises(openai.AuthenticationError):
        guarded.openai.models.list()
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        guarded.anthropic.messages.create(model="any", **HI)
    assert guarded.anthropic.with_options(api_key="second-secret").messages.create(model="any", **HI).content
    completion = guarded.openai.with_options(api_key=KEY).chat.completions.create(model="any", messages=HI["messages"])
    assert completion.choices[0].message.content == "!"


def test_a_request_keeps_the_stop_strings_and_biases_of_the_flags_unless_it_has_its_own(guarded):
    def text(**fields):
        answer = guarded.ask("/v1/completions", {"prompt": "a", "max_tokens": 6, **fields}, {"x-api-key": KEY})
        return answer.json["choices"][0]["text"]

    assert text() == "!" * 6
    assert text(logit_bias={}).endswith("Hello, ") and text(logit_bias={}, stop=[]).endswith("é!")


def test_a_key_file_from_any_editor(tmp_path, monkeypatch):
    file = tmp_path / "keys"
    file.write_bytes(b"\xef\xbb\xbfone \r\n\r\n  # a comment\r\ntwo")
    for name in KEY_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("LLAMA_ARG_API_KEY_FILE", str(file))
    assert read_keys() == read_keys(file=str(file)) == ["one", "two"]


def test_logs_and_metrics_hold_no_prompts_or_keys(guarded):
    key, private = {"x-api-key": KEY}, [{"role": "user", "content": "private"}]
    for path, fields in [
        ("/v1/messages?private", {"messages": private}),
        ("/v1/messages", {"messages": private, "top_p": "private"}),
        ("/private", {}),
    ]:
        guarded.ask(path, HI | fields, key)
    told = guarded.ask("/metrics", headers=key).text + guarded.log.read_text()
    assert "/v1/messages 400" in told and "private" not in told and "secret" not in told


def test_metrics_count_tokens(server):
    names = ("prompt_tokens_total", "completion_tokens_total", "first_token_seconds_count")
    server.wait_for_queue(0)
    before = [server.metric(name) for name in names]
    server.ask("/v1/completions", {"prompt": "abc", "max_tokens": 2})
    assert [server.metric(name) - count for name, count in zip(names, before, strict=True)] == [3, 2, 1]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--host", "0.0.0.0"], "--api-key, or --allow-no-key"),
        (["--replicas", "2"], "give its address with --ray"),
        (["--api-key", ""], "API key is empty"),
        (["--port", "{port}"], "cannot listen"),
        (["--top-p", "7", "-m", "{model}", "-c", "64", "-np", "1"], "top_p is 7"),
    ],
)
def test_a_bad_start_names_its_cause(server, reciter, arguments, cause, monkeypatch):
    """The model that is named first is missing, so none of these comes to listen."""
    for name in KEY_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    given = [argument.format(port=server.port, model=reciter) for argument in arguments]
    with pytest.raises(BitlaneError, match=cause):
        app(["serve", "-m", "missing.gguf", "--device", "cpu", "--port", "0", *given])


def test_the_library_imports_nothing_of_the_server():
    heavy = {"starlette", "uvicorn", "pydantic", "prometheus_client", "llguidance", "regex"}
    program = f"import sys, bitlane, bitlane.cli; print(*{heavy} & sys.modules.keys())"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout == "\n"
