"""Runs Bitlane's command line on a stand-in for ROCm: `python hip_stand_in.py ARCH[,ARCH...] WAVE ARGUMENTS...`.

AMD's real Python bindings load it as their C libraries. Memory is the host's, and kernels are those of gpu-sim.
A stream puts its work off until something waits for it, so a missing wait gives a wrong result. PINNABLE limits the
bytes that may be pinned.
"""

import ctypes
import inspect
import math
import os
import re
import subprocess
import sys
import tempfile
import threading
import traceback
from collections import deque
from ctypes import c_char_p, c_float, c_int, c_size_t, c_uint, c_void_p
from pathlib import Path

import numpy as np
from hip import hip

from bitlane import _executor
from bitlane.backends import open_device
from bitlane.backends.gpu.device import Instance
from bitlane.cli import main
from bitlane.tensor import BF16, F16, F32

NO_DEVICE, OUT_OF_MEMORY, UNKNOWN_ERROR = 100, 2, 999
MEMORY_BYTES, PARAMETER_BYTES, MOST_ARGUMENTS = 1 << 30, 4096, 19


def put(address, value, kind=c_void_p):
    kind.from_address(address).value = value


class Rocm:
    """A method for each C function. Arguments come as 64-bit words, so those of 32 bits are annotated."""

    def __init__(self, archs, wave):
        self.archs, self.wave, self.chosen, self.lock = archs, wave, {}, threading.RLock()
        self.objects, self.captures, self.clock = {}, {}, 0
        self.streams, self.pinned = [], {}

    @property
    def current(self):
        return self.chosen.get(threading.current_thread(), 0)

    def create(self, out, thing):
        self.objects[id(thing)] = thing
        put(out, id(thing))

    def destroy(self, handle):
        del self.objects[handle]

    def enqueue(self, stream, work):
        assert self.objects[stream]["device"] == self.current
        self.captures.get(stream, self.objects[stream]["queue"]).append(work)

    def finish(self, queue, last=None):
        """Up to the `last` work, or all of it."""
        while queue and (last is None or last in queue):
            queue.popleft()()

    def pin(self, address, nbytes):
        if sum(self.pinned.values()) + nbytes > int(os.environ.get("PINNABLE", MEMORY_BYTES)):
            return OUT_OF_MEMORY
        assert all(address + nbytes <= start or start + size <= address for start, size in self.pinned.items())
        self.pinned[address] = nbytes
        return 0

    def hipRuntimeGetVersion(self, out):
        put(out, 79_999_999, c_int)  # no real one, which would share its compiled kernels

    def hipGetDeviceCount(self, out):
        put(out, len(self.archs), c_int)
        return 0 if self.archs else NO_DEVICE

    def hipGetDevice(self, out):
        put(out, self.current, c_int)

    def hipSetDevice(self, index: c_int):
        self.chosen[threading.current_thread()] = index

    def hipGetDevicePropertiesR0600(self, out, index: c_int):
        gpu = hip.hipDeviceProp_t.fromObj(out)
        gpu.warpSize, gpu.multiProcessorCount, gpu.sharedMemPerBlock = self.wave, 3, 64 << 10
        gpu.totalGlobalMem = MEMORY_BYTES
        for offset, text in ((0, "Stand-in"), (1160, self.archs[index])):  # name and gcnArchName, which have no setters
            ctypes.memmove(out + offset, text.encode(), len(text) + 1)

    def hipMemGetInfo(self, free, total):
        put(free, MEMORY_BYTES), put(total, MEMORY_BYTES)

    def hipMalloc(self, out, nbytes):
        if nbytes > MEMORY_BYTES:
            return OUT_OF_MEMORY
        memory = np.full(nbytes + 256, 0xA5, np.uint8)
        self.objects[address := memory.ctypes.data + -memory.ctypes.data % 256] = memory
        return put(out, address)

    def hipFree(self, address):
        for stream in self.streams:
            self.finish(stream["queue"])
        self.destroy(address)

    def hipHostMalloc(self, out, nbytes, flags):
        return self.hipMalloc(out, nbytes) or self.pin(c_void_p.from_address(out).value, nbytes)

    def hipHostFree(self, address):
        self.hipHostUnregister(address), self.destroy(address)

    def hipHostRegister(self, address, nbytes, flags):
        return self.pin(address, nbytes)

    def hipHostUnregister(self, address):
        del self.pinned[address]

    def hipHostGetDevicePointer(self, out, address, flags):
        assert address in self.pinned
        put(out, address)

    def hipMemsetD8Async(self, to, value: ctypes.c_uint8, nbytes, stream):
        self.enqueue(stream, lambda: ctypes.memset(to, value, nbytes))

    def hipMemcpyHtoDAsync(self, to, source, nbytes, stream):
        self.enqueue(stream, lambda: ctypes.memmove(to, source, nbytes))

    def hipStreamCreateWithFlags(self, out, flags):
        self.streams.append({"device": self.current, "queue": deque()})
        self.create(out, self.streams[-1])

    def hipStreamSynchronize(self, stream):
        assert stream not in self.captures
        self.finish(self.objects[stream]["queue"])

    def hipStreamWaitEvent(self, stream, event, flags):
        place = self.objects[event]["place"]
        self.enqueue(stream, lambda: self.finish(*place))

    def hipStreamBeginCapture(self, stream, mode):
        self.captures[stream] = []

    def hipStreamEndCapture(self, stream, out):
        self.create(out, self.captures.pop(stream))

    def hipGraphInstantiateWithFlags(self, out, graph, flags):
        self.create(out, list(self.objects[graph]))

    def hipGraphLaunch(self, graph, stream):
        for work in self.objects[graph]:
            self.enqueue(stream, work)

    def hipEventCreateWithFlags(self, out, flags):
        self.create(out, {})

    def hipEventRecordWithFlags(self, event, stream, flags):
        self.enqueue(stream, lambda: self.objects[event].update(time=self.clock))

    def hipEventRecord(self, event, stream):
        self.enqueue(stream, marker := lambda: None)
        self.objects[event]["place"] = self.objects[stream]["queue"], marker

    def hipEventSynchronize(self, event):
        self.finish(*self.objects[event]["place"])

    def hipEventElapsedTime(self, out, start, stop):
        put(out, self.objects[stop]["time"] - self.objects[start]["time"], c_float)

    def hipModuleLoadData(self, out, image: c_char_p):
        self.create(out, {"source": image.decode()})

    def hipModuleGetFunction(self, out, module, symbol: c_char_p):
        kernel = Instance(self.objects[module]["source"], symbol.decode())
        loaded = open_device("gpu-sim@gfx1201").loaded
        loaded.require([kernel])
        put(out, loaded[kernel])

    def hipModuleLaunchKernel(
        self, entry, x: c_uint, y: c_uint, z: c_uint, bx: c_uint, by: c_uint, bz: c_uint, shared: c_uint, stream, params
    ):
        # Parameters are copied at the call. Their sizes are not known here, so this reads as far as memory goes.
        with Path("/proc/self/mem").open("rb", buffering=0) as memory:
            words = np.frombuffer(os.pread(memory.fileno(), PARAMETER_BYTES, c_size_t.from_address(params).value), "Q")
        words = [x, y, z, bx, by, bz, shared, *words.tolist()]

        def run():
            _executor.Executable([(entry, math.prod((x, y, z)), 0)], words, [], 1).run((), None)
            self.clock += 1

        self.enqueue(stream, run)

    def hiprtcCreateProgram(self, out, unit: c_char_p):
        self.create(out, {"code": re.findall(rb'"gpu/(.+\.cu)"', unit)[0] + b"\0"})

    def hiprtcAddNameExpression(self, program, name: c_char_p):
        self.objects[program][name] = name.removeprefix(b"bitlane::")

    def hiprtcCompileProgram(self, program, count: c_int, options):
        assert c_char_p.from_address(options).value.decode().removeprefix("--offload-arch=") in self.archs

    def hiprtcGetLoweredName(self, program, name: c_char_p, out):
        put(out, self.objects[program][name], c_char_p)

    def hiprtcGetCodeSize(self, program, out):
        put(out, len(self.objects[program]["code"]))

    def hiprtcGetCode(self, program, out):
        ctypes.memmove(out, code := self.objects[program]["code"], len(code))

    def hiprtcDestroyProgram(self, reference):
        self.destroy(c_size_t.from_address(reference).value)

    def hipblasCreate(self, out):
        self.create(out, {})

    def hipblasSetStream(self, handle, stream):
        self.objects[handle]["stream"] = stream

    def hipblasSetWorkspace(self, handle, address, nbytes):
        assert self.objects[address].nbytes >= nbytes

    def hipblasGemmEx(self, handle, *words):
        operation_a, operation_b, m, n, k = (c_int(word).value for word in words[:5])
        alpha, beta = (c_float.from_address(words[index]).value for index in (5, 12))
        assert (operation_a, operation_b, c_int(words[16]).value, c_int(words[17]).value) == (112, 111, 2, 160)

        def columns(first, count, length):
            dtype, step = {0: F32, 2: F16, 14: BF16}[c_int(words[first + 1]).value], c_int(words[first + 2]).value
            memory = (ctypes.c_char * (count * step * dtype.itemsize)).from_address(words[first])
            return np.frombuffer(memory, dtype).reshape(count, step)[:, :length]

        def run():
            a, b, c = columns(6, m, k), columns(9, n, k), columns(13, n, m)
            c[...] = alpha * np.float32(b) @ np.float32(a).T + (beta * np.float32(c) if beta else 0)

        self.enqueue(self.objects[handle]["stream"], run)

    hipGraphDestroy = hipGraphExecDestroy = hipEventDestroy = destroy
    hipMemcpyDtoHAsync = hipMemcpyHtoDAsync

    def call(self, name, words):
        try:
            method = getattr(self, name.decode())
            arguments = []
            for index, parameter in enumerate(inspect.signature(method).parameters.values()):
                if parameter.kind is parameter.VAR_POSITIONAL:
                    arguments += words[index:MOST_ARGUMENTS]
                else:
                    kind = c_size_t if parameter.annotation is parameter.empty else parameter.annotation
                    arguments.append(kind(words[index]).value)
            with self.lock:
                return method(*arguments) or 0
        except Exception:
            traceback.print_exc()
            return UNKNOWN_ERROR

    def install(self, folder):
        """Build a library whose functions all come to `call`, where the bindings will look for it."""
        words = ", ".join(f"w{index}" for index in range(MOST_ARGUMENTS))
        source = "int (*call)(const char*, long*);\n" + "".join(
            f'int {name}({words.replace("w", "long w")}) {{ return call("{name}", (long[]){{{words}}}); }}\n'
            for name in dir(self)
            if name.startswith("hip")
        )
        library = Path(folder, "lib/libamdhip64.so")
        library.parent.mkdir()
        command = [os.environ.get("CC", "cc"), "-shared", "-fPIC", "-xc", "-", "-o", library]
        subprocess.run(command, input=source, text=True, check=True)
        for name in ("libhiprtc.so", "libhipblas.so"):
            library.with_name(name).symlink_to(library)
        self.callback = ctypes.CFUNCTYPE(c_int, c_char_p, ctypes.POINTER(c_size_t))(self.call)
        c_void_p.in_dll(ctypes.CDLL(library), "call").value = ctypes.cast(self.callback, c_void_p).value
        os.environ["ROCM_PATH"] = folder


if __name__ == "__main__":
    rocm = Rocm([*filter(None, sys.argv.pop(1).split(","))], int(sys.argv.pop(1)))
    with tempfile.TemporaryDirectory() as temporary:
        rocm.install(temporary)
        main()
