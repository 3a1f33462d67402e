"""A packed matrix as a module holds it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
import torch

from bitlane.eager.call import call
from bitlane.eager.functions import trace_mul_mat
from bitlane.errors import BitlaneError
from bitlane.quants import FLOAT_TYPES, FORMATS, STORED_TYPES
from bitlane.tensor import Array, Shape
from bitlane.torch import memory, ops

# The keys of a stored matrix. State dicts and pickles hold them, so they must not change.
KEYS = BLOCKS, TYPE, COLUMNS, SCALE = "weight", "weight_type", "weight_columns", "weight_scale"
LIKE = "like"
TYPE_NAMES = {STORED_TYPES[name].number: name for name in (*FLOAT_TYPES, *FORMATS)}


class PackedWeights:
    """Like a Parameter, it changes in place, so that tied modules stay tied.

    It is not registered as one, as each device has its own layout, and whatever moved the bytes alone would spoil them.
    """

    def __init__(
        self,
        blocks: Array,
        type: str,
        like: torch.Tensor,
        columns: torch.Tensor | None = None,
        scale: float | None = None,
    ) -> None:
        """`like` gives the device, and the type to decode to. Stored column i is the matrix's `columns[i]`.

        The matrix is `scale` times what the blocks hold.
        """
        self.type, self.dtype, self.scale = type, like.dtype, scale
        *_, block_weights, block_bytes = STORED_TYPES[type]
        self.shape: Shape = (*blocks.shape[:-1], blocks.shape[-1] // block_bytes * block_weights)
        self.data = memory.pack(blocks, type, like.device)
        self.columns = None if columns is None else columns.to(like.device)

    @classmethod
    def from_state(cls, state: Mapping[str, torch.Tensor], like: torch.Tensor) -> Self:
        blocks, type = state[BLOCKS].cpu().numpy(), TYPE_NAMES[int(state[TYPE])]
        return cls(blocks, type, like, state.get(COLUMNS), float(state[SCALE]) if SCALE in state else None)

    def multiply(self, x: torch.Tensor) -> torch.Tensor:
        observed, dtype = ops.is_observed(x) or self.data.is_meta, x.dtype
        if not observed and (self.columns is not None or self.scale is not None):
            memory.require_memory(x)
        if self.columns is not None and x.shape[-1:] == self.shape[1:]:  # the op refuses any other width
            x = x.index_select(-1, self.columns)
        if self.scale is not None and dtype == torch.float16:  # the product may be past its range until it is scaled
            x = x.float()
        if observed:
            out = ops.mul_mat(self.data, x, self.type, self.shape)
        else:
            out = call(trace_mul_mat, None, (x,), None, memory.argument(self.data, self.type, self.shape))
        return out if self.scale is None else (out * self.scale).to(dtype)

    def rows(self, ids: torch.Tensor) -> torch.Tensor:
        look_up = ops.get_rows if ops.is_observed(ids) or self.data.is_meta else ops.look_up
        return self._scaled(lambda dtype: look_up(self.data, ids, self.type, self.shape, dtype))

    def decoded(self) -> torch.Tensor:
        matrix = self._scaled(lambda dtype: ops.dequantize(self.data, self.type, self.shape, dtype))
        return matrix if self.columns is None else matrix[:, self.columns.argsort()]

    def _scaled(self, decode: Callable[[torch.dtype], torch.Tensor]) -> torch.Tensor:
        return decode(self.dtype) if self.scale is None else decode(torch.float32).mul_(self.scale).to(self.dtype)

    def convert(self, conversion: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """Take the device and the type that `Module.to` or its kin would give a parameter."""
        like = conversion(self.data.new_empty(1, dtype=self.dtype))
        if like.device != self.data.device:
            if like.is_meta:
                self.data = self.data.to(like.device)
            elif self.data.is_meta:
                self.data = memory.pack(np.zeros(self._blocks_shape(self.type), np.uint8), self.type, like.device)
            else:
                self.data = memory.pack(self._blocks().numpy(), self.type, like.device)
            self.columns = None if self.columns is None else conversion(self.columns)
        self.dtype = like.dtype

    def state(self) -> dict[str, torch.Tensor]:
        """GGUF's blocks, and its number for their type. The blocks are on the CPU, to spare a GPU's memory."""
        number = torch.tensor(STORED_TYPES[self.type].number, device=self.data.device)
        scale = None if self.scale is None else torch.tensor(self.scale, dtype=torch.float32, device="cpu")
        state = {BLOCKS: self._blocks(), TYPE: number, COLUMNS: self.columns, SCALE: scale}
        return {key: tensor for key, tensor in state.items() if tensor is not None}

    def load(self, state: Mapping[str, torch.Tensor], device: torch.device) -> None:
        """Take another matrix of this shape, of any type."""
        if device.type == "meta":  # as with a parameter, nothing happens
            return
        blocks, type = state[BLOCKS], TYPE_NAMES.get(int(state[TYPE])) if TYPE in state else self.type
        if type is None:
            raise BitlaneError(f"the weight type {int(state[TYPE])} is unknown; load another quantization")
        if (blocks.dtype, blocks.shape) != (torch.uint8, expected := self._blocks_shape(type)):
            raise BitlaneError(f"got {blocks.dtype} {tuple(blocks.shape)}; give {type} blocks as uint8 {expected}")
        memory.require_memory(blocks)
        data = memory.pack(blocks.cpu().numpy(), type, device)
        # Where it can, the memory stays, as a CUDA graph may hold its address.
        self.data = self.data.copy_(data) if (self.data.device, self.type) == (device, type) else data
        self.type, self.columns = type, state[COLUMNS].to(device) if COLUMNS in state else None
        self.scale = float(state[SCALE]) if SCALE in state else None

    def _blocks(self) -> torch.Tensor:
        if self.data.is_meta:
            return self.data.new_empty(self._blocks_shape(self.type))
        return torch.from_numpy(memory.unpack(self.data, self.type, self.shape))

    def _blocks_shape(self, type: str) -> Shape:
        (rows, k), (*_, block_weights, block_bytes) = self.shape, STORED_TYPES[type]
        if k % block_weights:
            raise BitlaneError(f"a row of {k} weights is not whole {type} blocks; load weights of this layer's shape")
        return rows, k // block_weights * block_bytes

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        """As a plain dict, which names nothing private. `torch.load` maps its empty tensor to the right device."""
        return dict, (self.state() | {LIKE: self.data.new_empty(0, dtype=self.dtype)},)

    @classmethod
    def unpickled(cls, stored: dict[str, Any]) -> Self:
        """Tied modules get the same dict, so the first leaves its result there for the others."""
        if BLOCKS in stored:
            stored["result"] = cls.from_state(stored, stored[LIKE])
            del stored[BLOCKS]
        return stored["result"]
