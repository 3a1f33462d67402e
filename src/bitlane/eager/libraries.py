"""Reading the arrays of NumPy, PyTorch and CuPy in place. Neither of the last two is ever imported here.

Their own attributes are read, as a DLPack export costs more than a whole call may.
"""

import sys
from abc import ABC, abstractmethod
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from bitlane._executor import address_of
from bitlane.errors import BitlaneError
from bitlane.tensor import Array, DType, Shape

ADDRESS_CLASSES = 16  # a program serves the addresses that are equal modulo this; every allocator gives multiples
CLASS_BITS = ADDRESS_CLASSES - 1  # Python divides an address much more slowly than it masks one
# (library, address class, dtype, shape, strides, device), in the library's own terms. Equal ones share a program.
Signature: TypeAlias = tuple[Any, ...]
HOST = "cpu"


class Description(NamedTuple):
    dtype: DType
    shape: Shape
    strides: Shape  # in bytes
    device: str


class Library(ABC):
    @abstractmethod
    def inspect(self, array: Any) -> tuple[int, Signature]:
        """The address of the first element, and the signature. This runs at every call."""

    @abstractmethod
    def describe(self, dtype: Any, shape: Any, strides: Any, device: Any) -> Description:
        """The rest of a signature in our terms. This runs once."""

    @abstractmethod
    def empty(self, like: Any, shape: Shape) -> tuple[Any, int]:
        """A dense array with the type and device of `like`, and its address."""

    @abstractmethod
    def to_numpy(self, array: Any) -> Array: ...

    def before_write(self, array: Any) -> None:  # noqa: B027
        pass

    def stream(self, array: Any) -> int | None:
        """The caller's current stream on the array's GPU."""
        return None


class NumPy(Library):
    def inspect(self, array: Array) -> tuple[int, Signature]:
        address = address_of(array)
        return address, (self, address & CLASS_BITS, array.dtype, array.shape, array.strides, HOST)

    def describe(self, dtype: DType, shape: Shape, strides: Shape, device: str) -> Description:
        if dtype.hasobject:
            raise BitlaneError(f"an array of {dtype} holds Python objects; give an array of numbers")
        return Description(dtype, shape, strides, device)

    def empty(self, like: Array, shape: Shape) -> tuple[Array, int]:
        array = np.empty(shape, like.dtype)
        return array, address_of(array)

    def to_numpy(self, array: Array) -> Array:
        return array

    def before_write(self, array: Array) -> None:
        if not array.flags.writeable:
            raise BitlaneError("the destination is read-only; give a writable array")


class PyTorch(Library):
    def __init__(self, torch: Any) -> None:
        self._torch, self._increment_version = torch, torch._C._increment_version  # the public wrapper doubles its time

    def inspect(self, array: Any) -> tuple[int, Signature]:
        if array.requires_grad and self._torch.is_grad_enabled():
            raise BitlaneError("a tensor requires grad, which this op would lose; detach it, or use bitlane.torch")
        # Each of these reads takes a tenth of a microsecond, and a device as long again to hash and compare.
        dtype, device = array.dtype, HOST if array.is_cpu else array.device
        if array.is_neg() or (dtype.is_complex and array.is_conj()):
            raise BitlaneError("a tensor has a pending negation or conjugation; call resolve_neg or resolve_conj")
        try:
            address = array.data_ptr()
            return address, (self, address & CLASS_BITS, dtype, array.shape, array.stride(), device)
        except RuntimeError:
            raise BitlaneError(f"a {array.layout} tensor has no plain memory to read; give a dense one") from None

    def describe(self, dtype: Any, shape: Any, strides: Any, device: Any) -> Description:
        if self._torch.device(device).type not in (HOST, "cuda"):
            raise BitlaneError(f"a tensor is on {device}; move it to cpu or cuda")
        try:
            ours = np.dtype(str(dtype).removeprefix("torch."))
        except TypeError:
            raise BitlaneError(f"{dtype} is not supported; convert the tensor") from None
        name = str(device).replace("cuda", "hip") if self._torch.version.hip else str(device)
        return Description(ours, tuple(shape), tuple(step * ours.itemsize for step in strides), name)

    def empty(self, like: Any, shape: Shape) -> tuple[Any, int]:
        array = like.new_empty(*shape) if shape else like.new_empty(())  # a tuple takes PyTorch longer to parse
        return array, array.data_ptr()

    def to_numpy(self, array: Any) -> Array:
        dtype = self.describe(*self.inspect(array)[1][2:]).dtype
        return np.asarray(array.cpu().contiguous().view(self._torch.uint8).numpy().view(dtype))

    def before_write(self, array: Any) -> None:
        self._increment_version((array,))  # so that autograd notices the write

    def stream(self, array: Any) -> int | None:
        # What Triton and torch.compile call: the public form builds an object, which takes microseconds.
        return self._torch._C._cuda_getCurrentRawStream(array.get_device()) if array.is_cuda else None


class CuPy(Library):
    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy

    def inspect(self, array: Any) -> tuple[int, Signature]:
        address = array.data.ptr
        return address, (self, address & CLASS_BITS, array.dtype, array.shape, array.strides, array.data.device_id)

    def describe(self, dtype: DType, shape: Shape, strides: Shape, device: int) -> Description:
        return Description(dtype, shape, strides, f"cuda:{device}")

    def empty(self, like: Any, shape: Shape) -> tuple[Any, int]:
        with like.device:
            array = self._cupy.empty(shape, like.dtype)
        return array, array.data.ptr

    def to_numpy(self, array: Any) -> Array:
        return np.asarray(array.get())

    def stream(self, array: Any) -> int:
        return int(self._cupy.cuda.get_current_stream(array.data.device_id).ptr)


class _ByType(dict[type, Library]):
    def __missing__(self, kind: type) -> Library:
        torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
        if issubclass(kind, np.ndarray):
            return self.setdefault(kind, NumPy())
        if torch and issubclass(kind, torch.Tensor):
            return self.setdefault(kind, PyTorch(torch))
        if cupy and issubclass(kind, cupy.ndarray):
            return self.setdefault(kind, CuPy(cupy))
        if kind.__name__ == "QTensor":
            raise BitlaneError("a QTensor holds packed blocks, which cannot be used here; dequantize it first")
        raise BitlaneError(f"expected a NumPy, PyTorch or CuPy array, not {kind.__name__}; convert it first")


LIBRARIES = _ByType()
