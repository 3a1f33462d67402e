"""Building the DSP's programs with clang."""

import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path

from bitlane.errors import BitlaneError

CLANG, LINKER, QEMU = "clang-22", "ld.lld-22", "qemu-hexagon"
FLAGS = (
    *("--target=hexagon-unknown-linux-musl", "-mv73", "-mhvx", "-mhvx-length=128b", "-O2", "-G0", "-Wall"),
    *("-ffreestanding", "-nostdlibinc", "-fno-pic", "-fno-exceptions", "-fno-strict-aliasing"),
)


def require_programs() -> None:
    if missing := [program for program in (CLANG, LINKER, QEMU) if not shutil.which(program)]:
        raise BitlaneError(
            f"hexagon, which is emulated and has never run on hardware, needs {', '.join(missing)}; "
            "on Debian: apt install clang-22 lld-22 qemu-user"
        )


def link(out: Path, kernels: Path, sources: Iterable[Path], *options: str) -> None:
    """`kernels` is the folder that includes are named from."""
    linking = ("-nostdlib", "-static", "-fuse-ld=lld")
    command = [CLANG, *FLAGS, *linking, f"-I{kernels}", *options, *map(str, sources), "-o", str(out)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        cause = next((line for line in done.stderr.splitlines() if "error" in line), f"status {done.returncode}")
        raise BitlaneError(f"{CLANG} cannot build the Hexagon kernels: {cause}")
