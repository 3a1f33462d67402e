"""What every backend provides: memory, a list of kernels, and a way to run their steps."""

import ctypes
import mmap
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from bitlane._executor import address_of
from bitlane.backends import host
from bitlane.backends.kernel import Kernel
from bitlane.backends.steps import Executable, Locate, Location, Step, seconds_of
from bitlane.errors import OutOfMemory
from bitlane.ops import Operand
from bitlane.quants import BlockFormat, Packed
from bitlane.tensor import ALIGNMENT, U8, Array, Buffer, DType, Role, Shape, Tensor

Pack = Callable[[BlockFormat, Array], Packed]


class Device(ABC):
    """The methods here suit memory in this process; a device with its own overrides them."""

    name: str
    description: str
    kernels: Sequence[Kernel[Any, Any]]  # the first whose gate accepts a node gets it
    is_gpu = False
    is_coprocessor = False  # holds no part of a model, and serves the CPU with the ops that it has kernels for
    shares_host_memory = True  # the host can use its addresses
    is_integrated = False  # a GPU whose memory is taken from the host's

    def __init__(self) -> None:
        self._constants: dict[Hashable, Tensor] = {}

    @abstractmethod
    def link(self, steps: Sequence[Step], locate: Locate, *, replayed: bool = False) -> Executable:
        """`replayed` promises many runs at fixed addresses on the device's own stream."""

    def pack(self, format: BlockFormat, blocks: Array) -> Packed:
        """From dense GGUF blocks, uint8 (rows, bytes) or (experts, rows, bytes), to this device's layout."""
        return Packed(self.upload(blocks).buffer, format, format.weights_shape(blocks.shape))

    def packer(self) -> Pack:
        """As `pack`, for many weights. It may hold some memory until it is dropped."""
        return self.pack

    def packed_bytes(self, weight: Packed) -> int:
        """What `pack` will take, with this device's padding."""
        return weight.nbytes

    def widened_bytes(self, weight: Packed) -> int:
        """What `widen` will take, or 0 if these weights would be no faster for it."""
        return 0

    def widen(self, weight: Packed) -> Buffer:
        """As `pack` of `weight.widened_from()`, into a layout that takes more memory and gives the same results."""
        raise NotImplementedError

    def unpack(self, weight: Packed) -> Array:
        """The bytes that `pack` was given."""
        return self.download(Tensor.dense(weight.buffer, weight.blocks_shape, U8))

    @abstractmethod
    def stream_read(self, source: Tensor) -> tuple[list[Step], Tensor]:
        """Steps that each only read `source`, whole mebibytes, in some way, and the partial sums of its words."""

    def must_compile(self, steps: Iterable[Step]) -> bool:
        """Whether linking these steps would have to run a compiler."""
        return False

    def compile(self, steps: Iterable[Step]) -> None:  # noqa: B027
        """Spare later links the compiler."""

    def free_memory(self) -> int:
        return host.free_memory()

    @property
    def opening_bytes(self) -> int:
        """The memory that it took to open the device."""
        return 0

    def footprint(self, nbytes: int) -> int:
        """What allocating so many takes from the free memory."""
        return nbytes

    def allocate(self, nbytes: int, role: Role) -> Buffer:
        """Zeroed memory, which is freed with its buffer."""
        try:
            owner = _host_memory(nbytes)
        except (MemoryError, OSError):
            raise OutOfMemory(self.name, nbytes, self.free_memory()) from None
        address = address_of(owner)
        return Buffer(nbytes, role, self.name, address + -address % ALIGNMENT, owner)

    def write(self, address: int, source: Array) -> None:
        """Copy a dense array in, after the work that was started before."""
        ctypes.memmove(address, address_of(source), source.nbytes)

    def write_joined(self, address: int, pieces: Sequence[bytes | memoryview]) -> None:
        self.write(address, np.frombuffer(b"".join(pieces), U8))

    def read(self, address: int, out: Array) -> None:
        """Fill a dense array, once the work that was started before is done."""
        ctypes.memmove(address_of(out), address, out.nbytes)

    def synchronize(self) -> None:  # noqa: B027
        """Wait for the work on the device's own stream."""

    def zeros(self, shape: Shape, dtype: DType, role: Role) -> Tensor:
        tensor = Tensor.empty(shape, dtype)
        return replace(tensor, buffer=self.allocate(tensor.nbytes, role))

    def upload(self, array: Array, role: Role = Role.WEIGHT) -> Tensor:
        tensor = self.zeros(array.shape, array.dtype, role)
        self.write(tensor.buffer.address, np.ascontiguousarray(array))
        return tensor

    def download(self, tensor: Tensor) -> Array:
        low, high = tensor.span
        raw = np.empty(high - low, np.uint8)
        self.read(tensor.buffer.address + low, raw)
        return np.ndarray(tensor.shape, tensor.dtype, raw, tensor.offset - low, tensor.strides)

    def load_weight(self, kind: BlockFormat | DType, blocks: Array) -> Operand:
        """From uint8 (..., bytes a row), as a GGUF file holds them."""
        blocks = np.ascontiguousarray(blocks)
        return self.pack(kind, blocks) if isinstance(kind, BlockFormat) else self.upload(blocks.view(kind))

    def read_weight(self, weight: Operand) -> Array:
        """The bytes that `load_weight` was given."""
        return self.unpack(weight) if isinstance(weight, Packed) else self.download(weight).view(U8)

    def constant(self, key: Hashable, make: Callable[[], Array]) -> Tensor:
        """A table that plans share, uploaded at its first use."""
        if key not in self._constants:
            table = self.upload(make())
            self.synchronize()  # an eager call reads it on the caller's stream, which does not wait for ours
            self._constants.setdefault(key, table)
        return self._constants[key]

    def execute(self, steps: Sequence[Step]) -> None:
        """Run steps once, and wait. Their buffers must all have addresses."""
        self.link(steps, lambda buffer: Location(buffer.address)).run((), None)
        self.synchronize()

    def time_each(self, groups: Sequence[Sequence[Step]], locate: Locate) -> list[float]:
        """Run the groups of steps in order, and return the seconds of each."""
        return [seconds_of(executable) for executable in [self.link(steps, locate) for steps in groups]]

    def __str__(self) -> str:
        return self.name


def _host_memory(nbytes: int) -> object:
    huge_page = 2 << 20
    if nbytes < huge_page // 8:
        return np.zeros(nbytes + ALIGNMENT, np.uint8)
    # A mapping of its own goes back to the system when it is freed, and may use huge pages.
    memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def host_view(array: Array) -> Tensor:
    """A dense NumPy array as an argument of a step that runs on the host."""
    buffer = Buffer(array.nbytes, Role.PORT, address=address_of(array), owner=array, alignment=1)
    return Tensor.dense(buffer, array.shape, array.dtype)
