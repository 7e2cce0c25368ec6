"""The exact Rademacher complexity of robust linear margins: E sup (1 / n) Σ σ_i g(z_i).

Signs come in pairs σ and −σ. That leaves the mean as it is and removes most of the noise.
"""

import torch
from torch import Tensor

from robust_transfer.theory.estimate import Estimate, mean_of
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
