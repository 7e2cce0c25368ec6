"""Training under Gaussian noise (Cohen et al., 2019), for the certifier `smoothing`."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from robust_transfer.contracts import Ball, Batch, HasEps, InBall, ObjectiveTraits, Threat
from robust_transfer.errors import InputError, require


def ball_of(threat: Threat, x: Tensor) -> tuple[Ball, float]:
    """The threat's ball and its eps."""
    ball = threat.ball(x) if isinstance(threat, InBall) else None
    if ball is None or not isinstance(threat, HasEps):
        raise InputError("Gaussian noise is sized by a threat that is a norm ball, such as l2.")
    return ball, float(threat.eps)


def l2_radius(norm: float, radii: Tensor, x: Tensor) -> Tensor:
    """The Euclidean length of the longest change within a ball, by Hölder's inequality."""
    order = 1 / (0.5 - 1 / norm) if norm > 2 else math.inf
    length: Tensor = torch.linalg.vector_norm(radii.expand(x.shape[1:]), order)
    return length


@dataclass(frozen=True)
class Noise:
    """The loss on inputs with fresh Gaussian noise added (Cohen et al., 2019)."""

    sigma: float | None = None
    """The noise's standard deviation, in the units of eps. With null, it is the threat's l2
    radius."""

    traits = ObjectiveTraits(attacks=False)

    def __post_init__(self) -> None:
        require(self.sigma is None or 0 < self.sigma < math.inf, "sigma must be positive.")

    def value(self, batch: Batch) -> Tensor:
        x = batch.x
        ball, eps = ball_of(batch.threat, x)
        scale = ball.radii.to(x) / (eps or 1.0)
        sigma = self.sigma or eps * l2_radius(ball.norm, (scale > 0).to(x), x)
        noise = torch.empty_like(x).normal_(generator=batch.generator)
        return batch.loss(x + sigma * scale * noise)


OFFERS = {"noise": Noise}
