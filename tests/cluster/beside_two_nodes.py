"""test_cluster.py runs these, in order, inside the network of benchmarks/ray_cluster.py."""

import os
import random
import re
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.request import Request, urlopen

import gguf
import openai
import psutil
import pytest
from gguf.scripts.gguf_new_metadata import MetadataDetails, copy_with_new_metadata

ADDRESS = os.environ["BITLANE_TEST_RAY"]
KEY, PLAIN, CLUSTER = "secret", 8001, 8002
TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant: "
ENDLESS = {"prompt": "a", "max_tokens": 10**6, "stream": True, "extra_body": {"ignore_eos": True}}


def client(port, key=KEY):
    return openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=key, max_retries=0, timeout=120)


def metric(name):
    """Its value on each replica."""
    with urlopen(Request(f"http://127.0.0.1:{CLUSTER}/metrics", headers={"x-api-key": KEY})) as answer:
        return [float(value) for value in re.findall(rf"^bitlane_{name}.* (\S+)$", answer.read().decode(), re.M)]


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def replicas():
    return [process for process in psutil.process_iter(["cmdline"]) if "bitlane:Replica" in str(process.info)]


@pytest.fixture(scope="module")
def model(data, tmp_path_factory):
    """Its every token depends on all before it."""
    path, reader = tmp_path_factory.mktemp("models") / "chat.gguf", gguf.GGUFReader(data / "qwen35.gguf")
    template = MetadataDetails(gguf.GGUFValueType.STRING, TEMPLATE)
    copy_with_new_metadata(reader, gguf.GGUFWriter(path, "qwen35"), {"tokenizer.chat_template": template}, [])
    return path


@pytest.fixture(scope="module")
def servers(model):
    serve = [sys.executable, "-m", "bitlane", "serve", "-m", model.name, "--api-key", KEY]
    (model.parent / "chat.jinja").write_text(TEMPLATE)
    serve += ["--chat-template-file", "chat.jinja"]  # replicas start in another folder
    serve += ["--device", "cpu", "-t", 1, "-c", 2**15, "-np", 8, "-ub", 64, "--shutdown-timeout", 1]
    ways = [["--port", PLAIN], ["--port", CLUSTER, "--ray", ADDRESS, "--replicas", 2]]
    processes = [
        subprocess.Popen([*map(str, serve + way)], cwd=model.parent, stderr=subprocess.PIPE, text=True) for way in ways
    ]
    for process in processes:
        assert any("listening" in line or print(line) for line in process.stderr)
    return processes


@pytest.fixture(scope="module")
def cluster(servers):
    return client(CLUSTER)


def chat(server, messages, **options):
    return server.chat.completions.create(model="any", messages=messages, temperature=0, max_tokens=6, **options)


def words(seed, count):
    return {"role": "user", "content": "".join(random.Random(seed).choices("abcdefgh ", k=count))}


def test_the_builder_has_safe_defaults_and_scales_by_waiting_requests(monkeypatch):
    from bitlane import BitlaneError
    from bitlane.server.cluster import build

    for name in ("BITLANE_API_KEY", "LLAMA_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(BitlaneError, match="anyone who can reach"):
        build({"model": "a.gguf"})
    with pytest.raises(BitlaneError, match="replica"):
        build({"model": "a.gguf", "replica": 2, "allow_no_key": True})
    monkeypatch.setenv("BITLANE_API_KEY", KEY)
    for wrong in ({"api_keys": KEY}, {"api_keys": [KEY]}, {"allowed_origins": "https://a.example"}, {"max_que": 1}):
        with pytest.raises(BitlaneError, match="args") as raised:
            build({"model": "a.gguf", "server": wrong})
        assert KEY not in str(raised.value)
    for server, hosts in (({"alias": "a"}, ["*"]), ({"allowed_hosts": []}, [])):
        assert build({"model": "a.gguf", "server": server})._bound_deployment.init_args[1].allowed_hosts == hosts
    application = build({"model": "a.gguf", "max_replicas": 3, "load": {"device": "cuda:0,cuda:1", "parallel": 9}})
    engines = application._bound_deployment.init_args[0]._bound_deployment
    scaling = engines._deployment_config.autoscaling_config
    assert (scaling.min_replicas, scaling.max_replicas, scaling.target_ongoing_requests) == (1, 3, 9)
    assert engines.ray_actor_options["num_gpus"] == 2


def test_answers_are_those_of_one_plain_server(cluster):
    assert len({process.ppid() for process in replicas()}) == 2  # each is the child of its node's raylet
    answers = set()
    for seed in range(20):
        alone = chat(client(PLAIN), [words(seed, 40)]).choices[0].message
        answers.add(alone.content)
        assert chat(cluster, [words(seed, 40)]).choices[0].message == alone
        chunks = chat(cluster, [words(seed, 40)], stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == alone.content
    assert len(answers) > 10 and sum(map(bool, metric("completion_tokens_total"))) == 2


def test_keys_limits_and_errors_are_as_on_one_machine(cluster):
    def refusal(server, **options):
        with pytest.raises(openai.APIStatusError) as raised:
            server.completions.create(model="any", **{"prompt": "a"} | options)
        return raised.value.status_code, raised.value.body

    assert refusal(client(CLUSTER, "wrong")) == refusal(client(PLAIN, "wrong"))
    for options in ({"top_p": 2}, {"prompt": [1] * 2**16}, {"extra_headers": {"Origin": "https://other.example"}}):
        assert refusal(cluster, **options) == refusal(client(PLAIN), **options)


def test_a_large_request_and_a_large_answer_pass(cluster):
    def scored(server):
        options = {"prompt": [50, 60] * 500, "echo": True, "logprobs": 20, "max_tokens": 0, "user": "x" * 6_000_000}
        answer = server.completions.with_raw_response.create(model="any", n=16, **options)
        assert len(answer.content) > 5_000_000
        return [choice.text for choice in answer.parse().choices]

    assert scored(cluster) == scored(client(PLAIN))


def test_follow_up_turns_find_their_prefix(cluster):
    def converse(seed):
        messages, usages = [], []
        for turn in range(5):
            completion = chat(cluster, messages := [*messages, words(f"{seed} {turn}", 30 if turn else 200)])
            messages.append(completion.choices[0].message.to_dict())
            usages.append(completion.usage)
        # Any replica has the few tokens that all chats start with.
        return [usage.prompt_tokens_details.cached_tokens > usages[0].prompt_tokens / 2 for usage in usages[1:]]

    with ThreadPoolExecutor(10) as pool:
        found = [is_cached for cached in pool.map(converse, range(20)) for is_cached in cached]
    print(f"{sum(found)} of {len(found)} follow-up turns were cached")
    assert (
        sum(found) >= 0.9 * len(found)
        and len(metric("prompt_tokens_total")) == 2
        and all(metric("cached_tokens_total"))
    )


def test_a_stream_is_not_buffered_and_a_disconnect_cancels_it(cluster):
    with cluster.completions.create(model="any", **ENDLESS) as stream:
        next(stream)
        assert sum(metric("queued_replies")) == 1
    wait_for(lambda: sum(metric('replies_total{finish_reason="cancelled"')) == 1)


def test_a_burst_of_completions_is_shared_evenly(cluster):
    def start(seed):
        return cluster.completions.create(model="any", **ENDLESS | {"prompt": f"Hello {seed}"})

    with ThreadPoolExecutor(12) as pool, ExitStack() as streams:
        for stream in pool.map(start, range(12)):
            streams.enter_context(stream)
        assert metric("queued_replies") == [6, 6]
    wait_for(lambda: not any(metric("queued_replies")))


def test_a_killed_replica_fails_only_its_own_requests_and_comes_back(cluster):
    streams = []
    while min(metric("queued_replies")) < 2:
        streams.append(cluster.completions.create(model="any", **ENDLESS))
    loads, killed = metric("queued_replies"), replicas()[0]
    killed.kill()
    seeds = iter(range(100, 10**6))
    assert all(chat(cluster, [words(next(seeds), 9)]).choices for _ in range(8))

    survivors, failures = sum(metric("queued_replies")), []
    assert survivors in loads

    def fate(stream):
        with stream:
            try:
                while len(failures) < len(streams) - survivors:
                    next(stream)
                next(stream)
                return "running"
            except openai.APIError as error:
                failures.append(error)
                return error.code

    with ThreadPoolExecutor(len(streams)) as pool:
        fates = Counter(pool.map(fate, streams))
    assert fates == {"running": survivors, "replica_unavailable": len(streams) - survivors}
    wait_for(lambda: chat(cluster, [words(next(seeds), 9)]) and sum(map(bool, metric("prompt_tokens_total"))) == 2)
    assert len(replicas()) == 2 and killed not in replicas()


def test_sigterm_takes_the_application_down(servers):
    servers[1].terminate()
    assert servers[1].wait(120) == 0
    wait_for(lambda: not replicas())
