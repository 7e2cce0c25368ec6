"""The few layers that torch lacks."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from robust_transfer.contracts import Task


class CustomLeaf(nn.Module):
    """A nonlinear layer of this package that brings its own rules for storage and bounds.

    Subclasses defined elsewhere stay unknown, since a stored model could not find them again.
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
        """Statistics of the tasks' rows: one for each channel of an image, else a feature."""
        shape = tasks[0].shape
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
        return (x - self.mean) / self.deviation


class Sum(nn.Module):
    """A weighted sum of branches on the same input: a residual block, or h + Σ β_j f_j.

    The weights start at 1 and train only after `weights.requires_grad_()`.
    """

    def __init__(self, *branches: nn.Module) -> None:
        super().__init__()
        self.branches = nn.ModuleList(branches)
        self.weights = nn.Parameter(torch.ones(len(branches)), requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        first, *rest = (
            w * branch(x) for w, branch in zip(self.weights, self.branches, strict=True)
        )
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
    """A module of unknown layers, with the JSON recipe that builds it again when it is loaded."""

    def __init__(self, module: nn.Module, recipe: Mapping[str, Any]) -> None:
        super().__init__()
        self.module = module
        self.recipe = dict(recipe)

    def forward(self, x: Tensor) -> Any:
        return self.module(x)
