"""Weights as kernels/cpu/mul_mat takes them: each type's codec, and the arguments that describe a matrix."""

import ctypes
import math
from functools import cache

from bitlane.backends import native
from bitlane.backends.cpu.device import Cpu
from bitlane.backends.cpu.mul_mat.tables import lookup_tables
from bitlane.backends.steps import Argument
from bitlane.ops import Operand
from bitlane.quants import Family, Packed
from bitlane.tensor import FLOATS, Shape, Tensor, round_up
from bitlane.tensor.dtypes import NATIVE_NAMES

RUN = 32  # values of k in a record


class Codec(ctypes.Structure):
    """The start of the struct in codec.h."""

    _fields_ = [
        (name, ctypes.c_int64)
        for name in (
            *("lanes", "block_bytes", "record_bytes", "gemm_width", "slab", "streams"),
            *("encode", "multiply_panel", "multiply_shared_panel"),
        )
    ]

    @property
    def address(self) -> int:
        return ctypes.addressof(self)


@cache
def _codec(isa: str, name: str) -> Codec:
    return Codec.from_address(native.entry_point(native.library(f"cpu_{isa}"), f"codec_{name}"))


def codec_of(cpu: Cpu, weight: Operand) -> Codec:
    if isinstance(weight, Tensor):
        return _codec(cpu.isa, NATIVE_NAMES[weight.dtype])
    return _codec(cpu.isa, "widened_" * bool(weight.widened_from) + weight.format.name)


@cache
def amx_codec(isa: str) -> Codec | None:
    """None unless the instruction set, the processor and the system all allow it."""
    return _codec(isa, "amx") if native.library(f"cpu_{isa}").bl_enable_amx() else None


def packed_strides(cpu: Cpu, weight: Packed) -> tuple[int, int]:
    """The bytes of a row, and of a matrix with its rows padded to whole tiles. Floats have no tiles."""
    codec, format, shape = codec_of(cpu, weight), weight.format, weight.shape
    row_bytes = shape[-1] // format.block_weights * int(codec.block_bytes)
    return row_bytes, round_up(shape[-2], 1 if format.family is Family.FLOAT else codec.lanes) * row_bytes


def matrix_count(shape: Shape) -> int:
    return math.prod(shape[:-2])


def weights(cpu: Cpu, weight: Operand) -> Argument:
    tables = None
    if isinstance(weight, Tensor):
        strides = weight.strides[-2], weight.strides[0]
    else:
        format = weight.format
        strides = packed_strides(cpu, weight)
        if format.codebook is not None:
            tables = cpu.constant(("lookup tables", format), lambda: lookup_tables(format, cpu.isa))
    return codec_of(cpu, weight).address, weight, tables, *weight.shape[-2:], *strides, cpu.has_deep_l1


def float_rows(matrix: Tensor) -> Argument:
    return matrix, matrix.step(0), FLOATS.index(matrix.dtype)
