"""Filling a module from a GGUF file, one tensor at a time."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias, TypeVar

import numpy as np
import torch
from torch import nn

from bitlane.errors import BitlaneError
from bitlane.files.gguf_file import StoredTensor, read_gguf
from bitlane.quants import FLOAT_TYPES, FORMATS, STORED_TYPES
from bitlane.tensor import Array, Shape
from bitlane.torch.memory import checked_device
from bitlane.torch.models import teach_about_packed_layers
from bitlane.torch.modules import Embedding, Linear, PackedModule
from bitlane.torch.names import match_names
from bitlane.torch.weights import PackedWeights

ModuleT = TypeVar("ModuleT", bound=nn.Module)
DeviceName: TypeAlias = torch.device | str | int | None

ORIGINAL_SHAPE = "comfy.gguf.orig_shape."  # of a tensor that was reshaped to make its rows whole blocks
PLAIN_TYPES = FLOAT_TYPES | {
    name: np.dtype(code) for name, code in (("F64", "f8"), ("I8", "i1"), ("I16", "i2"), ("I32", "i4"), ("I64", "i8"))
}


@dataclass(frozen=True, eq=False)
class Source:
    """A file's tensor, and how the module's follows from it."""

    stored: StoredTensor
    shape: Shape
    rows: Array | None = None  # the module's row i is the file's rows[i]
    columns: Array | None = None  # likewise, for a linear layer
    convert: Callable[[Array], Array] = np.asarray  # for a tensor that is not packed
    scale: float | None = None

    @property
    def block_weights(self) -> int:
        return STORED_TYPES[self.stored.type].block_weights

    def packed(self, shape: Shape, like: torch.Tensor) -> PackedWeights:
        blocks, order = self._in_order(self.stored.blocks.reshape(shape[0], -1)), None
        if self.columns is not None:
            runs = self.columns.reshape(-1, self.block_weights)
            if (np.diff(runs) == 1).all() and not (runs[:, 0] % self.block_weights).any():
                by_block = blocks.reshape(shape[0], len(runs), -1)
                blocks = by_block[:, runs[:, 0] // self.block_weights].reshape(blocks.shape)
            else:  # the order cuts across blocks, so the activations are put in the file's order instead
                order = torch.from_numpy(np.argsort(self.columns))
        return PackedWeights(blocks, self.stored.type, like, order, self.scale)

    def dense(self, shape: Shape, like: torch.Tensor) -> torch.Tensor:
        type, blocks = self.stored.type, self.stored.blocks
        values = FORMATS[type].decode(blocks) if type in FORMATS else blocks.view(PLAIN_TYPES[type])
        values = values.astype(np.float32 if type == "BF16" else values.dtype)  # a copy that torch can read
        values = values if self.scale is None else values * np.float32(self.scale)
        return torch.from_numpy(self.convert(self._in_order(values.reshape(shape)))).to(like)

    def _in_order(self, array: Array) -> Array:
        return array if self.rows is None else array[self.rows]


def load_into(
    module: ModuleT, path: str | os.PathLike[str], names: Mapping[str, str] | None = None, *, device: DeviceName = None
) -> ModuleT:
    """Fill a module, best built on the meta device, and make its linear layers and embeddings packed ones.

    `names` pairs the file's names with the module's, either way round; a name that it lacks matches itself.
    Of a file that holds several models, each under a prefix, the one with the module's names is taken.
    Tensors keep their types, and their devices unless `device` is given. Those on meta go to the CPU.
    """
    if not isinstance(module, nn.Module):
        raise BitlaneError(f"expected a torch.nn.Module, not {type(module).__name__}; build one to load into")
    device = None if device is None else checked_device(device)
    file = read_gguf(path)
    in_file = {
        name: Source(stored, tuple(file.metadata.get(ORIGINAL_SHAPE + name, stored.shape)))
        for name, stored in file.stored.items()
    }
    matches = match_names(in_file, _targets(module), {} if names is None else names)
    fill(module, {target: in_file[name] for target, name in matches.items()}, file.path, device)
    return module


def fill(module: nn.Module, sources: Mapping[str, Source], path: Path, device: DeviceName) -> None:
    """`sources` goes by the module's names. Names with one source end up with one tensor."""
    if any(isinstance(part, PackedModule) for part in module.modules()):
        raise BitlaneError("the module already has packed layers; build a new one to load into")
    targets = _targets(module)
    # A file holds a tied tensor under only one of its names.
    of_tensor = {id(targets[name]): source for name, source in sources.items() if name in targets}
    sources = {name: of_tensor[id(tensor)] for name, tensor in targets.items() if id(tensor) in of_tensor} | {**sources}
    _check(module, targets, sources, path)

    loaded: dict[tuple[Source, bool], PackedWeights | torch.Tensor] = {}
    for name, source in sources.items():
        target, (owner_name, _, attribute) = targets[name], name.rpartition(".")
        owner, shape = module.get_submodule(owner_name), tuple(target.shape)
        like = target.new_empty(0, device=("cpu" if target.is_meta else None) if device is None else device)
        packed_class = _packed_class(owner, source) if attribute == "weight" else None
        if (key := (source, bool(packed_class))) not in loaded:
            loaded[key] = source.packed(shape, like) if packed_class else _as_kind(source.dense(shape, like), target)
            source.stored.release()
        if packed_class:
            # The layer changes its class, as lazy modules do, and so keeps its hooks and its other references.
            owner._parameters.pop("weight", None)
            owner.__class__, owner.packed = packed_class, loaded[key]
        else:
            setattr(owner, attribute, loaded[key])
    if device is not None:
        module.to(device)  # the buffers that no file holds
    teach_about_packed_layers(module)


def _targets(module: nn.Module) -> dict[str, torch.Tensor]:
    targets = dict(module.named_parameters(remove_duplicate=False)) | dict(module.named_buffers(remove_duplicate=False))
    if any(map(nn.parameter.is_lazy, targets.values())):
        raise BitlaneError("the module has lazy layers, whose shapes are not known yet; run it once first")
    return targets


def _as_kind(tensor: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    return nn.Parameter(tensor, target.requires_grad) if isinstance(target, nn.Parameter) else tensor


def _packed_class(layer: nn.Module, source: Source) -> type[PackedModule] | None:
    """None for a layer that does more than ours would, or whose rows are not whole blocks."""
    forward = type(layer).forward
    if forward in (nn.Linear.forward, Linear.forward):  # a layer with two names comes here twice
        packed_class: type[PackedModule] = Linear
    elif forward in (nn.Embedding.forward, Embedding.forward) and layer.max_norm is None:
        packed_class = Embedding
    else:
        return None
    has_kernels = source.stored.type in (*FORMATS, *FLOAT_TYPES) and source.stored.blocks.size
    return packed_class if has_kernels and layer.weight.shape[1] % source.block_weights == 0 else None


def _check(module: nn.Module, targets: Mapping[str, torch.Tensor], sources: Mapping[str, Source], path: Path) -> None:
    def squeezed(shape: Iterable[int]) -> list[int]:
        return [n for n in shape if n != 1]  # converters differ on axes of one

    saved = module.state_dict().keys()
    absent = [name for name in targets if name not in sources]
    faults = {
        "missing": [name for name in absent if name in saved],
        "extra": [source.stored.name for name, source in sources.items() if name not in targets],
        "misshapen": [
            f"{name} is {source.shape}, not {tuple(targets[name].shape)}"
            for name, source in sources.items()
            if name in targets
            and (
                squeezed(source.shape) != squeezed(targets[name].shape)
                or np.prod(source.stored.shape) != targets[name].numel()
            )
        ],
        "of a type that Bitlane cannot read": [
            f"{name} is {source.stored.type}"
            for name, source in sources.items()
            if source.stored.type not in (*FORMATS, *PLAIN_TYPES)
        ],
        "computed buffers left on meta, which accelerate.init_empty_weights() would keep": [
            name for name in absent if name not in saved and targets[name].is_meta
        ],
    }
    if report := "; ".join(f"{fault}: {', '.join(names)}" for fault, names in faults.items() if names):
        raise BitlaneError(f"{path} does not fit the module ({report}); check the module's configuration and names")
