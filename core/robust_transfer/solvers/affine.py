"""The exact worst case of affine models under a threat.

Weights are (..., K, d + 1), with the bias last; the leading axes hold any number of models.
"""

import math

import torch
from torch import Tensor

from robust_transfer.contracts import (
    Ball,
    Enclosed,
    InBall,
    Scoring,
    Supported,
    Threat,
    WithWorstCase,
)
from robust_transfer.contracts.threat import has_domain
from robust_transfer.errors import InputError


def affine_range(weights: Tensor, x: Tensor, threat: Threat) -> tuple[Tensor, Tensor]:
    """The least and the greatest value of each output over each row's set, (..., rows, K)."""
    return WorstCase(threat, x).range(weights, x.flatten(1))


def affine_losses(
    weights: Tensor, x: Tensor, y: Tensor, threat: Threat, scoring: Scoring
) -> Tensor:
    """Each row's worst loss, (..., rows).

    With many classes each margin is taken at its own worst point, which gives the certified loss.
    """
    return WorstCase(threat, x).losses(weights, x.flatten(1), y, scoring)


def ball_of(threat: Threat, x: Tensor) -> Ball | None:
    """A ball that holds the threat's set, if it names one. Its radii are flat, (d,)."""
    ball = threat.ball(x) if isinstance(threat, InBall) else None
    return ball and Ball(ball.norm, ball.radii.expand_as(x[:1]).flatten())


def exact_ball(threat: Threat, x: Tensor) -> Ball | None:
    """The ball that is the threat's whole set, unless a domain or anything else cuts it."""
    return WorstCase(threat, x).ball


class WorstCase:
    """The worst case under one threat, for inputs like `example` (rows, ...).

    A whole ball or a box has a closed form, which is quick for many models. A threat's ball or box
    need only hold its set, so each is used only where it agrees with the threat's own `support`.
    """

    def __init__(self, threat: Threat, example: Tensor) -> None:
        self.threat, self.shape = threat, example.shape[1:]
        self.ball: Ball | None = None
        self.is_box = False
        ball = ball_of(threat, example)
        if ball is None or ball.norm < 1 or not isinstance(threat, Supported):
            return
        x = example.flatten(1)
        probe = torch.arange(1, x.shape[1] + 1).to(x).sin() * x.new_tensor([[1], [-1]])
        truth = threat.support(example, probe.expand(len(x), -1, -1))
        if not has_domain(threat) and truth.allclose(ball.reach(probe), 1e-4):
            self.ball = ball
        elif ball.norm == math.inf and isinstance(threat, Enclosed):
            self.is_box = truth.allclose(self._box_changes(probe, x)[1], 1e-4, 1e-5)

    def knows(self, scoring: Scoring) -> bool:
        """Whether `losses` can be computed for this loss."""
        has_worst = not scoring.two_sided or isinstance(scoring.loss, WithWorstCase)
        return has_worst and isinstance(self.threat, Supported)

    def range(self, weights: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """As `affine_range`, for flat inputs (..., rows, d), which may differ between models."""
        clean = (weights[..., :-1] @ x.mT + weights[..., -1:]).mT
        down, up = self.changes(weights[..., :-1], x)
        return clean + down, clean + up

    def changes(self, slopes: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """The least and the greatest slopes (..., K, d) · (x' − x), each (..., rows or 1, K)."""
        if self.ball:
            reach = self.ball.reach(slopes)[..., None, :]
            return -reach, reach
        if self.is_box:
            return self._box_changes(slopes, x)
        if not isinstance(self.threat, Supported):
            raise InputError(f"The threat {self.threat} has no exact linear maximum.")
        both = torch.cat([-slopes, slopes], dim=-2)[..., None, :, :]
        lead = torch.broadcast_shapes(both.shape[:-2], x.shape[:-1])
        rows = x.expand(*lead, -1).reshape(-1, *self.shape)
        support = self.threat.support(rows, both.expand(*lead, -1, -1).flatten(0, -3))
        fall, rise = support.view(*lead, -1).chunk(2, dim=-1)
        return -fall, rise

    def losses(self, weights: Tensor, x: Tensor, y: Tensor, scoring: Scoring) -> Tensor:
        """As `affine_losses`, for flat inputs (..., rows, d) and labels (..., rows)."""
        if scoring.kind != "multiclass":
            return losses_between(*self.range(weights, x), y, scoring)
        # A margin is a difference of two outputs, so take the range of every such difference.
        classes = weights.shape[-2]
        differences = (weights[..., None, :, :] - weights[..., :, None, :]).flatten(-3, -2)
        low, high = self.range(differences, x)
        own = (y[..., None] * classes + torch.arange(classes).to(y)).expand(*low.shape[:-1], -1)
        return losses_between(low.gather(-1, own), high.gather(-1, own), y, scoring)

    def _box_changes(self, slopes: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        assert isinstance(self.threat, Enclosed)
        lower, upper = (
            e.reshape(x.shape) for e in self.threat.enclosure(x.reshape(-1, *self.shape))
        )
        shift = ((upper + lower) / 2 - x) @ slopes.mT
        reach = (upper - lower) / 2 @ slopes.abs().mT
        return shift - reach, shift + reach


def losses_between(low: Tensor, high: Tensor, y: Tensor, scoring: Scoring) -> Tensor:
    """The worst loss (..., rows) of outputs that lie between low and high, (..., rows, K).

    With many classes, the outputs are measured from that of the row's own class.
    """
    labels = y.expand(low.shape[:-1]).flatten()
    first, second = (scoring.scores(end.flatten(0, -2), labels) for end in (low, high))
    lower = first.minimum(second)
    if scoring.two_sided:
        lower = torch.cat([lower, -first.maximum(second)], dim=1)
    losses = scoring.worst_losses(lower)
    if losses is None:
        raise InputError("The worst case needs a decreasing loss, or one with `worst`.")
    return losses.view(low.shape[:-1])
