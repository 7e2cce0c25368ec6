"""The certifiers' own search for points that no valid bound could settle."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from robust_transfer.contracts import CertifyProblem, Enclosed, Projectable
from robust_transfer.nn.box import flat
from robust_transfer.nn.cost import Footprint
from robust_transfer.randomness import stream
from robust_transfer_plugins.certifiers.branching.dual import Meter

SCREEN = (1.0, 0.5, 0.5, 0.25, 0.25, 0.25, 0.125, 0.125, 0.06, 0.03)
STEP_WORK = 1e7  # multiply-adds that take as long as calling the operations of one step
TOLERANCE = 0.01  # of the largest change found, within which a tightest bound is good enough
MOMENTUM, BATCH_WORK, STEPS, FIRST, LAST = 0.5, 2, 20, 0.5, 0.03


def descend(
    problem: CertifyProblem, start: Tensor, lengths: Sequence[float], momentum: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Lower each row's least `specification @ outputs − enough`, by steps of these lengths.

    Returns the least value that each row took, and where. It stops once all are at most zero.
    """
    x, threat = problem.x, problem.threat
    goal = problem.enough.where(problem.enough < torch.inf, -torch.inf)
    least, best = torch.full_like(goal[:, 0], torch.inf), x.clone()
    point, slope = start, torch.zeros_like(x)
    for length in (*lengths, None):
        with torch.enable_grad():
            point = _inside(problem, point).detach().requires_grad_()
            outputs = flat(problem.model(point.clone()))
            room = ((problem.specification @ outputs[..., None])[..., 0] - goal).amin(dim=1)
            lower = ~(room >= least)
            least[lower], best[lower] = room.detach()[lower], point.detach()[lower]
            if length is None or not (least > 0).any():
                break
            (new,) = torch.autograd.grad(-room.sum(), point, materialize_grads=True)
        point, slope = point.detach(), new.nan_to_num(0.0).add_(slope, alpha=momentum)
        if isinstance(threat, Projectable):
            point = point + length * threat.ascent(point, slope)
        elif isinstance(threat, Enclosed):
            low, high = threat.enclosure(x)
            point = point + length * (high - low) * slope.sign()
    return least, best


def _lengths(steps: int, first: float, last: float) -> list[float]:
    return [first * (last / first) ** (step / (steps - 1)) for step in range(steps)]


class Attacker:
    """Searches a copy of the model in single precision, and judges in double what it finds."""

    def __init__(self, model: nn.Module, size: Footprint) -> None:
        self.quick, self.size = copy.deepcopy(model).float(), size

    def search(
        self, problem: CertifyProblem, start: Tensor, lengths: Sequence[float]
    ) -> tuple[Tensor, Tensor]:
        """Each row's best point, and the values (rows, J) of its specification there."""
        tensors = {
            name: getattr(problem, name).float() for name in ("x", "specification", "enough")
        }
        points = descend(
            replace(problem, model=self.quick, **tensors), start.float(), lengths, MOMENTUM
        )[1]
        points = _inside(problem, points.double())
        return points, _values(problem, points)

    def screen(self, problem: CertifyProblem) -> tuple[Tensor, Tensor]:
        """Which rows a short search refutes, and each row's best point."""
        points, values = self.search(problem, problem.x, SCREEN)
        return _refutes(values, problem.enough), points

    def hunt(self, problem: CertifyProblem, point: Tensor, meter: Meter) -> "Hunt":
        return Hunt(self, problem, point, meter)


class Hunt:
    """The search on one row. Each of its runs goes for one line of the specification."""

    def __init__(
        self, attacker: Attacker, problem: CertifyProblem, point: Tensor, meter: Meter
    ) -> None:
        self.attacker, self.problem, self.meter = attacker, problem, meter
        self.clean = _values(problem, problem.x)[0]
        self.point, self.least = point, _values(problem, point[None])[0]
        self.spent = 0.0
        self.batch = max(4, min(64, int(BATCH_WORK * STEP_WORK / attacker.size.work)))
        self.generator = stream(0, "branch_and_bound", device=point.device)

    @property
    def refuted(self) -> bool:
        return bool(_refutes(self.least, self.problem.enough[0]))

    def goal(self) -> Tensor:
        """The bounds to reach. A tightest one has only to come near the least value found."""
        enough = self.problem.enough[0]
        return enough.where(enough < torch.inf, self.least - TOLERANCE * (self.clean - self.least))

    def from_random(self, work: float) -> None:
        x, lines = self.problem.x, len(self.least)
        rows = x.expand(self.batch, *x.shape[1:])
        order = (self.least - self.goal()).argsort(stable=True)
        turn, end = torch.arange(self.batch, device=x.device), self.spent + work
        while self.spent < end and not self.refuted:
            self._run(
                self.problem.threat.sample(rows, self.generator),
                order[turn % lines],
                _lengths(STEPS, 1.0, LAST),
            )
            turn += self.batch

    def from_points(self, starts: Tensor, lines: Tensor) -> None:
        self._run(starts, lines, _lengths(STEPS, FIRST, LAST))

    def _run(self, starts: Tensor, lines: Tensor, lengths: Sequence[float]) -> None:
        problem = self.problem.select(torch.zeros_like(lines))
        rows = torch.arange(len(lines), device=lines.device)
        beyond = (2 * self.goal() - self.clean)[lines, None]  # so that no run stops at the edge
        aim = replace(
            problem, specification=problem.specification[rows, lines, None], enough=beyond
        )
        points, _ = self.attacker.search(aim, starts, lengths)
        values = _values(problem, points)
        work = (len(lengths) + 2) * (len(lines) * self.attacker.size.work + STEP_WORK)
        self.spent, self.meter.left = self.spent + work, self.meter.left - work
        goal = self.goal()
        room = (values - goal).amin(dim=1).nan_to_num(torch.inf)
        if room.min() < (self.least - goal).min():
            self.point = points[room.argmin()]
        self.least = self.least.fmin(values.amin(dim=0))


def _values(problem: CertifyProblem, points: Tensor) -> Tensor:
    return (problem.specification @ flat(problem.model(points.clone()))[..., None])[..., 0]


def _refutes(values: Tensor, enough: Tensor) -> Tensor:
    return ((values <= enough) & enough.isfinite()).any(dim=-1)


def _inside(problem: CertifyProblem, points: Tensor) -> Tensor:
    """The nearest allowed points, or else the nearest in the box that the bounds cover."""
    if isinstance(problem.threat, Projectable):
        return problem.threat.project(problem.x, points)
    assert isinstance(problem.threat, Enclosed)
    return points.clamp(*problem.threat.enclosure(problem.x))
