"""PEFT's `modules_to_save`: the layers that an adapter trains whole cannot stay packed.

PEFT gives its wrapper a dict of that name, puts a copy of the module there for each adapter, and trains the copy's
parameters. It never asks the layer itself, so PyTorch's hook on new submodules is the only place to learn of it.
"""

from torch import nn

from bitlane.torch.modules import PackedModule

MARK = "_bitlane_holds_trained_copies"


def _unpack_trained_copies(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if child is None:
        return
    if name == "modules_to_save" and any(isinstance(layer, PackedModule) for layer in parent.modules()):
        setattr(child, MARK, True)
    elif MARK in vars(parent):
        for layer in child.modules():
            if isinstance(layer, PackedModule):
                layer.unpack()


nn.modules.module.register_module_module_registration_hook(_unpack_trained_copies)
