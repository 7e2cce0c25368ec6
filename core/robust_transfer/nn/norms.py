"""Upper bounds on how much layers and whole models can stretch a Euclidean distance."""

import math

import torch
from torch import nn

from robust_transfer.nn.graph import UnknownLayer, chain, leaves, rule_of, unknown_layers
from robust_transfer.nn.layers import Sum
from robust_transfer.nn.rules.weighted import operator_norm

_WEIGHTED = (nn.Linear, nn.Conv1d, nn.Conv2d)


def layers_without_constant(model: nn.Module) -> list[str]:
    """The layers that have no Lipschitz constant, even once the shape of their input is known."""
    return unknown_layers(model, lambda rule, layer: rule.has_lipschitz(layer))


@torch.no_grad()
def limit_layer_norms(model: nn.Module, limit: float) -> None:
    """Scale down each linear or convolutional layer whose operator norm exceeds the limit."""
    for layer in leaves(model):
        if isinstance(layer, _WEIGHTED):
            layer.weight.mul_((limit / operator_norm(layer)).clamp(max=1))


@torch.no_grad()
def lipschitz_bound(model: nn.Module, layer_norm: float | None = None) -> float:
    """The product of the layers' constants, in evaluation mode.

    With `layer_norm`, that limit stands in for each weighted layer's own norm.
    """
    if unknown := unknown_layers(model):
        raise UnknownLayer(f"No Lipschitz constant is known for the layer {', '.join(unknown)}.")

    def constant(layer: nn.Module) -> float:
        if isinstance(layer, Sum):
            pairs = zip(layer.weights, layer.branches, strict=True)
            return sum(abs(float(w)) * lipschitz_bound(branch, layer_norm) for w, branch in pairs)
        if layer_norm is not None and isinstance(layer, _WEIGHTED):
            return layer_norm
        return layer_constant(layer, None)

    return math.prod(map(constant, chain(model)))


@torch.no_grad()
def layer_constant(layer: nn.Module, shape: torch.Size | None) -> float:
    """One layer's Lipschitz constant, for inputs of this shape or else of any shape."""
    if (constant := rule_of(layer).lipschitz(layer, shape)) is None:
        raise UnknownLayer(f"No Lipschitz constant is known for the layer {type(layer).__name__}.")
    return constant
