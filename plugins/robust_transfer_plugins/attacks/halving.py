"""Successive halving over (row, class) pairs: long searches go only to the nearest misses.

A pair's gap is the share of its clean margin that no search has yet removed: 1 at the start, and
0 at an error. No scaling of the outputs changes it.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from robust_transfer import AttackProblem
from robust_transfer.contracts import AttackSetting
from robust_transfer.errors import require
from robust_transfer_plugins.attacks.anneal import Annealed, Schedule, anneal, restart_schedule
from robust_transfer_plugins.attacks.gradient import best_so_far, needs_projection
from robust_transfer_plugins.attacks.region import edge_point, norm_of

# How many pairs each round of restarts may take, as a share of the rows.
_QUOTAS = (0.6, 0.4, 0.25, 0.2, 0.15, 0.15)
# Restarts that land this far apart show a rugged loss, where a gap is a poor guide.
_RUGGED = 0.12


@dataclass(frozen=True)
class Halving:
    """Attack each pair of row and rival class briefly, then restart on those nearest an error."""

    effort: int = 1
    """Multiplies the number of restarts, and how many pairs get them."""
    steps: int = 25
    """The number of gradient steps in a restart."""
    targets: int = 100
    """The most rival classes that are probed for a row, nearest first."""

    def __post_init__(self) -> None:
        require(
            min(self.effort, self.steps, self.targets) > 0,
            "effort, steps and targets must be positive.",
        )

    def supports(self, setting: AttackSetting) -> bool | str:
        return needs_projection(setting)

    def perturb(self, problem: AttackProblem) -> Tensor:
        if not problem.seeks_errors:  # every row counts towards a mean loss, so none can be dropped
            return Annealed(self.steps, restarts=2 * self.effort).perturb(problem)
        race, rows = _Race(problem, self.targets), len(problem.x)
        race.run(torch.arange(len(race.rows), device=problem.x.device), Schedule(2), "input")
        promising = race.nearest(0.6 * self.effort, 2 * rows * self.effort + 8)
        chosen = torch.cat([race.leaders(), promising]).unique()
        spread = race.run(chosen, Schedule(10, wide=norm_of(problem.threat) == 1), "edge")
        scatter = 0.0
        for restart, quota in enumerate(_QUOTAS * self.effort):
            # Runs that agree leave little to find; runs that scatter call for more.
            reach = self.effort * (0.08 + 2 * spread)
            chosen = race.nearest(reach, max(8, round(quota * rows)) * self.effort)
            if not len(chosen) or (restart >= 2 * self.effort and spread < 0.005):
                break
            schedule = restart_schedule(restart, self.steps)
            moved = race.run(chosen, schedule, "edge")
            spread, scatter = max(spread / 2, moved), max(scatter, moved)
        for quota in _QUOTAS * self.effort if scatter > _RUGGED else ():
            chosen = race.nearest(0.08 + 3 * scatter, max(8, round(quota * rows)) * self.effort)
            race.run(chosen, Schedule(2 * self.steps, length=0.5), "edge")
        close = race.leaders()
        close = close[race.gaps[close] < 0.03 * self.effort]
        race.run(close, Schedule(self.steps, length=0.125), "best")
        return race.best.point


class _Race:
    """The state of the search. Pairs are ordered so that every row's nearest rival comes first."""

    def __init__(self, problem: AttackProblem, targets: int) -> None:
        self.problem = problem
        self.best, self.settled = best_so_far(problem)
        with torch.no_grad():
            margins, rivals = problem.margins(problem.x).sort(dim=1)
        self.clean, self.targets = (t[:, :targets].T.flatten() for t in (margins, rivals))
        self.clean = self.clean.abs().clamp_min(torch.finfo(margins.dtype).tiny)
        self.rows = torch.arange(len(self.clean), device=margins.device) % len(margins)
        self.gaps = torch.ones_like(self.clean)

    def undecided(self, pairs: Tensor) -> Tensor:
        return pairs[(self.best.value <= self.settled)[self.rows[pairs]]]

    def nearest(self, reach: float, count: int) -> Tensor:
        """At most `count` undecided pairs whose gaps are within reach, nearest first."""
        pairs = self.undecided(self.gaps.argsort(stable=True))[:count]
        return pairs[self.gaps[pairs] <= reach]

    def leaders(self) -> Tensor:
        """Each row's nearest pair."""
        rows = len(self.problem.x)
        return self.gaps.view(-1, rows).argmin(dim=0) * rows + self.rows[:rows]

    def run(self, pairs: Tensor, schedule: Schedule, start: str) -> float:
        """Attack each pair once. Returns the 90th percentile of how far the pairs' gaps changed."""
        size, moves = self.problem.batch_size or len(self.problem.x), []
        while len(pairs := self.undecided(pairs)):
            chunk, pairs = pairs[:size], pairs[size:]
            rows = self.rows[chunk]
            part = self.problem.select(rows)
            point = part.x if start == "input" else self.best.point[rows]
            if start == "edge":
                point = edge_point(part)
            found, peak = anneal(part, point, self.targets[chunk], schedule)
            self.best.merge(rows, found)
            gaps = (-peak / self.clean[chunk]).to(self.gaps).nan_to_num(1.0).clamp(-1, 1)
            moves.append((gaps - self.gaps[chunk]).abs())
            self.gaps[chunk] = self.gaps[chunk].minimum(gaps)
        return float(torch.cat(moves).quantile(0.9)) if moves else 0.0


OFFERS = {"halving": Halving}
