"""Lipschitz and smoothness constants, estimated by the largest values seen, so never too high."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from robust_transfer.contracts import Loss, Scoring, Task, Threat
from robust_transfer.theory.estimate import Estimate, largest_of, mean_of
from robust_transfer_plugins.quantities.estimators.geometry import tensors_for, worst_points

_POWER_STEPS = 8
_CURVATURE_ROWS = 4


@dataclass(frozen=True)
class Gradients:
    """Of one row's robust loss, in the weights."""

    largest_norm: Estimate
    mean_norm: Estimate
    variance: Estimate
    """The mean squared distance from the mean gradient."""


def input_lipschitz(*, model: nn.Module, task: Task, generator: torch.Generator) -> Estimate:
    """The largest spectral norm of the model's Jacobian at the task's rows, by power iteration."""
    x = tensors_for(model, task)[0].clone().requires_grad_()
    with torch.enable_grad():
        outputs = model(x).reshape(len(x), -1)
        left = torch.empty_like(outputs).normal_(generator=generator).requires_grad_()
        for _ in range(_POWER_STEPS):
            left = nn.functional.normalize(left.detach()).requires_grad_()
            (right,) = torch.autograd.grad(outputs, x, left, create_graph=True)
            (left,) = torch.autograd.grad(right, left, right.detach(), retain_graph=True)
    return largest_of(right.detach().flatten(1).norm(dim=1).tolist())


def gradient_statistics(
    *,
    model: nn.Module,
    weights: Sequence[Tensor],
    task: Task,
    threat: Threat,
    loss: Loss,
    generator: torch.Generator,
) -> Gradients:
    """At the model's present `weights`, which must require gradients."""
    points, row_loss = _attacked(model, task, threat, loss, generator)
    with torch.enable_grad():
        rows = [_gradient(row_loss(points[i : i + 1], i), weights) for i in range(len(points))]
    gradients = torch.stack(rows).double().cpu()
    norms = gradients.norm(dim=1)
    spread = (gradients - gradients.mean(dim=0)).square().sum(dim=1)
    return Gradients(
        largest_of(norms.numpy()),
        mean_of(norms).at_least(0.0),
        mean_of(spread, "down").at_least(0.0),
    )


def smoothness_constants(
    *,
    model: nn.Module,
    weights: Sequence[Tensor],
    task: Task,
    threat: Threat,
    loss: Loss,
    generator: torch.Generator,
) -> tuple[Estimate, Estimate]:
    """How fast one row's weight gradient changes with the weights, and with the input.

    Both are spectral norms of second derivatives, by power iteration at the rows with the highest
    loss and at those nearest the median.
    """
    points, row_loss = _attacked(model, task, threat, loss, generator)
    with torch.no_grad():
        order = torch.stack([row_loss(points[i : i + 1], i) for i in range(len(points))]).argsort()
    middle = len(order) // 2
    chosen = {*order[-_CURVATURE_ROWS:].tolist(), *order[middle:][:_CURVATURE_ROWS].tolist()}
    in_weights, in_input = [], []
    with torch.enable_grad():
        for row in sorted(chosen):
            point = points[row : row + 1].clone().requires_grad_()
            gradient = _gradient(row_loss(point, row), weights, again=True)
            in_weights.append(_spectral_norm(gradient, weights, generator))
            in_input.append(_spectral_norm(gradient, [point], generator))
    return largest_of(in_weights), largest_of(in_input)


def _attacked(
    model: nn.Module, task: Task, threat: Threat, loss: Loss, generator: torch.Generator
) -> tuple[Tensor, Callable[[Tensor, int], Tensor]]:
    (x, y), scoring = tensors_for(model, task), Scoring(task.kind, loss)

    def losses(points: Tensor, rows: slice = slice(None)) -> Tensor:
        return scoring.losses(model(points).reshape(len(points), -1), y[rows])

    points, _ = worst_points(losses, threat, x, generator, steps=4)
    return points, lambda point, row: losses(point, slice(row, row + 1))[0]


def _gradient(value: Tensor, tensors: Sequence[Tensor], again: bool = False) -> Tensor:
    parts = torch.autograd.grad(value, tensors, create_graph=again, materialize_grads=True)
    return torch.cat([part.flatten() for part in parts])


def _spectral_norm(outputs: Tensor, tensors: Sequence[Tensor], generator: torch.Generator) -> float:
    """Of the Jacobian of flat `outputs` in `tensors`."""
    left = torch.empty_like(outputs).normal_(generator=generator)
    for _ in range(_POWER_STEPS):
        left = nn.functional.normalize(left.detach(), dim=0, eps=1e-30).requires_grad_()
        right = _gradient(outputs @ left, tensors, again=True)
        if not right.requires_grad or not right.any():
            return 0.0
        (left,) = torch.autograd.grad(right, left, right.detach(), retain_graph=True)
    return float(right.detach().norm())
