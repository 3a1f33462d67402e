"""A vendor's run-time compiler. It needs no GPU."""

from collections.abc import Sequence
from typing import Any

from bitlane.backends.gpu.binding import Binding
from bitlane.backends.gpu.compiler import Compiler, sources_of
from bitlane.backends.gpu.device import AMD, Instance
from bitlane.errors import BitlaneError


def amd_options(arch: str) -> list[str]:
    """For hipRTC, and for the clang that tests use in its place."""
    # By default a loop with a break unrolls only up to eight turns, and its arrays then leave the registers.
    unrolling = "-mllvm", "-unroll-max-upperbound=32"
    return [f"--offload-arch={arch}", f"-DBL_ARCH={AMD}", "-std=c++20", "-O3", "-fno-strict-aliasing", *unrolling]


class RuntimeCompiler(Compiler):
    """Makes a kernel's symbol, a zero byte, and its machine code."""

    api: Binding
    options: list[str]

    def compile(self, kernel: Instance, files: list[str]) -> bytes:
        (symbol,), code = self.compile_unit([kernel], files)
        return symbol + b"\0" + code

    def compile_unit(self, kernels: Sequence[Instance], files: list[str]) -> tuple[list[bytes], bytes]:
        """The kernels' symbols, and one module that holds them all."""
        api, options = self.api, [option.encode() for option in self.options]
        headers = {name.encode(): text for file in files for name, text in sources_of(file).items()}
        unit = "".join(f'#include "{file}"\n' for file in files) + "using namespace bitlane;\n"
        names = [f"bitlane::{kernel.expression}".encode() for kernel in kernels]
        program = api.CreateProgram(unit.encode(), b"unit.cu", len(headers), [*headers.values()], [*headers])
        try:
            for name in names:
                api.AddNameExpression(program, name)
            (failed,) = api.unchecked("CompileProgram")(program, len(options), options)
            if failed:
                log = self._output(program, "ProgramLog").rstrip(b"\0").decode()
                raise BitlaneError(f"cannot compile {', '.join(kernel.expression for kernel in kernels)}: {log}")
            return [bytes(api.GetLoweredName(program, name)) for name in names], self._output(program, "CUBIN")
        finally:
            self._destroy(program)

    def _output(self, program: Any, kind: str) -> bytes:
        output = bytearray(getattr(self.api, f"Get{kind}Size")(program))
        getattr(self.api, f"Get{kind}")(program, output)
        return bytes(output)

    def _destroy(self, program: Any) -> None:
        self.api.DestroyProgram(program)
