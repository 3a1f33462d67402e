"""The `hexagon` device."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bitlane.backends.device import Device
from bitlane.backends.hexagon import copies, toolchain
from bitlane.backends.hexagon.emulator import Emulator
from bitlane.backends.hexagon.memory import SharedMemory
from bitlane.backends.native import KERNEL_SOURCES
from bitlane.backends.steps import Executable, Locate, Location, Step, Words
from bitlane.errors import BitlaneError, OutOfMemory
from bitlane.tensor import Buffer, Role, Tensor


@dataclass
class _Commands:
    emulator: Emulator
    commands: list[list[int]]

    def run(self, addresses: Sequence[int], stream: int | None) -> None:
        for command in self.commands:
            self.emulator.run(command)


class Hexagon(Device):
    name = "hexagon"
    description = (
        "concat and copy on a v73 DSP under QEMU, with modelled DMA; checked bit for bit there, never run on hardware"
    )
    kernels = copies.KERNELS
    is_coprocessor = True
    shares_host_memory = False

    def __init__(self, kernels: Path = KERNEL_SOURCES) -> None:
        super().__init__()
        toolchain.require_programs()
        self._memory = SharedMemory()
        self._checked = Emulator(self._memory, kernels, checks_gathers=True)
        self._unchecked = Emulator(self._memory, kernels, checks_gathers=False)

    def free_memory(self) -> int:
        return min(self._memory.free_bytes(), super().free_memory())

    def allocate(self, nbytes: int, role: Role) -> Buffer:
        block = self._memory.allocate(nbytes)
        if not block:
            raise OutOfMemory(self.name, nbytes, self.free_memory(), "use a smaller batch, or another device")
        return Buffer(nbytes, role, self.name, block.address, block)

    def link(self, steps: Sequence[Step], locate: Locate, *, replayed: bool = False) -> Executable:
        return _Commands(self._checked, [self._command(step, locate) for step in steps])

    def count_packets(self, steps: Sequence[Step], locate: Locate) -> int:
        """Run steps with no checks in their loops, as hardware would. The work of the DMA model is left out."""
        return sum(self._unchecked.run(self._command(step, locate)) for step in steps)

    def _command(self, step: Step, locate: Locate) -> list[int]:
        words = Words(lambda buffer: Location(self._memory.dsp_address(locate(buffer).address)))
        words.append(step.arguments)
        return words.values

    def stream_read(self, source: Tensor) -> tuple[list[Step], Tensor]:
        raise BitlaneError("hexagon is emulated, so its times mean nothing; perf-ops counts its packets")
