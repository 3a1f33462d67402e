"""The QEMU process that stands in for the DSP. Its other half is kernels/hexagon/emulator/main.c."""

import struct
import subprocess
import tempfile
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from bitlane.backends.hexagon import toolchain
from bitlane.backends.hexagon.memory import SHARED_BASE, SHARED_BYTES, SharedMemory
from bitlane.errors import BitlaneError

VTCM_BYTES = 256 << 10  # one page, which is what a kernel may use
WORD_BYTES = 4


class Emulator:
    """It is built and started at its first command, and started again after a fault."""

    def __init__(self, memory: SharedMemory, kernels: Path, *, checks_gathers: bool) -> None:
        self._memory, self._kernels, self._checks_gathers = memory, kernels, checks_gathers
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def run(self, command: Sequence[int]) -> int:
        """Returns the packets that the kernel executed."""
        with self._lock:
            # An interrupt loses the process, so that its late answer is not taken for that of the next command.
            process, self._process = self._process or self._start(), None
            assert process.stdout
            try:
                _send(process, WORD_BYTES * len(command), *command)
                answer = process.stdout.read(WORD_BYTES)
            except BaseException:
                _stop(process)
                raise
            if not answer:
                fault = process.communicate()[1].decode(errors="replace").strip().partition("\n")[0]
                raise BitlaneError(f"the emulated DSP stopped: {fault or f'status {process.returncode}'}")
            self._process = process
            return int.from_bytes(answer, "little")

    @cached_property
    def _program(self) -> Path:
        folder = tempfile.TemporaryDirectory(prefix="bitlane-hexagon-")
        weakref.finalize(self, folder.cleanup)
        machine = {"SHARED_BASE": SHARED_BASE, "SHARED_BYTES": SHARED_BYTES, "VTCM_PAGE_BYTES": VTCM_BYTES}
        defines = ["-DBL_MODEL_DMA", *(f"-D{name}={value}u" for name, value in machine.items())]
        defines += ["-DBL_CHECK_GATHERS"] * self._checks_gathers
        program = Path(folder.name) / "dsp"
        toolchain.link(program, self._kernels, sorted(self._kernels.glob("hexagon/**/*.c*")), *defines)
        return program

    def _start(self) -> subprocess.Popen[bytes]:
        # QEMU 7 knows no processor after v67, but runs the instructions that the kernels use.
        process = subprocess.Popen(
            [toolchain.QEMU, "-cpu", "v67", self._program],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=[self._memory.file],
            start_new_session=True,  # Ctrl-C is for this process to handle
        )
        weakref.finalize(self, _stop, process)
        _send(process, self._memory.file)
        return process


def _send(process: subprocess.Popen[bytes], *words: int) -> None:
    assert process.stdin
    with suppress(BrokenPipeError):  # the missing answer reports it
        process.stdin.write(struct.pack(f"<{len(words)}I", *(word % 2**32 for word in words)))
        process.stdin.flush()


def _stop(process: subprocess.Popen[bytes]) -> None:
    with suppress(BrokenPipeError), process:
        process.kill()
