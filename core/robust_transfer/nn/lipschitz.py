"""Certificates from Lipschitz constants: a score moves no faster than its slope times theirs."""

import torch
from torch import Tensor, nn

from robust_transfer.nn.box import Box, flat
from robust_transfer.nn.graph import chain, is_affine, rule_of
from robust_transfer.nn.interval import through_layer
from robust_transfer.nn.layers import MOVES, Normalize, Sum
from robust_transfer.nn.norms import layer_constant
from robust_transfer.nn.relaxations import Branches, Step, back, dot
from robust_transfer.nn.rules.weighted import matrix_norm


def peel(model: nn.Module, x: Tensor, directions: Tensor) -> tuple[list[nn.Module], Tensor, Tensor]:
    """Fold the affine layers at the model's end into the directions (rows, J, K).

    Returns the layers that are left, directions on their output, and an offset (rows, J).
    """
    layers = chain(model)
    cut = len(layers)
    while cut and not isinstance(layers[cut - 1], Sum) and is_affine(layers[cut - 1]):
        cut -= 1
    origin, end = (
        torch.zeros_like(nn.Sequential(*layers[:cut])(x[:1].clone())),
        nn.Sequential(*layers[cut:]),
    )
    offset = directions @ end(origin.clone()).flatten()
    return layers[:cut], affine_slopes(end, origin, directions), offset


def affine_slopes(model: nn.Module, x: Tensor, directions: Tensor) -> Tensor:
    """Directions (rows, J, K) on an affine model's outputs, as slopes (rows, J, d) on its inputs.

    They come from the layers' rules, and not from the gradients that the model reports.
    """
    path, outputs = _affine_path(model, x)
    slopes = directions.reshape(*directions.shape[:2], *outputs.shape[1:])
    return back(path, slopes, {})[0].reshape(*directions.shape[:2], -1)


def _affine_path(model: nn.Module, x: Tensor) -> tuple[list[Step], Tensor]:
    path: list[Step] = []
    for layer in chain(model):
        if isinstance(layer, Sum):
            path.append(Branches(layer.weights, [_affine_path(b, x)[0] for b in layer.branches]))
        else:
            path += rule_of(layer).relax(layer, Box(x, x, x))
        x = layer(x)
    return path, x


def lipschitz_lower_bounds(model: nn.Module, box: Box, directions: Tensor) -> Tensor:
    """Lower bounds (rows, J) on directions (rows, J, K) · output over the box and its ball."""
    layers, directions, offset = peel(model, box.clean, directions)
    if layers and isinstance(last := layers[-1], Sum):
        for weight, branch in zip(last.weights, last.branches, strict=True):
            whole = nn.Sequential(*layers[:-1], branch)
            offset = offset + lipschitz_lower_bounds(whole, box, weight * directions)
        return offset
    if not layers:
        return offset + box.smallest(directions)
    features, reach = reach_of(layers, box)
    slope: Tensor = directions.norm(dim=2)
    return offset + dot(directions, features) - slope * reach[:, None]


def reach_of(layers: list[nn.Module], box: Box) -> tuple[Tensor, Tensor]:
    """The layers' clean output, and how far (rows,) it can move in the Euclidean norm."""
    while layers and isinstance(layers[0], (*MOVES, Normalize)):
        box, layers = through_layer(layers[0], box), layers[1:]
    reach = flat((box.centre - box.clean).abs() + box.radius).norm(dim=1)
    if box.ball is not None:
        reach = reach.minimum(box.ball.radii.max())
    x = box.clean.clone()
    for position, layer in enumerate(layers):
        x, reach = _stretched(layer, x, reach)
        if position == 0 and box.ball and isinstance(layer, nn.Linear) and x.ndim == 2:
            reach = reach.minimum(matrix_norm(layer.weight * box.ball.radii))
    return x, reach


def _stretched(layer: nn.Module, x: Tensor, reach: Tensor) -> tuple[Tensor, Tensor]:
    if isinstance(layer, Sum):
        total = torch.zeros_like(reach)
        for weight, branch in zip(layer.weights, layer.branches, strict=True):
            part = (x.clone(), reach)
            for inner in chain(branch):
                part = _stretched(inner, *part)
            total = total + weight.abs() * part[1]
        return layer(x), total
    constant = layer_constant(layer, x.shape[1:])
    return layer(x), reach * constant
