"""The methods of transformers' and diffusers' models that take all weights to be parameters."""

import math
from functools import cache
from typing import Any, SupportsIndex

import torch
from torch import nn

from bitlane.backends.host import free_memory
from bitlane.errors import BitlaneError, OutOfMemory
from bitlane.torch.modules import PackedModule
from bitlane.torch.weights import BLOCKS, KEYS, TYPE, PackedWeights


class PackedModel:
    """Mixed into the class of a model that has packed layers, which keeps its name."""

    __module__ = "bitlane.torch"  # so that a pickle holds public names only
    beyond_config = ""  # a part of the model that its configuration cannot describe

    @staticmethod
    def blank(original: Any) -> nn.Module:
        """Pickles call this."""
        return object.__new__(_mixed(original))

    def __reduce_ex__(self: Any, protocol: SupportsIndex) -> Any:
        return PackedModel.blank, (type(self).__bases__[1],), self.__getstate__()

    def num_parameters(self: Any, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
        counted = super().num_parameters(only_trainable, exclude_embeddings)
        if only_trainable:
            return counted
        packed = _packed_weights(self) - (_packed_weights(self, nn.Embedding) if exclude_embeddings else set())
        return counted + sum(math.prod(weights.shape) for weights in packed)

    def get_memory_footprint(self: Any, return_buffers: bool = True) -> int:
        counted = super().get_memory_footprint(return_buffers)
        return counted + sum(weights.data.nbytes for weights in _packed_weights(self))

    def save_pretrained(self: Any, *arguments: Any, **options: Any) -> Any:
        """With the weights decoded, as the library's own `from_pretrained` knows no blocks."""
        if hasattr(self, "can_generate") and self._hf_peft_config_loaded:  # transformers then saves the adapter alone
            return super().save_pretrained(*arguments, **options)
        _check_savable(self)
        if options.get("state_dict") is not None:
            options["state_dict"] = dict(options["state_dict"])
            _decode(self, options["state_dict"], "")
        with self.register_state_dict_post_hook(_decode):
            return super().save_pretrained(*arguments, **options)


def teach_about_packed_layers(module: nn.Module) -> None:
    for part in module.modules():
        if hasattr(type(part), "num_parameters") and hasattr(type(part), "save_pretrained") and _packed_weights(part):
            part.__class__ = _mixed(part.__class__)


@cache
def _mixed(original: Any) -> type[nn.Module]:
    """Both libraries go by the name and the module of a model's class."""
    if issubclass(original, PackedModel):
        return original
    return type(original.__name__, (PackedModel, original), {"__module__": original.__module__})


def _packed_weights(model: nn.Module, kind: type = nn.Module) -> set[PackedWeights]:
    return {layer.packed for layer in model.modules() if isinstance(layer, PackedModule) and isinstance(layer, kind)}


def _check_savable(model: Any) -> None:
    remedy = "save its state_dict(), which stays packed"
    for part in model.modules():
        if isinstance(part, PackedModel) and part.beyond_config:
            raise BitlaneError(f"cannot save a model whose configuration cannot hold {part.beyond_config}; {remedy}")
    layers = [layer.packed for layer in model.modules() if isinstance(layer, PackedModule)]
    if any(weights.data.is_meta for weights in layers):
        raise BitlaneError("cannot save packed layers that are on meta; load their weights first")
    if (needed := sum(math.prod(weights.shape) * weights.dtype.itemsize for weights in layers)) > free_memory():
        raise OutOfMemory("cpu", needed, free_memory(), f"that is for the decoded model, so {remedy}")


def _decode(model: nn.Module, state: dict[str, torch.Tensor], prefix: str, *_: object) -> None:
    """Replace each layer's blocks by its matrix."""
    for name, layer in model.named_modules(prefix=prefix.removesuffix("."), remove_duplicate=False):
        if isinstance(layer, PackedModule) and f"{name}.{TYPE}" in state:
            stored = {key: state.pop(f"{name}.{key}") for key in KEYS if f"{name}.{key}" in state}
            like = torch.empty(0, dtype=layer.packed.dtype, device="cpu")
            state[f"{name}.{BLOCKS}"] = PackedWeights.from_state(stored, like).decoded()
