"""The manual's examples run."""

import argparse
import io
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import gguf
import pytest
import typer

import bitlane as bl
from bitlane import server
from bitlane.cli.app import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
STEPS_OF_CI = re.compile(r"(sudo apt|pip) install|make |pytest ")
NEEDS_A_GPU = re.compile(r"(-b|--device) (cuda|hip)")


def blocks(page, languages):
    found = re.findall(r"(?ms)^ *```(\w*)\n(.*?)^ *```", page.read_text())
    return [textwrap.dedent(text) for language, text in found if language in languages]


def commands(page):
    return [line for block in blocks(page, ("", "sh")) for line in block.replace("\\\n", "").splitlines() if line]


def each(examples):
    return pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)


@pytest.fixture(autouse=True)
def folder(data, tmp_path, monkeypatch):
    """It stands for a checkout, and has a small chat model."""
    source, writer = gguf.GGUFReader(data / "llama.gguf"), gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    for key, field in source.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, field.contents(), *field.types)
    writer.add_chat_template("{% for message in messages %}{{ message.content }}\n{% endfor %}")
    for tensor in source.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    (tmp_path / "tests").symlink_to(ROOT / "tests")
    shutil.copytree(Path(bl.__file__).parent / "kernels", tmp_path / "src/bitlane/kernels")
    monkeypatch.chdir(tmp_path)


@each(lambda page: blocks(page, ("python", "py")))
def test_programs_run(page):
    """The blocks of a page are one program."""
    exec(compile("\n".join(blocks(page, ("python", "py"))), page, "exec"), {})


@each(commands)
def test_commands_run(page, monkeypatch):
    def answer_once(model, settings, listener):
        assert model.chat([{"role": "user", "content": "Hi"}], max_tokens=1).usage.prompt_tokens

    monkeypatch.setattr(server, "serve", answer_once)
    for line in commands(page):
        program, *words = shlex.split(line.removeprefix("git diff | "), comments=True)
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Hello\n")))
        if program == "bitlane" and NEEDS_A_GPU.search(line):
            typer.main.get_command(app).commands[words[0]].make_context(words[0], words[1:])
        elif program == "bitlane":
            assert not app([*words, *["--port", "0"] * (words[0] == "serve")], standalone_mode=False), line
        elif program == "python":
            parse_only(words, monkeypatch)
        elif program == "cd":
            monkeypatch.chdir(words[0])
        elif program == "clang-22":
            subprocess.run(line, shell=True, check=True)
        else:
            assert STEPS_OF_CI.match(line), f"nothing runs this: {line}"


def parse_only(words, monkeypatch):
    """A benchmark needs llama.cpp, and minutes."""
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser, *arguments):
        parse(parser, *arguments)
        sys.exit(0)

    with monkeypatch.context() as patched, pytest.raises(SystemExit, match="0"):
        patched.syspath_prepend((ROOT / words[0]).parent)
        patched.setattr(sys, "argv", words)
        patched.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
        runpy.run_path(str(ROOT / words[0]), run_name="__main__")
