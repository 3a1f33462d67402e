"""NVIDIA's run-time compiler."""

from cuda.bindings import nvrtc

from bitlane.backends.gpu.binding import Binding
from bitlane.backends.gpu.rtc import RuntimeCompiler


class Nvrtc(RuntimeCompiler):
    api = Binding(nvrtc, "nvrtc", "NVRTC failed with {}; reinstall Bitlane's cuda extra")

    def __init__(self, arch: int, planned_arch: int) -> None:
        target = "sm_90a" if arch == 90 else f"sm_{arch}"  # with the tensor-core instructions that only Hopper has
        self.options = [f"-arch={target}", f"-DBL_ARCH={planned_arch}", "-std=c++20", "-default-device"]
        self.identity = f"nvrtc {list(self.api.Version())} {self.options}"
