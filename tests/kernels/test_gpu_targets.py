"""The kernels compile for GPUs that no test machine has, and AMD's instructions are the ones that were meant.

Each target gets every kernel, in a sample of its instances. `--every-instance` compiles them all.
"""

import functools
import re
import shutil
import subprocess
from itertools import groupby
from pathlib import Path
from unittest import mock

import pytest

from bitlane.backends import open_device
from bitlane.backends.gpu import relayout
from bitlane.backends.gpu.device import Launch, instance
from bitlane.backends.gpu.nvrtc import Nvrtc
from bitlane.backends.gpu.rtc import amd_options
from bitlane.backends.gpu.sim import GpuSim
from bitlane.backends.native import KERNEL_SOURCES
from bitlane.engine import Settings, open_runner
from bitlane.harness.case import Inputs
from bitlane.harness.cases import copies, layers, weights
from bitlane.harness.cases.batches import one
from bitlane.harness.check import check, link
from bitlane.tensor import I32, U8, Tensor

NVIDIA, RDNA = ["sm_75", "sm_86", "sm_89", "sm_90", "sm_120"], ["gfx1151", "gfx1201"]
PLANNED_AS = {"sm_89": "sm_86", "sm_120": "sm_86", "gfx1151": "gfx1201"}
NAMES = ["llama", "qwen3", "qwen35", "qwen35-mixed", "qwen35moe", "lfm2", "mamba"]
MODELS = [Path(__file__).parents[1] / "data" / f"{name}.gguf" for name in NAMES]
# For the kernels that the models leave out.
CASES = [
    layers.add_low_rank(9, {64: 16}),
    layers.layer_norm(1, 64),
    layers.take(9),
    layers.clamped_swiglu(1, 32, biases=True),
    layers.selective_heads(one(40), 2, 64, 128, 1),
    layers.attention(one(1), 4, 1, 512),
    copies.conv_input(8192, 1),
    copies.copy((3100, 1031), copies.gapped, dtype=U8),
    weights.fused({"IQ3_S": 8}, 2048, 6),
    weights.indexed("Q4_K", 6, 2, 40, 256, 70),
    weights.product("BF16", 2944, 92, 70),
    weights.fused({"F16": 2944}, 512, 70, residual=True),
    weights.product("Q4_K", 40, 70_144, 300),
    weights.product("Q4_K", 40, 7168, 16),
    weights.product("F8_E4M3", 40, 256, 16),
]
ONLY_WITH_BF16_MMA = {"mul_mat/short_mat_mat.cu"}
ONLY_WITH_MMA = {"mul_mat/mat_batch.cu", "mul_mat/join_panels.cu", "mul_mat/float_batch.cu"}
SAMPLED = 16  # one instance in so many
GRID_FORMATS = ["IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]
CLANG = "clang-22"

on_rdna = pytest.mark.parametrize("target", RDNA)


@functools.cache
def launched(target):
    """By source file, the instances that the reference models launch at any batch size."""
    device, steps = open_device(f"gpu-sim@{target}"), []

    def record(_, linked, *arguments, **options):
        steps.extend(linked)
        return mock.Mock()

    with mock.patch.multiple(GpuSim, link=record, must_compile=lambda *_: False, compile=mock.Mock()):
        for model in MODELS:
            open_runner(model, Settings(device=device.name, context=192, fuse=False))  # one token, and all
            open_runner(model, Settings(device=device.name, context=4096, micro_batch=192)).build(every_size=True)
        for case in CASES:
            link(Inputs(device, []).build(case), device)
    steps.extend(device.stream_read(Tensor.empty((2**18,), I32))[0])
    kernels = sorted({relayout.kernel(16), *(step.kernel for step in steps if isinstance(step, Launch))})
    return {source: list(instances) for source, instances in groupby(kernels, lambda kernel: kernel.source)}


@pytest.fixture
def units(request, target):
    """The instances to compile from each source file. Targets take different ones."""
    by_source, turn = launched(PLANNED_AS.get(target, target)), 3 * [*NVIDIA, *RDNA].index(target)
    gpu = KERNEL_SOURCES / "gpu"
    unused = {str(path.relative_to(gpu)) for path in gpu.rglob("*.cu")} - set(by_source)
    assert unused == (
        ONLY_WITH_BF16_MMA | ONLY_WITH_MMA if target in RDNA else ONLY_WITH_BF16_MMA if target == "sm_75" else set()
    )
    if request.config.getoption("every_instance"):
        return list(by_source.values())
    return [kernels[turn % min(len(kernels), SAMPLED) :: SAMPLED] for kernels in by_source.values()]


@pytest.mark.parametrize("target", NVIDIA)
def test_kernels_compile_for_nvidia(target, units):
    arch = int(target.removeprefix("sm_"))
    compiler = Nvrtc(arch, arch)
    compiler.options.append("--Ofast-compile=max")
    for kernels in units:
        symbols, cubin = compiler.compile_unit(kernels, compiler.files(kernels[0]))
        assert all(symbol in cubin for symbol in symbols)


def test_mat_vec_has_code_for_each_place_of_its_ring():
    """NVRTC drops that loop's pragma after small changes around it, which costs up to a tenth of the speed."""
    rings = ((f"MatVec<IQ2_XS, 0, f32, 4, 32, 16, 2, {late}, 1, 0>", "NoRider", "NoConv") for late in (0, 2))
    short, deep = (len(Nvrtc(90, 90).binary(instance("mul_mat/mat_vec.cu", "mat_vec", *ring))) for ring in rings)
    assert deep - short > 2 * 250 * 16  # two more places, each of over 250 instructions


def assembly(target, source):
    """Each function's instructions and then its resources, in the order of the source."""
    if not shutil.which(CLANG):
        pytest.skip(f"compiling for AMD needs {CLANG}")
    command = [CLANG, "-xhip", "--cuda-device-only", "-nogpuinc", "-nogpulib", *amd_options(target)]
    command += [f"-I{KERNEL_SOURCES}", "-S", "-", "-o-"]
    done = subprocess.run(command, input=f'#include "gpu/hip.h"\n{source}', capture_output=True, text=True)
    assert not done.returncode, done.stderr
    return re.findall(r"(?s); -- Begin function .*?; ScratchSize: .*?(?=; -- Begin function |$)", done.stdout)


def assembly_of(target, kernels, change=""):
    uses = "".join(f"auto* use_{index} = &{kernel.expression};\n" for index, kernel in enumerate(kernels))
    functions = assembly(target, f'#include "gpu/{kernels[0].source}"\nnamespace bitlane {{\n{change}{uses}}}')
    return dict(zip(kernels, functions, strict=True))


def vector_instructions(function):
    """A dual issue counts as two."""
    return re.findall(r"(?m)(?:^\t|:: )(v_[^:\n]*)", function)


def resource(name, function):
    return int(re.search(rf"; {name}: (\d+)", function)[1])


@on_rdna
def test_kernels_compile_for_amd_without_spills(target, units):
    for kernels in units:
        for kernel, function in assembly_of(target, kernels).items():
            assert not re.search(r"scratch_store.*Spill", function), kernel
            # Loading a weight gathers its bits in arrays that it indexes at run time. Nothing else has any.
            assert resource("ScratchSize", function) == 0 or kernel.source == "mul_mat/repack.cu", kernel


@on_rdna
def test_a_rider_causes_no_spills_on_amd(target):
    """The reference models' GPU is too small to have one."""
    routed, shared = "Q4_K, 0, f32, 1, 1, 16, 1, 0, 1, has_routing", "Q6_K, 0, f32, 8, 1, 16, 1, 0, 1, has_row_norm"
    kernel = instance("mul_mat/mat_vec.cu", "mat_vec", f"MatVec<{routed}>", f"MatVec<{shared}>", "NoConv")
    assert resource("ScratchSize", assembly_of(target, [kernel])[kernel]) == 0


@on_rdna
@pytest.mark.parametrize(("name", "most"), [("vsub4", 6), ("vcmpne4", 7)])
def test_byte_operations_are_short_and_leave_vcc_alone(target, name, most):
    source = f"__device__ unsigned f(unsigned a, unsigned b) {{ return bitlane::{name}(a, b); }}"
    (function,) = assembly(target, f'#include "common/swar.h"\n__attribute__((used)) {source}')
    instructions = vector_instructions(function)
    assert 0 < len(instructions) <= most and not any("vcc" in instruction for instruction in instructions)


# At its best: the signs of a quad are taken to lie a byte apart, so that one mask finds them.
SIGNS_BY_SWAR = """
template <> template <class Book>
BL_INLINE Octet Strip<FORMAT>::levels(int octet, int, const Book& book) const {
  const auto quad = [&](int which) {
    const u32 magnitudes = FORMAT::SPAN == 4 ? entry(2 * octet + which, book)
                                             : permute_bytes(book.levels[0], 0, entry(octet, book) >> 16 * which);
    const u32 mask = vcmpne4(signs(octet / 4) & LOW_BITS << (octet % 4 * 2 + which), 0u);
    return vsub4(magnitudes ^ mask, mask);
  };
  return {quad(0), quad(1)};
}
"""


@on_rdna
def test_grid_formats_use_the_dot_instruction_and_beat_signs_by_swar(target):
    mat_vecs = launched("gfx1201")["mul_mat/mat_vec.cu"]
    kernels = [next(each for each in mat_vecs if f"<{name}, 0, f32, 1," in each.expression) for name in GRID_FORMATS]
    by_swar = assembly_of(target, kernels, "".join(SIGNS_BY_SWAR.replace("FORMAT", name) for name in GRID_FORMATS))
    for kernel, function in assembly_of(target, kernels).items():
        assert "v_dot4_i32_iu8" in function
        assert len(vector_instructions(function)) < len(vector_instructions(by_swar[kernel])), kernel


@on_rdna
def test_the_transpose_tile_is_padded(target):
    """Rows of 64 words lie 65 apart, so a column's words fall in different banks."""
    (function,) = assembly_of(target, launched("gfx1201")["copies/transpose.cu"]).values()
    row_bytes = 65 * 4
    assert resource("LDSByteSize", function) % row_bytes == 0
    assert any(re.match(rf"v_m(ul|ad).* {row_bytes:#x}\b", line) for line in vector_instructions(function))


@pytest.mark.parametrize(
    ("case", "kernel"),
    [
        *((weights.product(kind, 83, 512, 1), "mat_vec") for kind in ("IQ2_XS", "IQ3_XXS", "IQ4_XS")),
        (weights.product("Q4_K", 83, 512, 5), "mat_vec"),
        (weights.product("Q4_K", 83, 512, 9), "blas"),
        (weights.indexed("Q4_K", 6, 2, 40, 256, 70), "mat_mat"),
        (layers.attention(one(13, 150), 6, 1, 256, gate=True), "attention_prompt"),
    ],
    ids=str,
)
def test_amd_choices_of_gates_and_intrinsics_match_the_definitions(case, kernel):
    outcome = check(case, open_device("gpu-sim@gfx1201"))
    assert (outcome.status, outcome.kernels) == ("OK", (kernel,)), outcome
