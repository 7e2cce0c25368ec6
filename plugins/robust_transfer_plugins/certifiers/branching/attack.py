"""The certifiers' own search for points that no valid bound could settle."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from robust_transfer.contracts import CertifyProblem, Enclosed, Projectable
from robust_transfer.nn.box import flat
from robust_transfer.randomness import stream

# The lengths of steps, as shares of the threat's radius.
SCREEN = (1.0, 0.5, 0.5, 0.25, 0.25, 0.25, 0.125, 0.125, 0.06, 0.03)
ASIDE = (1.0, 1.0)
RUN = tuple(0.5 * 0.83**step for step in range(16))
STEP_WORK = 8e6  # multiply-adds that take as long as calling the operations of one step
TOLERANCE = 0.01  # of the largest change found, within which a tightest bound is good enough


def descend(
    problem: CertifyProblem, start: Tensor, lengths: Sequence[float]
) -> tuple[Tensor, Tensor]:
    """Lower each row's least `specification @ outputs − enough`, by steps of these lengths.

    Returns the least value that each row took, and where. It stops once all are at most zero.
    """
    x, threat = problem.x, problem.threat
    goal = problem.enough.where(problem.enough < torch.inf, -torch.inf)
    least, best, point = torch.full_like(goal[:, 0], torch.inf), x.clone(), start
    for length in (*lengths, None):
        with torch.enable_grad():
            point = _inside(problem, point).detach().requires_grad_()
            room = (_values(problem, point) - goal).amin(dim=1).nan_to_num(-torch.inf)
            lower = room < least
            least[lower], best[lower] = room.detach()[lower], point.detach()[lower]
            if length is None or not (least > 0).any():
                break
            (slope,) = torch.autograd.grad(-room.sum(), point, materialize_grads=True)
        point, slope = point.detach(), slope.nan_to_num(0.0)
        if isinstance(threat, Projectable):
            point = point + length * threat.ascent(point, slope)
        elif isinstance(threat, Enclosed):
            low, high = threat.enclosure(x)
            point = point + length * (high - low) * slope.sign()
    return least, best


class Attacker:
    """Searches a copy of the model in single precision, which is quicker."""

    def __init__(self, model: nn.Module) -> None:
        self.model = copy.deepcopy(model).float()

    def search(self, problem: CertifyProblem, start: Tensor, lengths: Sequence[float]) -> Tensor:
        """Each row's best point."""
        single = (problem.x.float(), problem.threat, problem.specification.float())
        quick = CertifyProblem(self.model, *single, problem.enough.float())
        return _inside(problem, descend(quick, start.float(), lengths)[1].double())

    def screen(self, problem: CertifyProblem) -> tuple[Tensor, Tensor]:
        """Which rows a short search refutes, and each row's best point."""
        points = self.search(problem, problem.x, SCREEN)
        return _refutes(_values(problem, points), problem.enough), points


class Hunt:
    """The search on one row, in batches of runs. A run goes for one line of the specification."""

    def __init__(
        self, attacker: Attacker, problem: CertifyProblem, point: Tensor, work: int, budget: float
    ) -> None:
        """`work` is that of one pass through the model. `budget` sets the size of a batch."""
        self.attacker, self.problem, self.point = attacker, problem, point
        self.clean, self.least = _values(problem, torch.cat([problem.x, point[None]]))
        self.batch = int(max(8, min(32, budget / (4 * len(RUN) * work))))
        self.batch_work = (len(RUN) + 4) * (2 * self.batch * work + STEP_WORK)
        self.generator = stream(0, "branch_and_bound", device=point.device)
        self.turn = torch.arange(self.batch, device=point.device)

    @property
    def refuted(self) -> bool:
        return bool(_refutes(self.least, self.problem.enough[0]))

    def goal(self) -> Tensor:
        """The bounds to reach. A tightest one has only to come near the least value found."""
        enough = self.problem.enough[0]
        return enough.where(enough < torch.inf, self.least - TOLERANCE * (self.clean - self.least))

    def run(self, starts: Tensor, lines: Tensor) -> None:
        """Attack these lines from these points, and fill the batch with random starts."""
        goal, count = self.goal(), self.batch - len(starts)
        others = (self.least - goal).argsort(stable=True)[self.turn[:count] % len(goal)]
        starts, lines = torch.cat([starts, self._scattered(count)]), torch.cat([lines, others])
        self.turn += count
        every = self.problem.select(torch.zeros_like(lines))
        beyond = (2 * goal - self.clean)[lines, None]  # so that no run stops at the very edge
        aim = replace(every, specification=every.specification[0, lines, None], enough=beyond)
        points = self.attacker.search(aim, starts, RUN)
        values = _values(every, points)
        room = (values - goal).amin(dim=1).nan_to_num(torch.inf)
        if room.min() < (self.least - goal).min():
            self.point = points[room.argmin()]
        self.least = self.least.fmin(values.amin(dim=0))

    def _scattered(self, count: int) -> Tensor:
        """Points that push the outputs in random directions (Tashiro et al., 2020).

        With many inputs, plain random points have much the same outputs and local minimum.
        """
        rows = self.problem.select(torch.zeros_like(self.turn[:count]))
        noise = torch.empty_like(rows.specification[:, :1]).normal_(generator=self.generator)
        starts = rows.threat.sample(rows.x, self.generator)
        values = _values(replace(rows, specification=noise), starts)
        never = values - 1e3 * (1 + values.abs())  # out of reach, yet near enough for float32
        return self.attacker.search(replace(rows, specification=noise, enough=never), starts, ASIDE)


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
