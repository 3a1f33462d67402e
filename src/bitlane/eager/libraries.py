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
from bitlane.tensor.layout import byte_span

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
    may_lack_memory = False  # whether `check_memory` is worth a call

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

    @abstractmethod
    def native_view(self, array: Any, on_gpu: bool = False) -> Any:
        """The array as kernels/executor/copy.h reads it, or None unless it has plain memory on that side."""

    def check_memory(self, array: Any, end: int) -> None:  # noqa: B027
        """Refuse an array whose memory stops before the address `end`."""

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
        if not dtype.itemsize:
            raise BitlaneError(f"the elements of an array of {dtype} have no bytes; give an array of numbers")
        if dtype.hasobject:
            raise BitlaneError(f"an array of {dtype} holds Python objects; give an array of numbers")
        return Description(dtype, shape, strides, device)

    def empty(self, like: Array, shape: Shape) -> tuple[Array, int]:
        try:
            array = np.empty(shape, like.dtype)
        except (MemoryError, ValueError) as error:
            raise _no_room(shape, error) from None
        return array, address_of(array)

    def to_numpy(self, array: Array) -> Array:
        self.inspect(array)
        return np.asarray(array)

    def native_view(self, array: Array, on_gpu: bool = False) -> Array | None:
        return None if on_gpu else self.to_numpy(array)

    def before_write(self, array: Array) -> None:
        if not array.flags.writeable:
            raise BitlaneError("the destination is read-only; give a writable array")


class MaskedNumPy(NumPy):
    def inspect(self, array: Any) -> tuple[int, Signature]:
        if np.count_nonzero(array.mask):
            raise BitlaneError("an array has masked elements, and this op would drop the mask; give its filled()")
        return super().inspect(array)


class PyTorch(Library):
    may_lack_memory = True  # sharding frees or shrinks a tensor's storage, and tracing makes tensors with none

    def __init__(self, torch: Any) -> None:
        self._torch, self._increment_version = torch, torch._C._increment_version  # the public wrapper doubles its time
        self._dtypes: dict[Any, DType] = {}
        self._forward_ad = torch.autograd.forward_ad

    def inspect(self, array: Any) -> tuple[int, Signature]:
        if array.requires_grad and self._torch.is_grad_enabled():
            raise BitlaneError("a tensor requires grad, which this op would lose; detach it, or use bitlane.torch")
        if self._forward_ad._current_level >= 0 and self._forward_ad.unpack_dual(array).tangent is not None:
            raise BitlaneError("a tensor has a tangent, which this op would lose; detach it, or use backward gradients")
        # Each of these reads takes a tenth of a microsecond, and a device as long again to hash and compare.
        dtype, device = array.dtype, HOST if array.is_cpu else array.device
        try:
            if array.is_neg() or (dtype.is_complex and array.is_conj()):
                raise BitlaneError("a tensor has a pending negation or conjugation; call resolve_neg or resolve_conj")
            address = array.data_ptr()
            return address, (self, address & CLASS_BITS, dtype, array.shape, array.stride(), device)
        except (RuntimeError, ValueError):
            raise _no_memory(array) from None

    def native_view(self, array: Any, on_gpu: bool = False) -> Any:
        if array.is_cpu == on_gpu or (array.requires_grad and self._torch.is_grad_enabled()):
            return None
        if self._forward_ad._current_level >= 0:
            return None
        try:
            theirs, storage = array.dtype, array.untyped_storage()
            if array.is_neg() or (theirs.is_complex and array.is_conj()):
                return None
            if (dtype := self._dtypes.get(theirs)) is None:
                dtype = self._dtypes[theirs] = self.describe(theirs, (), (), HOST).dtype
            end = (start := storage.data_ptr()) and start + storage.nbytes()
            return array.data_ptr(), end, dtype, (size := dtype.itemsize), array.shape, array.stride(), size
        except (RuntimeError, ValueError):
            return None

    def check_memory(self, array: Any, end: int) -> None:
        try:
            storage = array.untyped_storage()
            start = storage.data_ptr()
        except RuntimeError:
            raise _no_memory(array) from None
        if not start or start + storage.nbytes() < end:
            raise BitlaneError(
                f"the storage of a tensor {tuple(array.shape)} was freed or shrunk, or never had memory; "
                "gather or materialize the tensor first"
            )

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
        try:
            array = like.new_empty(*shape) if shape else like.new_empty(())  # a tuple takes PyTorch longer to parse
        except RuntimeError as error:
            raise _no_room(shape, error) from None
        if not (address := array.data_ptr()) and array.numel():
            raise BitlaneError("new tensors are fake here, with no memory; use bitlane.torch, which can be traced")
        return array, address

    def to_numpy(self, array: Any) -> Array:
        dtype = self.checked(array).dtype
        # PyTorch cannot hand all its types to NumPy, so their bits travel as integers.
        bits = getattr(self._torch, f"int{8 * dtype.itemsize}", array.dtype)
        return np.asarray(array.detach().cpu().view(bits).numpy().view(dtype))

    def checked(self, array: Any) -> Description:
        """All the checks of a call, for a tensor that PyTorch itself is about to read."""
        address, signature = self.inspect(array)
        description = dtype, shape, strides, _ = self.describe(*signature[2:])
        if reach := byte_span(shape, strides, dtype.itemsize)[1]:
            self.check_memory(array, address + reach)
        return description

    def before_write(self, array: Any) -> None:
        self._increment_version((array,))  # so that autograd notices the write

    def stream(self, array: Any) -> int | None:
        # What Triton and torch.compile call: the public form builds an object, which takes microseconds.
        return self._torch._C._cuda_getCurrentRawStream(array.get_device()) if array.is_cuda else None


class PyTorchSubclass(PyTorch):
    """Tensors that run PyTorch's ops themselves. Most only wrap other tensors, or stand for them."""

    def inspect(self, array: Any) -> tuple[int, Signature]:
        try:
            storage = array.untyped_storage()
            has_memory = storage.device.type != "meta" and storage.data_ptr()
        except RuntimeError:
            has_memory = False
        if not has_memory:
            raise _no_memory(array)
        return super().inspect(array)

    def native_view(self, array: Any, on_gpu: bool = False) -> Any:
        self.inspect(array)
        return super().native_view(array, on_gpu)

    def before_write(self, array: Any) -> None:
        raise BitlaneError(f"a {type(array).__name__} would not notice a write to its memory; give a plain tensor")


class CuPy(Library):
    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy

    def inspect(self, array: Any) -> tuple[int, Signature]:
        address = array.data.ptr
        return address, (self, address & CLASS_BITS, array.dtype, array.shape, array.strides, array.data.device_id)

    def describe(self, dtype: DType, shape: Shape, strides: Shape, device: int) -> Description:
        return Description(dtype, shape, strides, f"cuda:{device}")

    def empty(self, like: Any, shape: Shape) -> tuple[Any, int]:
        try:
            with like.device:
                array = self._cupy.empty(shape, like.dtype)
        except MemoryError as error:
            raise _no_room(shape, error) from None
        return array, array.data.ptr

    def to_numpy(self, array: Any) -> Array:
        return np.asarray(array.get())

    def native_view(self, array: Any, on_gpu: bool = False) -> Any:
        if not on_gpu:
            return None
        return array.data.ptr, sys.maxsize, array.dtype, array.itemsize, array.shape, array.strides, 1

    def stream(self, array: Any) -> int:
        return int(self._cupy.cuda.get_current_stream(array.data.device_id).ptr)


def _no_memory(tensor: Any) -> BitlaneError:
    kind = "nested tensor" if tensor.is_nested else f"{type(tensor).__name__} ({tensor.layout})"
    return BitlaneError(f"a {kind} has no plain memory to read; give an ordinary, dense tensor")


def _no_room(shape: Shape, error: Exception) -> Any:
    """Programs catch their library's own error to try again with a smaller batch, so ours is one of those too."""
    cause = str(error).partition("\n")[0]
    both = type("OutOfMemory", (BitlaneError, MemoryError if isinstance(error, MemoryError) else type(error)), {})
    return both(f"cannot allocate an array {shape}: {cause}; free some memory, or work in parts")


class _ByType(dict[type, Library]):
    def __missing__(self, kind: type) -> Library:
        torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
        if issubclass(kind, np.ndarray):
            return self.setdefault(kind, MaskedNumPy() if hasattr(kind, "mask") else NumPy())
        if torch and issubclass(kind, torch.Tensor):
            is_plain = kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__  # type: ignore[attr-defined]
            return self.setdefault(kind, PyTorch(torch) if is_plain else PyTorchSubclass(torch))
        if cupy and issubclass(kind, cupy.ndarray):
            return self.setdefault(kind, CuPy(cupy))
        if kind.__name__ == "QTensor":
            raise BitlaneError("a QTensor holds packed blocks, which cannot be used here; dequantize it first")
        raise BitlaneError(f"expected a NumPy, PyTorch or CuPy array, not {kind.__name__}; convert it first")


LIBRARIES = _ByType()
