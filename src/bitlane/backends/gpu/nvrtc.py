"""NVIDIA's run-time compiler. It needs no GPU."""

from typing import Any

from cuda.bindings import nvrtc

from bitlane.backends.gpu.compiler import Compiler, sources_of
from bitlane.backends.gpu.device import Instance
from bitlane.errors import BitlaneError


def _checked(returned: tuple[Any, ...]) -> Any:
    status, *values = returned
    if status:
        raise BitlaneError(f"NVRTC failed with {status.name}; reinstall Bitlane's cuda extra")
    return values[0] if len(values) == 1 else values


class Nvrtc(Compiler):
    """Makes a kernel's symbol, a zero byte, and its cubin."""

    def __init__(self, arch: int, planned_arch: int) -> None:
        target = "sm_90a" if arch == 90 else f"sm_{arch}"  # with the tensor-core instructions that only Hopper has
        self.options = [f"-arch={target}", f"-DBL_ARCH={planned_arch}", "-std=c++20", "-default-device"]
        self.identity = f"nvrtc {_checked(nvrtc.nvrtcVersion())} {self.options}"

    def compile(self, kernel: Instance, files: list[str]) -> bytes:
        headers = {name.encode(): text for file in files for name, text in sources_of(file).items()}
        unit = "".join(f'#include "{file}"\n' for file in files) + "using namespace bitlane;\n"
        expression = f"bitlane::{kernel.expression}".encode()
        program = _checked(
            nvrtc.nvrtcCreateProgram(unit.encode(), b"unit.cu", len(headers), [*headers.values()], [*headers])
        )
        try:
            _checked(nvrtc.nvrtcAddNameExpression(program, expression))
            (failed,) = nvrtc.nvrtcCompileProgram(program, len(self.options), [o.encode() for o in self.options])
            if failed:
                log = bytes(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
                _checked(nvrtc.nvrtcGetProgramLog(program, log))
                raise BitlaneError(f"cannot compile {kernel.expression}: {log[:-1].decode()}")
            cubin = bytes(_checked(nvrtc.nvrtcGetCUBINSize(program)))
            _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
            return bytes(_checked(nvrtc.nvrtcGetLoweredName(program, expression))) + b"\0" + cubin
        finally:
            nvrtc.nvrtcDestroyProgram(program)
