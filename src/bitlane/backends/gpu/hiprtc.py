"""AMD's run-time compiler."""

from typing import Any

from hip import hip, hiprtc

from bitlane.backends.gpu.binding import Binding
from bitlane.backends.gpu.rtc import RuntimeCompiler, amd_options


class Hiprtc(RuntimeCompiler):
    api = Binding(
        hiprtc, "hiprtc", "hipRTC failed with {}; reinstall ROCm", GetCUBIN="GetCode", GetCUBINSize="GetCodeSize"
    )
    prelude = ("gpu/hip.h",)

    def __init__(self, arch: str) -> None:
        self.options = amd_options(arch)
        _, version = hip.hipRuntimeGetVersion()  # hiprtcVersion is that of the interface, and stays the same
        self.identity = f"hiprtc {version} {self.options}"

    def _destroy(self, program: Any) -> None:
        self.api.DestroyProgram(program.createRef())
