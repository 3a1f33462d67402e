import json
import math
import re

import gguf
import numpy as np
import pytest
import typer

import bitlane as bl
from bitlane.cli.app import app
from bitlane.engine import Reply
from bitlane.files.hub import resolve_model


@pytest.fixture
def model(data):
    return "-m", data / "qwen35.gguf", "--device", "cpu"


@pytest.fixture(scope="module")
def smollm2():
    return resolve_model(None)


def test_with_no_model_it_answers_with_smollm2(bitlane, smollm2):
    ran = bitlane("run", "-p", "What is the capital of France?", "--temp", 0, "-n", 12)
    assert "Paris" in ran.out
    assert "tokens/s" in ran.err


def test_a_chat_remembers_until_it_is_cleared(bitlane, smollm2):
    turns = b"My name is Zed. Say only OK.\nWhat is my name?\n/clear\nWhat is my name?\n"
    replies = bitlane("run", "-i", "--temp", 0, "-n", 16, stdin=turns).out.split("\n> ")
    assert ["Zed" in reply for reply in replies[2:5]] == [True, False, False]


def test_a_prompt_may_come_from_a_flag_a_file_or_a_pipe(bitlane, model, data, tmp_path):
    text, path = "Hello\n\n你好", tmp_path / "prompt"
    path.write_bytes(saved := f"{text}\n".replace("\n", "\r\n").encode("utf-8-sig"))
    expected = "".join(bl.load(data / "qwen35.gguf", device="cpu").generate(text, max_tokens=9, seed=3, top_k=5))
    for source, piped in ((["-p", text], b""), (["-f", path], b""), ([], saved), (["-p", "Hello"], "你好\n".encode())):
        assert bitlane("run", *model, *source, "-n", 9, "--seed", 3, "--top-k", 5, stdin=piped).out == f"{expected}\n"


def test_the_turns_of_a_chat_may_come_from_a_windows_file(bitlane, model):
    def chat(turns):
        return bitlane("run", *model, "-i", "-n", 9, "--seed", 3, stdin=turns)

    assert chat("é\r\nb\r\n".encode("utf-8-sig")).out == chat("é\nb\n".encode()).out
    assert "not valid Unicode" in chat(b"\xe9\n").err


def test_model_output_is_never_markup(bitlane, model, monkeypatch):
    pieces = ["[red]a[/]\t:smile:\n", "\x1b[2J\r\x9b"]
    monkeypatch.setattr(Reply, "__iter__", lambda reply: reply.wait() or iter(pieces))
    assert bitlane("run", *model, "-p", "Hi", "-n", 1).out == "[red]a[/]\t:smile:\n\x1b[2J\r\x9b\n"
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    assert bitlane("run", *model, "-p", "Hi", "-n", 1).out == "[red]a[/]\t:smile:\n\\x1b[2J\\x0d\\x9b\n"


def test_a_full_context_is_no_failure(bitlane, model):
    ran = bitlane("run", *model, "-p", "Hello", "-c", 8, "--temp", 0, "-t", -1, "-ngl", -1)
    assert ran.status == 0
    assert "context of 8 tokens is full; raise -c" in ran.err


def test_bench_prints_what_llama_bench_does(bitlane, model):
    rows = json.loads(bitlane("bench", *model, "-p", "8,20", "-n", 4, "-d", "0,9", "-r", 2, "-o", "json").out)
    tests = [(8, 0), (20, 0), (0, 4)]
    assert [(r["n_depth"], r["n_prompt"], r["n_gen"]) for r in rows] == [(d, *test) for d in (0, 9) for test in tests]
    assert all(row["avg_ts"] == pytest.approx(np.mean(row["samples_ts"])) and "stddev_ts" in row for row in rows)
    ran = bitlane("bench", *model, "-p", 0, "-n", 4, "-r", 1)
    assert "| tg4 " in ran.out and not ran.err


@pytest.mark.parametrize("micro_batch", [1, 16])
def test_perplexity_scores_the_second_half_of_each_chunk(bitlane, model, data, micro_batch):
    text = "The quick brown fox jumps over the lazy dog. " * 3
    loaded = bl.load(data / "qwen35.gguf", device="reference")
    losses = []
    for chunk in np.reshape(loaded._tokenizer.encode(text)[:32], (2, 16)):
        logits = loaded.logits(chunk)
        losses += [np.logaddexp.reduce(logits[i - 1]) - logits[i - 1, chunk[i]] for i in range(9, 16)]
    ran = bitlane("perplexity", *model, "-f", "-", "-c", 16, "--chunks", 2, "-ub", micro_batch, stdin=text.encode())
    assert float(ran.out.rpartition("PPL = ")[2]) == pytest.approx(math.exp(np.mean(losses)), rel=1e-3)


def test_explain_counts_what_is_off_the_device(bitlane, model):
    for graph in json.loads(bitlane("explain", *model, "--json").out).values():
        assert (graph["nodes"], graph["off_device"], graph["splits"]) == (28, 0, 1)
    ran = bitlane("explain", *model, "--disable", "sample")
    assert "decode: 28 nodes, 1 off cpu (sample x 1), 2 splits" in ran.out
    assert "not cpu: sample: disabled" in ran.out
    assert ran.err.count("fall back") == 1 and ran.out.count("\n") < 20
    assert bitlane("explain", *model, "--all").out.count("\n") > 2 * 28


def test_inspect_tells_what_a_file_holds_and_needs(bitlane, data):
    path = data / "llama.gguf"
    short, long = (json.loads(bitlane("inspect", path, "-c", c, "-dev", "none", "--json").out) for c in (64, 640))
    tensors = gguf.GGUFReader(path).tensors
    assert short["runs"] and short["bits_per_weight"] == pytest.approx(
        8 * sum(tensor.n_bytes for tensor in tensors) / sum(int(tensor.n_elements) for tensor in tensors)
    )
    assert long["memory_bytes"]["cache"] == 10 * short["memory_bytes"]["cache"] == 640 * 4 * 2 * 32 * 2
    assert re.search(r"blk.N.ffn_down.weight +\| 64 x 96 +\| F16 x 4", bitlane("inspect", path).out)
    ran = bitlane("inspect", "-m", path, "-c", 10**12, "--all")
    assert ran.status == 0 and "runs here: no, out of memory" in ran.out and "llama.block_count" in ran.out


@pytest.mark.parametrize("command", ["bench", "profile"])
def test_a_remedy_names_the_commands_own_flags(bitlane, model, command):
    assert re.search("lower -p, [^;]*-d", bitlane(command, *model, "-d", 10**12).err)


def test_profile_accounts_for_every_node(bitlane, model, tmp_path):
    tables = json.loads(bitlane("profile", *model, "-p", 16, "--json", "--trace", tmp_path / "trace.json").out)
    for rows in tables.values():
        assert sum(row["calls"] for row in rows) == 28
        assert sum(row["share"] for row in rows) == pytest.approx(1)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(event["ph"] == "X" for event in events) == 2 * 28


def test_the_manual_has_every_flag(data):
    pages = ((data.parents[1] / "docs" / name).read_text() for name in ("command-line.md", "server.md"))
    words = set(re.findall(r"[\w-]+", " ".join(pages)))
    for name, command in typer.main.get_command(app).commands.items():
        assert name in words
        assert not [
            flag.opts for flag in command.params if flag.param_type_name == "option" and words.isdisjoint(flag.opts)
        ]


def test_devices_lists_each_kind(bitlane):
    assert {"cpu", "cuda:0", "gpu-sim", "reference"} <= {
        line.split()[0] for line in bitlane("devices").out.splitlines()
    }


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["explain", "--strict", "--disable", "sample"], "refuses node"),
        (["explain", "--disable", "nothing"], "no kernel 'nothing'"),
        (["run", "-p", "Hello there", "-c", 2], "the context 2"),
        (["run", "-p", "Hello", "-m", __file__], "GGUF"),
        (["run", "-p", "Hello", "--device", "cuda:99"], "--device cpu|bitlane devices|cuda extra"),
        (["run", "-p", "Hello", "-c", 10**12], "bytes are needed"),
        (["run", "-i", "--temp", -1], "temperature is -1"),
        (["run"], "the prompt is empty"),
        (["run", "-p", " "], "the prompt is empty"),
        (["run", "-i", "-sys", "Be brief"], "no chat template"),
        (["run", "-sys", "Be brief", "-no-cnv"], "give one of them"),
        (["run", "-f", "missing.txt"], "missing.txt"),
        (["bench", "-p", "many"], "whole numbers"),
        (["perplexity", "-f", "-"], "0 tokens"),
    ],
)
def test_a_failure_is_one_line(bitlane, model, arguments, cause):
    ran = bitlane(arguments[0], *model, *arguments[1:])
    assert ran.status == 1
    (line,) = ran.err.splitlines()
    assert re.match(f"bitlane: .*({cause})", line)


def test_drafts_are_reported_and_change_no_text(bitlane, model, data):
    ask = ("run", *model, "-p", "One old hen", "-no-cnv", "-n", "20", "--temp", "0")
    plain, drafter = bitlane(*ask), data / "drafters/qwen35-dflash.gguf"
    for flags in (["-md", drafter], ["--spec-type", "ngram-mod,draft-dflash", "-md", drafter, "-ngld", "99"]):
        drafting = bitlane(*ask, *flags, "--spec-draft-n-max", "3")
        assert drafting.out == plain.out and re.search(r"\d+ of \d+ drafted tokens accepted", drafting.err)
    assert "drafted" not in plain.err + bitlane(*ask, "-md", drafter, "--spec-type", "none").err
    assert "no MTP block" in bitlane(*ask, "--spec-type", "draft-mtp").err
    assert "draft-eagle3" in bitlane(*ask, "--spec-type", "draft-eagle3").err


def test_bench_says_that_forced_acceptance_is_synthetic(bitlane, model, data):
    flags = ("-md", data / "drafters/mtp-qwen35.gguf", "--spec-draft-n-max", "3", "--spec-synth-len", "2.5")
    assert "tg20, synthetic 2.5 a round" in bitlane("bench", *model, *flags, "-p", "0", "-n", "20", "-r", "1").out
