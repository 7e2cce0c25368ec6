"""A model as a tree of layers that have rules. Storage and certifiers both walk this tree.

Layers are matched by their exact type, because a subclass or a hook may compute anything.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from robust_transfer.nn.layers import MOVES, RESHAPES, Frozen, Opaque, Sum
from robust_transfer.nn.low_rank import LowRank
from robust_transfer.nn.rules import record_named, record_of
from robust_transfer.nn.rules.base import Applied, LayerRule, UnknownLayer

__all__ = [
    "MOVES",
    "RESHAPES",
    "UnknownLayer",
    "altered",
    "chain",
    "from_graph",
    "is_affine",
    "leaves",
    "rule_of",
    "to_graph",
    "unknown_layers",
]
_METHODS = frozenset({"forward", "train", "eval", "_conv_forward", "_call_impl", "_apply"})
_PLAIN_TENSORS = (Tensor, nn.Parameter, type(None))


def altered(module: nn.Module) -> bool:
    """Whether a hook, a replaced method or a tensor subclass may change outputs or gradients."""
    hooks = module._forward_hooks or module._forward_pre_hooks
    if hooks or module._backward_hooks or module._backward_pre_hooks:
        return True
    own = vars(module)
    tensors = (*module._parameters.values(), *module._buffers.values(), own.get("weight"))
    return not _METHODS.isdisjoint(own) or any(
        isinstance(t, Tensor) and type(t) not in _PLAIN_TENSORS for t in tensors
    )


def chain(model: nn.Module) -> list[nn.Module]:
    """The layers in the order that they run, with wrappers opened. A `Sum` is one layer."""
    if type(model) is nn.Sequential and not altered(model):
        return [layer for child in model for layer in chain(child)]
    if (type(model) is Frozen or type(model) is Opaque) and not altered(model):
        return chain(model.module)
    if type(model) is LowRank and not altered(model):
        return [model.plain()]
    return [model]


def leaves(model: nn.Module) -> Iterator[nn.Module]:
    """Every layer of every branch."""
    for layer in chain(model):
        if type(layer) is Sum and not altered(layer):
            for branch in layer.branches:
                yield from leaves(branch)
        else:
            yield layer


def rule_of(layer: nn.Module) -> LayerRule:
    if (record := record_of(layer)) is None:
        raise UnknownLayer(f"There is no rule for the layer {type(layer).__name__}.")
    return record.rule


def unknown_layers(
    model: nn.Module, suffices: Callable[[LayerRule, nn.Module], bool] | None = None
) -> list[str]:
    """The names of the layer types that have no rule, or whose rule fails the test `suffices`."""
    names = []
    for layer in leaves(model):
        record, name = record_of(layer), type(layer).__name__
        if altered(layer):
            names.append(f"{name} (with a hook)")
        elif record is None or not record.rule.accepts(layer):
            names.append(name)
        elif suffices and not suffices(record.rule, layer):
            names.append(record.name if type(layer) is Applied else name)
    return list(dict.fromkeys(names))


def is_affine(model: nn.Module) -> bool:
    """Whether the model, in evaluation mode, is certainly an affine function of its input."""
    return not unknown_layers(model, lambda rule, _: rule.affine)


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
        if record := record_of(model):
            settings = record.rule.settings(model)
            if record.plugin:  # apart, so that a setting may have any name
                return {"type": record.name, "plugin": dict(record.plugin), "settings": settings}
            return {"type": record.name, **settings}
    raise UnknownLayer(f"The layer {type(model).__name__} cannot be stored without a factory.")


def from_graph(
    node: Mapping[str, Any], factory: Callable[[Mapping[str, Any]], nn.Module]
) -> nn.Module:
    """Build the structure again.

    `factory` builds an opaque part from its recipe, and a plugin's layer from its node.
    """
    match node["type"]:
        case _ if "plugin" in node:
            return factory(node)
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
        case name if record := record_named(name):
            return record.rule.build(node)
    raise UnknownLayer(f"The stored layer {node['type']} is unknown. Upgrade robust-transfer.")
