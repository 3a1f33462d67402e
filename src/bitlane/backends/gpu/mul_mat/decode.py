"""Weights as floats: dequantize and get_rows."""

import math

from bitlane.backends.gpu.device import WARP, Gpu, Launch, instance, launch
from bitlane.backends.gpu.mul_mat import tiles
from bitlane.backends.gpu.mul_mat.operands import kind_of, rows, strides_of
from bitlane.backends.kernel import Kernel, Refusal, need_dense, need_rows
from bitlane.ops import Dequantize, GetRows, Operand
from bitlane.quants import Packed, is_quantized
from bitlane.tensor import FLOATS, I32, Tensor, ceil_div

WARPS = 4


def decode_rows(device: Gpu, out: Tensor, weight: Operand, *, first: int = 0, ids: Tensor | None = None) -> Launch:
    """Fill out with the rows that `ids` names, or with those from `first` on."""
    count, k = out.size // out.shape[-1], out.shape[-1]
    if not is_quantized(weight):
        kernel = instance("mul_mat/pick_rows.cu", "pick_rows", kind_of(weight))
        table = weight, strides_of(weight)[0], ids, first, math.prod(weight.shape[:-1]), k
        return launch(kernel, count, WARPS * WARP, rows(out), *table)
    assert isinstance(weight, Packed)
    return launch(
        instance("mul_mat/decode_rows.cu", "decode_rows", weight.format),
        ceil_div(tiles.bands_of(count) * tiles.steps_of(k), WARPS),
        WARPS * WARP,
        *(rows(out), weight, tiles.codebook(device, weight.format), ids, first, count, weight.shape[-2], k),
        tiles.band_bytes(weight.format, k),
    )


def _gate_dequantize(node: Dequantize, device: Gpu) -> Refusal | None:
    return (need_rows if node.out.ndim == 2 else need_dense)(node.out, dtypes=FLOATS)


def _plan_dequantize(node: Dequantize, device: Gpu) -> list[Launch]:
    return [decode_rows(device, node.out, node.weight)] if node.out.size else []


def _gate_get_rows(node: GetRows, device: Gpu) -> Refusal | None:
    table = node.table if isinstance(node.table, Tensor) else None
    return need_rows(node.out, table, dtypes=FLOATS) or need_dense(node.ids, dtypes=(I32,))


def _plan_get_rows(node: GetRows, device: Gpu) -> list[Launch]:
    return [decode_rows(device, node.out, node.table, ids=node.ids)] if node.out.size else []


KERNELS = (
    Kernel("dequantize", Dequantize, _gate_dequantize, _plan_dequantize),
    Kernel("get_rows", GetRows, _gate_get_rows, _plan_get_rows),
)
