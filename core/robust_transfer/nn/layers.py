"""Layers that torch lacks, and wrappers that mark a module as frozen or as having no rules."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from robust_transfer.contracts import Task
from robust_transfer.contracts.data import sampled


class CustomLeaf(nn.Module):
    """A nonlinear layer of this package that brings its own rules for storage and bounds.

    A subclass defined elsewhere stays unknown. Give a plugin's layer a `LayerRule` instead.
    """

    arguments: ClassVar[tuple[str, ...]] = ()
    """The constructor's arguments, which are also attributes and are JSON values."""

    def interval(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        """Bounds on the output, for every input between the bounds given."""
        raise NotImplementedError

    def lipschitz(self) -> float | None:
        """A Euclidean Lipschitz constant, if one is known."""
        return None


class Normalize(nn.Module):
    """(x − mean) / deviation, with statistics that broadcast against one input."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.shape = tuple(shape)
        self.register_buffer("mean", torch.zeros(self.shape))
        self.register_buffer("deviation", torch.ones(self.shape))

    @classmethod
    def fitted(cls, tasks: Sequence[Task]) -> Self:
        """A layer with the tasks' statistics: for each channel of images, else each feature."""
        tasks, shape = sampled(tasks), tasks[0].shape
        axes = (0, 2, 3) if len(shape) == 3 else (0,)
        layer = cls((shape[0], 1, 1) if len(shape) == 3 else shape)
        origin = tasks[0].inputs(slice(1024)).double().mean(axes).view(layer.shape)
        total, squares, count = torch.zeros_like(origin), torch.zeros_like(origin), 0
        for task in {id(task.x): task for task in tasks}.values():
            for start in range(0, len(task), 1024):
                x = task.inputs(slice(start, start + 1024)).double() - origin
                total += x.sum(axes).view(layer.shape)
                squares += x.square().sum(axes).view(layer.shape)
                count += x.numel() // origin.numel()
        mean = origin + total / count
        deviation = (squares / count - (total / count) ** 2).clamp_min(0).sqrt()
        layer.mean.copy_(mean)
        layer.deviation.copy_(deviation.where(deviation > 1e-7 * mean.abs(), 1.0))
        return layer

    def forward(self, x: Tensor) -> Tensor:
        result = (x - self.mean) / self.deviation
        # Broadcasting would copy features, and so stretch distances more than certifiers allow for.
        if result.shape != x.shape:
            raise RuntimeError(f"Statistics of shape {self.shape} do not fit {tuple(x.shape)}.")
        return result


class Reshape(nn.Module):
    """Give each row a new shape, or else drop or add axes of size one. Rows stay apart."""

    def __init__(
        self, shape: Sequence[int] | None = None, drop: int | None = None, add: int | None = None
    ) -> None:
        super().__init__()
        self.shape, self.drop, self.add = None if shape is None else tuple(shape), drop, add

    def forward(self, x: Tensor) -> Tensor:
        if self.shape is not None:
            return x.reshape(x.shape[0], *self.shape)
        if self.add is not None:
            return x.unsqueeze(self.add)
        axes = range(1, x.ndim) if self.drop is None else {self.drop % x.ndim} - {0}
        return x.squeeze(tuple(axes))


class Permute(nn.Module):
    """Reorder the axes. The first, which counts rows, stays first."""

    def __init__(self, axes: Sequence[int]) -> None:
        super().__init__()
        self.axes = tuple(axes)

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(self.axes)


class Slice(nn.Module):
    """x[:, start:stop]."""

    def __init__(self, start: int | None, stop: int | None) -> None:
        super().__init__()
        self.start, self.stop = start, stop

    def forward(self, x: Tensor) -> Tensor:
        return x[:, self.start : self.stop]


class Gather(nn.Module):
    """Each output copies one entry of the flattened row, counted from 1. Index 0 gives zero.

    It stands for indexing, transposing and padding. A sum of such layers is a concatenation.
    """

    index: Tensor

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.shape = tuple(shape)
        self.register_buffer("index", torch.zeros(self.shape, dtype=torch.long))

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.pad(x.reshape(x.shape[0], -1), (1, 0))[:, self.index]


RESHAPES = (nn.Identity, nn.Flatten, nn.Unflatten, Reshape)
"""Layers that keep every value, in order."""
MOVES = (*RESHAPES, Permute, Slice)
"""Layers that only move or drop values."""


class Sum(nn.Module):
    """A weighted sum of branches on the same input: a residual block, or h + Σ β_j f_j.

    The weights start at 1 and train only after `weights.requires_grad_()`.
    """

    def __init__(self, *branches: nn.Module) -> None:
        super().__init__()
        self.branches = nn.ModuleList(branches)
        self.weights = nn.Parameter(torch.ones(len(branches)), requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        # The copies keep one branch's in-place layer from changing the input of the next.
        inputs = [*(x.clone() for _ in range(len(self.branches) - 1)), x]
        first, *rest = (
            w * branch(own)
            for w, branch, own in zip(self.weights, self.branches, inputs, strict=True)
        )
        if any(part.shape != first.shape for part in rest):
            shapes = [tuple(part.shape) for part in (first, *rest)]
            raise RuntimeError(f"The branches of a Sum must return one shape, not {shapes}.")
        total: Tensor = sum(rest, first)
        return total


class Frozen(nn.Module):
    """A module whose weights and BatchNorm statistics no training changes."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module.requires_grad_(False)
        self.eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, x: Tensor) -> Any:
        return self.module(x)


class Opaque(nn.Module):
    """Wraps a module that has no layer rules, with a JSON recipe for building it when loading."""

    def __init__(self, module: nn.Module, recipe: Mapping[str, Any]) -> None:
        super().__init__()
        self.module = module
        self.recipe = dict(recipe)

    def forward(self, x: Tensor) -> Any:
        return self.module(x)
