"""The command line as a process of its own: pipes and signals."""

import os
import signal
import subprocess
import sys

import pytest

PATIENCE_SECONDS = 60


@pytest.fixture
def start(data, tmp_path):
    """Starts a command on a model that has no end token."""
    endless, processes = tmp_path / "endless.gguf", []
    endless.write_bytes((data / "mamba.gguf").read_bytes().replace(b"eos_token", b"any_token").replace(b"<|", b"<!", 3))

    def started(command, *arguments, **streams):
        model = "-m", endless, "--device", "cpu", "-t", "1"
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
        process = subprocess.Popen(
            [sys.executable, "-m", "bitlane", command, *model, *arguments],
            **{"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams,
            env=environment | {"PYTHONIOENCODING": "ascii"},
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # background jobs ignore it
        )
        processes.append(process)
        return process

    yield started
    for process in processes:
        process.kill()
        process.communicate()


@pytest.mark.parametrize(
    "command", [["run", "-p", "Hello", "--temp", "0"], ["bench", "-p", "1", "-n", "0"]], ids=["run", "bench"]
)
def test_a_closed_pipe_ends_quietly(start, command):
    reading, writing = os.pipe()
    os.close(reading)
    process = start(*command, stdout=writing)
    os.close(writing)
    assert b"Error" not in process.communicate(timeout=PATIENCE_SECONDS)[1]
    assert process.returncode == 1


@pytest.mark.parametrize(("closing", "status", "message"), [("<&-", 0, b"tokens/s"), (">&-", 1, b"output is closed")])
def test_a_closed_standard_stream_gives_no_traceback(data, closing, status, message):
    command = [sys.executable, "-m", "bitlane", "run", "-m", data / "mamba.gguf", "--device", "cpu", "-n", "2"]
    process = subprocess.run(["sh", "-c", f'"$@" -p Hello {closing}', "sh", *command], input=b"", capture_output=True)
    assert process.returncode == status
    assert message in process.stderr and b"Traceback" not in process.stderr


def test_ctrl_c_ends_a_generation_quietly(start):
    process = start("run", "-p", "Hello", "--temp", "0")
    process.stdout.read(20)
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=PATIENCE_SECONDS)[1].count(b"\n") == 1  # the model's description
    assert process.returncode == 130
