"""The cascade's last stage: search without gradients, for as long as that beats using them.

Where gradients are sound, blind changes to the point that they found only lower the loss. So a
short trial on a few rows tells whether they are masked, and costs little when they are not.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from typing import cast

import torch
from torch import Tensor

from robust_transfer import AttackProblem
from robust_transfer.contracts import AttackSetting, WholeBall
from robust_transfer.errors import require
from robust_transfer_plugins.attacks.gradient import Best, best_so_far, needs_projection
from robust_transfer_plugins.attacks.region import Cube, by_row, norm_of, total
from robust_transfer_plugins.attacks.square import Square, Walk
from robust_transfer_plugins.attacks.windows import Window, as_images, nudge, to_corner

_TRIAL_ROWS = 12
_WORTHWHILE = 0.01  # a gain, as a share of the clean margin
# Each sweep changes every tile of the input once. These are the tiles' shares of its area.
_AREAS = (1 / 16, 1 / 64, 1 / 256, 1 / 64, 1 / 256, 1 / 256)
# Longer runs of Square: its queries, the largest gap that it takes on, and its share of the rows.
_RERUNS = ((800, 0.75, 1 / 2), (2500, 0.4, 1 / 6))


@dataclass(frozen=True)
class Unmask:
    """Search without gradients on a few rows, and on all rows if the gradients prove masked."""

    effort: int = 1
    """Multiplies the number of sweeps and queries, and lets the search take on rows that are
    further from an error."""

    def __post_init__(self) -> None:
        require(self.effort > 0, "effort must be positive.")

    def supports(self, setting: AttackSetting) -> bool | str:
        return needs_projection(setting)

    @torch.no_grad()
    def perturb(self, problem: AttackProblem) -> Tensor:
        hunt = _Hunt(problem)
        tried, gains = hunt.trial()
        if not len(tried):
            return hunt.best.point
        headway = float(gains.quantile(0.75))
        if headway <= _WORTHWHILE:
            hunt.sweep(tried[gains > 3 * _WORTHWHILE], self.effort)
            hunt.square(hunt.on_plateaus(), 1000 * self.effort)
            return hunt.best.point
        # Sweeps find a local maximum. Square starts afresh, and may find a higher one.
        reach, rows = 4 * self.effort * headway, hunt.nearest(math.inf)
        count = max(_TRIAL_ROWS, len(hunt.nearest(reach)))
        wins = hunt.square(rows[:count], 250 * self.effort)
        if wins >= 0.25:  # then what gradients found says little about how near a row is
            hunt.square(rows[count:], 250 * self.effort)
        hunt.sweep(hunt.nearest(reach), self.effort)
        for queries, gap, share in _RERUNS if wins >= 0.1 and problem.seeks_errors else ():
            count = max(4, round(share * len(hunt.nearest(math.inf)))) * self.effort
            rows = hunt.nearest(gap * self.effort if wins >= 0.25 else reach)[:count]
            hunt.square(rows, queries * self.effort)
        if wins < 0.25:
            hunt.square(hunt.on_plateaus(), 1000 * self.effort)
        return hunt.best.point


class _Hunt:
    """The state of the search without gradients.

    A gain is measured as a share of the row's clean margin. In a search for a high loss, it is a
    share of the mean rise in the loss so far.
    """

    def __init__(self, problem: AttackProblem) -> None:
        self.problem = problem
        self.best, self.settled = best_so_far(problem)
        self.clean = problem.loss(problem.x)
        scale = self.clean.abs() if problem.seeks_errors else (self.best.value - self.clean).mean()
        self.scale = scale.expand_as(self.clean).clamp_min(torch.finfo(scale.dtype).tiny)

    def gaps(self, values: Tensor, rows: Tensor) -> Tensor:
        """How much is still to gain before an error. Any gain counts in a search for a loss."""
        return -values / self.scale[rows] if self.problem.seeks_errors else torch.zeros_like(values)

    def gains(self, rows: Tensor, before: Tensor, after: Tensor) -> Tensor:
        return ((after - before) / self.scale[rows]).float().nan_to_num(0.0).clamp(max=10)

    def nearest(self, reach: float) -> Tensor:
        """The undecided rows whose gaps are within reach, nearest first."""
        (rows,) = (self.best.value <= self.settled).nonzero(as_tuple=True)
        gaps, order = self.gaps(self.best.value[rows], rows).sort(stable=True)
        return rows[order[gaps <= reach]]

    def on_plateaus(self) -> Tensor:
        """Undecided rows whose best point lies where the model is flat, as dead ReLUs make it.

        Their gaps say nothing of how near an error is, and a short trial cannot find the way out.
        """
        rows = self.nearest(math.inf if self.problem.seeks_errors else -math.inf)
        if not len(rows):
            return rows
        part, point = self.problem.select(rows), self.best.point[rows]
        other = part.threat.sample(part.x, part.generator)
        flat = part.loss(point.lerp(other, 0.01)) == part.loss(point)
        return rows[flat & (other != point).flatten(1).any(dim=1)]

    def trial(self) -> tuple[Tensor, Tensor]:
        """A few dozen moves on the rows where gradients did most and least, and their gains."""
        problem, rows = self.problem, self.nearest(math.inf)
        if problem.incumbent is not None:  # in a union, this member's own finds are the test
            rows = rows[problem.threat.contains(problem.x, problem.incumbent)[rows]]
        rows = rows[self.gains(rows, self.clean[rows], self.best.value[rows]).argsort(stable=True)]
        rows = torch.cat([rows[:_TRIAL_ROWS], rows[-_TRIAL_ROWS:]]).unique()
        before = self.best.value[rows]
        if len(rows):
            moves = 32 if problem.seeks_errors else 16  # a loss is sought in every batch of rows
            walk = Walk(self.problem, rows, self.settled, self.best.point[rows])
            _sweep(walk, islice(walk.windows.tiles(_AREAS[0]), moves))
            _wander(walk, islice(walk.windows.tiles(_AREAS[-1]), moves))
            self.best.merge(rows, walk.now)
        return rows, self.gains(rows, before, self.best.value[rows])

    def sweep(self, rows: Tensor, effort: int) -> None:
        """Sweep again and again, dropping the rows that a few more such gains would not break."""
        if not len(rows):
            return
        walk, recent = Walk(self.problem, rows, self.settled, self.best.point[rows]), 0.0
        for number, area in enumerate(_AREAS[: None if self.problem.seeks_errors else 3] * effort):
            if not walk.drop_settled(self.best):
                break
            before = walk.now.value
            _sweep(walk, walk.windows.tiles(area))
            gains = self.gains(walk.rows, before, walk.now.value)
            recent = max(recent / 2, float(gains.quantile(0.75)))
            if number:
                reach = (3 if number == 1 else 2) * effort * gains.clamp_min(recent)
                walk.keep(self.gaps(walk.now.value, walk.rows) <= reach, self.best)
        self.best.merge(walk.rows, walk.now)

    def square(self, rows: Tensor, queries: int) -> float:
        """Run Square. Returns the share of the rows on which it beat everything before it."""
        if not len(rows) or norm_of(self.problem.threat) not in (2, math.inf):
            return 0.0
        part, found = self.problem.select(rows), Best(self.problem.x[rows])
        queries = min(queries, 12 * part.x[0].numel())  # a few features are soon exhausted
        point = Square(queries, first_area=0.4, together=8).perturb(part)
        found.offer(point, part.loss(point))
        gains = self.gains(rows, self.best.value[rows], found.value)
        self.best.merge(rows, found)
        return float((gains > _WORTHWHILE).float().mean())


def _sweep(walk: Walk, tiles: Iterable[Window]) -> None:
    if norm_of(walk.problem.threat) in (1, 2):
        slope = _measured_slope(walk, tiles)
        start = walk.now.point
        for share in (8, 2, 1, 0.5, 0.25):
            walk.offer(walk.region.advance(start, slope, share))
    else:
        _wander(walk, tiles)


def _wander(walk: Walk, tiles: Iterable[Window]) -> None:
    problem, region = walk.problem, walk.region
    for tile in tiles:
        if isinstance(region, Cube):
            walk.offer(to_corner(walk.now.point, region, tile, problem.generator))
        else:
            share = 2 ** -walk.windows.random.uniform(0, 3)
            walk.offer(nudge(problem, region, walk.now.point, tile, share))


def _measured_slope(walk: Walk, tiles: Iterable[Window]) -> Tensor:
    """Finite differences, a tile at a time, over distances long enough to step across a mask.

    An l2 or l1 budget must be shared out by steepness, which trial and error learns slowly.
    """
    problem, point = walk.problem, walk.now.point.contiguous()
    threat = cast(WholeBall, problem.threat)
    lower, upper = (as_images(end.contiguous()) for end in threat.enclosure(point))
    slope, images = torch.zeros_like(point), as_images(point)
    for tile in tiles:
        up, down = upper[tile] - images[tile], lower[tile] - images[tile]
        change = up.where(total(up + down) >= 0, down)  # towards the side with more room
        radii = as_images(threat.ball(point).radii.expand_as(point[:1]).contiguous())[tile]
        limit = radii * (0.7 if threat.norm == 2 else 0.3) / radii.numel() ** (1 / threat.norm)
        change = change.clamp(-limit, limit)
        probe = point.clone()
        as_images(probe)[tile] += change
        rise = by_row(problem.loss(probe) - walk.now.value, change)
        as_images(slope)[tile] = change * rise / total(change.square())
    return slope.nan_to_num(0.0, 0.0, 0.0)


OFFERS = {"unmask": Unmask}
