"""What other code finds at a packed module's `weight`."""

from __future__ import annotations

from typing import Any, SupportsIndex

import torch
from torch.utils._pytree import tree_any_only, tree_map_only

from bitlane.errors import BitlaneError
from bitlane.tensor import Array
from bitlane.torch.weights import PackedWeights

READ_ONLY = "packed weights cannot be written to; keep an adapter unmerged, or replace the whole layer"
FROZEN = "packed weights cannot be trained; add an adapter, or make a parameter of their clone()"


class ReadOnly(torch.Tensor):
    """Packed weights as floats. A write could never reach the blocks, so it is refused, through any view too."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def plain(self) -> torch.Tensor:
        raise NotImplementedError

    @property
    def data(self) -> torch.Tensor:
        return self

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        raise BitlaneError(READ_ONLY)

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self.requires_grad_(value)

    def requires_grad_(self, requires_grad: bool = True) -> torch.Tensor:
        if requires_grad:
            raise BitlaneError(FROZEN)
        return self

    def numpy(self, *, force: bool = False) -> Array:
        array = self.plain().numpy(force=force)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self.plain().tolist()

    def apply_(self, callable: Any) -> torch.Tensor:
        raise BitlaneError(READ_ONLY)

    def map_(self, other: torch.Tensor, callable: Any) -> torch.Tensor:
        raise BitlaneError(READ_ONLY)

    def __dlpack__(self, *arguments: Any, **options: Any) -> Any:
        raise BitlaneError("packed weights have no memory to share; export their clone()")

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.plain().clone()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self.plain().__reduce_ex__(protocol)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is torch.ops.aten.detach.default and isinstance(args[0], StandIn):
            return StandIn(args[0].packed)
        parameters = op._schema.arguments
        given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
        written = [given.get(p.name) for p in parameters if p.alias_info and p.alias_info.is_write]
        if tree_any_only(ReadOnly, lambda _: True, written):
            raise BitlaneError(READ_ONLY)
        decoded: list[torch.Tensor] = []

        def unwrap(tensor: ReadOnly) -> torch.Tensor:
            decoded.append(tensor.plain())
            return decoded[-1]

        def wrap(result: torch.Tensor) -> torch.Tensor:
            return View(result) if any(torch._C._is_alias_of(result, source) for source in decoded) else result

        args, kwargs = tree_map_only(ReadOnly, unwrap, (args, kwargs))
        return tree_map_only(torch.Tensor, wrap, op(*args, **kwargs))


class StandIn(ReadOnly):
    """The matrix, with no memory. Its shape, type and device cost nothing, and any op on it decodes it."""

    packed: PackedWeights

    def __new__(cls, packed: PackedWeights) -> StandIn:
        tensor = torch.Tensor._make_wrapper_subclass(cls, packed.shape, dtype=packed.dtype, device=packed.data.device)
        tensor.packed = packed
        return tensor

    def plain(self) -> torch.Tensor:
        return self.packed.decoded().contiguous()


class View(ReadOnly):
    """A view of the matrix as it was once decoded. It has that memory, for code that reads by address."""

    _plain: torch.Tensor

    def __new__(cls, plain: torch.Tensor) -> View:
        tensor = torch.Tensor._make_subclass(cls, plain)
        tensor._plain = plain
        return tensor

    def plain(self) -> torch.Tensor:
        return self._plain
