"""Limits on a process, and what a model holds over a long life."""

import gc
import multiprocessing
import resource
import subprocess
import sys
import threading
import tracemalloc
import weakref

import numpy as np
import psutil
import pytest

import bitlane as bl
from bitlane.backends import host

CGROUPS = {
    "v2": {
        "own": "0::/pod/app\n",
        "pod/memory.max": "1000000\n",
        "pod/memory.stat": "anon 400000\nfile 500000\nanon_thp 1\n",
        "pod/cpu.max": "150000 100000\n",
        "pod/app/memory.max": "max\n",
        "pod/app/cpu.max": "max 100000\n",
    },
    "v1": {
        "own": "4:memory:/docker/unmounted\n1:cpu,cpuacct:/\n",
        "memory/memory.limit_in_bytes": "1000000\n",
        "memory/memory.stat": "rss 1\ntotal_cache 500000\ntotal_rss 400000\n",
        "cpu,cpuacct/cpu.cfs_quota_us": "150000\n",
        "cpu,cpuacct/cpu.cfs_period_us": "100000\n",
    },
}


@pytest.mark.parametrize("version", CGROUPS)
def test_a_container_limits_memory_and_threads(load, tmp_path, monkeypatch, version):
    for name, text in CGROUPS[version].items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(host, "CGROUPS", tmp_path)
    monkeypatch.setattr(host, "OWN_CGROUPS", tmp_path / "own")
    assert host.default_threads() == 1
    with pytest.raises(bl.BitlaneError, match=r"[\d,]+ bytes are needed and 600,000 are free; lower -c"):
        load("llama")


def test_an_address_space_limit_counts(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (psutil.Process().memory_info().vms + 12345, -1))
    assert abs(host.free_memory() - 12345) < 2**21


def test_logits_that_would_not_fit_are_refused(load, monkeypatch):
    model = load("llama")
    monkeypatch.setattr(host, "free_memory", lambda: 1000)
    with pytest.raises(bl.BitlaneError, match=r"12,800 bytes are needed.*fewer tokens"):
        model.logits(range(10))


@pytest.mark.parametrize("how", ["dropped", "closed"])
def test_a_model_is_freed_without_the_collector(load, how):
    gc.disable()
    try:
        model = load("qwen35")
        next(model.generate("Hello", seed=0))
        memory = [weakref.ref(need.operand.buffer.owner) for need in model._runner.needs]
        if how == "closed":
            model.close()
        else:
            del model
        assert not any(owner() is not None for owner in memory)
    finally:
        gc.enable()


def test_a_token_keeps_little(load):
    model = load("mamba")
    model._tokenizer.end_ids = frozenset()
    "".join(model.generate("Hello", max_tokens=2))
    tracemalloc.start()
    try:
        reply = model.generate("Hello", max_tokens=1000, seed=0)
        reply.wait()
        gc.collect()  # which empties Python's own lists of spare tuples
        assert tracemalloc.get_traced_memory()[0] < 1000 * 100
    finally:
        tracemalloc.stop()


def test_memory_is_level_over_many_requests(endless, prompt):
    model = endless("qwen35", context=256, parallel=4)

    def serve(seeds):
        for seed in seeds:
            replies = [model.generate(prompt(100, 4 * seed + n), max_tokens=4, logprobs=1) for n in range(4)]
            next(replies[0], None), replies[1].close(), replies[2].wait()
        del replies
        model.logits([1])
        gc.collect()  # which empties Python's own lists of spare tuples
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        model._runner.build(every_size=True)
        before = serve(range(60))
        assert serve(range(60, 160)) - before < 20_000  # 50 bytes a request
    finally:
        tracemalloc.stop()


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_forked_child_may_use_the_model_though_it_was_busy(endless):
    model, fork = endless("qwen35", threads=2), multiprocessing.get_context("fork")
    logits, inherited = model.logits(range(100)), model.generate("Hello", max_tokens=None)
    threading.Thread(target=inherited.wait, daemon=True).start()

    def use():
        np.testing.assert_array_equal(model.logits(range(100)), logits)
        assert model.generate("Hello", max_tokens=3).finish_reason == "length"
        with pytest.raises(bl.BitlaneError, match="fork"):
            inherited.wait()

    child = fork.Process(target=use, daemon=True)
    child.start()
    child.join(60)
    inherited.close()
    assert child.exitcode == 0


def test_python_may_exit_while_a_reply_is_under_way(data):
    program = "import sys, bitlane as bl; reply = bl.load(sys.argv[1]).generate([5] * 10**6)"
    assert subprocess.run([sys.executable, "-c", program, data / "mamba.gguf"], timeout=60).returncode == 0


def test_python_may_exit_while_a_daemon_thread_is_in_an_op():
    program = """
import threading, numpy as np, bitlane as bl
x, busy = np.ones((2, 256, 256), np.float32), threading.Event()
def work():
    while True:
        bl.copy(x[0].T, x[1])
        busy.set()
threading.Thread(target=work, daemon=True).start()
busy.wait()
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=60).returncode == 0
