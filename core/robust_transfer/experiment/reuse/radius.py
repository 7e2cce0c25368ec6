"""The largest size of a threat at which each row is certified."""

from collections.abc import Callable

import torch
from torch import Tensor

from robust_transfer.contracts import HasEps, Scalable, Threat
from robust_transfer.errors import InputError, require

STEPS_PER_DOUBLING = 64
DOUBLINGS = 16
QUICK_STEPS = 4  # between two sizes this many steps apart, a quick proof is all that is tried


def certified_radii(
    threat: Threat, rows: int, certified: Callable[[Threat, Tensor, bool], Tensor]
) -> Tensor:
    """For each row, a value of eps at which `certified(threat, rows, quick)` held, or else 0.

    It bisects over sizes that lie about 1% apart, and rows at the same size are proved together.
    Most sizes belong to the last two rounds, so those ask only for a `quick` proof.
    The first size is the threat's own, so a row reaches that radius exactly when it is stable.
    A threat without an `eps` has its radius as a multiple of its budget.
    """
    if not isinstance(threat, Scalable):
        raise InputError("A radius needs a threat that can be scaled, such as a norm ball.")
    if isinstance(threat, HasEps):
        require(threat.eps > 0, "A radius needs a threat whose eps is above 0.")
    radii = torch.zeros(rows, dtype=torch.float64)
    end = STEPS_PER_DOUBLING * DOUBLINGS
    pending = [(torch.arange(rows), -end, end)]
    while pending:
        group, low, high = pending.pop()
        if not len(group) or high - low < 2:
            continue
        middle = (low + high) // 2
        factor = 2 ** (middle / STEPS_PER_DOUBLING)
        try:
            scaled = threat.scaled(factor) if middle else threat
        except InputError:  # more than the threat allows, such as an eps wider than its domain
            pending.append((group, low, middle))
            continue
        proved = certified(scaled, group, high - low <= QUICK_STEPS)
        radii[group[proved]] = scaled.eps if isinstance(scaled, HasEps) else factor
        pending += [(group[proved], middle, high), (group[~proved], low, middle)]
    return radii
