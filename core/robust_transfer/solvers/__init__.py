"""What algorithms, bounds and studies share: the affine worst case, folds and convex solving.

`robust_transfer.solvers.heads` builds on these to fit a linear head. The convex solver takes many
problems at once. Every tensor has a leading replicate axis, of size 1 where they share it:

    problem = Problem(Region.around(x, threat), y, "binary", "logistic", ridge=lam)
    state = solve(problem)       # or state = start(problem), then state = step(problem, state)
    state.solution, state.objective, state.gap
"""

from robust_transfer.solvers.affine import affine_losses, affine_range
from robust_transfer.solvers.folds import deal_folds, fold_weights, out_of_fold, search_penalty
from robust_transfer.solvers.losses import LOSSES
from robust_transfer.solvers.problem import Problem
from robust_transfer.solvers.regions import Region
from robust_transfer.solvers.steps import Request, State, converged, solve, start, step

__all__ = [
    "LOSSES",
    "Problem",
    "Region",
    "Request",
    "State",
    "affine_losses",
    "affine_range",
    "converged",
    "deal_folds",
    "fold_weights",
    "out_of_fold",
    "search_penalty",
    "solve",
    "start",
    "step",
]
