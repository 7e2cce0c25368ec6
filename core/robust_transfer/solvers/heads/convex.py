"""The `convex` solver for a head: stating its training as a `Problem`, where that is possible.

It is convex when every part is affine in the input. With the certified objective it is also convex
for any parts, since their last nonlinear layers are then replaced by boxes that h cannot change.
"""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from robust_transfer import solvers
from robust_transfer.contracts import Enclosed, Fit, Setup, SolverStage, Task, Training
from robust_transfer.nn import Box, chain, enclose, is_affine, unknown_layers
from robust_transfer.nn.affine import affine_matrix
from robust_transfer.solvers.affine import ball_of
from robust_transfer.solvers.declarations import confirmed_formula, confirmed_l1_ratio
from robust_transfer.solvers.folds import fold_weights, held_out_mean
from robust_transfer.solvers.heads.objective import plain_loss, row_weights
from robust_transfer.solvers.heads.predictor import Penalty, Predictor, Solution
from robust_transfer.solvers.regions import CutBalls
from robust_transfer.solvers.steps import TOLERANCE

MAX_STEPS = 3000
MOST_VALUES = 2**24
"""Beyond this many values in one tensor, training in batches takes over."""
TIE_BREAK = 1e-5
"""A tie counts as an error, so a constant head of equal classes must still prefer one."""
_FOLD_STEPS = 200


@dataclass(frozen=True, eq=False)
class ConvexSolver:
    predictor: Predictor
    task: Task
    setup: Setup
    base: solvers.Problem
    """With no penalty, and with β among the unknowns."""
    l1_ratio: float
    tolerance: float = TOLERANCE
    fold_tolerance: float = 1e-4

    name: ClassVar[str] = "convex"

    def problem(self, penalties: Sequence[Penalty]) -> solvers.Problem:
        """One replicate for each penalty. Either all of them learn β, or none does."""
        base, head = self.base, self.setup.head
        counted = torch.ones(base.outputs, base.head_size, dtype=torch.float64)
        counted[:, -1:] = float(not head.free_bias)
        counted = counted.view(1, -1)
        lam = counted.new_tensor([[p.lam] for p in penalties])
        share = self.l1_ratio
        ridge, learned = (1 - share) * lam * counted, 0
        if base.auxiliary is not None and penalties[0].nu is None:
            beta = lam.new_tensor([p.beta for p in penalties])
            base = replace(base, offset=beta.view(*beta.shape, 1, 1).mul(base.auxiliary).sum(1))
            base = replace(base, auxiliary=None)
        elif base.auxiliary is not None:
            learned = base.auxiliary.shape[1]
            nu = lam.new_tensor([[p.nu] * learned for p in penalties])
            ridge, counted = torch.cat([ridge, nu / 2], dim=1), pad(counted, (0, learned))
        return replace(
            base,
            ridge=ridge,
            lasso=share * lam * counted if share else None,
            limit=counted / head.norm_limit if head.norm_limit and base.head_size else None,
        )

    def auxiliary_loss(self, beta: Sequence[float]) -> float:
        """The robust loss at h = 0."""
        problem = self.problem([Penalty(0.0, tuple(beta))])
        return float(problem.objective(problem.ridges.new_zeros(1, problem.size)))

    def fit(self, name: str, penalty: Penalty, fit: Fit) -> Solution:
        problem = self.problem([penalty])
        state = solvers.start(problem)

        def parts() -> tuple[Tensor, tuple[float, ...]]:
            size, v = problem.outputs * problem.head_size, state.solution[0]
            beta = penalty.beta if penalty.nu is None else tuple(v[size:].tolist())
            head = v[:size].view(problem.outputs, problem.head_size)
            if self.task.classes and not any(beta) and size and v.abs().max() < TIE_BREAK / 100:
                head = torch.zeros_like(head)
                head[-1, -1] = TIE_BREAK
            return head, beta

        model = self.predictor.model(*parts())

        def accept(found: solvers.State) -> None:
            nonlocal state
            state = found
            latest = self.predictor.model(*parts()).parameters()
            with torch.no_grad():
                for own, new in zip(model.parameters(), latest, strict=True):
                    if own is not new:
                        own.copy_(new)

        def advance() -> tuple[float, bool]:
            accept(solvers.step(problem, state))
            return float(state.objective), bool(solvers.converged(state, self.tolerance))

        request = solvers.Request(problem, self.tolerance, accept)
        fit(SolverStage(name, model, [self.task], advance, MAX_STEPS, request))
        if not solvers.converged(state, 100 * self.tolerance):
            fit.warn(
                f"The solver stopped up to {float(state.gap):.2g} above the optimum of the stage "
                f"{name!r}. A larger lam, or features of a similar scale, would help it."
            )
        gap = float(state.gap) if problem.certifiable else None
        return Solution(model, *parts(), float(state.objective), gap)

    def held_out_losses(self, penalties: Sequence[Penalty], folds: Tensor, fit: Fit) -> list[float]:
        """All folds are solved at once. A row's copies, if it has any, are held out with it."""
        folds = folds.repeat(self.base.y.shape[1] // len(folds))
        weights = fold_weights(folds, self.base.weights)
        group = max(1, MOST_VALUES // (len(weights) * _footprint(self.base)))
        losses: list[float] = []
        for first in range(0, len(penalties), group):
            chosen = penalties[first : first + group]
            problem = self.problem([penalty for penalty in chosen for _ in weights])
            problem = replace(problem, row_weights=weights.repeat(len(chosen), 1))
            solution = solvers.solve(problem, self.fold_tolerance, _FOLD_STEPS).solution
            rows = problem.robust_losses(solution).view(-1, *weights.shape)
            losses += held_out_mean(rows, folds, self.base.weights).tolist()
        return losses


def _footprint(problem: solvers.Problem) -> int:
    """About how many values the largest tensor of one replicate holds."""
    _, rows, features = problem.region.centre.shape
    pairs = problem.outputs**2
    per_row = features * (problem.outputs if isinstance(problem.region, CutBalls) else 1)
    return max(rows * per_row, rows * pairs, pairs * features, min(features, 800) ** 2)


def as_convex(
    predictor: Predictor, task: Task, training: Training, setup: Setup
) -> ConvexSolver | None:
    """The convex solver for this predictor, or None if the problem is not one that it can solve."""
    formula = confirmed_formula(setup.loss, task.kind, task.outputs)
    plain = plain_loss(training, setup) and not (
        training.clean_weight or task.augment or task.is_random
    )
    if not (formula and plain and predictor.top is None):
        return None
    trunk = [] if predictor.trunk is None else chain(predictor.trunk)
    own = [] if predictor.features is None else [predictor.features]
    branches = [_divided([*trunk, *chain(part)]) for part in (*own, *predictor.auxiliary)]
    found = _region([start for start, _ in branches], task, training, setup)
    if found is None:
        return None
    region, places = found
    width = region.centre.shape[2]
    tails = [tail for _, tail in branches]
    mixing: Tensor | None = torch.zeros(0, width + 1, dtype=torch.float64)
    if own:
        (offset, shape), tail = places[0], tails[0]
        if all(type(layer) is nn.Flatten for layer in tail) and math.prod(shape) == width:
            mixing = None if predictor.mixing is None else pad(predictor.mixing, (0, 1))
        elif math.prod(shape) * width > MOST_VALUES:
            return None
        else:
            mixing = _matrix(tail, offset, shape, width)
            mixing = mixing if predictor.mixing is None else predictor.mixing @ mixing
        if mixing is not None:
            mixing = pad(mixing, (0, 0, 0, 1))
            mixing[-1, -1] = 1  # the constant feature
    pairs = list(zip(tails, places, strict=True))[len(own) :]
    maps = [_matrix(tail, *place, width) for tail, place in pairs]
    base = solvers.Problem(
        region,
        (task.y.double() if task.classes is None else task.y)[None],
        task.kind,
        formula.name,
        ridge=0.0,
        outputs=task.outputs,
        row_weights=row_weights(task, training)[None],
        mixing=None if mixing is None else mixing[None],
        auxiliary=torch.stack(maps)[None] if maps else None,
        threshold=formula.threshold,
    )
    l1_ratio = confirmed_l1_ratio(setup.regularizer, base.outputs * base.head_size)
    if l1_ratio is None or _footprint(base) > MOST_VALUES:
        return None
    return ConvexSolver(predictor, task, setup, base, l1_ratio)


def _divided(layers: list[nn.Module]) -> tuple[tuple[nn.Module, ...], list[nn.Module]]:
    """The layers up to the last nonlinear one, and the affine rest."""
    end = max((index + 1 for index, layer in enumerate(layers) if not is_affine(layer)), default=0)
    return tuple(layers[:end]), layers[end:]


def _matrix(tail: list[nn.Module], offset: int, shape: tuple[int, ...], width: int) -> Tensor:
    """A branch's affine end, as a map from the values of all branches side by side."""
    matrix = affine_matrix(tail, shape)
    slopes = pad(matrix[:, :-1], (offset, width - offset - math.prod(shape)))
    return torch.cat([slopes, matrix[:, -1:]], dim=1)


@torch.no_grad()
def _region(
    starts: list[tuple[nn.Module, ...]], task: Task, training: Training, setup: Setup
) -> tuple[solvers.Region, list[tuple[int, tuple[int, ...]]]] | None:
    """Where the branches' nonlinear starts can send each row, and each one's offset and shape."""
    threat, loss = setup.threat, plain_loss(training, setup)
    attacked = loss != "clean"
    if attacked and not any(starts):
        if task.x.numel() > MOST_VALUES:
            return None
        region = solvers.Region.around(task.inputs().double()[None], threat)
        return None if region is None else (region, [(0, task.shape)] * len(starts))
    if attacked:
        # A box around an l1 or l2 ball would be far too large for an affine branch.
        ball = ball_of(threat, task.inputs(slice(1)))
        boxes_fit = all(starts) or (ball is not None and ball.norm == math.inf)
        known = not any(unknown_layers(nn.Sequential(*start)) for start in starts)
        able = isinstance(threat, Enclosed) and boxes_fit and known
        if loss != "certified" or not able:
            return None
    places: dict[tuple[nn.Module, ...], tuple[int, tuple[int, ...]]] = {}
    centres, radii, width = [], [], 0
    for start in dict.fromkeys(starts):
        part = copy.deepcopy(nn.Sequential(*start)).eval()
        shape = tuple(part(task.inputs(slice(1)).clone()).shape[1:])
        places[start], width = (width, shape), width + math.prod(shape)
        if len(task) * width > MOST_VALUES:
            return None
        batches = (x for _, x in task.batches(None if task.lazy else 256))
        if attacked:
            boxes = [enclose(part, Box.around(x, threat)) for x in batches]
            centres.append(torch.cat([box.centre.flatten(1) for box in boxes]))
            radii.append(torch.cat([box.radius.flatten(1) for box in boxes]))
        else:
            centres.append(torch.cat([part(x).flatten(1) for x in batches]))
    radius = torch.cat(radii, dim=1).double()[None] if radii else 0.0
    region = solvers.Region.boxes(torch.cat(centres, dim=1).double()[None], radius)
    return region, [places[start] for start in starts]
