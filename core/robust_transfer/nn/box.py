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
    """The range of a layer's values over all allowed inputs, as centre ± radius."""

    clean: Tensor
    """The values at the clean inputs, (rows, ...). `centre` and `radius` have this shape too."""
    centre: Tensor
    radius: Tensor
    ball: Ball | None = None
    """A ball around `clean` that also holds the values. The first layer with weights drops it."""

    @classmethod
    def between(
        cls, clean: Tensor, lower: Tensor, upper: Tensor, ball: Ball | None = None
    ) -> "Box":
        """The box with these lower and upper corners."""
        return cls(clean, (upper + lower) / 2, (upper - lower) / 2, ball)

    @classmethod
    def around(cls, x: Tensor, threat: Threat) -> "Box":
        """The box that holds all inputs that the threat allows around x."""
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
        """The box that holds Σ weight · value, where each value lies in its own box."""
        parts = list(zip(weights, boxes, strict=True))
        return cls(
            torch.stack([w * part.clean for w, part in parts]).sum(0),
            torch.stack([w * part.centre for w, part in parts]).sum(0),
            torch.stack([w.abs() * part.radius for w, part in parts]).sum(0),
        )

    def select(self, rows: Tensor | slice) -> "Box":
        """The box of some of the rows."""
        return Box(self.clean[rows], self.centre[rows], self.radius[rows], self.ball)

    @property
    def lower(self) -> Tensor:
        """centre − radius."""
        return self.centre - self.radius

    @property
    def upper(self) -> Tensor:
        """centre + radius."""
        return self.centre + self.radius

    def smallest(self, directions: Tensor) -> Tensor:
        """Lower bounds (rows, J) on direction · value in the box, for directions (rows, J, k)."""
        centre, radius = flat(self.centre)[..., None], flat(self.radius)[..., None]
        bound = (directions @ centre - directions.abs() @ radius)[..., 0]
        if self.ball is None:
            return bound
        reach = self.ball.reach(directions)
        return bound.maximum((directions @ flat(self.clean)[..., None])[..., 0] - reach)
