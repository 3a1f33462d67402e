"""Weights in a device's own layout, as a flat uint8 tensor. Such a tensor must never be moved with `.to`."""

from functools import cache
from numbers import Integral
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from bitlane.backends import Device, open_device
from bitlane.eager import QTensor
from bitlane.eager.call import WeightKind
from bitlane.eager.libraries import LIBRARIES
from bitlane.errors import BitlaneError
from bitlane.quants import weight_type
from bitlane.tensor import Array, Shape


def home_of(weights: QTensor) -> torch.device:
    """Where the arrays lie that these weights multiply."""
    device = weights._device
    return torch.device("cpu") if device.shares_host_memory else torch.device("cuda", device.index)  # type: ignore[attr-defined]


def checked_device(name: Any) -> torch.device:
    """One that Bitlane and this build of PyTorch can both use."""
    try:
        device = torch.empty(0, device=int(name) if isinstance(name, Integral) else name).device
    except (RuntimeError, TypeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0]
        raise BitlaneError(f"PyTorch cannot use the device {name!r:.40} ({cause:.80}); give cpu or cuda[:N]") from None
    _device(device)
    return device


def check_dtype(dtype: object) -> None:
    if not isinstance(dtype, torch.dtype) or dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise BitlaneError(f"dtype is {dtype!r:.40}; give torch.float32, torch.float16 or torch.bfloat16")


def borrow(weights: QTensor) -> torch.Tensor:
    """A QTensor's own memory, which the result keeps alive."""
    home = home_of(weights)
    buffer = weights.to(_device(home).name)._weight.buffer
    interface = {"shape": (buffer.nbytes,), "typestr": "|u1", "data": (buffer.address, False), "version": 3}
    memory = SimpleNamespace(__array_interface__=interface, __cuda_array_interface__=interface, owner=buffer)
    return torch.as_tensor(np.asarray(memory) if home.type == "cpu" else memory, device=home)


def pack(blocks: Array, type: str, device: torch.device) -> torch.Tensor:
    borrowed = borrow(QTensor.from_blocks(blocks, type, device=_device(device).name))
    if not borrowed.is_cuda:
        return borrowed
    owned = borrowed.clone()
    torch.cuda.current_stream(device).synchronize()  # before the borrowed memory is freed
    return owned


def unpack(data: torch.Tensor, type: str, shape: Shape) -> Array:
    if data.is_cuda:
        torch.cuda.current_stream(data.device).synchronize()  # the device reads on a stream of its own
    address, kind = argument(data, type, shape)
    weight = kind.operand()
    weight.buffer.address = address
    return kind.device.read_weight(weight)


def require_memory(tensor: torch.Tensor) -> None:
    """PyTorch's own ops may crash on a tensor whose storage was freed."""
    LIBRARIES[type(tensor)].checked(tensor)  # type: ignore[attr-defined]


def argument(data: torch.Tensor, type: str, shape: Shape) -> tuple[int, WeightKind]:
    """The weights as `call` takes them."""
    return data.data_ptr(), _kind(data.device, torch.get_num_threads(), type, shape, data.numel())


@cache
def _kind(device: torch.device, threads: int, type: str, shape: Shape, nbytes: int) -> WeightKind:
    kind = WeightKind(_device(device, threads), weight_type(type), shape, nbytes)
    if nbytes < kind.operand().nbytes:
        raise BitlaneError(f"{nbytes} bytes are too few for {type} weights {shape}; give a layer's own type and shape")
    return kind


def _device(device: torch.device, threads: int | None = None) -> Device:
    return open_device(LIBRARIES[torch.Tensor].describe(torch.uint8, (), (), device).device, threads)
