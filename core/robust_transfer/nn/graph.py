"""A model as a tree of known layers. Storage and certifiers both walk this tree.

Layers are matched by their exact type, because a subclass or a hook may compute anything.
"""

from collections.abc import Callable, Iterator, Mapping
from importlib import import_module
from typing import Any

from torch import nn

from robust_transfer.errors import InputError
from robust_transfer.nn.layers import (
    CustomLeaf,
    Frozen,
    Normalize,
    Opaque,
    Permute,
    Reshape,
    Slice,
    Sum,
)

_POOL = ("kernel_size", "stride", "padding", "ceil_mode")
_BATCH_NORM = ("num_features", "eps", "momentum", "affine", "track_running_stats")
_CONV = ("in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation", "groups")

# Each leaf's constructor arguments, which are also its attributes.
LEAVES: dict[type[nn.Module], tuple[str, ...]] = {
    nn.Identity: (),
    nn.Flatten: ("start_dim", "end_dim"),
    nn.Unflatten: ("dim", "unflattened_size"),
    nn.Dropout: ("p",),
    nn.Linear: ("in_features", "out_features", "bias"),
    nn.Conv2d: (*_CONV, "bias", "padding_mode"),
    nn.BatchNorm1d: _BATCH_NORM,
    nn.BatchNorm2d: _BATCH_NORM,
    nn.AvgPool2d: (*_POOL, "count_include_pad", "divisor_override"),
    nn.AdaptiveAvgPool2d: ("output_size",),
    nn.MaxPool2d: (*_POOL, "dilation"),
    nn.ReLU: (),
    nn.Tanh: (),
    nn.Sigmoid: (),
    Normalize: ("shape",),
    Reshape: ("shape", "drop", "add"),
    Permute: ("axes",),
    Slice: ("start", "stop"),
}
NONLINEAR: set[type[nn.Module]] = {nn.ReLU, nn.Tanh, nn.Sigmoid, nn.MaxPool2d}
RESHAPES = (nn.Identity, nn.Flatten, nn.Unflatten, Reshape)
"""Layers that keep every value, in order."""
MOVES = (*RESHAPES, Permute, Slice)
"""Layers that only move or drop values."""


def _own_leaves(base: type[CustomLeaf]) -> Iterator[type[CustomLeaf]]:
    for leaf in base.__subclasses__():
        if leaf.__module__.startswith("robust_transfer."):
            yield leaf
        yield from _own_leaves(leaf)


def _arguments(leaf: type[nn.Module]) -> tuple[str, ...] | None:
    """A known leaf's constructor arguments."""
    if issubclass(leaf, CustomLeaf) and leaf in _own_leaves(CustomLeaf):
        return leaf.arguments
    return LEAVES.get(leaf)


def _leaf_named(name: str) -> type[nn.Module] | None:
    # Imported late, so that kernel layers may themselves use this package.
    import_module("robust_transfer.nn.kernels")
    every = (*LEAVES, *_own_leaves(CustomLeaf))
    return next((leaf for leaf in every if leaf.__name__ == name), None)


class UnknownLayer(InputError):
    """The model holds a layer that the caller has no rule for."""


def altered(module: nn.Module) -> bool:
    """Whether a hook or a replaced `forward` may change what the module computes."""
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def chain(model: nn.Module) -> list[nn.Module]:
    """The layers in the order that they run, with wrappers opened. A `Sum` is one layer."""
    if altered(model):
        return [model]
    if type(model) is nn.Sequential:
        return [layer for child in model for layer in chain(child)]
    if type(model) is Frozen or type(model) is Opaque:
        return chain(model.module)
    return [model]


def leaves(model: nn.Module) -> Iterator[nn.Module]:
    """Every layer of every branch."""
    for layer in chain(model):
        if type(layer) is Sum and not altered(layer):
            for branch in layer.branches:
                yield from leaves(branch)
        else:
            yield layer


def _known(layer: nn.Module) -> bool:
    # BatchNorm without running statistics makes a row's output depend on the rest of its batch.
    tracks = getattr(layer, "track_running_stats", True)
    return _arguments(type(layer)) is not None and not altered(layer) and tracks


def unknown_layers(model: nn.Module) -> list[str]:
    """The names of the layer types that are not part of the graph's vocabulary."""
    names = (
        type(layer).__name__ + (" (with a hook)" if altered(layer) else "")
        for layer in leaves(model)
        if not _known(layer)
    )
    return list(dict.fromkeys(names))


def is_affine(model: nn.Module) -> bool:
    """Whether the model, in evaluation mode, is certainly an affine function of its input."""
    linear = LEAVES.keys() - NONLINEAR
    return all(_known(layer) and type(layer) in linear for layer in leaves(model))


def to_graph(model: nn.Module) -> dict[str, Any]:
    """The model's structure as JSON values. Its weights are stored apart."""
    if not altered(model):
        if type(model) is Opaque:
            return {"type": "Opaque", "recipe": model.recipe}
        if type(model) is Frozen:
            return {"type": "Frozen", "module": to_graph(model.module)}
        if type(model) is Sum:
            return {"type": "Sum", "branches": [to_graph(branch) for branch in model.branches]}
        if type(model) is nn.Sequential:
            layers = [
                [name, to_graph(layer)]
                for name, layer in model._modules.items()
                if layer is not None
            ]
            return {"type": "Sequential", "layers": layers}
        if (names := _arguments(type(model))) is not None:
            arguments = {name: getattr(model, name) for name in names}
            if isinstance(model, nn.Linear | nn.Conv2d):
                arguments["bias"] = arguments["bias"] is not None
            return {"type": type(model).__name__, **arguments}
    raise UnknownLayer(f"The layer {type(model).__name__} cannot be stored without a factory.")


def from_graph(
    node: Mapping[str, Any], factory: Callable[[Mapping[str, Any]], nn.Module]
) -> nn.Module:
    """Build the structure again. `factory` turns the recipe of an opaque part into its module."""
    match node["type"]:
        case "Opaque":
            return Opaque(factory(node["recipe"]), node["recipe"])
        case "Frozen":
            return Frozen(from_graph(node["module"], factory))
        case "Sum":
            return Sum(*(from_graph(branch, factory) for branch in node["branches"]))
        case "Sequential":
            sequence = nn.Sequential()
            for name, layer in node["layers"]:
                sequence.add_module(name, from_graph(layer, factory))
            return sequence
        case name if leaf := _leaf_named(name):
            arguments = {key: node[key] for key in _arguments(leaf) or ()}
            return leaf(
                **{key: tuple(v) if isinstance(v, list) else v for key, v in arguments.items()}
            )
    raise UnknownLayer(f"The stored layer {node['type']} is unknown. Upgrade robust-transfer.")
