"""Square Attack (Andriushchenko et al., 2020): random search that never asks for a gradient."""

import math
from bisect import bisect_left
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from robust_transfer import AttackProblem
from robust_transfer.contracts import AttackSetting
from robust_transfer.errors import require
from robust_transfer_plugins.attacks.gradient import Best, best_so_far
from robust_transfer_plugins.attacks.region import Cube, norm_of, region_of
from robust_transfer_plugins.attacks.windows import Windows, first_point, move_mass, to_corner

# The paper halves the window's area after each of these queries, out of 10,000.
_HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)


class Walk:
    """A random search with one point for each row. Only moves that lower the loss are refused."""

    def __init__(
        self, problem: AttackProblem, rows: Tensor, settled: Tensor, start: Tensor | None = None
    ) -> None:
        self.problem, self.rows, self.settled = problem.select(rows), rows, settled[rows]
        self.region = region_of(problem.threat, self.problem.x.contiguous())
        self.windows = Windows.of(self.problem)
        point = first_point(self.problem, self.region, self.windows) if start is None else start
        self.now = Best(self.problem.x)
        self.now.offer(point, self.problem.loss(point))

    def offer(self, *candidates: Tensor) -> None:
        """Several candidates for each row go through the model together."""
        # A window over fixed features moves nothing. On a GPU, asking costs more than it saves.
        candidates = tuple(c for c in candidates if not (c.is_cpu and c.equal(self.now.point)))
        count = len(candidates)
        if count == 0:
            return None
        if count == 1:
            return self.now.offer(candidates[0], self.problem.loss(candidates[0]))
        rows, together = (
            torch.arange(len(self.rows), device=self.rows.device),
            torch.cat(candidates),
        )
        values, which = (
            self.problem.select(rows.repeat(count)).loss(together).view(count, -1).max(0)
        )
        self.now.offer(together[which * len(rows) + rows], values)

    def keep(self, wanted: Tensor, best: Best) -> None:
        """Hand every row's point to `best`, and go on with the wanted ones."""
        best.merge(self.rows, self.now)
        self.problem, self.region = self.problem.select(wanted), self.region.select(wanted)
        self.rows, self.settled = self.rows[wanted], self.settled[wanted]
        self.now = self.now.select(wanted)

    def drop_settled(self, best: Best) -> int:
        """Returns how many rows go on."""
        if (self.now.value > self.settled).any():
            self.keep(self.now.value <= self.settled, best)
        return len(self.rows)


@dataclass(frozen=True)
class Square:
    """Square Attack (Andriushchenko et al., 2020), which needs no gradients.

    It changes one square of the input at random, and keeps the change if the loss rises.
    """

    queries: int = 5000
    """The most forward passes for each row, in each run."""
    restarts: int = 1
    """The total number of runs."""
    first_area: float = 0.8
    """The share of the input that the first squares cover."""
    together: int = 1
    """How many small squares may be tried in one pass when few rows are left. The paper has 1."""

    example: ClassVar[dict[str, int]] = {"queries": 40}

    def __post_init__(self) -> None:
        require(
            min(self.queries, self.restarts, self.together) > 0,
            "queries, restarts and together must be positive.",
        )
        require(0 < self.first_area <= 1, "first_area must be above 0 and at most 1.")

    def supports(self, setting: AttackSetting) -> bool | str:
        return norm_of(setting.threat) in (2, math.inf) or "it searches linf and l2 balls only"

    @torch.no_grad()
    def perturb(self, problem: AttackProblem) -> Tensor:
        best, settled = best_so_far(problem)
        room = min(64, problem.batch_size or len(problem.x))
        for _ in range(self.restarts):
            (rows,) = (best.value <= settled).nonzero(as_tuple=True)
            if not len(rows):
                break
            walk, query = Walk(problem, rows, settled), 0
            while query < self.queries and (left := walk.drop_settled(best)):
                area = self.first_area / 2 ** bisect_left(_HALVINGS, query * 10_000 / self.queries)
                # Late on, few moves are accepted, so little is lost by trying several at once.
                count = min(self.together, self.queries - query, room // left) if area < 0.03 else 1
                walk.offer(*(self._move(walk, area) for _ in range(max(count, 1))))
                query += max(count, 1)
            best.merge(walk.rows, walk.now)
        return best.point

    def _move(self, walk: Walk, area: float) -> Tensor:
        region, windows, point = walk.region, walk.windows, walk.now.point
        if isinstance(region, Cube):
            window = windows.anywhere(windows.size(area))
            return to_corner(point, region, window, walk.problem.generator)
        return region.project(move_mass(walk.problem, point, windows, area))


OFFERS = {"square": Square}
