"""The set of values that a layer can take, as interval bounds describe it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from robust_transfer.contracts import Ball, Enclosed, InBall, Threat
from robust_transfer.errors import InputError


def flat(values: Tensor) -> Tensor:
    """(rows, features), also from (rows,)."""
    return values.flatten(1) if values.ndim > 1 else values[:, None]


@dataclass(frozen=True)
class Box:
    """All values that a layer can take, centre ± radius, and its value at the clean input."""

    clean: Tensor
    centre: Tensor
    radius: Tensor
    ball: Ball | None = None
    """A ball around `clean` that also holds them. It lasts until the first layer with weights."""

    @classmethod
    def between(
        cls, clean: Tensor, lower: Tensor, upper: Tensor, ball: Ball | None = None
    ) -> "Box":
        return cls(clean, (upper + lower) / 2, (upper - lower) / 2, ball)

    @classmethod
    def around(cls, x: Tensor, threat: Threat) -> "Box":
        if not isinstance(threat, Enclosed):
            raise InputError(f"Interval bounds need a box around the set; {threat} has none.")
        ball = threat.ball(x) if isinstance(threat, InBall) else None
        if ball is None or ball.norm > 2:
            return cls.between(x, *threat.enclosure(x))
        # There are rules for l1 and l2 balls. Every other ball up to l2 lies in one of them.
        ball = Ball(1.0 if ball.norm <= 1 else 2.0, ball.radii.to(x).expand_as(x[:1]))
        return cls.between(x, *threat.enclosure(x), ball)

    @classmethod
    def weighted_sum(cls, weights: Tensor, boxes: Sequence["Box"]) -> "Box":
        parts = list(zip(weights, boxes, strict=True))
        return cls(
            torch.stack([w * part.clean for w, part in parts]).sum(0),
            torch.stack([w * part.centre for w, part in parts]).sum(0),
            torch.stack([w.abs() * part.radius for w, part in parts]).sum(0),
        )

    def select(self, rows: Tensor | slice) -> "Box":
        return Box(self.clean[rows], self.centre[rows], self.radius[rows], self.ball)

    @property
    def lower(self) -> Tensor:
        return self.centre - self.radius

    @property
    def upper(self) -> Tensor:
        return self.centre + self.radius

    def smallest(self, directions: Tensor) -> Tensor:
        """The least of each direction (rows, J, k) · value over the box: (rows, J)."""
        centre, radius = flat(self.centre)[..., None], flat(self.radius)[..., None]
        bound = (directions @ centre - directions.abs() @ radius)[..., 0]
        if self.ball is None:
            return bound
        reach = self.ball.reach(directions)
        return bound.maximum((directions @ flat(self.clean)[..., None])[..., 0] - reach)
