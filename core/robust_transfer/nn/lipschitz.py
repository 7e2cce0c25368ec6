"""Certificates from Lipschitz constants: a score moves no faster than its slope times theirs."""

import math
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn import functional

from robust_transfer.nn.graph import MOVES, chain, is_affine
from robust_transfer.nn.interval import Box, flat, through_layer
from robust_transfer.nn.layers import Normalize, Sum
from robust_transfer.nn.norms import lipschitz_bound, operator_norm
from robust_transfer.nn.relaxations import Affine, back, dot

EXACT_NORM_WORK = 2e9  # beyond this many multiply-adds, a cheaper bound replaces a decomposition
# Each layer's norm, with the input shape and weights that it holds for. Without this, a large
# network would be decomposed again for every batch.
_NORMS: WeakKeyDictionary[nn.Module, tuple[torch.Size, Tensor, float]] = WeakKeyDictionary()


def peel(model: nn.Module, x: Tensor, directions: Tensor) -> tuple[list[nn.Module], Tensor, Tensor]:
    """Fold the affine layers at the model's end into the directions (rows, J, K).

    Returns the layers that are left, directions on their output, and an offset (rows, J).
    """
    layers = chain(model)
    cut = len(layers)
    while cut and not isinstance(layers[cut - 1], Sum) and is_affine(layers[cut - 1]):
        cut -= 1
    values, path = torch.zeros_like(nn.Sequential(*layers[:cut])(x[:1].clone())), []
    for layer in layers[cut:]:
        path.append(Affine(layer, values.shape[1:]))
        values = layer(values)
    slopes = directions.reshape(*directions.shape[:2], *values.shape[1:])
    folded = back([*path], slopes, {})[0].reshape(*directions.shape[:2], -1)
    return layers[:cut], folded, directions @ values.flatten()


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
            reach = reach.minimum(_matrix_norm(layer.weight * box.ball.radii))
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
    constant = _constant(layer, x.shape[1:])
    return layer(x), reach * constant


def _constant(layer: nn.Module, shape: torch.Size) -> float:
    if isinstance(layer, nn.Linear | nn.Conv2d):
        known = _NORMS.get(layer)
        if known is None or known[0] != shape or not torch.equal(known[1], layer.weight):
            known = _NORMS[layer] = (shape, layer.weight.detach().clone(), _norm(layer, shape))
        return known[2]
    if isinstance(layer, nn.AvgPool2d | nn.AdaptiveAvgPool2d):
        # Schur's test: no entry has another sign, so ones give the row and column sums.
        ones = torch.ones(1, 1, *shape[-2:], dtype=torch.float64)
        rows = layer(ones)
        columns = Affine(layer, ones.shape[1:]).backward(torch.ones_like(rows)[None], {})[0]
        return math.sqrt(rows.abs().max() * columns.abs().max())
    return lipschitz_bound(layer)


def _norm(layer: nn.Linear | nn.Conv2d, shape: torch.Size) -> float:
    if isinstance(layer, nn.Linear):
        return float(_matrix_norm(layer.weight))
    return min(float(operator_norm(layer)), _circular_norm(layer, shape))


def _matrix_norm(weight: Tensor) -> Tensor:
    if weight.numel() * min(weight.shape) <= EXACT_NORM_WORK and weight.isfinite().all():
        exact: Tensor = torch.linalg.matrix_norm(weight, 2)
        return exact
    size = weight.abs()
    return (size.sum(0).max() * size.sum(1).max()).sqrt().minimum(weight.norm())


def _circular_norm(layer: nn.Conv2d, shape: torch.Size) -> float:
    """The norm of a circular convolution that holds this one (Sedghi et al., 2019).

    A stride becomes extra input channels, one for each phase. The Fourier transform then leaves
    one small matrix for each frequency.
    """
    if layer.groups > 1 or max(layer.dilation) > 1 or isinstance(layer.padding, str):
        return math.inf
    axes = zip(shape[-2:], layer.padding, layer.stride, strict=True)
    grid = [-(-(size + 2 * padding) // stride) for size, padding, stride in axes]
    (down, across), (height, width) = layer.stride, layer.kernel_size
    kernel = functional.pad(layer.weight, (0, -width % across, 0, -height % down))
    kernel = kernel.unflatten(3, (-1, across)).unflatten(2, (-1, down))
    kernel = kernel.permute(0, 1, 3, 5, 2, 4).flatten(1, 3)
    outputs, inputs = kernel.shape[:2]
    if 8 * math.prod(grid) * outputs * inputs * max(min(outputs, inputs), 32) > EXACT_NORM_WORK:
        return math.inf
    spectrum = torch.fft.rfft2(kernel, s=grid).permute(2, 3, 0, 1)
    return float(torch.linalg.matrix_norm(spectrum, 2).max())
