"""test-ops and perf-ops."""

import json
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from bitlane.backends import open_device
from bitlane.backends.cpu.device import call
from bitlane.cli.app import app
from bitlane.errors import BitlaneError
from bitlane.harness import timing
from bitlane.harness.timing import Ratio, Timed, abba

THREE_OF_FOUR = ("-b", "cpu", "-o", "COPY", "-p", "^float32 8192x3 gapped")


def run(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


@pytest.fixture(autouse=True)
def little_memory(monkeypatch):
    monkeypatch.setattr(timing, "STREAM_BYTES", timing.STREAM_CHUNK)
    monkeypatch.setattr(timing, "MAX_COPIES", 2)


@pytest.fixture(params=["writes nothing", "writes past the end"])
def broken_kernel(request, monkeypatch):
    cpu = open_device("cpu")

    def spoiled(kernel):
        def plan(node, device):
            beyond = node.out.restrided((1,), (4,), node.out.nbytes)
            stray = call("general_copy_4", 1, (1, beyond, node.source, 1, *[(1, 0, 0)] * 8))
            return [] if request.param == "writes nothing" else [*kernel.plan(node, device), stray]

        return replace(kernel, plan=plan) if kernel.name == "short_rows" else kernel

    monkeypatch.setattr(cpu, "kernels", tuple(map(spoiled, cpu.kernels)))


def test_test_ops_names_the_kernel_that_ran():
    result = run("test-ops", *THREE_OF_FOUR)
    assert result.exit_code == 0
    assert result.output.split()[0] == "OK" and "[short_rows]" in result.output
    assert result.output.endswith("1 OK, 0 FAIL, 0 not supported\n")


def test_test_ops_gives_the_reason_for_a_refusal():
    result = run("test-ops", *THREE_OF_FOUR, "--disable", "short_rows", "--disable", "general_copy", "--json")
    (row,) = json.loads(result.output)
    assert (result.exit_code, row["status"]) == (0, "not supported")
    assert "tiled_transpose: no input is a transposed view" in row["detail"]


@pytest.mark.usefixtures("broken_kernel")
def test_a_wrong_kernel_fails_and_is_not_timed():
    result = run("test-ops", *THREE_OF_FOUR)
    assert (result.exit_code, result.output.split()[0]) == (1, "FAIL")
    with pytest.raises(BitlaneError, match="FAIL"):
        run("perf-ops", *THREE_OF_FOUR)


@pytest.mark.parametrize("command", ["test-ops", "perf-ops"])
@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("-p", "no such case", "no case matches"),
        ("-o", "no_such_op", "no case matches; the ops are .*concat"),
        ("-p", "(", "not a regular expression"),
        ("--disable", "no_such_kernel", "no kernel 'no_such_kernel'"),
    ],
)
def test_a_bad_filter_is_an_error(command, option, value, message):
    with pytest.raises(BitlaneError, match=message):
        run(command, "-b", "cpu", option, value)


def test_perf_ops_figures_agree_with_each_other():
    (row,) = json.loads(run("perf-ops", *THREE_OF_FOUR, "--json").output)
    assert (row["op"], row["kernels"], row["bytes"]) == ("copy", ["short_rows"], 2 * 8192 * 3 * 4)
    assert row["gb_per_s"] == pytest.approx(row["bytes"] / row["us"] / 1e3)
    assert row["bandwidth_share"] == pytest.approx(row["gb_per_s"] / row["bandwidth_gb_per_s"])


def test_ab_compares_only_the_cases_that_the_kernel_runs():
    (row,) = json.loads(run("perf-ops", *THREE_OF_FOUR, "--ab", "short_rows", "--json").output)
    assert row["without"]["kernels"] == ["general_copy"]
    assert 0 < row["speedup_low"] <= row["speedup"] <= row["speedup_high"]
    assert "[general_copy]" in run("perf-ops", *THREE_OF_FOUR, "--ab", "short_rows").output
    assert "against" not in run("perf-ops", *THREE_OF_FOUR, "--ab", "row_copy").output
    with pytest.raises(BitlaneError, match="no kernel 'fastest'"):
        run("perf-ops", *THREE_OF_FOUR, "--ab", "fastest")


def test_abba_cancels_a_drift(monkeypatch):
    order, clock = [], [0.0]

    def rival(name, seconds):
        def run():
            order.append(name)
            clock[0] += seconds + len(order)

        return Timed(run, calls=1)

    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])
    a, b = abba([rival("A", 10), rival("B", 30)], open_device("cpu"), rounds=2)
    assert "".join(order) == "AB" + "ABBA" * 2
    assert [slow - fast for fast, slow in zip(a, b, strict=True)] == [20, 20]
    assert Ratio.of([2, 9, 6], [1, 1, 1]) == (6, 2, 9)
