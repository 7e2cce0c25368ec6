"""Rademacher complexity of linear classes: E sup (1 / n) Σ σ_i g(z_i), over fair signs σ.

Signs come in pairs σ and −σ. That leaves the mean as it is and removes most of the noise.
"""

import math

import torch
from torch import Tensor

from robust_transfer.bounds.estimators.estimate import Estimate, mean_of
from robust_transfer.bounds.estimators.heads import LossClass, within
from robust_transfer.theory.linear_complexity import robust_linear_supremum


def paired_signs(draws: int, rows: int, generator: torch.Generator) -> Tensor:
    """(2 · draws, rows), where the second half is minus the first."""
    bits = torch.randint(2, (draws, rows), generator=generator, device=generator.device)
    return torch.cat([2 * bits - 1, 1 - 2 * bits])


def pair_means(suprema: Tensor) -> list[float]:
    return suprema.view(2, -1).mean(dim=0).tolist()


def margin_complexity(
    *,
    x: Tensor,
    y: Tensor,
    weight_radius: float,
    radius: float,
    order: float,
    generator: torch.Generator,
    draws: int = 100,
) -> Estimate:
    """The complexity of the margins y w·x − radius ‖w‖_q over ‖w‖₂ ≤ weight_radius.

    The supremum is exact for an l2 or l∞ attack; radius 0 gives the clean complexity. `y` holds
    class indices 0 and 1.
    """
    suprema = robust_linear_supremum(
        signs=paired_signs(draws, len(x), generator).cpu().numpy(),
        inputs=x.flatten(1).cpu().numpy(),
        labels=(2 * y - 1).cpu().numpy(),
        weight_radius=weight_radius,
        radius=radius,
        order=order,
    )
    return mean_of(pair_means(torch.from_numpy(suprema)))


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
