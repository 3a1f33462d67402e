from concurrent.futures import ThreadPoolExecutor

import pytest

from bitlane.backends import open_device
from bitlane.backends.gpu.compiler import Compiler
from bitlane.tensor import I32, Role


class CountingCompiler(Compiler):
    identity, runs = "counting", 0

    def compile(self, kernel, files):
        self.runs += 1
        return b"binary" * 10_000


@pytest.fixture
def kernel():
    gpu = open_device("gpu-sim")
    return gpu.stream_read(gpu.zeros((2**18,), I32, Role.PORT))[0][0].kernel


@pytest.fixture
def compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("BITLANE_CACHE", str(tmp_path / "cache"))
    return CountingCompiler()


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda entry: entry[:-1], lambda entry: entry[:-1] + b"?"],
    ids=["empty", "cut", "changed"],
)
def test_a_damaged_entry_is_compiled_again_once(compiler, kernel, damage):
    binary, path = compiler.binary(kernel), compiler.cache_path(kernel)
    path.write_bytes(damage(path.read_bytes()))
    assert [compiler.binary(kernel), compiler.binary(kernel), compiler.runs] == [binary, binary, 2]


def test_a_cache_that_cannot_be_written_costs_only_time(compiler, kernel, tmp_path):
    (tmp_path / "cache").touch()  # a file in the folder's place stops even root
    assert compiler.binary(kernel) == compiler.binary(kernel)
    assert compiler.runs == 2


def test_writers_at_once_leave_one_whole_entry(compiler, kernel):
    with ThreadPoolExecutor(8) as pool:
        (binary,) = set(pool.map(compiler.binary, [kernel] * 8))
    later, path = CountingCompiler(), compiler.cache_path(kernel)
    assert (later.binary(kernel), later.runs, list(path.parent.iterdir())) == (binary, 0, [path])
