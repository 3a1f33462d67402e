"""An op case, and the operands that it is built from."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, lru_cache

import numpy as np

from bitlane.backends import Device
from bitlane.backends.device import host_view
from bitlane.ops import Node, Operand, trace
from bitlane.quants import BlockFormat, weight_type
from bitlane.tensor import ALIGNMENT, F32, U8, Array, Buffer, DType, Role, Shape, Tensor

GUARD_BYTES = ALIGNMENT
POISON = 0xFF  # a NaN in every float type


@dataclass(frozen=True)
class Case:
    op: str
    name: str
    build: Callable[["Inputs"], object]  # makes operands and calls ops on them
    bound: float = 0.0  # the greatest NMSE against the definition; at zero the bits must be equal

    def __str__(self) -> str:
        return f"{self.op} {self.name}"


@cache
def _block_pool(format: BlockFormat) -> tuple[Array, Array]:
    """Random blocks and their values. Only those whose scales happen to be ordinary are kept."""
    count = 2**20 // format.block_weights
    blocks = np.random.default_rng(0).integers(0, 256, (count, format.block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        values = format.decode(blocks)
        spread = np.sqrt(np.square(values).mean(-1))
    ordinary = (spread > 0.05) & (spread < 1)
    return blocks[ordinary], values[ordinary]


@lru_cache(maxsize=2)
def random_weights(type_name: str, shape: Shape, seed: int = 0) -> tuple[Array, Array]:
    """GGUF blocks of any type, uint8 (..., bytes a row), and their float32 values."""
    kind, rng = weight_type(type_name), np.random.default_rng([seed, *shape])
    if not isinstance(kind, BlockFormat):
        floats = rng.standard_normal(shape, np.float32).astype(kind)
        return floats.view(np.uint8), floats.astype(np.float32)
    blocks, values = _block_pool(kind)
    picks = rng.integers(len(blocks), size=(*shape[:-1], shape[-1] // kind.block_weights))
    return blocks[picks].reshape(*shape[:-1], -1), values[picks].reshape(shape)


class Inputs:
    """Builds a case on a device. Builds that share `drawn` get the same values."""

    def __init__(self, device: Device, drawn: list[Array], *, decoded: bool = False) -> None:
        """With `decoded`, weights are their float32 values in host memory, which spares an oracle the decoding."""
        self.device, self._drawn, self._decoded = device, drawn, decoded
        self._draws = self._weights = 0

    def build(self, case: Case) -> list[Node]:
        """The case's nodes. What they write is given poisoned memory of its own."""
        with trace() as nodes:
            case.build(self)
        for buffer in {out.buffer: None for node in nodes for out in node.writes()}:
            if buffer.role is Role.TRANSIENT:
                buffer.back_with(self._guarded(np.full(buffer.nbytes, POISON, np.uint8), Role.PORT))
        return nodes

    def _guarded(self, array: Array, role: Role) -> Buffer:
        whole = self.device.allocate(array.nbytes + 2 * GUARD_BYTES, role)
        guard = np.full(GUARD_BYTES, POISON, np.uint8)
        for offset, part in ((0, guard), (GUARD_BYTES, array), (GUARD_BYTES + array.nbytes, guard)):
            self.device.write(whole.address + offset, np.ascontiguousarray(part))
        return replace(whole, nbytes=array.nbytes, address=whole.address + GUARD_BYTES)

    def array(self, array: Array, role: Role = Role.PORT) -> Tensor:
        """A dense tensor with guard bytes on both sides. Take views of it for other layouts."""
        return Tensor.dense(self._guarded(array, role), array.shape, array.dtype)

    def random(self, draw: Callable[[np.random.Generator], Array], role: Role = Role.PORT) -> Tensor:
        if self._draws == len(self._drawn):
            self._drawn.append(draw(np.random.default_rng(self._draws)))
        self._draws += 1
        return self.array(self._drawn[self._draws - 1], role)

    def normal(self, *shape: int, dtype: DType = F32, scale: float = 1, role: Role = Role.PORT) -> Tensor:
        return self.random(lambda rng: (rng.standard_normal(shape, np.float32) * scale).astype(dtype), role)

    def uniform(self, low: float, high: float, *shape: int, role: Role = Role.WEIGHT) -> Tensor:
        return self.random(lambda rng: rng.uniform(low, high, shape).astype(np.float32), role)

    def bits(self, *shape: int, dtype: DType = F32) -> Tensor:
        """Every bit pattern, NaN payloads among them."""
        size = Tensor.empty(shape, dtype).nbytes
        return self.random(lambda rng: np.frombuffer(rng.bytes(size), dtype).reshape(shape))

    def weight(self, type_name: str, *shape: int) -> Operand:
        blocks, values = random_weights(type_name, shape, self._weights)
        self._weights += 1
        return host_view(values) if self._decoded else self.device.load_weight(weight_type(type_name), blocks)


def guarded_bytes(device: Device, buffer: Buffer) -> Array:
    """A buffer that `Inputs` made, with its guards."""
    size = buffer.nbytes + 2 * GUARD_BYTES
    return device.download(Tensor(buffer, U8, (size,), (1,), -GUARD_BYTES))
