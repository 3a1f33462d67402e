"""The template argument of kernels/gpu/mul_mat/known.h."""

from collections.abc import Sequence

from bitlane.backends.gpu.mul_mat import operands
from bitlane.ops import MulMatIndexed, Projection
from bitlane.ops.curve import Curve
from bitlane.tensor import F32


def has(**facts: object) -> str:
    return " | ".join(f"has_{name}" for name, holds in facts.items() if holds) or "0"


def of_activation(node: Projection, *, gated: bool = True) -> dict[str, object]:
    """`gated` is false for a kernel that is given x with the gate applied."""
    head, gate = operands.head_of(node), gated and node.gate and node.gate.size
    return {
        "row_norm": node.norm and not head,
        "head_norm": head,
        "silu_gate": gate and node.curve is Curve.SILU,
        "other_gate": gate and node.curve is not Curve.SILU,
    }


def of_results(node: Projection, alike: Sequence[operands.Product]) -> dict[str, object]:
    residual = operands.residual_of(node)
    return {
        "routing": isinstance(node, MulMatIndexed),
        "siblings": len(alike) > 1,
        "residual": residual,
        "halves": any(each.dtype != F32 for each in filter(None, (residual, *node.outs))),
    }
