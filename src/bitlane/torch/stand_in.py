"""What other code finds at a packed module's `weight`."""

from __future__ import annotations

from typing import Any, SupportsIndex

import torch
from torch.utils._pytree import tree_map_only

from bitlane.errors import BitlaneError
from bitlane.torch.weights import PackedWeights

READ_ONLY = "packed weights cannot be written to; keep an adapter unmerged, or replace the whole layer"


class StandIn(torch.Tensor):
    """A float matrix with no memory. Its shape, type and device cost nothing, and any op on it decodes it."""

    packed: PackedWeights
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, packed: PackedWeights) -> StandIn:
        tensor = torch.Tensor._make_wrapper_subclass(cls, packed.shape, dtype=packed.dtype, device=packed.data.device)
        tensor.packed = packed
        return tensor

    @property
    def data(self) -> torch.Tensor:
        return self

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        raise BitlaneError(READ_ONLY)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.packed.decoded()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self.packed.decoded().__reduce_ex__(protocol)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is torch.ops.aten.detach.default:
            return cls(args[0].packed)
        if op._schema.is_mutable and isinstance(kwargs.get("out", args[0]), cls):
            raise BitlaneError(READ_ONLY)
        args, kwargs = tree_map_only(cls, lambda tensor: tensor.packed.decoded(), (args, kwargs))
        return op(*args, **kwargs)
