"""The Rademacher complexity of a class of heads, by fitting random signs."""

import math

import torch
from torch import Tensor

from robust_transfer.solvers.rademacher import pair_means, paired_signs
from robust_transfer.theory.estimate import Estimate, mean_of
from robust_transfer_plugins.quantities.estimators.heads import LossClass, within


def head_complexity(
    heads: LossClass,
    *,
    norm_limit: float,
    generator: torch.Generator,
    robust: bool = True,
    risk_level: float = math.inf,
    start: Tensor | None = None,
    draws: int = 16,
    steps: int = 60,
) -> Estimate:
    """The complexity of the heads' robust or clean losses, by fitting signs. It errs down.

    With a `risk_level` it is the local complexity, of the heads whose mean loss on the sample is at
    most that. `start` (k + 1,) must then be one of them.
    """
    losses_of = heads.losses if robust else heads.clean_losses
    signs = paired_signs(draws, len(heads.y), generator).to(heads.features)
    weights = heads.features.new_zeros(len(signs), heads.size)
    if start is not None:
        weights = weights + within(start, norm_limit)
    best = torch.full_like(signs[:, 0], -math.inf)
    heading = torch.zeros_like(weights)
    first = 1.0 if math.isinf(risk_level) else 0.25
    for size in torch.logspace(math.log10(first), -2.5, steps).tolist():
        with torch.enable_grad():
            losses = losses_of(weights.requires_grad_())
            fit, risk = (signs * losses).mean(dim=1), losses.mean(dim=1)
            allowed = risk <= risk_level
            # A head outside the level steps back towards it, and any other climbs.
            (gradient,) = torch.autograd.grad(fit.where(allowed, -risk).sum(), weights)
        best = best.maximum(fit.detach().where(allowed, -math.inf))
        heading = 0.5 * heading + torch.nn.functional.normalize(gradient, eps=1e-30)
        weights = within(weights.detach() + size * norm_limit * heading, norm_limit)
    if not best.isfinite().all():
        raise ValueError(f"No head with a mean loss of at most {risk_level:g} was found.")
    return mean_of(pair_means(best), "down").at_least(0.0)
