"""A template cannot hang or exhaust memory, and its process survives what callers do."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from bitlane.errors import BitlaneError
from bitlane.text.sandbox import Sandbox

ECHO = "{{ text }}"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}", "too long"),
        ("{{ (text * 500000000) | length }}", "too much memory"),
        ("{{ 'a' | center(1000000000) | length }}", "too much memory"),
        ("{% set n = namespace(s=[1]) %}{% for i in range(40) %}{% set n.s = n.s + n.s %}{% endfor %}", "too much mem"),
        ("{{ text * 2000000 }}", "too much memory"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
    ],
)
def test_a_runaway_is_refused_and_leaves_the_sandbox_usable(source, cause):
    sandbox = Sandbox()
    with pytest.raises(BitlaneError, match=f"template.*{cause}"):
        sandbox.render(source, {"text": "Hi"})
    assert sandbox.render(ECHO, {"text": "é"}) == "é"


def test_threads_get_their_own_answers():
    sandbox, texts = Sandbox(), [str(number) * 100_000 for number in range(20)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda text: sandbox.render(ECHO, {"text": text}), texts)) == texts


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_starts_its_own_process():
    sandbox = Sandbox()
    sandbox.render(ECHO, {})
    if not (child := os.fork()):
        try:
            os._exit(sandbox.render(ECHO, {"text": "child"}) != "child")
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert sandbox.render(ECHO, {"text": "parent"}) == "parent"


def test_the_process_ends_with_the_sandbox():
    before, sandbox = set(psutil.Process().children()), Sandbox()
    sandbox.render(ECHO, {})
    (worker,) = set(psutil.Process().children()) - before
    del sandbox
    gc.collect()
    assert not worker.is_running()
