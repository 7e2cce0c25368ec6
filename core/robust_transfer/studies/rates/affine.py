"""The exact robust losses of many affine models with one output."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from robust_transfer.bounds.estimators.geometry import dual_norms, exact_ball
from robust_transfer.contracts import Ball, Scoring, Supported, Threat

# Probed this far out, the bias rounds away no small weight, whose sign still steers an attack.
_FAR = 2.0**50


def matrix_of(model: Callable[[Tensor], Tensor], shape: tuple[int, ...]) -> Tensor:
    """(outputs, d + 1), with the bias last. It is differentiable, and works under `vmap`."""
    size = math.prod(shape)
    outputs = model(_FAR * torch.eye(size + 1, size).view(-1, *shape)).reshape(size + 1, -1)
    return torch.cat([(outputs[:-1] - outputs[-1]) / _FAR, outputs[-1:]]).T


class Exact:
    """A threat and a loss, for inputs like `example`."""

    def __init__(self, threat: Threat, scoring: Scoring, example: Tensor) -> None:
        self.threat, self.scoring, self.example = threat, scoring, example
        self.ball: Ball | None = exact_ball(threat, example)

    @property
    def applies(self) -> bool:
        solvable = not self.scoring.two_sided or hasattr(self.scoring.loss, "worst")
        one_output = self.scoring.kind != "multiclass"
        return one_output and solvable and isinstance(self.threat, Supported)

    def losses(self, matrix: Tensor, x: Tensor, y: Tensor, attacked: bool = True) -> Tensor:
        """(models, rows), for matrices (models, d + 1) and flat inputs (models, rows, d)."""
        slopes, regression = matrix[:, None, :-1], self.scoring.kind == "regression"
        outputs = (slopes @ x.mT)[:, 0] + matrix[:, -1:]
        sign = torch.ones_like(outputs) if regression else (2 * y - 1).to(x)
        scores = outputs - y if regression else outputs * sign
        if not attacked:
            return self.of_scores(scores, 0.0, 0.0)
        if self.ball:
            reach = self.reach(slopes)
            return self.of_scores(scores, reach, reach)
        assert isinstance(self.threat, Supported)
        along = (sign[..., None] * slopes).flatten(0, 1)
        rows = x.reshape(-1, *self.example.shape[1:])
        fall, rise = self.threat.support(rows, torch.stack([-along, along], dim=1)).unbind(dim=1)
        return self.of_scores(scores, fall.view_as(scores), rise.view_as(scores))

    def reach(self, slopes: Tensor) -> Tensor:
        """How far a whole ball moves the output."""
        assert self.ball
        return dual_norms(
            replace(self.ball, radii=self.ball.radii.to(slopes)), slopes, self.example
        )

    def of_scores(self, scores: Tensor, fall: Tensor | float, rise: Tensor | float) -> Tensor:
        lower = (scores - fall).reshape(-1, 1)
        if self.scoring.two_sided:
            lower = torch.cat([lower, -(scores + rise).reshape(-1, 1)], dim=1)
        losses = self.scoring.worst_losses(lower)
        assert losses is not None
        return losses.view_as(scores)
