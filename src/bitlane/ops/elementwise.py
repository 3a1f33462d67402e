"""add, mul, the gated products and soft_cap: two matrices, element by element. The second is broadcast to the first."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from bitlane.ops.curve import Curve
from bitlane.ops.node import Host, Node, emit
from bitlane.tensor import Tensor


@dataclass(eq=False)
class Elementwise(Node):
    out: Tensor  # (tokens, width), as a and b are
    a: Tensor
    b: Tensor

    @property
    def b_is_scalar(self) -> bool:
        """Whether it has one number for a whole row."""
        return self.b.strides[-1] == 0


class Add(Elementwise):
    NAME = "add"

    def define(self, host: Host) -> None:
        host(self.out)[...] = host(self.a) + host(self.b)


class Mul(Elementwise):
    NAME = "mul"

    def define(self, host: Host) -> None:
        host(self.out)[...] = host(self.a) * host(self.b)


class SoftCap(Elementwise):
    NAME = "soft_cap"

    def define(self, host: Host) -> None:
        host(self.out)[...] = host(self.b) * np.tanh(host(self.a) / host(self.b))


class Gated(Elementwise):
    CURVE: ClassVar[Curve]

    def define(self, host: Host) -> None:
        host(self.out)[...] = self.CURVE.of(host(self.a)) * host(self.b)


class SiluMul(Gated):
    NAME, CURVE = "silu_mul", Curve.SILU


class GeluTanhMul(Gated):
    NAME, CURVE = "gelu_tanh_mul", Curve.GELU_TANH


class GeluMul(Gated):
    NAME, CURVE = "gelu_mul", Curve.GELU


class ReluMul(Gated):
    NAME, CURVE = "relu_mul", Curve.RELU


ELEMENTWISE: tuple[type[Elementwise], ...] = (Add, Mul, SoftCap, SiluMul, GeluTanhMul, GeluMul, ReluMul)


def _apply(op: type[Elementwise], a: Tensor, b: Tensor) -> Tensor:
    out = Tensor.empty(a.shape)
    emit(op(out, a, b.broadcast_to(a.shape)))
    return out


def add(a: Tensor, b: Tensor) -> Tensor:
    return _apply(Add, a, b)


def mul(a: Tensor, b: Tensor) -> Tensor:
    return _apply(Mul, a, b)


def soft_cap(x: Tensor, cap: Tensor, out: Tensor | None = None) -> Tensor:
    out = out or Tensor.empty(x.shape)
    emit(SoftCap(out, x, cap.broadcast_to(x.shape)))
    return out


def silu_mul(gate: Tensor, x: Tensor) -> Tensor:
    return _apply(SiluMul, gate, x)


def gelu_tanh_mul(gate: Tensor, x: Tensor) -> Tensor:
    return _apply(GeluTanhMul, gate, x)


def gelu_mul(gate: Tensor, x: Tensor) -> Tensor:
    return _apply(GeluMul, gate, x)


def relu_mul(gate: Tensor, x: Tensor) -> Tensor:
    """With one tensor for both, this is the squared ReLU."""
    return _apply(ReluMul, gate, x)
