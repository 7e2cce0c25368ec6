"""Interval bound propagation (Gowal et al., 2018), differentiable so that it can train."""

import torch
from torch import Tensor, nn

from robust_transfer.nn.box import Box, flat
from robust_transfer.nn.graph import UnknownLayer, chain, rule_of, unknown_layers
from robust_transfer.nn.layers import RESHAPES, Normalize, Sum

__all__ = ["Box", "enclose", "flat", "interval_lower_bounds", "through_layer"]


def enclose(model: nn.Module, box: Box) -> Box:
    """A box that holds the model's output for every input in the given box."""
    _require_known(model)
    return _through(chain(model), box)


def interval_lower_bounds(model: nn.Module, box: Box, directions: Tensor) -> tuple[Tensor, Tensor]:
    """The clean outputs (rows, K), and lower bounds (rows, J) on directions (rows, J, K) · output.

    The directions are folded into the last linear layer of every branch, which is tighter than
    bounding each output alone.
    """
    _require_known(model)
    return _folded(chain(model), box, directions)


def _require_known(model: nn.Module) -> None:
    if unknown := unknown_layers(model):
        raise UnknownLayer(f"Interval bounds have no rule for the layer {', '.join(unknown)}.")


def _folded(layers: list[nn.Module], box: Box, directions: Tensor) -> tuple[Tensor, Tensor]:
    while layers and isinstance(layers[-1], RESHAPES):
        layers = layers[:-1]
    last = layers[-1] if layers else None
    if isinstance(last, Normalize) and last.deviation.numel() == 1:  # such as a temperature
        mean, deviation = last.mean.view(()), last.deviation.view(())
        outputs, lower = _folded(layers[:-1], box, directions / deviation)
        return (outputs - mean) / deviation, lower - directions.sum(2) * mean / deviation
    if not isinstance(last, nn.Linear | Sum):
        box = _through(layers, box)
        return flat(box.clean), box.smallest(directions)
    box = _through(layers[:-1], box)
    if isinstance(last, Sum):
        clean, bound = [], []
        for weight, branch in zip(last.weights, last.branches, strict=True):
            outputs, lower = _folded(chain(branch), box, weight * directions)
            clean.append(weight * outputs)
            bound.append(lower)
        return torch.stack(clean).sum(0), torch.stack(bound).sum(0)
    if box.clean.ndim != 2:
        box = through_layer(last, box)
        return flat(box.clean), box.smallest(directions)
    lower = box.smallest(directions @ last.weight)
    return last(box.clean), lower if last.bias is None else lower + directions @ last.bias


def _through(layers: list[nn.Module], box: Box) -> Box:
    for layer in layers:
        box = through_layer(layer, box)
    return box


def through_layer(layer: nn.Module, box: Box) -> Box:
    """`enclose` for a sum, or for one layer that has a rule."""
    if isinstance(layer, Sum):
        return Box.weighted_sum(layer.weights, [_through(chain(b), box) for b in layer.branches])
    return rule_of(layer).interval(layer, box)
