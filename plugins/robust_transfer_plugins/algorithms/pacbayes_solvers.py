"""The two objectives that train the PAC-Bayes head, on cached interval bounds of the features.

They only steer the search. The guarantee is computed afresh from the head that comes out.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from robust_transfer.nn.enclosed_rows import EnclosedRows
from robust_transfer.nn.gaussian_prior import SCALES, THRESHOLDS, GaussianPrior
from robust_transfer.theory.pacbayes import kl_budget

Objective = Callable[[Tensor], Tensor]
"""From heads (replicates, outputs, k + 1) to a value for each."""

_RATES = torch.logspace(-1.5, 1.5, 60, dtype=torch.float64)


def posterior_mode(rows: EnclosedRows, prior: GaussianPrior) -> Objective:
    """Certified cross-entropy plus the prior's negative log density, for each row."""

    def objective(heads: Tensor) -> Tensor:
        losses = torch.nn.functional.softplus((-rows.margins(heads)).logsumexp(dim=1))
        penalty = prior.whiten(heads - prior.mean).square().sum((1, 2)) / 2
        return losses.mean(dim=1) + penalty / len(rows)

    return objective


@dataclass(frozen=True, eq=False)
class SmoothBound:
    """A differentiable estimate of the guarantee, for one head at each pair of s and τ."""

    rows: EnclosedRows
    prior: GaussianPrior
    single_draw: bool
    noise: Tensor
    """A few deviations from the mean, (draws, outputs, k + 1), that sum to zero."""

    @cached_property
    def grid(self) -> Tensor:
        """s and τ, (2, pairs). A drawn head only has to be right, so there τ is 0."""
        thresholds = (0.0,) if self.single_draw else THRESHOLDS
        return torch.tensor([(s, t) for s in SCALES for t in thresholds], dtype=torch.float64).T

    @cached_property
    def _deviations(self) -> tuple[Tensor, Tensor]:
        return self.rows.deviations(self.prior.covariance)

    def __call__(self, heads: Tensor) -> Tensor:
        scale, threshold = self.grid[:, :, None, None]
        central, largest = self._deviations
        # A drawn head's margin is taken as Gaussian, around its mean over the few draws.
        margins = self.rows.margins(heads + scale * self.noise[:, None]).mean(dim=0)
        clears = torch.special.ndtr((margins / scale - threshold * largest) / central)
        risk = 1 - clears.prod(dim=1).mean(dim=1)
        divergence = (self.prior.whiten(heads - self.prior.mean) / scale).square().sum((1, 2)) / 2
        # Delta barely moves the best head, so the usual level stands in for the run's.
        fixed = kl_budget(divergence=0, samples=len(self.rows), delta=0.05, choices=len(scale))
        bound = _kl_inverse(risk, fixed.total + divergence / len(self.rows))
        return bound if self.single_draw else bound / torch.special.ndtr(self.grid[1])


def _kl_inverse(risk: Tensor, budget: Tensor) -> Tensor:
    """The least over λ of (1 − exp(−λ risk − budget)) / (1 − exp(−λ)), which has gradients."""
    exponent = _RATES * risk[:, None] + budget[:, None]
    return (torch.expm1(-exponent) / torch.expm1(-_RATES)).amin(dim=1)


class PosteriorSearch:
    """Adam from the prior's mean, for each scale at once, with steps in the prior's deviations."""

    def __init__(
        self, objective: Objective, prior: GaussianPrior, scales: Tensor, steps: int, rate: float
    ) -> None:
        self.objective, self.prior, self.scales = objective, prior, scales[:, None, None]
        self.steps, self.rate, self.taken = steps, rate, 0
        self.moves = prior.mean.new_zeros(len(scales), *prior.mean.shape).requires_grad_()
        self.optimizer = torch.optim.Adam([self.moves], eps=1e-30, fused=True)
        self.best, self.least = prior.mean, math.inf

    def step(self) -> None:
        """Advance, and keep the best head so far in `best`."""
        heads = self.prior.mean + self.scales * (self.moves @ self.prior.root.T)
        values = self.objective(heads)
        if (least := float(values.detach().min())) < self.least:
            self.best, self.least = heads[values.argmin()].detach(), least
        self.optimizer.param_groups[0]["lr"] = self.rate * (1 - self.taken / self.steps)
        self.optimizer.zero_grad()
        values.sum().backward()
        self.optimizer.step()
        self.taken += 1
