"""The ops: one file each, with its shape rule and its definition. Tensors are float32 unless a field says not."""

from bitlane.ops.add_low_rank import AddLowRank, add_low_rank
from bitlane.ops.attention import Attention, attention
from bitlane.ops.batch import Batch
from bitlane.ops.causal_conv import CausalConv, causal_conv
from bitlane.ops.clamped_swiglu import ClampedSwiglu, clamped_swiglu
from bitlane.ops.compound import Compound, ConvChain, RoutedAndShared
from bitlane.ops.concat import Concat, concat
from bitlane.ops.conv_update import ConvUpdate
from bitlane.ops.copy import Copy, copy, reshape
from bitlane.ops.delta_rule import DeltaRule, delta_rule
from bitlane.ops.dequantize import Dequantize, dequantize
from bitlane.ops.elementwise import (
    Add,
    Elementwise,
    Gated,
    Mul,
    SiluMul,
    add,
    gelu_mul,
    gelu_tanh_mul,
    mul,
    relu_mul,
    silu_mul,
    soft_cap,
)
from bitlane.ops.family import Family
from bitlane.ops.get_rows import GetRows, get_rows
from bitlane.ops.layer_norm import LayerNorm, layer_norm
from bitlane.ops.mix_experts import MixExperts, mix_experts
from bitlane.ops.mul_mat import MulMat, MulMatIndexed, Projection, mul_mat, mul_mat_indexed
from bitlane.ops.node import Node, Operand, emit, trace
from bitlane.ops.prepare_attention import PrepareAttention
from bitlane.ops.rms_norm import RmsNorm, rms_norm
from bitlane.ops.rope import Rope, rope
from bitlane.ops.route import Route, route
from bitlane.ops.sample import Sample, sample
from bitlane.ops.selective_scan import SelectiveScan, selective_scan
from bitlane.ops.store_cache import StoreCache, store_cache
from bitlane.ops.take import Take, take

__all__ = [
    "Add",
    "AddLowRank",
    "Attention",
    "Batch",
    "CausalConv",
    "ClampedSwiglu",
    "Compound",
    "Concat",
    "ConvChain",
    "ConvUpdate",
    "Copy",
    "DeltaRule",
    "Dequantize",
    "Elementwise",
    "Family",
    "Gated",
    "GetRows",
    "LayerNorm",
    "MixExperts",
    "Mul",
    "MulMat",
    "MulMatIndexed",
    "Node",
    "Operand",
    "PrepareAttention",
    "Projection",
    "RmsNorm",
    "Rope",
    "Route",
    "RoutedAndShared",
    "Sample",
    "SelectiveScan",
    "SiluMul",
    "StoreCache",
    "Take",
    "add",
    "add_low_rank",
    "attention",
    "causal_conv",
    "clamped_swiglu",
    "concat",
    "copy",
    "delta_rule",
    "dequantize",
    "emit",
    "gelu_mul",
    "gelu_tanh_mul",
    "get_rows",
    "layer_norm",
    "mix_experts",
    "mul",
    "mul_mat",
    "mul_mat_indexed",
    "relu_mul",
    "reshape",
    "rms_norm",
    "rope",
    "route",
    "sample",
    "selective_scan",
    "silu_mul",
    "soft_cap",
    "store_cache",
    "take",
    "trace",
]
