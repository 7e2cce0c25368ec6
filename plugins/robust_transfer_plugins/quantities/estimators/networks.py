"""Rademacher complexity of a shared network with a head for each task, by fitting signs.

The class holds the networks of this shape in which no tensor is longer than it is now, features
are cut to `feature_norm`, and no head is longer than `head_norm`.
"""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from robust_transfer.contracts import Loss, Scoring, Task, Threat
from robust_transfer.solvers.rademacher import pair_means, paired_signs
from robust_transfer.theory.estimate import Estimate, mean_of
from robust_transfer_plugins.quantities.estimators.geometry import (
    some_rows,
    tensors_for,
    uphill,
    worst_points,
)
from robust_transfer_plugins.quantities.estimators.heads import within

_ATTACK_STEPS = 3


@dataclass(frozen=True, eq=False)
class NetworkClass:
    body: nn.Module
    heads: Tensor
    """(tasks, k + 1), with the bias last."""
    x: Tensor
    y: Tensor
    task: Tensor
    """The index of each row's head."""
    threat: Threat
    scoring: Scoring
    head_norm: float
    feature_norm: float = math.inf
    constrain: Callable[[nn.Module], None] | None = None
    """Returns a body to its representation's class."""

    def outputs(self, body: nn.Module, heads: Tensor, points: Tensor) -> Tensor:
        features = nn.functional.pad(body(points), (0, 1), value=1.0)
        if math.isfinite(self.feature_norm):
            features = within(features, self.feature_norm)
        return (features * heads[self.task]).sum(dim=1)

    def losses(self, body: nn.Module, heads: Tensor, points: Tensor) -> Tensor:
        return self.scoring.losses(self.outputs(body, heads, points)[:, None], self.y)

    def attacked(self, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """The worst points found for the trained network, and its losses there."""
        return _attack(self, self.body, self.heads, None, generator)


def network_class(
    *,
    body: nn.Module,
    heads: Tensor,
    tasks: Sequence[Task],
    threat: Threat,
    loss: Loss,
    generator: torch.Generator,
    rows: int = 128,
) -> NetworkClass:
    """The class around a trained network, on about `rows` rows taken evenly from its tasks."""
    each = max(1, rows // len(tasks))
    parts = [tensors_for(body, some_rows(task, each, generator)) for task in tasks]
    x, y = (torch.cat(column).to(heads.device) for column in zip(*parts, strict=True))
    index = torch.cat([torch.full((len(labels),), i) for i, (_, labels) in enumerate(parts)])
    scoring, head_norm = Scoring(tasks[0].kind, loss), float(heads.norm(dim=1).max())
    return NetworkClass(body, heads, x.to(heads), y, index.to(x.device), threat, scoring, head_norm)


def network_complexity(
    networks: NetworkClass,
    *,
    of: Literal["outputs", "clean_losses", "robust_losses"],
    generator: torch.Generator,
    risk_level: float = math.inf,
    draws: int = 2,
    steps: int = 8,
) -> Estimate:
    """The complexity on the class's rows. A short climb finds no supremum, so it errs down.

    With a `risk_level` it is the local complexity, of the networks whose mean loss on those rows
    is at most that. The trained network must be one of them.
    """
    signs = paired_signs(draws, len(networks.x), generator).to(networks.x)
    start = networks.attacked(generator) if of == "robust_losses" else None
    if of == "outputs":  # the class is symmetric, so −σ would repeat σ
        fits = [_climb(networks, of, s, None, math.inf, steps, generator) for s in signs[:draws]]
        return mean_of(fits, "down").at_least(0.0)
    fits = [_climb(networks, of, s, start, risk_level, steps, generator) for s in signs]
    return mean_of(pair_means(torch.tensor(fits)), "down").at_least(0.0)


def _attack(
    networks: NetworkClass,
    body: nn.Module,
    heads: Tensor,
    start: Tensor | None,
    generator: torch.Generator,
) -> tuple[Tensor, Tensor]:
    def score(points: Tensor) -> Tensor:
        return networks.losses(body, heads, points)

    return worst_points(score, networks.threat, networks.x, generator, _ATTACK_STEPS, start)


def _climb(
    networks: NetworkClass,
    of: str,
    signs: Tensor,
    attacked: tuple[Tensor, Tensor] | None,
    level: float,
    steps: int,
    generator: torch.Generator,
) -> float:
    """The best fit to the signs. Attack points move with the weights, from the same gradient."""
    body = copy.deepcopy(networks.body).eval().requires_grad_()
    heads = networks.heads.clone().requires_grad_()
    tensors: list[Tensor] = list(body.parameters())
    limits = [float(tensor.detach().norm()) for tensor in tensors]
    values_of = networks.outputs if of == "outputs" else networks.losses
    point, best, kept = attacked[0] if attacked else networks.x, -math.inf, None
    sizes = (0.5, 0.1) if math.isinf(level) else (0.03, 0.01)
    for size in torch.linspace(*sizes, steps).tolist():
        with torch.enable_grad():
            point = point.detach().requires_grad_()
            values = values_of(body, heads, point)
            allowed = float(values.detach().mean()) <= level
            pull = signs if allowed else -torch.ones_like(signs)
            *gradients, of_heads, of_points = torch.autograd.grad(
                pull @ values, [*tensors, heads, point], materialize_grads=True
            )
        with torch.no_grad():
            if allowed and (fit := float((signs * values).mean())) > best:
                best, kept = fit, ([t.clone() for t in (*tensors, heads)], point.detach())
            for tensor, gradient, limit in zip(tensors, gradients, limits, strict=True):
                tensor += size * limit * gradient / gradient.norm().clamp_min(1e-30)
                tensor.copy_(within(tensor.flatten(), limit).view_as(tensor))
            if networks.constrain:
                networks.constrain(body)
            step = size * networks.head_norm * nn.functional.normalize(of_heads, eps=1e-30)
            heads.copy_(within(heads + step, networks.head_norm))
            if attacked:
                towards_loss = of_points * pull.view(-1, *[1] * (point.ndim - 1))
                point = uphill(networks.threat, networks.x, point.detach(), towards_loss, generator)
    if attacked is None:
        return best
    trained = float((signs * attacked[1]).mean())
    if kept is None:
        return trained
    # The climb may have outrun its attack, so its best network is attacked afresh.
    with torch.no_grad():
        for tensor, value in zip((*tensors, heads), kept[0], strict=True):
            tensor.copy_(value)
    _, losses = _attack(networks, body, heads, kept[1], generator)
    return max(trained, float((signs * losses).mean())) if losses.mean() <= level else trained
