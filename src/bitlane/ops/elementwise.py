"""add, mul and silu_mul: two matrices, element by element. The second is broadcast to the first."""

from dataclasses import dataclass

from bitlane.ops.functions import silu
from bitlane.ops.node import Host, Node, emit
from bitlane.tensor import Tensor


@dataclass(eq=False)
class Elementwise(Node):
    out: Tensor  # (tokens, width), as a and b are
    a: Tensor
    b: Tensor


class Add(Elementwise):
    NAME = "add"

    def define(self, host: Host) -> None:
        host(self.out)[...] = host(self.a) + host(self.b)


class Mul(Elementwise):
    NAME = "mul"

    def define(self, host: Host) -> None:
        host(self.out)[...] = host(self.a) * host(self.b)


class SiluMul(Elementwise):
    NAME = "silu_mul"

    def define(self, host: Host) -> None:
        host(self.out)[...] = silu(host(self.a)) * host(self.b)


def _apply(op: type[Add | Mul | SiluMul], a: Tensor, b: Tensor) -> Tensor:
    out = Tensor.empty(a.shape)
    emit(op(out, a, b.broadcast_to(a.shape)))
    return out


def add(a: Tensor, b: Tensor) -> Tensor:
    return _apply(Add, a, b)


def mul(a: Tensor, b: Tensor) -> Tensor:
    return _apply(Mul, a, b)


def silu_mul(gate: Tensor, x: Tensor) -> Tensor:
    return _apply(SiluMul, gate, x)
