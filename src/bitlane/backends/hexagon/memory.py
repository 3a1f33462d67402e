"""The memory that this process and the emulated DSP share."""

import mmap
import os
import threading
import weakref
from dataclasses import dataclass

from bitlane._executor import address_of
from bitlane.errors import BitlaneError
from bitlane.tensor import round_up

# Where it lies among the DSP's 32-bit addresses. Only the pages in use take up memory.
SHARED_BASE, SHARED_BYTES = 0x8000_0000, 0x7000_0000


@dataclass(eq=False)
class Block:
    """Its bytes may be given out again once nothing refers to it."""

    memory: "SharedMemory"
    start: int
    end: int

    @property
    def address(self) -> int:
        return self.memory.address + self.start


class SharedMemory:
    def __init__(self) -> None:
        try:
            self.file = os.memfd_create("bitlane-hexagon")
            weakref.finalize(self, os.close, self.file)
            os.ftruncate(self.file, SHARED_BYTES)
            self._mapping = mmap.mmap(self.file, SHARED_BYTES)
        except OSError as error:
            raise BitlaneError(f"hexagon cannot map its shared memory ({error.strerror}); see `ulimit -a`") from None
        self.address = address_of(self._mapping)
        self._blocks: weakref.WeakSet[Block] = weakref.WeakSet()
        self._lock = threading.Lock()

    def free_bytes(self) -> int:
        with self._lock:
            return SHARED_BYTES - sum(block.end - block.start for block in self._blocks)

    def allocate(self, nbytes: int) -> Block | None:
        """Zeroed pages, in the first gap that fits."""
        size, start = round_up(max(nbytes, 1), mmap.PAGESIZE), 0
        with self._lock:
            for block in sorted(self._blocks, key=lambda block: block.start):
                if block.start - start >= size:
                    break
                start = block.end
            if start + size > SHARED_BYTES:
                return None
            self._mapping.madvise(mmap.MADV_REMOVE, start, size)
            self._blocks.add(block := Block(self, start, start + size))
            return block

    def dsp_address(self, address: int) -> int:
        return address - self.address + SHARED_BASE
