"""Upper bounds on how much layers and whole models can stretch a Euclidean distance."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from robust_transfer.nn.graph import MOVES, UnknownLayer, chain, leaves, unknown_layers
from robust_transfer.nn.layers import CustomLeaf, Normalize, Sum

_CONTRACTIONS = (*MOVES, nn.Dropout, nn.ReLU, nn.Tanh)


def operator_norm(layer: nn.Linear | nn.Conv2d) -> Tensor:
    """A linear layer's spectral norm, or an upper bound on a zero-padded convolution's.

    A convolution applies its flattened kernel to patches, and a pixel lies in at most
    ⌈kernel / stride⌉ patches along each axis.
    """
    norm: Tensor = torch.linalg.matrix_norm(layer.weight.detach().flatten(1), 2)
    if isinstance(layer, nn.Linear):
        return norm
    if layer.padding_mode != "zeros":
        raise UnknownLayer(f"No norm bound is known for Conv2d with {layer.padding_mode} padding.")
    return norm * math.sqrt(_overlap(layer))


def pair(value: int | Sequence[int]) -> tuple[int, int]:
    """A setting of a two-dimensional layer, for each axis."""
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


def _overlap(layer: nn.Conv2d | nn.MaxPool2d) -> int:
    axes = zip(pair(layer.kernel_size), pair(layer.stride), pair(layer.dilation), strict=True)
    return math.prod(-(-k // s) if d == 1 else k for k, s, d in axes)


def layers_without_constant(model: nn.Module) -> list[str]:
    """The layers that have no Lipschitz constant, even once the shape of their input is known."""
    names = unknown_layers(model)
    for layer in [] if names else leaves(model):
        if isinstance(layer, CustomLeaf) and layer.lipschitz() is None:
            names.append(type(layer).__name__)
        elif isinstance(layer, nn.Conv2d) and layer.padding_mode != "zeros":
            names.append(f"Conv2d with {layer.padding_mode} padding")
    return list(dict.fromkeys(names))


@torch.no_grad()
def limit_layer_norms(model: nn.Module, limit: float) -> None:
    """Scale down each linear or convolutional layer whose operator norm exceeds the limit."""
    for layer in leaves(model):
        if isinstance(layer, nn.Linear | nn.Conv2d):
            layer.weight.mul_((limit / operator_norm(layer)).clamp(max=1))


def lipschitz_bound(model: nn.Module, layer_norm: float | None = None) -> float:
    """The product of the layers' constants, in evaluation mode.

    With `layer_norm`, that limit stands in for each weighted layer's own norm.
    """
    if unknown := unknown_layers(model):
        raise UnknownLayer(f"No Lipschitz constant is known for the layer {', '.join(unknown)}.")
    return math.prod(_constant(layer, layer_norm) for layer in chain(model))


@torch.no_grad()
def _constant(layer: nn.Module, layer_norm: float | None) -> float:
    if isinstance(layer, nn.Linear | nn.Conv2d):
        return float(operator_norm(layer)) if layer_norm is None else layer_norm
    if isinstance(layer, Sum):
        pairs = zip(layer.weights, layer.branches, strict=True)
        return sum(abs(float(w)) * lipschitz_bound(branch, layer_norm) for w, branch in pairs)
    if isinstance(layer, Normalize):
        return 1 / float(layer.deviation.abs().min())
    if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d) and layer.running_var is not None:
        gain = (layer.running_var + layer.eps).rsqrt() * (layer.weight if layer.affine else 1)
        return float(gain.abs().max())
    if isinstance(layer, CustomLeaf) and (constant := layer.lipschitz()) is not None:
        return constant
    if isinstance(layer, nn.Sigmoid):
        return 0.25
    if isinstance(layer, nn.MaxPool2d):
        return math.sqrt(_overlap(layer))
    whole_map = isinstance(layer, nn.AdaptiveAvgPool2d) and layer.output_size in (1, (1, 1))
    if whole_map or isinstance(layer, _CONTRACTIONS):
        return 1.0
    raise UnknownLayer(f"No Lipschitz constant is known for the layer {type(layer).__name__}.")
