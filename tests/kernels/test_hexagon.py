import json
import shutil
import subprocess

import numpy as np
import pytest
from typer.testing import CliRunner

from bitlane import ops
from bitlane.backends.hexagon import toolchain
from bitlane.backends.hexagon.device import Hexagon
from bitlane.backends.hexagon.memory import SHARED_BYTES
from bitlane.backends.native import KERNEL_SOURCES
from bitlane.cli.app import app
from bitlane.engine.model import Model, open_runner
from bitlane.engine.settings import Settings
from bitlane.errors import BitlaneError, OutOfMemory
from bitlane.harness import explain
from bitlane.harness.case import Case
from bitlane.harness.cases import copies
from bitlane.harness.cases.copies import backward, broadcast, concat, conv_input, copy, dense, gapped, padded, stepped
from bitlane.harness.check import check, nmse
from bitlane.harness.packets import count_packets
from bitlane.tensor import F16, F32, I32, U8, Role, Tensor

pytestmark = pytest.mark.usefixtures("hexagon")

THREE_OF_FOUR = copy((8192, 3), gapped, new_shape=(3 * 8192,))


def columns(rows, of, first, last):
    def build(on):
        ops.copy(on.bits(rows, of)[:, first:last], Tensor.empty((rows, last - first)))

    return Case("copy", f"columns {first} to {last} of {rows}x{of}", build)


ROUTED = [
    # Every period of offsets, with a last chunk and a last period that are not whole.
    *(("short_rows", concat(1, ((5003, width - 1), dense), ((5003, 1), dense))) for width in range(2, 17)),
    *(("short_rows", conv_input(70_001, tokens)) for tokens in (1, 13)),
    *(("short_rows", conv_input(rows, 2, 3)) for rows in (33, 9001)),
    ("short_rows", THREE_OF_FOUR),
    ("short_rows", columns(20_000, 40, 37, 40)),
    ("short_rows", concat(1, ((999, 5), broadcast), ((999, 11), stepped), dtype=I32)),
    *(("block_copy", concat(0, ((40, 99), dense), ((11, 99), dense), dtype=dtype)) for dtype in (F32, F16, I32)),
    *(("row_copy", concat(1, ((40, 99), dense), ((40, 21), gapped), dtype=dtype)) for dtype in (F32, F16, I32)),
    # Each field of a descriptor overflows in turn, and then the chain.
    ("block_copy", copy((2**24 + 5,), dense, dtype=U8)),
    ("block_copy", copy((3, 2**16), gapped, dtype=U8)),
    ("row_copy", copy((2**16 + 1, 32), gapped, dtype=U8)),
    ("row_copy", columns(5, 2**14, 3, 40)),
    ("row_copy", copy((70, 3, 20), padded, padded)),
    ("row_copy", copy((70, 20), broadcast)),
    ("general_copy", copy((999, 3), backward)),
    ("general_copy", conv_input(999, 1, dtype=F16)),
]


@pytest.mark.parametrize("case", copies.TESTS, ids=str)
def test_shared_cases_agree_bit_for_bit(case, hexagon):
    outcome = check(case, hexagon)
    assert outcome.status == "OK", outcome


@pytest.mark.parametrize(("kernel", "case"), ROUTED, ids=str)
def test_each_layout_takes_its_path(kernel, case, hexagon):
    outcome = check(case, hexagon)
    assert (outcome.status, outcome.kernels) == ("OK", (kernel,)), outcome


@pytest.mark.parametrize("case", [conv_input(8192, 1), THREE_OF_FOUR], ids=str)
def test_short_rows_take_a_tenth_of_the_packets(case, hexagon):
    gathered, general = count_packets(case, hexagon), count_packets(case, hexagon, {"short_rows"})
    assert (gathered.kernels, general.kernels) == (("short_rows",), ("general_copy",))
    assert 0 < 10 * gathered.packets <= general.packets


BUGS = {
    "returns before its DMA wait": ("dma_copy.c", "dma_wait();", ""),
    "starts before the wait for the last": ("short_rows.c", "dma_wait();  //", "//"),
    "starts before a gather's sync": ("short_rows.c", "gather_sync(output);", ""),
    "reads outside VTCM": ("short_rows.c", "inputs[chunk.side], job->input_bytes", "job->to, job->input_bytes"),
    "crosses a page": ("emulator/main.c", "short_rows, vtcm)", "short_rows, vtcm + VTCM_PAGE_BYTES - 128)"),
    "is not whole words": ("short_rows.c", "input_bytes - 1", "input_bytes"),
}


@pytest.mark.parametrize("fault", BUGS)
def test_the_emulator_catches_what_qemu_lets_pass(fault, tmp_path):
    for folder in ("common", "hexagon"):
        shutil.copytree(KERNEL_SOURCES / folder, tmp_path / folder)
    name, right, wrong = BUGS[fault]
    source = tmp_path / "hexagon" / name
    assert source.read_text().count(right) == 1
    source.write_text(source.read_text().replace(right, wrong))
    case = copy((500,), dense) if name == "dma_copy.c" else conv_input(20_000, 1)
    with pytest.raises(BitlaneError, match=fault):
        check(case, Hexagon(tmp_path))


def test_the_dsp_starts_again_after_a_fault(hexagon):
    def into_host_memory(on):
        out = Tensor.empty((500,))
        out.buffer.role, out.buffer.address = Role.PORT, on.bits(1).buffer.address + SHARED_BYTES
        ops.copy(on.bits(500), out)

    with pytest.raises(BitlaneError, match="leaves shared memory"):
        check(Case("copy", "", into_host_memory), hexagon)
    assert check(copy((500,), dense), hexagon).status == "OK"


def test_the_library_links_for_hardware_with_nothing_else(tmp_path):
    library = KERNEL_SOURCES / "hexagon"
    toolchain.link(tmp_path / "library", KERNEL_SOURCES, library.glob("*.c*"), "-Werror", "-e", "bl_dma_copy")
    to_assembly = [toolchain.CLANG, *toolchain.FLAGS, f"-I{KERNEL_SOURCES}", "-S", "-o", "-"]
    code = subprocess.check_output([*to_assembly, library / "short_rows.c"], text=True)
    for instruction in ("dmstart", "dmwait", "vgather", "scatter_release"):
        assert instruction in code


def test_shared_memory_is_reused_zeroed_and_bounded():
    device = Hexagon()
    address = device.upload(np.ones(5000, np.uint8)).buffer.address
    again = device.zeros((5000,), U8, Role.PORT)
    assert again.buffer.address == address
    assert not device.download(again).any()
    with pytest.raises(OutOfMemory, match="hexagon"):
        device.allocate(SHARED_BYTES, Role.PORT)


def test_missing_programs_are_named(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(BitlaneError, match="qemu-hexagon; on Debian: apt install"):
        Hexagon()


@pytest.mark.parametrize("micro_batch", [1, 64])
def test_qwen35_runs_with_its_conv_state_on_the_dsp(micro_batch, data):
    runner = open_runner(data / "qwen35.gguf", Settings(device="hexagon", fuse=False, micro_batch=micro_batch))
    expected = np.load(data / "qwen35.npz")
    assert nmse(Model(runner).logits(expected["tokens"]), expected["logits"]) < 1e-4

    decode = explain.explain(runner)["decode"]
    on_dsp = [row for row in decode["placement"] if row["device"] == "hexagon"]
    assert on_dsp == [row for row in decode["placement"] if row["node"].startswith(("concat(", "copy("))]
    assert [row["kernel"] for row in on_dsp] == ["block_copy", "short_rows"] * 3  # in each delta-net layer
    assert decode["splits"] > 6


def test_the_command_line_counts_packets_and_claims_no_speed():
    def output(*arguments):
        return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout

    (row,) = json.loads(output("perf-ops", "-b", "hexagon", "-p", "8192x3 gapped", "--json"))
    assert row["packets"] > 0
    assert "us" not in row
    assert "never run on hardware" in next(line for line in output("devices").splitlines() if "hexagon" in line)
