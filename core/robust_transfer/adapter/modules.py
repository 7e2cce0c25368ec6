"""Copying a module and changing its mode, also for the kinds on which torch's own calls fail."""

import copy
from contextlib import suppress
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

Module = TypeVar("Module", bound=nn.Module)


def unwrapped(model: Any) -> Any:
    """The module in an exported program, or inside `torch.compile` and data-parallel wrappers."""
    if isinstance(model, torch.export.ExportedProgram):
        return model.module()
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    if isinstance(model, nn.Module) and isinstance(getattr(model, "_orig_mod", None), nn.Module):
        return unwrapped(model._orig_mod)
    return model


def set_eval(model: Module) -> Module:
    """`model.eval()`. An exported module refuses that call, since its mode was fixed on export."""
    try:
        model.eval()
    except NotImplementedError:
        model.training = False
        for child in model.children():
            set_eval(child)
    return model


def private_copy(model: Module) -> Module:
    """A deep copy that shares no tensor with the model.

    `weight_norm`, `spectral_norm` and pruning keep a computed weight on the layer, and `deepcopy`
    refuses a tensor that has a history.
    """
    computed: dict[int, Any] = {
        id(value): value.detach().clone()
        for module in model.modules()
        for value in (*vars(module).values(), *module.buffers(recurse=False))
        if isinstance(value, Tensor) and not value.is_leaf
    }
    with torch.no_grad():  # or else TorchScript's copies would lead back to the originals
        copied = copy.deepcopy(model, computed)
    for module in copied.modules():
        if isinstance(module, torch.fx.GraphModule):  # let an exported part follow its parent
            for name in ("train", "eval"):
                with suppress(KeyError):
                    del vars(module)[name]
    return copied
