"""Running a `SolverStage`. It has no batches or gradients, so Lightning is not involved."""

import math

from robust_transfer.contracts import SolverStage
from robust_transfer.randomness import reseed
from robust_transfer.training.checkpoints import Checkpoint
from robust_transfer.training.divergence import require_finite
from robust_transfer.training.stage_work import EpochHook


def solve(stage: SolverStage, seed: int, on_step: EpochHook | None) -> Checkpoint:
    """Step until the solver has converged. Each step is reported as an epoch."""
    stage.model.train()
    value, steps, converged = math.nan, 0, False
    while steps < stage.max_steps and not converged:
        reseed(seed, "step", steps, 0)
        (value, converged), steps = stage.step(), steps + 1
        require_finite(value, stage.name, f"in epoch {steps}")
        if on_step:
            on_step(steps, steps if converged else stage.max_steps, {"objective": value})
    return Checkpoint(stage.model.state_dict(), {}, seed, steps, objective=value)
