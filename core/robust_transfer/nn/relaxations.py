"""The steps of a backward pass. Each turns a linear function of a layer's output into one of its
input that is nowhere larger.

Everything is measured from the clean input's values, so affine layers have no offset. Slopes are
(rows, k, *shape): k linear functions for each row.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.grad import conv2d_input

from robust_transfer.nn.graph import RESHAPES
from robust_transfer.nn.interval import Box, flat
from robust_transfer.nn.norms import pair

Rows = Tensor | slice
Choices = Mapping[object, Tensor]
"""Lower slopes that replace the default ones, by `Lines.key`."""


class Step(Protocol):
    def backward(self, slopes: Tensor, choices: Choices) -> tuple[Tensor, Tensor | float]:
        """Slopes on the input, and the offset (rows, k) that the relaxation costs."""

    def select(self, rows: Rows) -> Self: ...


def dot(slopes: Tensor, values: Tensor) -> Tensor:
    """Each of a row's k functions applied to its values: (rows, k)."""
    return (slopes.reshape(*slopes.shape[:2], -1) @ flat(values)[..., None])[..., 0]


@dataclass(frozen=True, eq=False)
class Affine:
    """The transpose of an affine layer."""

    layer: nn.Module
    shape: torch.Size
    """Of one input."""

    def select(self, rows: Rows) -> Self:
        return self

    def backward(self, slopes: Tensor, choices: Choices) -> tuple[Tensor, float]:
        return self._transposed(slopes.flatten(0, 1)).reshape(*slopes.shape[:2], *self.shape), 0.0

    def _transposed(self, slopes: Tensor) -> Tensor:
        layer, shape = self.layer, (len(slopes), *self.shape)
        if isinstance(layer, (*RESHAPES, nn.Dropout)):
            return slopes
        if isinstance(layer, nn.Linear):
            return slopes @ layer.weight
        if isinstance(layer, nn.Conv2d) and layer.padding_mode == "zeros":
            settings = (layer.stride, layer.padding, layer.dilation, layer.groups)
            if not isinstance(layer.padding, str):
                result: Tensor = conv2d_input(shape, layer.weight, slopes, *settings)
                return result
        with torch.enable_grad():
            origin = slopes.new_zeros(shape, requires_grad=True)
            outputs = layer(origin)
        return torch.autograd.grad(outputs, origin, slopes, create_graph=slopes.requires_grad)[0]


@dataclass(frozen=True, eq=False)
class Lines:
    """A line below an activation and one above, over the range of each of its inputs."""

    lower_slope: Tensor
    lower_offset: Tensor
    upper_slope: Tensor
    upper_offset: Tensor
    clean: Tensor
    """The activation's clean input."""
    free: Tensor | None = None
    """For ReLU, where the input may change sign: any lower slope in [0, 1] then holds."""
    key: object = field(default_factory=object)

    def select(self, rows: Rows) -> Self:
        tensors = {n: value[rows] for n, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, **tensors)

    def backward(self, slopes: Tensor, choices: Choices) -> tuple[Tensor, Tensor]:
        slope, offset = self.lower_slope, self.lower_offset
        if self.free is not None and self.key in choices:
            slope = choices[self.key].where(self.free, slope)
            offset = slope * self.clean - self.clean.relu()
        rising = slopes.relu()
        before = (slopes * self.upper_slope[:, None]).addcmul_(
            rising, (slope - self.upper_slope)[:, None]
        )
        return before, dot(slopes, self.upper_offset) + dot(rising, offset - self.upper_offset)


def relu_lines(box: Box) -> Lines:
    """The chord above, and below whichever of 0 and the identity leaves less area."""
    lower, upper, clean = box.lower, box.upper, box.clean
    free, active = ~((lower >= 0) | (upper <= 0)), (lower >= 0).to(clean.dtype)
    chord = (upper / (upper - lower)).where(free, active)
    slope = (upper > -lower).to(clean.dtype).where(free, active)
    above = chord * (clean - lower.where(free, 0.0)) - clean.relu()
    return Lines(slope, slope * clean - clean.relu(), chord, above, clean, free)


def sigmoid_lines(layer: nn.Tanh | nn.Sigmoid, box: Box) -> Lines:
    """Two parallel lines with the chord's slope.

    The curve is furthest from such a line at an end, or where it has that slope itself.
    """
    lower, upper, clean = box.lower, box.upper, box.clean
    stretch = 1.0 if isinstance(layer, nn.Tanh) else 2.0  # sigmoid(z) = (1 + tanh(z / 2)) / 2
    chord = ((layer(upper) - layer(lower)) / (upper - lower)).where(upper > lower, 0.0)
    slope = chord.clamp(0, stretch**-2)
    # tanh' = 1 / cosh². Unlike 1 − tanh², this stays accurate for tiny slopes.
    turn = stretch * (slope * stretch**2).rsqrt().acosh()
    points = torch.stack([lower, upper, turn.clamp(lower, upper), (-turn).clamp(lower, upper)])
    gaps = layer(points) - layer(clean) - slope * (points - clean)
    return Lines(slope, gaps.amin(dim=0), slope, gaps.amax(dim=0), clean)


@dataclass(frozen=True, eq=False)
class Pick:
    """Each output is one input of the same channel."""

    index: Tensor
    """(rows, channels, outputs)."""
    shape: torch.Size

    def select(self, rows: Rows) -> Self:
        return replace(self, index=self.index[rows])

    def backward(self, slopes: Tensor, choices: Choices) -> tuple[Tensor, float]:
        slopes = slopes.flatten(-2)
        blank = slopes.new_zeros(*slopes.shape[:-1], self.shape[-2:].numel())
        spread = blank.scatter_add(-1, self.index[:, None].expand_as(slopes), slopes)
        return spread.unflatten(-1, self.shape[-2:]), 0.0


def max_pool_steps(layer: nn.MaxPool2d, box: Box) -> list[Step]:
    """Follow the entry z of each window that has the highest lower bound.

    With M the highest upper bound of the others, z ≤ max ≤ M + relu(z − M).
    """
    pooled = layer(box.clean)
    windows = _windows(layer, box.clean.shape[-2:], pooled.shape[-2:]).to(pooled.device)
    lower, upper, clean = (
        functional.pad(values.flatten(-2), (1, 0), value=-torch.inf)[..., windows]
        for values in (box.lower, box.upper, box.clean)
    )
    chosen = lower.argmax(dim=-2, keepdim=True)
    low, high, own = (v.gather(-2, chosen).view_as(pooled) for v in (lower, upper, clean))
    others = upper.scatter(-2, chosen, -torch.inf).amax(dim=-2).view_as(pooled).maximum(low)
    slope = ((high - others).relu() / (high - low)).where(high > low, 0.0)
    above = others + slope * (own - low) - pooled
    index = (windows.expand_as(lower).gather(-2, chosen)[..., 0, :] - 1).clamp_min(0)
    return [
        Pick(index, box.clean.shape[1:]),
        Lines(torch.ones_like(own), own - pooled, slope, above, own),
    ]


def _windows(layer: nn.MaxPool2d, size: torch.Size, pooled: torch.Size) -> Tensor:
    """(entries, windows): each entry's position in its channel counted from 1, or 0 for padding."""
    settings = (layer.kernel_size, layer.stride, layer.padding, layer.dilation)
    pairs = [pair(value) for value in settings]
    down, across = (
        torch.arange(kernel)[:, None] * dilation + torch.arange(count) * stride - padding
        for count, kernel, stride, padding, dilation in zip(pooled, *pairs, strict=True)
    )
    down, across = down[:, None, :, None], across[None, :, None, :]
    inside = (down >= 0) & (down < size[0]) & (across >= 0) & (across < size[1])
    positions: Tensor = (down * size[1] + across + 1) * inside
    return positions.flatten(2).flatten(0, 1)


@dataclass(frozen=True, eq=False)
class Branches:
    weights: Tensor
    paths: list[list[Step]]

    def select(self, rows: Rows) -> Self:
        return replace(self, paths=[selected(path, rows) for path in self.paths])

    def backward(self, slopes: Tensor, choices: Choices) -> tuple[Tensor, Tensor | float]:
        pairs = zip(self.weights, self.paths, strict=True)
        parts, offsets = zip(*(back(path, w * slopes, choices) for w, path in pairs), strict=True)
        return sum(parts[1:], parts[0]), sum(offsets)


def selected(path: list[Step], rows: Rows) -> list[Step]:
    return [step.select(rows) for step in path]


def back(path: list[Step], slopes: Tensor, choices: Choices) -> tuple[Tensor, Tensor | float]:
    total: Tensor | float = 0.0
    for step in reversed(path):
        slopes, offset = step.backward(slopes, choices)
        total = total + offset
    return slopes, total


def adjustable(path: list[Step]) -> list[Lines]:
    """The relaxations whose lower slopes may be chosen."""
    found = [step for step in path if isinstance(step, Lines) and step.free is not None]
    inner = (branch for step in path if isinstance(step, Branches) for branch in step.paths)
    return found + [lines for branch in inner for lines in adjustable(branch)]
