"""Weights as floats: all of them, or chosen rows."""

from bitlane import ops
from bitlane.backends.cpu.device import Call, Cpu, call
from bitlane.backends.cpu.layers.views import tasks_for
from bitlane.backends.cpu.mul_mat.codecs import float_rows, matrix_count, weights
from bitlane.backends.kernel import Kernel, Refusal, need_dense, need_rows
from bitlane.quants import is_quantized
from bitlane.tensor import FLOATS, I32, Tensor


def _dequantize_gate(node: ops.Dequantize, cpu: Cpu) -> Refusal | None:
    return need_dense(node.out, dtypes=FLOATS)


def _dequantize_plan(node: ops.Dequantize, cpu: Cpu) -> list[Call]:
    if not node.out.size:
        return []
    out = node.out.reshape(-1, node.out.shape[-1])
    count, tasks, matrices = out.shape[0], tasks_for(cpu, out.shape[0], out.size), weights(cpu, node.weight)
    if not is_quantized(node.weight):
        return [call("get_float8_rows", tasks, float_rows(out), None, count, matrices, count)]
    return [call("dequantize", tasks, float_rows(out), matrices, matrix_count(node.weight.shape))]


def _rows_gate(node: ops.GetRows, cpu: Cpu) -> Refusal | None:
    table = node.table if isinstance(node.table, Tensor) else None
    return need_rows(node.out, table, dtypes=FLOATS) or need_dense(node.ids, dtypes=(I32,))


def _rows_plan(node: ops.GetRows, cpu: Cpu) -> list[Call]:
    tasks = tasks_for(cpu, node.ids.size, node.out.size)
    arguments = float_rows(node.out), node.ids, node.ids.size
    if isinstance(node.table, Tensor):
        return [call("get_float_rows", tasks, *arguments, float_rows(node.table), *node.table.shape)]
    if not is_quantized(node.table):
        return [call("get_float8_rows", tasks, *arguments, weights(cpu, node.table), node.table.shape[0])]
    return [call("get_packed_rows", tasks, *arguments, weights(cpu, node.table))]


KERNELS = (
    Kernel("dequantize", ops.Dequantize, _dequantize_gate, _dequantize_plan),
    Kernel("get_rows", ops.GetRows, _rows_gate, _rows_plan),
)
