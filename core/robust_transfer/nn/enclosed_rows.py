"""Cached bounds on the features of labelled rows, on which many heads can be certified."""

import copy
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from robust_transfer.contracts import Ball, InBall, Task, Threat
from robust_transfer.nn.affine import affine_matrix
from robust_transfer.nn.graph import RESHAPES, chain, is_affine
from robust_transfer.nn.interval import Box, enclose
from robust_transfer.nn.layers import Normalize
from robust_transfer.theory.norms import norm_ratio


def head_weights(head: nn.Module) -> Tensor:
    """A linear layer's weights in double precision, (outputs, k + 1), with the bias last."""
    assert isinstance(head, nn.Linear)
    return torch.cat([head.weight, head.bias[:, None]], dim=1).detach().cpu().double()


def affine_weights(model: nn.Module, shape: tuple[int, ...]) -> Tensor:
    """The weights of an affine model on flattened inputs, in the form of `head_weights`."""
    return affine_matrix([copy.deepcopy(model).cpu()], shape)


@dataclass(frozen=True, eq=False)
class BallImage:
    """The changes `slope @ (radii · u)` to the features, over ‖u‖ ≤ 1. No slope: the identity."""

    norm: float
    radii: Tensor
    slope: Tensor | None = None

    @classmethod
    @torch.no_grad()
    def through(cls, body: nn.Module, shape: tuple[int, ...], threat: Threat) -> Self | None:
        """The image of the threat's ball under an affine body. None without one of the two."""
        if not (is_affine(body) and isinstance(threat, InBall)):
            return None
        x = torch.zeros(1, *shape, dtype=torch.float64)
        ball, elsewhere = threat.ball(x), threat.ball(x + 0.37)
        if ball is None or elsewhere is None or not torch.equal(ball.radii, elsewhere.radii):
            return None  # a ball that varies with the input has no one image
        radii = ball.radii.expand_as(x)
        if all(isinstance(layer, (*RESHAPES, Normalize)) for layer in chain(body)):
            stretched = enclose(copy.deepcopy(body).cpu().double(), Box(x, x, radii))
            return cls(max(ball.norm, 1.0), stretched.radius.flatten())
        return cls(max(ball.norm, 1.0), radii.flatten(), affine_weights(body, shape)[:, :-1])

    @property
    def radius(self) -> float:
        """A bound on the Euclidean length of every change."""
        moving = max(int(self.radii.count_nonzero()), 1)
        ratio = norm_ratio(dimension=moving, order=2, relative_to=self.norm)
        if self.slope is not None:
            return ratio * float(torch.linalg.matrix_norm(self.slope * self.radii, 2))
        return float(self.radii.norm() if self.norm == torch.inf else ratio * self.radii.max())

    def reach(self, directions: Tensor) -> Tensor:
        """The most that a change can add to each direction (..., k) · features."""
        moved = directions if self.slope is None else directions @ self.slope
        return Ball(self.norm, self.radii).reach(moved)


@dataclass(frozen=True, eq=False)
class EnclosedRows:
    """Every feature vector that the threat can reach from each row, whatever head comes next.

    The tensors are float64, (rows, k + 1), with a constant last feature for the bias. The rows
    are sorted by label. `ball` is a second enclosure around `clean`, where the body is affine.
    """

    counts: tuple[int, ...]
    """The number of rows in each class."""
    clean: Tensor
    centre: Tensor
    radius: Tensor
    ball: BallImage | None

    @classmethod
    @torch.no_grad()
    def of(cls, body: nn.Module, task: Task, threat: Threat, batch_size: int = 256) -> Self:
        exact = copy.deepcopy(body).cpu().double().eval()
        batches = task.y.argsort(stable=True).split(batch_size)
        boxes = [enclose(exact, Box.around(task.inputs(b).double(), threat)) for b in batches]
        clean, centre, radius = (
            nn.functional.pad(torch.cat([getattr(box, part) for box in boxes]), (0, 1), value=last)
            for part, last in (("clean", 1.0), ("centre", 1.0), ("radius", 0.0))
        )
        image = BallImage.through(exact, task.shape, threat)
        if image and image.slope is None and image.norm == torch.inf:
            image = None  # the box already is that ball, cut to the domain
        counts = task.y.bincount(minlength=len(task.classes or ()))
        return cls(tuple(counts.tolist()), clean, centre, radius, image)

    def __len__(self) -> int:
        return len(self.clean)

    def margins(self, heads: Tensor) -> Tensor:
        """Lower bounds (..., rivals, rows) on the margins of heads (..., outputs, k + 1)."""
        parts = (part.split(self.counts) for part in (self.clean, self.centre, self.radius))
        margins = []
        for label, (clean, centre, radius) in enumerate(zip(*parts, strict=True)):
            if heads.shape[-2] == 1:
                directions = heads if label else -heads
            else:
                rivals = [other for other in range(len(self.counts)) if other != label]
                directions = heads[..., label, None, :] - heads[..., rivals, :]
            least = directions @ centre.T - directions.abs() @ radius.T
            if self.ball:
                reach = self.ball.reach(directions[..., :-1])
                least = least.maximum(directions @ clean.T - reach[..., None])
            margins.append(least)
        return torch.cat(margins, dim=-1)

    def deviations(self, covariance: Tensor) -> tuple[Tensor, Tensor]:
        """How much a margin varies when each output's weights have this covariance: (rows,).

        First its standard deviation at the box's centre c, then a bound on it over the box, from
        (c + e)ᵀΣ(c + e) ≤ cᵀΣc + 2 |Σc|·r + rᵀ|Σ|r. A margin between two outputs has twice the
        variance of one.
        """
        pulled = self.centre @ covariance
        central = (pulled * self.centre).sum(1)
        extra = ((2 * pulled.abs() + self.radius @ covariance.abs()) * self.radius).sum(1)
        outputs = 1 if len(self.counts) == 2 else 2
        return (outputs * central).sqrt(), (outputs * (central + extra)).sqrt()
