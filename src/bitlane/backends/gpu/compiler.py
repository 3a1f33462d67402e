"""Compiling kernels at run time, once: results are kept in memory and on disk."""

import hashlib
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Generic, TypeVar

from bitlane.backends.gpu.device import Instance
from bitlane.backends.host import default_threads
from bitlane.backends.native import KERNEL_SOURCES
from bitlane.cache import cache_folder, replacing
from bitlane.progress import track

Loaded = TypeVar("Loaded")
DIGEST_BYTES = hashlib.sha256().digest_size


@cache
def sources_of(name: str) -> dict[str, bytes]:
    """A file under kernels/, and all that it includes."""
    text = (KERNEL_SOURCES / name).read_bytes()
    found = {name: text}
    for included in re.findall(rb'^#include "(.+)"', text, re.MULTILINE):
        found |= sources_of(included.decode())
    return found


@cache
def _digest_of(name: str) -> str:
    return hashlib.sha256(repr(sources_of(name)).encode()).hexdigest()


class Compiler(ABC):
    identity: str  # the compiler's version, its options and its target
    prelude: tuple[str, ...] = ()  # files under kernels/ that go ahead of every source

    @abstractmethod
    def compile(self, kernel: Instance, files: list[str]) -> bytes:
        """Compile `kernel` from a unit that includes `files` in order."""

    def files(self, kernel: Instance) -> list[str]:
        return [*self.prelude, f"gpu/{kernel.source}"]

    def cache_path(self, kernel: Instance) -> Path:
        key = repr((self.identity, kernel, [_digest_of(name) for name in self.files(kernel)]))
        return cache_folder() / "kernels" / hashlib.sha256(key.encode()).hexdigest()

    def binary(self, kernel: Instance) -> bytes:
        """A cache entry starts with a digest of the rest, so a damaged one is only a miss."""
        path = self.cache_path(kernel)
        with suppress(OSError):
            entry = path.read_bytes()
            if hashlib.sha256(entry[DIGEST_BYTES:]).digest() == entry[:DIGEST_BYTES]:
                return entry[DIGEST_BYTES:]
        binary = self.compile(kernel, self.files(kernel))
        with suppress(OSError):  # a read-only or full cache costs only time
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as temporary:
                temporary.write_bytes(hashlib.sha256(binary).digest() + binary)
        return binary


class LoadedKernels(dict[Instance, Loaded], Generic[Loaded]):
    def __init__(self, compiler: Compiler, load: Callable[[bytes], Loaded]) -> None:
        self._compiler, self._load = compiler, load

    def is_compiled(self, kernel: Instance) -> bool:
        return kernel in self or os.access(self._compiler.cache_path(kernel), os.R_OK)

    def require(self, kernels: Iterable[Instance]) -> None:
        """Compile the missing ones side by side."""
        missing = [kernel for kernel in dict.fromkeys(kernels) if kernel not in self]
        if not missing:
            return
        pool = ThreadPoolExecutor(default_threads())
        try:
            binaries = track(pool.map(self._compiler.binary, missing), "Compiling kernels", len(missing))
            for kernel, binary in zip(missing, binaries, strict=True):
                self.setdefault(kernel, self._load(binary))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
