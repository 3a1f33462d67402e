"""Linear and Embedding with packed weights. They derive from PyTorch's own, which is how PEFT finds them."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from bitlane.eager import QTensor
from bitlane.errors import BitlaneError
from bitlane.torch.memory import check_dtype, home_of, require_memory
from bitlane.torch.stand_in import READ_ONLY, StandIn
from bitlane.torch.weights import BLOCKS, KEYS, TYPE, PackedWeights


class PackedModule(nn.Module):
    """Stored state holds GGUF blocks, never a device's layout."""

    def __init__(self, qtensor: QTensor, dtype: torch.dtype | None = None) -> None:
        nn.Module.__init__(self)  # not the dense layer's, which would allocate a matrix
        if not isinstance(qtensor, QTensor):
            raise BitlaneError(f"expected a QTensor, not {type(qtensor).__name__}; use QTensor.from_blocks")
        if len(qtensor.shape) != 2:
            raise BitlaneError(f"the weights have shape {qtensor.shape}; give a matrix")
        if dtype is not None:
            check_dtype(dtype)
        like = torch.empty(0, dtype=dtype, device=home_of(qtensor))
        self.packed = PackedWeights(qtensor.to_blocks(), qtensor.type, like)

    @property
    def weight(self) -> torch.Tensor:
        # A compiler drops the decoding if only the shape or the type is used.
        return self.packed.decoded() if torch.compiler.is_compiling() else StandIn(self.packed)

    @weight.setter
    def weight(self, other: torch.Tensor) -> None:
        """Tie to another packed module's weights."""
        if not isinstance(other, StandIn):
            raise BitlaneError(READ_ONLY)
        if other.shape != self.packed.shape:
            raise BitlaneError(f"cannot tie weights {self.packed.shape} to {tuple(other.shape)}; give equal shapes")
        self.packed = other.packed

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name == "weight":
            raise BitlaneError(READ_ONLY)
        super().register_parameter(name, param)

    def unpack(self) -> None:
        """Become PyTorch's own layer, with the decoded weights as its parameter."""
        weight = self.packed.decoded()
        del self.packed
        self.__class__ = nn.Linear if isinstance(self, nn.Linear) else nn.Embedding
        self.weight = nn.Parameter(weight, requires_grad=False)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, type={self.packed.type}"

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        self.packed.convert(fn)
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update((prefix + key, tensor) for key, tensor in self.packed.state().items())
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, metadata: Any, *rest: Any) -> None:
        _strict, missing, _unexpected, errors = rest
        state = {key: state_dict.pop(prefix + key) for key in KEYS if prefix + key in state_dict}
        if BLOCKS not in state:
            missing.append(prefix + BLOCKS)
        else:
            placed = state.get(TYPE, state[BLOCKS]) if metadata.get("assign_to_params_buffers") else self.packed.data
            try:
                self.packed.load(state, placed.device)
            except BitlaneError as error:
                errors.append(f"{prefix}{BLOCKS}: {error}")
        super()._load_from_state_dict(state_dict, prefix, metadata, *rest)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if isinstance(state["packed"], dict):
            self.packed = PackedWeights.unpickled(state["packed"])


class Linear(PackedModule, nn.Linear):
    """x @ weight.T + bias, in x's type. The bias is trained if it requires grad."""

    __module__ = "bitlane.torch"  # so that a pickle holds public names only

    def __init__(self, qtensor: QTensor, bias: Any = None) -> None:
        super().__init__(qtensor)
        self.out_features, self.in_features = qtensor.shape
        if bias is not None:
            bias = _as_tensor(bias, self.packed.data.device)
            if bias.shape != (self.out_features,) or not bias.is_floating_point():
                raise BitlaneError(f"the bias is {bias.dtype} {tuple(bias.shape)}; give {self.out_features} floats")
            bias = bias if isinstance(bias, nn.Parameter) else nn.Parameter(bias, bias.requires_grad)
        self.register_parameter("bias", bias)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        out, bias = self.packed.multiply(input), self.bias
        return out if bias is None else out.add_(bias)


class Embedding(PackedModule, nn.Embedding):
    """Decodes the rows that ids name, to `dtype` or to what `.to()` later sets."""

    __module__ = "bitlane.torch"
    padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse = None, None, 2.0, False, False

    def __init__(self, qtensor: QTensor, *, dtype: torch.dtype | None = None) -> None:
        super().__init__(qtensor, dtype)
        self.num_embeddings, self.embedding_dim = qtensor.shape

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self.packed.rows(input)

    def unpack(self) -> None:
        for name in nn.Embedding.__constants__:  # some are this class's defaults
            setattr(self, name, getattr(self, name))
        super().unpack()


def _as_tensor(bias: Any, device: torch.device) -> torch.Tensor:
    if isinstance(bias, torch.Tensor):
        with torch.no_grad():
            require_memory(bias)
    elif np.ma.is_masked(bias):
        raise BitlaneError("the bias has masked elements, and a layer would drop the mask; give its filled()")
    try:
        return torch.as_tensor(bias, device=device)
    except (TypeError, ValueError, RuntimeError) as error:
        raise BitlaneError(f"cannot make a tensor of the bias ({error!s:.80}); give an array of floats") from None
