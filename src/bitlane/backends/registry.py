"""Devices by name: KIND[:INDEX][@VARIANT]. A variant is a CPU's instruction set, or the GPU to plan for."""

import logging
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from numbers import Integral
from pathlib import Path
from types import ModuleType
from typing import cast

from bitlane._executor import instruction_sets
from bitlane.backends.cpu.backend import CpuBackend
from bitlane.backends.device import Device
from bitlane.backends.gpu import sim
from bitlane.backends.gpu.device import named_target
from bitlane.backends.hexagon.device import Hexagon
from bitlane.backends.host import default_threads
from bitlane.backends.reference import Reference
from bitlane.errors import BitlaneError

MAX_THREADS = 1024
UNAVAILABLE = "not available"
HIP_CAVEAT = "this backend has never run on hardware; its kernels were compiled, disassembled and simulated"
MISSING_EXTRAS = {
    "cuda": "CUDA needs Bitlane's cuda extra: pip install '.[cuda]'",
    "hip": "no AMD GPU can be found without Bitlane's rocm extra: pip install '.[rocm]'",
}


def open_device(name: str, threads: int | None = None) -> Device:
    """`threads` matters only to the CPU."""
    if threads is not None and not (isinstance(threads, Integral) and 1 <= threads <= MAX_THREADS):
        raise BitlaneError(f"threads must be a whole number from 1 to {MAX_THREADS}, not {threads!r}")
    parts = re.fullmatch(r"([a-z-]+)(?::([0-9]{1,9}))?(?:@(\w+))?", str(name))
    match parts and parts.groups(""):
        case ("auto", "", ""):
            return _first_gpu() or open_device("cpu", threads)
        case ("cpu", "", isa):
            return _cpu(isa or os.environ.get("BITLANE_ISA") or instruction_sets()[0], threads and int(threads))
        case ("cuda", index, target):
            return _cuda(int(index or 0), target)
        case ("hip", index, ""):
            return _hip(int(index or 0))
        case ("gpu-sim", index, target):
            return _gpu_sim(int(index or 0), target or "sm_90")
        case ("hexagon", "", ""):
            return _hexagon()
        case ("reference", "", ""):
            return _reference()
    raise BitlaneError(f"unknown device {name!r}; use auto, cpu, cuda[:N], hip[:N], hexagon, gpu-sim or reference")


def open_devices(names: str, threads: int | None = None) -> list[Device]:
    """One of any kind, or several GPUs with commas between them."""
    devices = [open_device(name.strip(), threads) for name in str(names).split(",")]
    if len(devices) > 1 and not (all(device.is_gpu for device in devices) and len(set(devices)) == len(devices)):
        raise BitlaneError(f"the device is {names!r:.80}; a list may name only GPUs, each once, as in cuda:0,cuda:1")
    return devices


@contextmanager
def driver_starting(names: str) -> Iterator[None]:
    """NVIDIA's takes a tenth of a second, which can pass during this block. Opening a device reports any failure."""
    with ThreadPoolExecutor(1) as pool:
        if names.startswith(("auto", "cuda")):
            with suppress(BitlaneError):
                pool.submit(_driver("cuda").device_count)
        yield


def further_gpus(first: Device) -> Iterator[Device]:
    """Those that `auto` may take after its first. Opening one takes some of its memory, so this is lazy."""
    for index in _indices("cuda"):
        with suppress(BitlaneError):
            if (gpu := _cuda(index, "")) is not first:
                yield gpu


def survey() -> Iterator[tuple[str, str]]:
    """Each device's name, with what it is or why it cannot be used."""

    def described(name: str) -> tuple[str, str]:
        try:
            return name, open_device(name).description
        except BitlaneError as error:
            return name, f"{UNAVAILABLE}: {error}"

    def numbered(kind: str) -> Iterator[tuple[str, str]]:
        return (described(f"{kind}:{index}") for index in _indices(kind))

    yield described("cpu")
    yield from numbered("cuda")
    yield from ((name, f"{description} ({HIP_CAVEAT})") for name, description in numbered("hip"))
    yield from map(described, ("hexagon", "gpu-sim", "reference"))


def _indices(kind: str) -> range:
    """Of one vendor's GPUs, usable or not. With none it is just 0, and opening that says why."""
    try:
        return range(max(1, _driver(kind).device_count()))
    except BitlaneError:
        return range(1)


@cache
def _first_gpu() -> Device | None:
    refusals = []
    for index in _indices("cuda"):
        try:
            return _cuda(index, "")
        except BitlaneError as error:
            refusals.append(error)
    if Path("/dev/nvidiactl").exists():
        logging.getLogger("bitlane").warning(f"using the CPU, though an NVIDIA driver is present: {refusals[0]}")
    return None


@cache
def _cpu(isa: str, threads: int | None) -> Device:
    supported = instruction_sets()
    if isa not in supported:
        raise BitlaneError(f"this CPU cannot run {isa!r}; set BITLANE_ISA to one of {', '.join(supported)}")
    return CpuBackend("cpu" if isa == supported[0] else f"cpu@{isa}", isa, threads or default_threads())


def _driver(kind: str) -> ModuleType:
    try:
        return import_module(f"bitlane.backends.gpu.{kind}")
    except ImportError:
        raise BitlaneError(f"{MISSING_EXTRAS[kind]} in its source folder") from None


@cache
def _cuda(index: int, target: str) -> Device:
    return cast("Device", _driver("cuda").Cuda(f"cuda:{index}@{target}".removesuffix("@"), index, target))


@cache
def _hip(index: int) -> Device:
    return cast("Device", _driver("hip").Hip(f"hip:{index}", index))


@cache
def _gpu_sim(index: int, target: str) -> Device:
    name = f"gpu-sim:{index}".removesuffix(":0")
    return sim.GpuSim(f"{name}@{target}".removesuffix("@sm_90"), named_target(target, sim.MULTIPROCESSORS))


_hexagon, _reference = cache(Hexagon), cache(Reference)
