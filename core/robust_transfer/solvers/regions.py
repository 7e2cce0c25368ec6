"""Where each row's features may lie, and the worst case of a linear function there.

A point of a region is centre + radii · z. The worst case of slopes u is smoothed as the largest
u · radii · z − softness ‖z − anchor‖² / 2, which a projection finds. Slopes come as a table
(R, P, d), and `index` (R, n, J) says which of them each row faces.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from robust_transfer.contracts import Ball, Enclosed, Projectable, Supported, Threat
from robust_transfer.solvers.affine import ball_of
from robust_transfer.solvers.losses import onto_simplex


@dataclass(frozen=True, eq=False)
class Region:
    """The set in which an attacker may move each row's features: a box or a norm ball.

    Build one with `around`, `boxes` or `balls`. The methods from `blank` on are for the solver,
    which writes a point of the set as centre + radii · z.
    """

    centre: Tensor
    """(R, n, d): the centre of each of n rows' sets, in each of R problems."""
    radii: Tensor
    """(R, 1, d): the radius along each feature."""
    share: Tensor
    """(R, n or 1, d): a box's radii in each row, as multiples of `radii`."""
    norm: float
    """1 or 2 for a ball, and infinity for a box."""

    replicated: ClassVar[bool] = True

    @staticmethod
    def boxes(centre: Tensor, radius: Tensor | float) -> "Region":
        """The boxes centre ± radius. The radius broadcasts against the centres (R, n, d)."""
        radius = torch.as_tensor(radius, dtype=centre.dtype, device=centre.device)
        radius = radius * centre.new_ones(1, 1, centre.shape[2])
        radii = radius.mean(dim=1, keepdim=True)
        return Region(centre, radii, (radius / radii).nan_to_num(0.0), math.inf)

    @staticmethod
    def balls(centre: Tensor, radii: Tensor | float, norm: float) -> "Region":
        """‖(x − centre) / radii‖ ≤ 1, for the norm 1, 2 or infinity, with radii (R, 1, d)."""
        region = Region.boxes(centre, radii)
        return Region(centre, region.radii, torch.ones_like(region.radii), norm)

    @staticmethod
    def around(x: Tensor, threat: Threat) -> "Region | None":
        """The threat's sets for inputs (R, n, ...). None unless they are norm balls in a box."""
        able = all(isinstance(threat, ability) for ability in (Enclosed, Projectable, Supported))
        own: Any = threat
        rows = x.flatten(0, 1)
        ball = ball_of(threat, rows) if able else None
        if ball is None or ball.norm not in (1, 2, math.inf):
            return None
        centre, radii = x.flatten(2), ball.radii.view(1, 1, -1)
        lower, upper = (end.reshape(centre.shape) for end in own.enclosure(rows))
        if torch.equal(lower, centre - radii) and torch.equal(upper, centre + radii):
            region = Region.balls(centre, radii, ball.norm)
        elif ball.norm == math.inf:
            region = Region.boxes((upper + lower) / 2, (upper - lower) / 2)
        else:
            room = [((end - centre) / radii).nan_to_num(0.0) for end in (lower, upper)]
            return CutBalls(centre, radii, radii, ball.norm, room[0], room[1], own, x.shape[2:])
        # A plugin's ball need only hold its set, so see whether it is the set.
        slopes = torch.arange(1, centre.shape[2] + 1).to(x).sin().expand(len(x), 1, -1)
        index = torch.zeros((*x.shape[:2], 1), dtype=torch.long, device=x.device)
        ours = region.worst(slopes, index) + (region.centre - centre) @ slopes.mT
        theirs = own.support(rows, slopes[:1].expand(len(rows), 1, -1))
        return region if torch.allclose(ours.flatten(), theirs.flatten(), 1e-6, 1e-9) else None

    def blank(self, slopes: Tensor, index: Tensor) -> Tensor:
        """z at the centre."""
        return torch.zeros_like(slopes)

    def worst(self, slopes: Tensor, index: Tensor) -> Tensor:
        """The largest slope · (x − centre), (R, n, J)."""
        if self.norm == math.inf:
            return self._by_row(self.share @ (slopes.abs() * self.radii).mT, index)
        return self._by_row(
            Ball(self.norm, slopes.new_ones(1)).reach(slopes * self.radii)[:, None], index
        )

    def smoothed(
        self, slopes: Tensor, index: Tensor, anchor: Tensor, softness: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The maximiser z, the smoothed worst case (R, n, J), and what the smoothing took off."""
        pull = slopes * self.radii
        z = self._project(anchor + pull / softness)
        cost = softness / 2 * (z - anchor).square()
        value, slack = (self.share @ torch.cat([z * pull - cost, cost], dim=1).mT).chunk(2, dim=2)
        return z, self._by_row(value, index), self._by_row(slack, index)

    def gradient(self, z: Tensor, index: Tensor, factors: Tensor, table: Tensor) -> Tensor:
        """Σ factor · change over the rows, (R, P, d). `table` is `factors` spread over P."""
        return self.totals(table) * z * self.radii

    def changes(self, z: Tensor, factors: Tensor, table: Tensor) -> Tensor:
        """Σ factor · change over each row's sides, (R, n, d)."""
        changes = table @ (z * self.radii)
        return changes * self.share if self.share.shape[1] > 1 else changes

    def curvature(
        self,
        slopes: Tensor,
        index: Tensor,
        anchor: Tensor,
        softness: Tensor,
        z: Tensor,
        factors: Tensor,
        table: Tensor,
    ) -> Tensor:
        """The Hessian (R, d, d) of Σ factor · smoothed worst case, in one output's weights."""
        target = anchor + slopes * self.radii / softness
        free = target.abs() < 1 if self.norm == math.inf else torch.ones_like(z, dtype=torch.bool)
        return self._bend(target, z, free, self.totals(table), softness)

    def totals(self, table: Tensor) -> Tensor:
        if self.share.shape[1] > 1:
            return table.mT @ self.share
        return table.sum(dim=1)[..., None]

    def _by_row(self, table: Tensor, index: Tensor) -> Tensor:
        return table.expand(-1, index.shape[1], -1).gather(2, index)

    def _project(self, z: Tensor) -> Tensor:
        if self.norm == math.inf:
            return z.clamp(-1, 1)
        length: Tensor = z.norm(self.norm, dim=-1, keepdim=True)
        if self.norm == 2:
            return z / length.clamp_min(1)
        return z.where(length <= 1, z.sign() * onto_simplex(z.abs()))

    def _bend(
        self, target: Tensor, z: Tensor, free: Tensor, weight: Tensor, softness: Tensor
    ) -> Tensor:
        """Σ weight · the projection's Jacobian, a diagonal less the ball's normal direction."""
        gain = self.radii / softness.sqrt()
        if self.norm == math.inf:
            return ((weight * free).sum(dim=1) * gain[:, 0].square()).diag_embed()
        tight = z.norm(self.norm, dim=-1, keepdim=True) > 1 - 1e-9
        if self.norm == 2:
            normal = z * free
            shrink = normal.norm(dim=-1, keepdim=True) / (target * free).norm(dim=-1, keepdim=True)
            weight = weight * shrink.nan_to_num(1.0, 1.0).where(tight, 1.0)
        else:
            free = free & ((z.abs() > 1e-12) | ~tight)
            normal = z.sign() * free
        normal = torch.nn.functional.normalize(normal, dim=-1) * tight * gain
        diagonal: Tensor = (weight * free).sum(dim=1) * gain[:, 0].square()
        return torch.baddbmm(diagonal.diag_embed(), (weight * normal).mT, normal, alpha=-1)


@dataclass(frozen=True, eq=False)
class CutBalls(Region):
    """l1 or l2 balls that a domain cuts. Each row has its own z, found by the threat itself."""

    lowest: Tensor
    highest: Tensor
    threat: Any
    shape: tuple[int, ...]

    def blank(self, slopes: Tensor, index: Tensor) -> Tensor:
        return slopes.new_zeros(*index.shape, slopes.shape[2])

    def worst(self, slopes: Tensor, index: Tensor) -> Tensor:
        faced = self._faced(slopes, index)
        x = self.centre.expand(len(slopes), -1, -1).reshape(-1, *self.shape)
        support: Tensor = self.threat.support(x, faced.flatten(0, 1))
        return support.view(index.shape)

    def smoothed(
        self, slopes: Tensor, index: Tensor, anchor: Tensor, softness: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        pull, softness = self._faced(slopes * self.radii, index), softness[:, None]
        x, radii = self.centre[:, :, None].expand_as(pull), self.radii[:, None]
        ends = (end.reshape(-1, *self.shape) for end in (x, x + radii * (anchor + pull / softness)))
        z = ((self.threat.project(*ends).view_as(pull) - x) / radii).nan_to_num(0.0)
        cost = (softness / 2 * (z - anchor).square()).sum(dim=-1)
        return z, (z * pull).sum(dim=-1) - cost, cost

    def gradient(self, z: Tensor, index: Tensor, factors: Tensor, table: Tensor) -> Tensor:
        parts = (factors[..., None] * z).flatten(1, 2)
        places = index.flatten(1)[..., None].expand_as(parts)
        total = z.new_zeros(len(z), table.shape[2], z.shape[3]).scatter_add(1, places, parts)
        return total * self.radii

    def changes(self, z: Tensor, factors: Tensor, table: Tensor) -> Tensor:
        return (factors[..., None] * z).sum(dim=2) * self.radii

    def curvature(
        self,
        slopes: Tensor,
        index: Tensor,
        anchor: Tensor,
        softness: Tensor,
        z: Tensor,
        factors: Tensor,
        table: Tensor,
    ) -> Tensor:
        target = anchor + self._faced(slopes * self.radii / softness, index)
        # The enclosure also ends where the ball does, which is no wall of the domain.
        low, high = (end[:, :, None] for end in (self.lowest, self.highest))
        walled = ((z < low + 1e-9) & (target < low)) | ((z > high - 1e-9) & (target > high))
        parts = (target, z, ~walled, factors[..., None])
        target, z, free, weight = (part.flatten(1, 2) for part in parts)
        return self._bend(target, z, free, weight, softness)

    def _faced(self, slopes: Tensor, index: Tensor) -> Tensor:
        replicates = torch.arange(len(slopes), device=slopes.device)
        return slopes[replicates[:, None, None], index]
