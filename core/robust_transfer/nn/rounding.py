"""How far rounding an input can carry it out of a threat's set."""

import math

import torch
from torch import Tensor

from robust_transfer.contracts import Enclosed, InBall, Task, Unavailable

TOLERATED_GROWTH = 0.01


def rounding_reach(threat: object, x: Tensor, dtype: torch.dtype) -> Tensor:
    """The distance for each feature of the rows x, which are doubles, if inputs become `dtype`.

    The row itself may have been rounded by half a step of the type, and the changed row is rounded
    by another half. A feature that cannot change is always rounded the same way.
    """
    lower, upper = threat.enclosure(x) if isinstance(threat, Enclosed) else (-x.abs(), x.abs())
    limits = torch.finfo(dtype)
    size = lower.abs().maximum(upper.abs()).clamp_min(limits.tiny)
    step: Tensor = limits.eps * size.log2().floor().exp2()
    return step.where(upper > lower, (x - x.to(dtype)).abs())


def rounding_growth(threat: Enclosed, x: Tensor, dtype: torch.dtype) -> float:
    """The largest share by which that makes the set of one of the rows grow."""
    lower, upper = threat.enclosure(x)
    shares = (rounding_reach(threat, x, dtype) / ((upper - lower) / 2)).nan_to_num(0.0, math.inf)
    ball = threat.ball(x) if isinstance(threat, InBall) else None
    norm = max(ball.norm, 1) if ball else math.inf
    return float(torch.linalg.vector_norm(shares.flatten(1), norm, dim=1).max())


def require_fine_inputs(threat: object, task: Task) -> None:
    """For a theorem about real numbers, which says little if the inputs' steps are coarse."""
    for rows in torch.arange(len(task)).split(256) if isinstance(threat, Enclosed) else ():
        assert isinstance(threat, Enclosed)
        growth = rounding_growth(threat, task.inputs(rows).double(), torch.float32)
        if growth > TOLERATED_GROWTH:
            raise Unavailable(
                f"rounding the inputs to float32 widens the threat by {growth:.0%}, which the "
                "theorem ignores; subtract the offset from the large features"
            )
