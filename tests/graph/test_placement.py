from dataclasses import replace

import numpy as np
import pytest

from bitlane import ops
from bitlane.backends import open_device
from bitlane.backends.kernel import need_dense
from bitlane.backends.reference import Reference
from bitlane.errors import BitlaneError
from bitlane.graph import Arenas, Placer, Plan, Program
from bitlane.graph.memory import plan_arena
from bitlane.harness.check import nmse
from bitlane.harness.explain import explain_plans
from bitlane.tensor import BF16, F32, Buffer, Role

PROJECTIONS, TOKENS, WIDTH, RANK = 18, 8, 124, 92


@pytest.fixture
def picky(gpu, monkeypatch):
    """A GPU whose products want packed rows."""

    def stricter(kernel):
        return replace(kernel, gate=lambda node, device: need_dense(node.x) or kernel.gate(node, device))

    monkeypatch.setattr(gpu, "kernels", [stricter(k) if issubclass(ops.MulMat, k.op) else k for k in gpu.kernels])
    return gpu


def projections(device):
    """Like Mamba's dt projection, each reads a slice of columns. Returns the nodes and their result."""
    rng = np.random.default_rng(0)
    x = device.upload(rng.standard_normal((TOKENS, WIDTH), np.float32), Role.PORT)
    scale, out = device.upload(np.ones(WIDTH, np.float32)), device.zeros(x.shape, F32, Role.PORT)
    with ops.trace() as nodes:
        for _ in range(PROJECTIONS):
            weight = device.upload(rng.standard_normal((WIDTH, RANK), np.float32).astype(BF16))
            x = ops.mul_mat(weight, ops.rms_norm(x, scale, 1e-6)[:, :RANK])
        ops.emit(ops.RmsNorm(out, x, scale, 1e-6))
    return nodes, out


def run(device, **options):
    nodes, out = projections(device)
    plan = Plan(nodes, Placer([device, open_device("cpu")], **options))
    Program(plan, Arenas()).run()
    return explain_plans([plan], device), device.download(out)


def test_densify_keeps_gapped_projections_on_the_device(picky):
    cut, cut_result = run(picky, disabled=["densify"])
    assert cut["summary"] == f"37 nodes, 18 off {picky} (mul_mat x 18), 37 splits"
    whole, result = run(picky)
    assert whole["summary"] == f"37 nodes, 0 off {picky}, 1 split"
    assert (whole["densify_copies"], whole["densify_bytes"]) == (18, 18 * TOKENS * RANK * 4)
    assert nmse(cut_result, result) < 2e-4
    assert nmse(result, run(Reference())[1]) < 2e-4


def test_strict_mode_names_the_node_and_the_reason(picky):
    with pytest.raises(BitlaneError, match=r"node 1, mul_mat\(bfloat16\[124, 92\], float32\[8, 92\].*is not packed"):
        run(picky, disabled=["densify"], strict=True)


def test_real_kernels_read_gapped_rows_as_they_are(device):
    report = explain_plans([Plan(projections(device)[0], Placer([device]))], device)
    assert (report["densify_copies"], report["splits"]) == (0, 1)


def test_readers_of_a_view_share_its_copy_until_it_changes(picky):
    x, weight = picky.zeros((TOKENS, WIDTH), F32, Role.PORT), picky.zeros((16, RANK), BF16, Role.WEIGHT)
    with ops.trace() as nodes:
        ops.mul_mat(weight, x[:, :RANK])
        ops.mul_mat(weight, x[:, :RANK])
        ops.copy(x[0], x[1])
        ops.mul_mat(weight, x[:, :RANK])
    assert [placed.densifies for placed in Plan(nodes, Placer([picky])).placed] == [1, 0, 0, 0, 1, 0]


def test_an_arena_reuses_only_what_is_dead():
    a, b, c = Buffer(1000), Buffer(1000), Buffer(600)
    offsets, size = plan_arena([[a], [a, b], [b, c]])
    assert offsets[a] == offsets[c] != offsets[b]
    assert size == 2048
