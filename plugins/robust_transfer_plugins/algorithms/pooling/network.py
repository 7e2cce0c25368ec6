"""A linear head on the ramps and on one layer of ReLUs above them, and its worst-case loss.

Each ReLU is replaced by the band between two parallel lines (Wong and Kolter, 2018), so that the
slopes of different units can cancel. Leading axes hold many models, which are fitted at once.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn

from robust_transfer.contracts import (
    Ball,
    Enclosed,
    InBall,
    Scoring,
    Setup,
    Task,
    TaskKind,
    Threat,
    WithWorstCase,
)
from robust_transfer.nn import Frozen, Sum
from robust_transfer.nn.affine import linear_layer

_TINY = 1e-6


@dataclass(frozen=True, eq=False)
class Rows:
    """Labelled boxes of ramp values. The rows' axis may follow an axis of models."""

    centre: Tensor
    """(..., rows, ramps)."""
    radius: Tensor
    """(..., rows, movable ramps)."""
    y: Tensor
    weight: Tensor

    def __getitem__(self, rows: Tensor | tuple[slice, Tensor]) -> "Rows":
        parts = (self.centre, self.radius, self.y, self.weight)
        if isinstance(rows, Tensor) and rows.ndim == 1:  # several times faster than indexing
            return Rows(*(part.index_select(0, rows) for part in parts))
        return Rows(*(part[rows] for part in parts))


@dataclass(frozen=True, eq=False)
class Hidden:
    """One layer of ReLUs for each model: weights (models, units, ramps), and their biases."""

    weight: Tensor
    bias: Tensor

    def __getitem__(self, models: Tensor) -> "Hidden":
        return Hidden(self.weight[models], self.bias[models])

    def joined(self) -> "Hidden":
        """One model that has the units of all."""
        return Hidden(self.weight.flatten(0, 1)[None], self.bias.flatten()[None])


@dataclass(frozen=True, eq=False)
class Bands:
    """Where the hidden units can lie for some rows. Tensors are (models, rows, units)."""

    rows: Rows
    movable_weight: Tensor
    centre: Tensor
    slope: Tensor
    half_width: Tensor

    def select(self, rows: Tensor) -> Self:
        """Some of each model's rows."""
        own = {name: getattr(self, name)[:, rows] for name in ("centre", "slope", "half_width")}
        return replace(self, rows=self.rows[:, rows], **own)


@dataclass(frozen=True)
class WorstCase:
    """The loss of heads under a threat of some norm."""

    scoring: Scoring
    norm: float
    unit: float = 1.0
    """The labels' own unit. Regression heads and labels are standardised."""

    def of_kind(self, kind: TaskKind) -> Self:
        return replace(self, scoring=replace(self.scoring, kind=kind))

    def bands(self, rows: Rows, hidden: Hidden) -> Bands:
        movable = hidden.weight[..., : rows.radius.shape[-1]]
        if not hidden.bias.numel():
            empty = rows.centre.new_empty(len(hidden.bias), rows.centre.shape[-2], 0)
            return Bands(rows, movable, empty, empty, empty)
        middle = rows.centre @ hidden.weight.mT + hidden.bias[:, None]
        if self.norm == math.inf:
            reach = rows.radius @ movable.abs().mT + _TINY
        else:
            reach = (rows.radius.square() @ movable.square().mT + _TINY**2).sqrt()
        slope = nn.functional.hardsigmoid(3 * middle / reach)
        half_width = slope * (1 - slope) * reach
        return Bands(rows, movable, torch.addcmul(half_width, slope, middle), slope, half_width)

    def outputs(self, bands: Bands, heads: Tensor) -> tuple[Tensor, Tensor]:
        """For heads (models, H, outputs, ramps + units + 1): the outputs at the middle of the
        bands (models, rows, H, outputs), and how far the threat can move a score (..., H, 1).

        With many classes that is the margin over a mixture of the most likely wrong classes.
        """
        rows, (_, count, classes, _) = bands.rows, heads.shape
        sizes = [rows.centre.shape[-1], bands.centre.shape[-1], 1]
        on_ramps, on_units, bias = heads.flatten(1, 2).split(sizes, dim=-1)
        middle = rows.centre @ on_ramps.mT
        if sizes[1]:
            middle = middle + bands.centre @ on_units.mT
        middle = (middle + bias.mT).unflatten(-1, (count, classes))
        on_ramps = on_ramps[..., : rows.radius.shape[-1]]
        if classes == 1 and not sizes[1] and self.norm == math.inf:
            return middle, (rows.radius @ on_ramps.abs().mT)[..., None]
        if classes == 1:
            slopes, on_units = on_ramps[:, :, None], on_units[:, :, None]
        else:
            with torch.no_grad():
                right = rows.y[..., None, None] == torch.arange(classes, device=rows.y.device)
                rivals = (2 * middle).masked_fill(right, -math.inf).softmax(dim=-1)
                margin = (right.to(rivals) - rivals).transpose(1, 2)
            slopes, on_units = (
                margin @ part.unflatten(1, (count, classes)) for part in (on_ramps, on_units)
            )
        if sizes[1]:
            through = (on_units * bands.slope[:, None]).flatten(1, 2) @ bands.movable_weight
            slopes = slopes + through.unflatten(1, (count, -1))
        moves = slopes * rows.radius[..., None, :, :]
        if self.norm == math.inf or not moves.shape[-1]:
            reach = moves.abs().sum(dim=-1)
        else:
            reach = torch.linalg.vector_norm(moves, 2 if self.norm == 2 else math.inf, dim=-1)
        if sizes[1]:
            reach = reach + (on_units.abs() * bands.half_width[:, None]).sum(dim=-1)
        return middle, reach.mT[..., None]

    def losses(self, middle: Tensor, reach: Tensor, y: Tensor) -> Tensor:
        """The worst loss (models, rows, H), for what `outputs` returns."""
        shape = middle.shape[:-1]
        scores = self.scoring.scores(middle.flatten(0, -2), y[..., None].expand(shape).flatten())
        reach = reach.reshape(-1, 1)
        lower = scores - reach
        if self.scoring.two_sided:
            lower = self.unit * torch.cat([lower, -scores - reach], dim=1)
        losses = self.scoring.worst_losses(lower)
        assert losses is not None
        return losses.view(shape)

    def surprise(self, mean_loss: Tensor) -> Tensor:
        """A mean loss as a negative log-likelihood a row, which has no unit."""
        if self.scoring.kind != "regression":
            return mean_loss
        return (mean_loss + _TINY * self.typical_loss).log() / 2

    @property
    def typical_loss(self) -> float:
        """The loss of a miss by one standard deviation of the labels."""
        assert self.scoring.loss
        return float(self.scoring.loss.value(torch.tensor([[self.unit]]), "regression")) or 1.0


def ball_of(threat: Threat, task: Task) -> Ball | None:
    """The threat as a linf, l2 or l1 ball, if it is one."""
    if not (isinstance(threat, InBall) and isinstance(threat, Enclosed)):
        return None
    ball = threat.ball(task.inputs(slice(1)))
    return ball if ball and ball.norm in (1, 2, math.inf) else None


def refusal(tasks: Sequence[Task], setup: Setup) -> str | None:
    """Why worst cases cannot be found in this way. The first task is the target."""
    target, loss = tasks[0], setup.loss
    if len(target.shape) != 1:
        return f"needs flat inputs, not {target.shape}"
    if any(task.augment for task in tasks):
        return "does not use data.augment"
    if any(task.stored for task in tasks):
        return "needs rows that are in memory and have no random transforms"
    if not ball_of(setup.threat, target):
        return "needs a linf, l2 or l1 threat"
    constants = loss.constants(math.inf, target.kind, target.outputs)
    if not (constants.convex and (constants.decreasing or isinstance(loss, WithWorstCase))):
        return "needs a convex loss, such as logistic or squared"
    return None


@dataclass(frozen=True, eq=False)
class Encoder:
    """Turns a task into `Rows`. The labels of a regression are standardised."""

    features: Callable[[Tensor], Tensor]
    """Each feature rises with one column."""
    movable: int
    threat: Enclosed
    worst: WorstCase
    label_mean: float
    balanced: bool

    @classmethod
    def of(
        cls,
        task: Task,
        features: Callable[[Tensor], Tensor],
        movable: int,
        class_weight: str,
        setup: Setup,
    ) -> Self:
        ball, mean, unit = ball_of(setup.threat, task), 0.0, 1.0
        assert ball and isinstance(setup.threat, Enclosed)
        if task.classes is None:
            mean, unit = float(task.y.double().mean()), float(task.y.double().std(correction=0))
        worst = WorstCase(Scoring(task.kind, setup.loss), ball.norm, unit or 1.0)
        return cls(features, movable, setup.threat, worst, mean, class_weight == "balanced")

    def rows(self, task: Task) -> Rows:
        low, high = map(self.features, self.threat.enclosure(task.inputs()))
        radius = (high[:, : self.movable] - low[:, : self.movable]) / 2
        y, weight = task.y, torch.ones(len(task))
        if task.classes is None:
            y = (y - self.label_mean) / self.worst.unit
        elif self.balanced:
            weight /= y.bincount()[y]
        return Rows(low.lerp_(high, 0.5), radius, y, weight / weight.mean())

    def in_label_units(self, head: Tensor) -> Tensor:
        return self.worst.unit * head + nn.functional.pad(
            torch.tensor([self.label_mean]), (head.shape[-1] - 1, 0)
        )


def assembled(ramps: nn.Module, hidden: Hidden, head: Tensor) -> nn.Sequential:
    """The model on raw inputs, for one hidden layer and one head (outputs, ramps + units + 1)."""
    weight, bias = hidden.weight[0], hidden.bias[0]
    on_ramps, on_units, constant = head.split([weight.shape[1], len(weight), 1], dim=-1)
    direct = linear_layer(on_ramps, constant[:, 0])
    if not len(weight):
        return nn.Sequential(Frozen(ramps), direct)
    through = nn.Sequential(linear_layer(weight, bias), nn.ReLU(), linear_layer(on_units))
    return nn.Sequential(Frozen(ramps), Sum(direct, through))
