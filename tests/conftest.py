import functools
from pathlib import Path

import pytest
from hypothesis import settings

from bitlane._executor import instruction_sets
from bitlane.backends import open_device
from bitlane.backends.cpu.device import Cpu
from bitlane.errors import BitlaneError

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
Cpu.checks_arguments = True  # gpu-sim always does

CPUS = [f"cpu@{isa}" for isa in instruction_sets()]
GPUS = [pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "cuda@sm_75")]


@functools.cache
def why_no_gpu():
    try:
        open_device("cuda")
    except BitlaneError as error:
        return str(error)
    return None


def pytest_addoption(parser):
    parser.addoption("--every-instance", action="store_true", help="compile and simulate all, not a sample")


def pytest_collection_modifyitems(config, items):
    """gpu-sim compiles each model's kernels slowly, so a test marked `simulates` takes only those models there."""

    def is_wanted(item):
        marker, given = item.get_closest_marker("simulates"), getattr(getattr(item, "callspec", None), "params", {})
        return not marker or given.get("device") != "gpu-sim" or given["name"] in marker.args

    if not config.getoption("every_instance"):
        items[:] = filter(is_wanted, items)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and why_no_gpu():
        pytest.skip(why_no_gpu())


@pytest.fixture(scope="session")
def data():
    return Path(__file__).parent / "data"


@pytest.fixture(params=CPUS)
def cpu(request):
    """Each instruction set that this machine runs."""
    return open_device(request.param)


@pytest.fixture(params=["gpu-sim", *GPUS])
def gpu(request):
    """Each device that runs the GPU kernels."""
    return open_device(request.param)


@pytest.fixture(params=[*CPUS, "gpu-sim", *GPUS])
def device(request):
    """Each device with native kernels."""
    return open_device(request.param)


@pytest.fixture
def hexagon():
    try:
        return open_device("hexagon")
    except BitlaneError as error:
        pytest.skip(str(error))
