"""What goes where when the GPUs are short of room. Most of these read no weights."""

from dataclasses import replace
from itertools import pairwise

import pytest

import bitlane as bl
from bitlane.backends import open_device
from bitlane.engine import Settings
from bitlane.engine.fit import fit
from bitlane.engine.runner import wanted_budget
from bitlane.errors import OutOfMemory
from bitlane.harness.check import nmse
from bitlane.models.parameters import Use

TWO = "gpu-sim:0,gpu-sim:1"
LEAST = {"pool_tokens": 1, "state_slots": 5}
FIRST, SECOND, CPU = map(open_device, ("gpu-sim:0", "gpu-sim:1", "cpu"))


@pytest.fixture
def fitted(data):
    def budget(name, device="gpu-sim", **given):
        settings = Settings(**{"device": device, "context": 256, "micro_batch": 4, "parallel": 1, **given})
        return fit(wanted_budget(bl.read_gguf(data / f"{name}.gguf"), settings), settings)

    return budget


def uses_on(device, budget):
    return {need.use for need in budget.needs if budget.device_of(need) is device}


def test_experts_leave_first_and_pools_last_and_the_cap_always_holds(fitted):
    budgets = [fitted("qwen35moe", pool_tokens=1)]
    while budgets[-1].gpu_layers:
        cap = budgets[-1].bytes_on(FIRST) - 1
        budgets.append(fitted("qwen35moe", gpu_memory=cap, pool_tokens=1))
        assert budgets[-1].bytes_on(FIRST) <= cap
    assert all(uses_on(CPU, a) <= uses_on(CPU, b) for a, b in pairwise(budgets))
    order = [Use.TABLE, Use.EXPERTS, Use.MATRIX, Use.STATE]
    firsts = [next(index for index, b in enumerate(budgets) if use in uses_on(CPU, b)) for use in order]
    assert firsts == sorted(set(firsts))
    assert all(b.cpu_expert_layers == 4 for b in budgets if b.gpu_layers < 4)


def test_one_line_says_what_went_where(fitted, caplog):
    def place(*arguments, **settings):
        return str(fitted(*arguments, **settings)).replace(f" ({FIRST.description})", "")

    assert place("llama") == "gpu-sim"
    assert place("llama", TWO, tensor_split=[3, 1]) == "gpu-sim, 3 of 4 layers and gpu-sim:1, 1 of 4 layers"
    assert place("qwen35moe", n_cpu_moe=3).startswith("gpu-sim, with the experts of 3 layers on the CPU (")
    assert not caplog.messages
    cap = fitted("llama", gpu_layers=2, **LEAST).bytes_on(FIRST)
    expected = "gpu-sim, 2 of 4 layers, with the rest on the CPU (0.0 GiB, streamed for prompts)"
    assert place("llama", gpu_memory=cap) == expected
    assert caplog.messages == ["only 2 of 4 layers fit on gpu-sim; the rest run on the CPU"]


@pytest.mark.parametrize("settings", [{"gpu_layers": 3}, {"strict": True}], ids=str)
def test_too_little_memory_gives_the_bytes_and_a_remedy_that_works(fitted, settings, monkeypatch):
    room = fitted("llama", gpu_layers=1, op_offload=False).bytes_on(FIRST)
    monkeypatch.setattr(FIRST, "free_memory", lambda: room)
    with pytest.raises(OutOfMemory, match=r"gpu-sim: [\d,]+ bytes are needed.*leave out -ngl .* and --strict"):
        fitted("llama", **settings)
    assert fitted("llama").gpu_layers == 1


def test_a_model_that_spills_gets_a_long_context(fitted, monkeypatch):
    monkeypatch.setattr("bitlane.engine.fit.DEFAULT_CONTEXTS", (256, 128, 64))
    monkeypatch.setattr("bitlane.engine.fit.SPILLED_CONTEXT", 320)
    cap = fitted("qwen35moe", n_cpu_moe=4, context=320, **LEAST).bytes_on(FIRST)
    budget = fitted("qwen35moe", context=None, gpu_memory=cap)
    assert (budget.context, budget.gpu_layers) == (320, 4)


def test_no_more_is_held_than_the_cap(load, fitted, expected, monkeypatch):
    settings, held, allocate = {"context": 256, "micro_batch": 37}, [], FIRST.allocate
    cap = fitted("qwen35moe", gpu_layers=2, n_cpu_moe=4, **settings, **LEAST).bytes_on(FIRST)
    monkeypatch.setattr(FIRST, "allocate", lambda *given: held.append(allocate(*given)) or held[-1])
    model = load("qwen35moe", FIRST, gpu_memory=cap, **settings)
    model._runner.build(every_size=True)
    tokens, logits = (whole[:5] for whole in expected("qwen35moe"))
    assert nmse(model.logits(tokens), logits) < 1e-4 and "streamed" in repr(model)
    assert cap / 2 < sum(buffer.nbytes for buffer in held) <= cap


def test_layers_are_split_by_the_room(fitted, monkeypatch):
    whole = fitted("llama").bytes_on(FIRST)
    starts = []
    for rooms in ((1, 4), (1, 1), (4, 1)):
        for gpu, room in zip((FIRST, SECOND), rooms, strict=True):
            monkeypatch.setattr(gpu, "free_memory", lambda room=room: room * whole)
        starts += fitted("llama", TWO).starts
    assert starts[0] < starts[1] < starts[2]


def test_auto_takes_further_gpus_before_the_cpu(data, fitted, monkeypatch):
    monkeypatch.setattr("bitlane.engine.fit.further_gpus", lambda first: iter([SECOND, open_device("gpu-sim:2")]))
    whole = fitted("llama")
    settings = Settings(context=256, parallel=1)
    assert fit(whole, settings).gpus == (FIRST,)
    split = fit(whole, replace(settings, gpu_memory=whole.bytes_on(FIRST) * 9 // 10))
    assert split.gpus == (FIRST, SECOND) and not uses_on(CPU, split)


def test_memory_that_a_gpu_shares_is_counted_once(fitted, monkeypatch):
    split = fitted("llama", gpu_layers=2)
    for device in (FIRST, CPU):
        monkeypatch.setattr(device, "free_memory", lambda: max(map(split.bytes_on, split.devices)))
    assert fitted("llama", gpu_layers=2).gpu_layers == 2
    monkeypatch.setattr(FIRST, "is_integrated", True)
    with pytest.raises(OutOfMemory, match=f"cpu: {sum(map(split.bytes_on, split.devices)):,} bytes are needed"):
        fitted("llama", gpu_layers=2)


@pytest.mark.parametrize(
    ("given", "nbytes"),
    [
        ("12GiB", 12 << 30),
        ("8g", 8 << 30),
        ("1.5 GB", 1_500_000_000),
        ("512MiB", 512 << 20),
        (2**33, 2**33),
        (8e9, 8e9),
    ],
)
def test_sizes(given, nbytes):
    assert Settings(gpu_memory=given).gpu_bytes == nbytes


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        *(({"gpu_memory": size}, "such as 12GiB") for size in (12, "12", -1, "lots", True, float("nan"))),
        *(({"tensor_split": shares}, "share for each") for shares in ("1,1", [], [0, 0], [1, -1], [[1]], 3)),
        ({"tensor_split": [1, 1]}, "more GPUs than gpu-sim"),
        *(({"device": names}, "only GPUs, each once") for names in ("gpu-sim,cpu", "gpu-sim,gpu-sim:0")),
    ],
    ids=str,
)
def test_bad_settings_are_refused(fitted, settings, message):
    with pytest.raises(bl.BitlaneError, match=message):
        fitted("llama", **settings)
