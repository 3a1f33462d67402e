"""Command lines for llama.cpp's programs, in the styles of model cards, with only the program's name changed."""

import json
import shlex

import pytest
import typer

import bitlane as bl
from bitlane import server
from bitlane.cli import llama_flags, model_options
from bitlane.cli.app import app

COMMANDS = {"llama-cli": "run", "llama-server": "serve", "llama-bench": "bench"}
LINES = [
    'llama-cli --hf-repo owner/m-GGUF --hf-file m-q4_k_m.gguf -p "The meaning to life and the universe is" -n 4',
    "llama-server --hf-repo owner/m-GGUF --hf-file m-q4_k_m.gguf -c 2048",
    "llama-cli -hf owner/m-GGUF:Q8_0 --jinja --color -ngl 99 -fa -sm row --temp 0.6 --top-k 20 --top-p 0.95 --min-p 0 "
    "--presence-penalty 1.5 -c 512 -n 4 --no-context-shift",
    "llama-server -hf owner/m-GGUF -c 0 -fa on --jinja --reasoning-format auto -ub 64 -b 2048",
    'llama-cli --model m.gguf --threads -1 --ctx-size 512 --n-gpu-layers 99 -ot ".ffn_.*_exps.=CPU" --prio 3 '
    '--temp 0.6 --min-p 0.0 --top-k -1 --repeat-penalty 1.0 -no-cnv --prompt "<|im_start|>user" -n 4',
    r'llama-cli -ngl 35 -m m.gguf --color -c 512 --temp 0.7 --repeat_penalty 1.1 -n 4 -e -p "[INST] Hi\n[/INST]"',
    'llama-cli -m m.gguf -co -cnv -p "You are a helpful assistant." -fa -ngl 80 -n 4 -mli -tb 1 --no-mmap',
    "llama-server -m m.gguf --alias m --host 127.0.0.1 -np 2 -ngl all -cmoe --cache-type-k f16 --flash-attn auto "
    """--chat-template-kwargs '{"enable_thinking": false}' --top-k -1 --fit on --no-webui""",
    "llama-cli -m m.gguf -st -p Hi -n 4 -s 1 -dev none -rea off --rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 128",
    """llama-cli -m m.gguf -p Hi -n 4 --json-schema '{"type": "object"}' --samplers "top_k;top_p;min_p;temperature" """,
    "llama-bench -m m.gguf -p 8 -n 0 -r 1 -fa 0,1 -mmp 0 -ngl 99 -b 2048 -t 1",
]


@pytest.fixture
def llama(data):
    return "-m", data / "llama.gguf", "-dev", "none", "-t", 1


@pytest.mark.parametrize("line", LINES, ids=range(len(LINES)))
def test_it_runs(bitlane, data, tmp_path, monkeypatch, line):
    names, replies = [], []

    def resolve(name):
        names.append(name)
        return data / "llama.gguf"

    def serve(model, settings, listener):
        replies.append(model.generate("Hi", **settings.defaults | {"max_tokens": 1}).finish_reason)

    monkeypatch.setattr(model_options, "resolve_model", resolve)
    monkeypatch.setattr(server, "serve", serve)
    program, *flags = shlex.split(line)
    ran = bitlane(COMMANDS[program], *flags, *["--port", 0] * (program == "llama-server"), stdin=b"Hello\n")
    assert ran.status == 0, ran.err
    assert replies or "tokens/s" in ran.err or "pp8" in ran.out
    assert names[0].endswith(":m-q4_k_m.gguf") == ("--hf-file" in line)


@pytest.mark.parametrize(
    ("flags", "refusal"),
    [
        ("--mirostat 2", "--mirostat 2 is not implemented; the nearest is --min-p"),
        ("--chat-template chatml", "the nearest is --chat-template-file"),
        ("-ot blk.1.=CPU", "the nearest is --n-cpu-moe"),
        ("--samplers temperature;top_k", "--samplers temperature;top_k is not"),
        ("-sp", "has no -sp; leave it out"),
        ("-np 2", "-np 2 is not implemented; the nearest is `serve -np`"),
        ("-nkvo --temp 0", "-nkvo is not implemented; the nearest is -ngl"),
        ("-b --no-thinking", "-b lacks its value"),
        ("-e=1", "-e takes no value"),
        ("-j {,}", "--json-schema is not JSON: Expecting property name"),
        ("-ptc 4", "has no -ptc"),
        ("--temprature 1", "the nearest is --temperature"),
        ("-b", "-b lacks its value"),
        ("-ngl most", "-ngl is 'most'"),
    ],
)
def test_a_flag_that_we_lack_is_refused_by_name(bitlane, llama, flags, refusal):
    ran = bitlane("run", *llama, "-p", "Hi", *flags.split())
    assert ran.status == 2 and refusal in ran.err and ran.err.count("\n") == 1


def test_each_nearest_flag_exists():
    commands = typer.main.get_command(app).commands.values()
    flags = {
        flag for command in commands for option in command.params for flag in (*option.opts, *option.secondary_opts)
    }
    assert {nearest for nearest in llama_flags.NEAREST.values() if nearest.startswith("-")} <= flags


@pytest.mark.parametrize(
    ("flags", "prompt"), [(["-p", "-fa"], "-fa"), (["--prompt=a=b_c"], "a=b_c"), (["-e", "-p", r"a\n\q"], "a\n\\q")]
)
def test_values_stay_as_they_are(bitlane, llama, data, flags, prompt):
    expected = bl.load(data / "llama.gguf", device="cpu", threads=1).generate(prompt, max_tokens=9, seed=3).text
    assert bitlane("run", *llama, *flags, "-n9", "-s=3").out == f"{expected}\n"


def test_bench_measures_every_combination(bitlane, data):
    models = f"{data}/llama.gguf,{data}/qwen3.gguf"
    flags = "-m", models, "-m", data / "mamba.gguf", "-ub", "4,8", "-p", 8, "-p", 9, "-n", 0, "-r", 1, "-t", 1
    rows = json.loads(bitlane("bench", *flags, "-dev", "none", "-o", "json").out)
    assert [(row["model_filename"], row["n_ubatch"], row["n_prompt"]) for row in rows] == [
        (f"{data}/{name}.gguf", size, length)
        for name in ("llama", "qwen3", "mamba")
        for size in (4, 8)
        for length in (8, 9)
    ]


def test_version(bitlane):
    assert bitlane("--version").out == bitlane("run", "--version").out == f"bitlane {bl.__version__}\n"
