"""What the estimators need to know of a threat and of a fixed feature map."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from robust_transfer.contracts import HasDomain, Projectable, Supported, Task, Threat
from robust_transfer.nn import Box, enclose, unknown_layers
from robust_transfer.solvers.affine import ball_of


def tensors_for(model: nn.Module, task: Task) -> tuple[Tensor, Tensor]:
    """The task's inputs and labels, where the model is and in its precision."""
    like = next((t for t in model.state_dict().values() if t.is_floating_point()), task.x)
    device, dtype = like.device, torch.promote_types(like.dtype, torch.float32)
    y = task.y.to(device, dtype) if task.y.is_floating_point() else task.y.to(device)
    return task.inputs().to(device, dtype), y


def some_rows(task: Task, rows: int, generator: torch.Generator) -> Task:
    if len(task) <= rows:
        return task
    order = torch.randperm(len(task), generator=generator, device=generator.device)
    return task.select(order[:rows].cpu())


def uphill(
    threat: Threat, x: Tensor, point: Tensor, gradient: Tensor, generator: torch.Generator
) -> Tensor:
    """An allowed point that is probably higher than `point`."""
    if isinstance(threat, Projectable):
        return threat.project(x, point + threat.ascent(point, gradient))
    if isinstance(threat, Supported):
        return threat.extreme(x, gradient)
    return threat.sample(x, generator)


def worst_points(
    score: Callable[[Tensor], Tensor],
    threat: Threat,
    x: Tensor,
    generator: torch.Generator,
    steps: int,
    start: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """A short search for a high score of each row: the best points, and their scores."""
    point = best = x if start is None else start
    highest = x.new_full((len(x),), -math.inf)
    for step in range(steps + 1):
        with torch.set_grad_enabled(step < steps):
            point = point.detach().requires_grad_(step < steps)
            values = score(point)
            gradient = torch.autograd.grad(values.sum(), point)[0] if step < steps else None
        point, better = point.detach(), values.detach() > highest
        best = point.where(better.view(-1, *[1] * (x.ndim - 1)), best)
        highest = highest.maximum(values.detach())
        if gradient is not None:
            point = uphill(threat, x, point, gradient, generator)
    return best, highest


def euclidean_radius(threat: Threat, x: Tensor) -> float | None:
    """An upper bound on the length of any allowed change, if the threat lies in a ball."""
    ball = ball_of(threat, x)
    if ball is None:
        return None
    radii = ball.radii.double()
    order = math.inf if ball.norm <= 2 else 1 / (0.5 - 1 / ball.norm)  # Hölder's inequality
    return float(torch.linalg.vector_norm(radii, order))


def over_domain(module: nn.Module, threat: Threat, x: Tensor) -> Tensor | None:
    """Upper bounds on the size of each output over the threat's whole domain, if it has one."""
    domain = threat.domain if isinstance(threat, HasDomain) else None
    if domain is None or unknown_layers(module):
        return None
    ends = x.new_tensor(domain).view(-1, 2).T
    if not ends.isfinite().all():
        return None
    by_feature = ends.shape[1] == x[0].numel()
    shape = x.shape[1:] if by_feature else (-1, *[1] * (x.ndim - 2))
    lower, upper = (end.reshape(shape).expand_as(x[:1]) for end in ends)
    with torch.no_grad():
        box = enclose(module, Box.between(lower, lower, upper))
    return (box.centre.abs() + box.radius).flatten()
