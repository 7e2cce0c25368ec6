"""Randomised smoothing with Gaussian noise (Cohen et al., 2019)."""

import math
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Self

import torch
from torch import Tensor

from robust_transfer.contracts import CertifyProblem, Threat
from robust_transfer.errors import require
from robust_transfer_plugins.objectives.noise import ball_of, l2_radius
from robust_transfer_plugins.threats.features import spread


@dataclass(frozen=True)
class Smoothing:
    """Replace any classifier by its majority vote under Gaussian noise, and certify that vote."""

    sigma: float | None = None
    """The noise's standard deviation, in the units of eps. None: the threat's l2 radius."""
    samples: int = 10_000
    """The most noisy copies of a row that a certificate may use."""
    votes: int = 1_000
    """The most noisy copies that a prediction may use before it abstains."""
    alpha: float = 0.001
    """The chance that one certificate is false, or that one prediction is not the majority's."""
    scale: tuple[float, ...] | None = None
    """Each feature's multiple of sigma. None: the threat's scale."""

    def __post_init__(self) -> None:
        require(self.sigma is None or 0 < self.sigma < math.inf, "sigma must be positive.")
        require(0 < self.alpha < 0.5, f"alpha must lie between 0 and 0.5, not {self.alpha}.")
        require(self.samples > 0 and self.votes > 0, "samples and votes must be positive.")
        require(all(0 <= s < math.inf for s in self.scale or ()), "scale cannot be negative.")

    def sized_for(self, threat: Threat, x: Tensor) -> Self:
        ball, eps = ball_of(threat, x.double())
        if self.sigma and self.scale:
            return self
        require(eps > 0, "The noise of smoothing is sized by the threat, so eps must be above 0.")
        scale = ball.radii / eps
        sigma = self.sigma or eps * float(l2_radius(ball.norm, (scale > 0).double(), x))
        return replace(self, sigma=sigma, scale=self.scale or tuple(scale.flatten().tolist()))

    def noise(self, x: Tensor, generator: torch.Generator) -> Tensor:
        return torch.empty_like(x).normal_(generator=generator).mul_(self._deviations(x))

    def needed_share(self, threat: Threat, x: Tensor) -> float:
        """Φ(r), where r is the length of the longest allowed change, in standard deviations.

        A shift of that length takes a share p down to Φ(Φ⁻¹(p) − r) at worst, by the
        Neyman–Pearson lemma. A domain only removes changes, so it can be ignored.
        """
        ball, _ = ball_of(threat, x)
        radii = (ball.radii / self._deviations(x)).where(ball.radii > 0, 0.0)
        return NormalDist().cdf(float(l2_radius(ball.norm, radii, x)))

    def lower_bounds(self, problem: CertifyProblem) -> Tensor:
        """Nothing is proved about the model without its noise."""
        return torch.full_like(problem.enough, -torch.inf)

    def _deviations(self, x: Tensor) -> Tensor:
        assert self.sigma and self.scale
        return self.sigma * spread(self.scale, x, "scale")


OFFERS = {"smoothing": Smoothing}
