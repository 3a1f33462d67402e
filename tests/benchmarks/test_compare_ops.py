"""The comparison scripts, without the peers that must be built or installed."""

import importlib
import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

from bitlane.errors import BitlaneError
from bitlane.harness import timing


@pytest.fixture
def compare(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    monkeypatch.setattr(timing, "STREAM_BYTES", timing.STREAM_CHUNK)
    monkeypatch.setattr(timing, "MAX_COPIES", 2)
    return importlib.import_module("compare_ops")


def test_copies_stand_beside_numpy_and_a_plain_copy(compare, capsys):
    compare.main(["copies", "-b", "cpu", "--numpy", "-p", "8192x3 gapped"])
    head, _, row = (line.split(" | ") for line in capsys.readouterr().out.splitlines()[2:])
    assert {"Bitlane call us", "NumPy us", "memcpy us"} < set(head)
    assert len(row) == len(head) and row[1] == "short_rows"


def test_a_kernel_can_be_left_out(compare, capsys):
    compare.main(["copies", "-b", "cpu", "-p", "8192x3 gapped", "--disable", "short_rows"])
    assert capsys.readouterr().out.splitlines()[-1].split(" | ")[1] == "general_copy"


def test_mul_mat_results_can_be_saved_and_drawn(compare, tmp_path):
    saved, chart = tmp_path / "results.json", tmp_path / "chart.svg"
    problems = ["--types", "Q4_0,Q4_K,BF16", "--batches", "1-2", "--shapes", "48x96/128"]
    compare.main(["mul_mat", "-b", "cpu", "--numpy", *problems, "--json", str(saved)])
    rows = json.loads(saved.read_text())
    assert [(row["type"], row["n"], "NumPy" in row["us"]) for row in rows] == [
        ("Q4_0", 1, False),
        ("Q4_0", 2, False),
        ("BF16", 1, True),
        ("BF16", 2, True),
    ]
    saved.write_text(saved.read_text().replace("NumPy", "ggml"))
    compare.main(["report", str(saved), "--chart", str(chart)])
    assert {"BF16", "1 token", "2 tokens"} < set(ElementTree.parse(chart).getroot().itertext())


def test_each_copy_path_is_timed_in_a_model(compare, data, capsys):
    importlib.import_module("copy_paths").main([str(data / "mamba.gguf"), "--device", "cpu", "-p", "16", "-n", "2"])
    _, _, *rows = (line.split(" | ") for line in capsys.readouterr().out.splitlines())
    assert [row[0].split()[-1] for row in rows] == ["none", "--no-fuse", "tiled_transpose", "short_rows"]


def test_the_sweep_names_the_batch_that_loses_most(compare, monkeypatch, capsys):
    sweep = importlib.import_module("sweep_batches")
    monkeypatch.setattr(sweep, "ROTATION_BYTES", 1)
    times = iter([1, 3, 4, 2])
    monkeypatch.setattr(sweep, "seconds_of_runs", lambda run, device, count: [run(), next(times) * 1e-6])
    sweep.main(["Q4_0", "-b", "cpu", "--shape", "512", "64", "--most", "4"])
    assert capsys.readouterr().out.splitlines()[-1] == "| Q4_0 | 3 | 4.0 | 4 | 2.0 | 2.00 |"


def test_a_wrong_result_is_not_reported(compare, monkeypatch):
    monkeypatch.setattr(compare.Eager, "copy", staticmethod(lambda out, source: None))
    with pytest.raises(BitlaneError, match="Bitlane call gave a wrong result"):
        compare.main(["copies", "-b", "cpu", "-p", "8192x3 gapped"])
