"""The robust losses of many linear heads at once, on features that do not change."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch
from torch import Tensor, nn

from robust_transfer.contracts import Loss, Scoring, Task, Threat
from robust_transfer.nn import is_affine
from robust_transfer.solvers.affine import WorstCase
from robust_transfer.solvers.lbfgs import minimise
from robust_transfer_plugins.quantities.estimators.geometry import (
    tensors_for,
    worst_points,
)

Extremes = Callable[[Tensor], tuple[Tensor, Tensor]]
_DIRECTIONS = 8


class LossClass(Protocol):
    """Models on one sample. Weights are (copies, size), and losses (copies, rows)."""

    @property
    def features(self) -> Tensor: ...

    @property
    def y(self) -> Tensor: ...

    @property
    def size(self) -> int: ...

    def losses(self, heads: Tensor) -> Tensor: ...

    def clean_losses(self, heads: Tensor) -> Tensor: ...


@dataclass(frozen=True, eq=False)
class HeadClass:
    """The predictors x ↦ w · (body(x), 1) + auxiliary(x) on one sample. Heads are (copies, k + 1).

    The worst case is exact for an affine model under a box or a whole ball. Otherwise it is taken
    over a few attack points for each row, found once, and so errs down.
    """

    features: Tensor
    """(rows, k + 2): the body's outputs, 1, and the auxiliary output, at the clean inputs."""
    extremes: Extremes
    """The least and greatest value (copies, rows) of weights (copies, k + 2) on the features."""
    y: Tensor
    scoring: Scoring
    exact: bool

    @property
    def size(self) -> int:
        return self.features.shape[1] - 1

    def losses(self, heads: Tensor) -> Tensor:
        """(copies, rows). A loss of one output is largest at an end of that output's range."""
        low, high = self.extremes(nn.functional.pad(heads, (0, 1), value=1.0))
        return self._of(low).maximum(self._of(high))

    def clean_losses(self, heads: Tensor) -> Tensor:
        return self._of(nn.functional.pad(heads, (0, 1), value=1.0) @ self.features.T)

    def _of(self, outputs: Tensor) -> Tensor:
        labels = self.y.repeat(len(outputs))
        return self.scoring.losses(outputs.reshape(-1, 1), labels).view_as(outputs)


def head_class(
    *,
    body: nn.Module,
    task: Task,
    threat: Threat,
    loss: Loss,
    generator: torch.Generator,
    auxiliary: nn.Module | None = None,
    aim: Tensor | None = None,
    aim_only: bool = False,
) -> HeadClass:
    """The class on a task with one output.

    A search attacks the head `aim` and a few random heads, or with `aim_only` that head alone.
    """
    x, y = tensors_for(nn.ModuleList([body, auxiliary or nn.Identity()]), task)
    if aim is not None:
        x, y = x.to(aim), y.to(aim) if y.is_floating_point() else y.to(aim.device)

    features_of = partial(_features, body, auxiliary)
    with torch.no_grad():
        features = features_of(x)
    affine = is_affine(body) and (auxiliary is None or is_affine(auxiliary))
    exact = _exact(features_of, features, threat, x) if affine else None
    count = 1 if aim_only and aim is not None else _DIRECTIONS
    extremes = exact or _searched(features_of, features, threat, x, generator, aim, count)
    return HeadClass(features, extremes, y, Scoring(task.kind, loss), exact is not None)


def _features(body: nn.Module, auxiliary: nn.Module | None, points: Tensor) -> Tensor:
    ones = points.new_ones(len(points), 1)
    offset = 0 * ones if auxiliary is None else auxiliary(points).reshape(-1, 1)
    return torch.cat([body(points).flatten(1), ones, offset], dim=1)


@dataclass(frozen=True, eq=False)
class TwoLayerClass:
    """The predictors top · relu(W (body(x), 1)) + auxiliary(x), with W flattened.

    The worst case is over two attack points for each row, found once, and so errs down.
    """

    features: Tensor
    """(rows, points, k + 2). The first point is the clean one."""
    top: Tensor
    y: Tensor
    scoring: Scoring

    @property
    def size(self) -> int:
        return len(self.top) * (self.features.shape[2] - 1)

    def losses(self, heads: Tensor) -> Tensor:
        return self._at_points(heads).amax(dim=2)

    def clean_losses(self, heads: Tensor) -> Tensor:
        return self._at_points(heads)[..., 0]

    def _at_points(self, heads: Tensor) -> Tensor:
        matrices = heads.view(len(heads), len(self.top), -1)
        hidden = torch.einsum("cwk,rpk->crpw", matrices, self.features[..., :-1])
        outputs = hidden.relu() @ self.top + self.features[..., -1]
        labels = self.y[:, None].expand_as(outputs)
        return self.scoring.losses(outputs.reshape(-1, 1), labels.flatten()).view_as(outputs)


def two_layer_class(
    *,
    body: nn.Module,
    top: Tensor,
    aim: Tensor,
    task: Task,
    threat: Threat,
    loss: Loss,
    generator: torch.Generator,
    auxiliary: nn.Module | None = None,
) -> TwoLayerClass:
    """The attack points are those that move the output of the network `aim` (width, k + 1) most."""
    x, y = task.inputs().to(aim), task.y.to(aim if task.classes is None else aim.device)

    def output(sign: int, points: Tensor) -> Tensor:
        features = _features(body, auxiliary, points)
        return sign * ((features[:, :-1] @ aim.T).relu() @ top + features[:, -1])

    ends = [worst_points(partial(output, sign), threat, x, generator, 4)[0] for sign in (1, -1)]
    with torch.no_grad():
        features = torch.stack([_features(body, auxiliary, points) for points in (x, *ends)], dim=1)
    return TwoLayerClass(features, top, y, Scoring(task.kind, loss))


def _exact(
    features_of: Callable[[Tensor], Tensor], features: Tensor, threat: Threat, x: Tensor
) -> Extremes | None:
    worst = WorstCase(threat, x)
    if not (worst.ball or worst.is_box):
        return None

    def extremes(weights: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():  # one backward pass gives the slopes, with no k × d matrix
            probe = x[:1].repeat_interleave(len(weights), dim=0).requires_grad_()
            total = (features_of(probe) * weights).sum()
            slopes = torch.autograd.grad(total, probe, create_graph=weights.requires_grad)[0]
        clean, (down, up) = weights @ features.T, worst.changes(slopes.flatten(1), x.flatten(1))
        return clean + down.T, clean + up.T

    return extremes


def _searched(
    features_of: Callable[[Tensor], Tensor],
    features: Tensor,
    threat: Threat,
    x: Tensor,
    generator: torch.Generator,
    aim: Tensor | None,
    count: int,
) -> Extremes:
    directions = features.new_empty(count, features.shape[1]).normal_(generator=generator)
    if aim is not None:
        directions[0] = nn.functional.pad(aim, (0, 1), value=1.0)
    menu = [features]
    for index, direction in enumerate(torch.cat([directions, -directions])):

        def score(points: Tensor, direction: Tensor = direction) -> Tensor:
            return features_of(points) @ direction

        steps = 4 if index % count == 0 else 1
        points, _ = worst_points(score, threat, x, generator, steps)
        with torch.no_grad():
            menu.append(features_of(points))
    stacked = torch.stack(menu, dim=1)

    def extremes(weights: Tensor) -> tuple[Tensor, Tensor]:
        outputs = torch.einsum("ck,rpk->crp", weights, stacked)
        return outputs.amin(dim=2), outputs.amax(dim=2)

    return extremes


def within(heads: Tensor, norm_limit: float | None) -> Tensor:
    """The nearest heads of at most that norm."""
    if norm_limit is None:
        return heads
    norms: Tensor = heads.norm(dim=-1, keepdim=True)
    return heads * (norm_limit / norms.clamp_min(max(norm_limit, 1e-30)))


def best_head(heads: HeadClass, *, norm_limit: float | None = None, lam: float = 0.0) -> Tensor:
    """The head (k + 1,) that minimises mean robust loss + lam ‖w‖² within the limit, by L-BFGS."""
    labels = heads.y if heads.scoring.kind == "regression" else 2.0 * heads.y - 1
    # A small step the right way leaves the corner that the attack's norm has at zero.
    start = nn.functional.normalize(labels.to(heads.features) @ heads.features[:, :-1], dim=0)

    def objective(free: Tensor) -> Tensor:
        head = within(free, norm_limit)
        value = heads.losses(head).mean() + lam * head.square().sum()
        # Beyond the limit only the direction counts; this keeps the length from running away.
        return value + (free - head.detach()).square().sum()

    return within(minimise(objective, 0.1 * start[None], steps=100), norm_limit)[0]
