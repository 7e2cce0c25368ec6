"""The steps of CROWN's backward pass, which turn linear bounds on outputs into ones on inputs.

Each step takes a linear function of a layer's output, and returns one of its input that is nowhere
larger. Everything is measured from the clean input's values, so affine layers have no offset.
Slopes are (rows, k, *shape): k linear functions for each row.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self

import torch
from torch import Tensor, nn

from robust_transfer.nn.box import Box, flat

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
    transposed: Callable[[Any, Tensor, torch.Size], Tensor]

    def select(self, rows: Rows) -> Self:
        return self

    def backward(self, slopes: Tensor, choices: Choices) -> tuple[Tensor, float]:
        before = self.transposed(self.layer, slopes.flatten(0, 1), self.shape)
        return before.reshape(*slopes.shape[:2], *self.shape), 0.0


@dataclass(frozen=True, eq=False)
class Lines:
    """A line below an activation and one above, over the range of each of its inputs.

    Each line is slope · d + offset, where d is how far the input is from `clean`. The lines bound
    how far the output is from its clean value. All tensors have the shape of the input.
    """

    lower_slope: Tensor
    lower_offset: Tensor
    upper_slope: Tensor
    upper_offset: Tensor
    clean: Tensor
    """The activation's clean input."""
    free: Tensor | None = None
    """For ReLU, marks the inputs that may change sign. Any lower slope in [0, 1] holds for them."""
    key: object = field(default_factory=object)
    """Identifies these lines when a certifier chooses their lower slopes."""
    box: Box | None = None
    """For ReLU, the range of its inputs, which branch and bound splits at zero."""

    def select(self, rows: Rows) -> Self:
        """The lines of some of the rows."""
        tensors = {n: value[rows] for n, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, box=self.box and self.box.select(rows), **tensors)

    def backward(self, slopes: Tensor, choices: Choices) -> tuple[Tensor, Tensor]:
        """Turn slopes on the outputs into slopes on the inputs and an offset, as a lower bound."""
        slope, offset = self.lower_slope, self.lower_offset
        if self.free is not None and self.key in choices:
            slope = choices[self.key].where(self.free, slope)
            offset = slope * self.clean - self.clean.relu()
        rising = slopes.relu()
        before = (slopes * self.upper_slope[:, None]).addcmul_(
            rising, (slope - self.upper_slope)[:, None]
        )
        return before, dot(slopes, self.upper_offset) + dot(rising, offset - self.upper_offset)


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
