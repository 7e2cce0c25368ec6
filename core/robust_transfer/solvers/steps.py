"""The method of multipliers, one descent step at a time.

A model with one output and few weights takes Newton steps, which do not mind how the features are
scaled. Larger ones take L-BFGS steps, preconditioned by the features' second moments.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from robust_transfer.solvers import smoothing
from robust_transfer.solvers.corners import Corners
from robust_transfer.solvers.problem import Problem
from robust_transfer.solvers.replicates import put, take
from robust_transfer.solvers.smoothing import Multipliers, Point

TOLERANCE = 1e-7
NEWTON_SIZE = 800
_MEMORY = 12
_FORESIGHT, _FORESEEN_SIZE, _FORESEEN_SOFTNESS = 3, 128, 0.01
_SURVEYED_ROWS = 1024
_TRIALS, _INTERPOLATED_TRIALS = 40, 6


@dataclass(frozen=True)
class _Pace:
    patience: float
    """Anchors move once a step promises less than this share of what the smoothing costs."""
    shrink: float
    floor: float
    """Each move multiplies the softness by `shrink`, down to this share of where it started."""


_NEWTON = _Pace(1.0, 0.3, 1e-4)
_QUASI_NEWTON = _Pace(0.3, 0.7, 0.1)  # sharper corners would spoil its picture of the curvature


@dataclass(frozen=True, eq=False)
class State:
    """The convex solver's progress. Read `solution`, `objective` and `gap`; the rest is its own."""

    solution: Tensor
    """(R, p): the best v so far."""
    objective: Tensor
    """(R,): the objective at `solution`."""
    gap: Tensor
    """(R,): how far the objective can be above the minimum, if the problem is `certifiable`."""
    point: Point
    anchors: Multipliers
    softness: Multipliers
    level: Tensor
    """The softness, as a share of where it started."""
    history: Tensor
    """(R, 2, memory, p): the last steps and changes of gradient, for L-BFGS."""
    axes: Tensor
    """(R, rank, q): principal axes of the head's features, times their sizes, for L-BFGS."""

    replicated: ClassVar[bool] = True


@dataclass(frozen=True, eq=False)
class Request:
    """One convex problem, which the host may solve in a batch with others."""

    problem: Problem
    tolerance: float
    """The gap at which it counts as solved."""
    accept: Callable[[State], None]
    """Called with the final state."""


def _uses_newton(problem: Problem) -> bool:
    return problem.outputs == 1 and problem.size <= NEWTON_SIZE


def _foresees(problem: Problem) -> bool:
    """Beyond this size, another factorisation costs more than the steps that it saves."""
    small = _uses_newton(problem) and problem.size <= _FORESEEN_SIZE
    return small and problem.region.norm == math.inf


def start(problem: Problem) -> State:
    """The solver's first state, at v = 0."""
    v = problem.ridges.new_zeros(problem.replicates, problem.size)
    anchors, softness = smoothing.blank(problem, v), smoothing.natural_softness(problem)
    # With a loss that has no corners, and many rows for each weight, Newton's model holds far out.
    if _foresees(problem) and problem.loss == "logistic" and problem.y.shape[1] >= 4 * problem.size:
        softness = replace(softness, region=softness.region * _FORESEEN_SOFTNESS)
    point, objective = smoothing.evaluate(problem, v, anchors, softness), problem.objective(v)
    newton = _uses_newton(problem)
    history = v.new_zeros(len(v), 2, 0 if newton else _MEMORY, problem.size)
    axes = v.new_zeros(1, 0, 0) if newton else _axes(problem)
    level = torch.ones_like(objective)
    return State(v, objective, objective, point, anchors, softness, level, history, axes)


def step(problem: Problem, state: State) -> State:
    """Take one descent step in every problem. Those that are ready update their multipliers."""
    newton, old = _uses_newton(problem), state.point
    direction = _newton(problem, state) if newton else _quasi_newton(problem, state)
    promised = -(direction * old.gradient).sum(dim=1)
    point, length = _search(problem, state, direction, promised)
    history = state.history
    if not newton:
        latest = torch.stack([point.v - old.v, point.gradient - old.gradient], dim=1)
        history = torch.cat([history[:, :, 1:], latest[:, :, None]], dim=2)

    candidate = problem.feasible(point.v)
    value = problem.objective(candidate)
    solution = candidate.where((value < state.objective)[:, None], state.solution)
    objective = value.fmin(state.objective)
    lower = smoothing.lower_bound(problem, point, objective)
    if problem.certifiable:
        lower = lower.fmax(state.objective - state.gap)
    gap = (objective - lower.clamp_min(0)).clamp_min(0)

    pace = _NEWTON if newton else _QUASI_NEWTON
    anchors, softness, level = state.anchors, state.softness, state.level
    ready = (promised < pace.patience * point.slack) & (length == 1)
    if ready.any():
        shrink = torch.ones_like(level).masked_fill(ready & (level > pace.floor), pace.shrink)
        level, rows = level * shrink, ready.nonzero()[:, 0]
        softness = Multipliers(*(s * shrink.view(-1, *[1] * (s.ndim - 1)) for s in softness.parts))
        anchors = put(anchors, rows, take(point.multipliers, rows))
        point = smoothing.evaluate(problem, point.v, anchors, softness)
    return State(solution, objective, gap, point, anchors, softness, level, history, state.axes)


def converged(state: State, tolerance: float = TOLERANCE) -> Tensor:
    """(R,): whether the gap is within the tolerance, or too small for rounding to show."""
    return state.gap <= tolerance + 1e-11 * state.objective


def solve(problem: Problem, tolerance: float = TOLERANCE, max_steps: int = 2000) -> State:
    """Solve all the problems. Each stops when it has converged, just as it would alone."""
    whole = state = start(problem)
    rows = torch.arange(problem.replicates, device=state.gap.device)
    for _ in range(max_steps):
        state = step(problem, state)
        remaining = (~converged(state, tolerance)).nonzero()[:, 0]
        if not len(remaining):
            break
        if len(remaining) < len(rows):
            whole, rows = put(whole, rows, state), rows[remaining]
            problem, state = take(problem, remaining), take(state, remaining)
    return put(whole, rows, state)


def _search(
    problem: Problem, state: State, direction: Tensor, promised: Tensor
) -> tuple[Point, Tensor]:
    """The new point, and the step's length: 1, or where the slope has mostly flattened.

    Plain backtracking would stop short of a smoothed corner again and again, and never feel it.
    """
    old, anchors, softness = state.point, state.anchors, state.softness
    point = smoothing.evaluate(problem, old.v + direction, anchors, softness)
    length, rounding = torch.ones_like(promised), 1e-14 * old.value.abs()
    below, above = torch.stack([0 * length, -promised]), torch.stack([length, promised])
    for trial in range(_TRIALS):
        slope = (point.gradient * direction).sum(dim=1)
        gains = old.value - point.value >= 1e-4 * length * promised - rounding
        settled = gains & ((length == 1) | (slope >= -0.3 * promised)) | (promised <= rounding)
        rows = (~settled).nonzero()[:, 0]
        if not len(rows):
            break
        latest = torch.stack([length, slope])
        below, above = latest.where(slope < 0, below), above.where(slope < 0, latest)
        share = (below[1] / (below[1] - above[1])).nan_to_num(0.1).clamp(0.1, 0.9)
        if trial >= _INTERPOLATED_TRIALS:  # interpolation only creeps towards a sharp corner
            share = torch.full_like(share, 0.5)
        length = length.where(settled, below[0].lerp(above[0], share))
        v = (old.v + length[:, None] * direction)[rows]
        if len(rows) == len(length):
            point = smoothing.evaluate(problem, v, anchors, softness)
        else:
            part = smoothing.evaluate(
                take(problem, rows), v, take(anchors, rows), take(softness, rows)
            )
            point = put(point, rows, part)
    return point, length


def _newton(problem: Problem, state: State) -> Tensor:
    hessian = smoothing.hessian(problem, state.point, state.anchors, state.softness)
    gradient, diagonal = state.point.gradient, hessian.diagonal(dim1=1, dim2=2)
    # A weight with no ridge may have no curvature at all. The damping fades with the gradient.
    damping = 1e-2 * gradient.norm(dim=1, keepdim=True) + 1e-14
    diagonal += 1e-13 * diagonal + damping * (problem.ridges == 0)
    plain = direction = _downhill(hessian, gradient)
    if not _foresees(problem):
        return plain
    corners = Corners(problem, state.point, state.anchors, state.softness)
    for _ in range(_FORESIGHT):
        if (changes := corners.met_by(direction)) is None:
            break
        direction = _downhill(hessian + changes[0], gradient + changes[1])
    return direction.where((direction * gradient).sum(dim=1, keepdim=True) < 0, plain)


def _downhill(hessian: Tensor, gradient: Tensor) -> Tensor:
    factor, failed = torch.linalg.cholesky_ex(hessian)
    direction = torch.cholesky_solve(gradient[..., None], factor)[..., 0]
    return -direction.where(failed[:, None] == 0, gradient / hessian.diagonal(dim1=1, dim2=2))


def _axes(problem: Problem) -> Tensor:
    centre = problem.region.centre
    rows = torch.nn.functional.pad(
        centre[:, :: -(-centre.shape[1] // _SURVEYED_ROWS)], (0, 1), value=1.0
    )
    if problem.mixing is not None:
        rows = rows @ problem.mixing.mT
    _, sizes, axes = torch.linalg.svd(rows / rows.shape[1] ** 0.5, full_matrices=False)
    scaled: Tensor = sizes[..., None] * axes
    return scaled


def _precondition(problem: Problem, state: State, gradient: Tensor) -> Tensor:
    """Divide by the features' second moments, plus the stiffness of the penalty and corners."""
    size = problem.outputs * problem.head_size
    head = gradient[:, :size].view(len(gradient), problem.outputs, problem.head_size)
    moments = state.axes.square().sum(dim=2)[:, None]
    floor = 20 * problem.ridges.mean(dim=1)[:, None, None] + moments.mean(
        dim=2, keepdim=True
    ).nan_to_num(1.0)
    floor = floor + 1e-30
    head = (head - (head @ state.axes.mT / (moments + floor)) @ state.axes) / floor
    rest = gradient[:, size:]
    if problem.auxiliary is not None:
        maps, centre = problem.auxiliary[0].flatten(0, 1), problem.region.centre[0, :_SURVEYED_ROWS]
        outputs = (centre @ maps[:, :-1].T + maps[:, -1]).square().mean(dim=0)
        rest = rest / (
            outputs.view(-1, problem.outputs).sum(1) + 20 * problem.ridges[:, size:] + 1e-30
        )
    return torch.cat([head.flatten(1), rest], dim=1)


def _quasi_newton(problem: Problem, state: State) -> Tensor:
    """The two-loop recursion. Pairs that are empty, or show no curvature, count for nothing."""
    moves, changes = state.history.unbind(dim=1)
    products = (moves * changes).sum(dim=2, keepdim=True)
    inverse = (1 / products).where(products > 1e-30, 0.0)
    direction, factors = state.point.gradient, {}
    for k in reversed(range(_MEMORY)):
        factors[k] = inverse[:, k] * (moves[:, k] * direction).sum(dim=1, keepdim=True)
        direction = direction - factors[k] * changes[:, k]
    bend = (changes[:, -1] * _precondition(problem, state, changes[:, -1])).sum(1, keepdim=True)
    scale = (products[:, -1] / bend).where(inverse[:, -1] > 0, 1.0)
    direction = scale * _precondition(problem, state, direction)
    for k in range(_MEMORY):
        back = inverse[:, k] * (changes[:, k] * direction).sum(dim=1, keepdim=True)
        direction = direction + (factors[k] - back) * moves[:, k]
    return -direction
