"""Robust linear learning, solved to a certified optimum, many problems at once. Only torch.

Every tensor has a leading replicate axis, of size 1 where the replicates share it:

    problem = Problem(Region.around(x, threat), y, "binary", "logistic", ridge=lam)
    state = solve(problem)       # or state = start(problem), then state = step(problem, state)
    state.solution, state.objective, state.gap
"""

from robust_transfer.solvers.losses import LOSSES
from robust_transfer.solvers.problem import Problem
from robust_transfer.solvers.regions import Region
from robust_transfer.solvers.steps import Request, State, converged, solve, start, step

__all__ = ["LOSSES", "Problem", "Region", "Request", "State", "converged", "solve", "start", "step"]
