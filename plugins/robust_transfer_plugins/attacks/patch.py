"""A search for the place and the contents of a patch."""

from dataclasses import dataclass
from functools import partial
from typing import Protocol, cast, runtime_checkable

import torch
from torch import Tensor

from robust_transfer import AttackProblem
from robust_transfer.contracts import AttackSetting
from robust_transfer.errors import require
from robust_transfer_plugins.attacks.gradient import Best, value_and_gradient

RIVALS = 9  # the nearest classes that a search for errors aims at


@runtime_checkable
class Placeable(Protocol):
    """What the search needs of the `patch` threat."""

    def corners(self, x: Tensor) -> tuple[Tensor, Tensor]: ...
    def totals(self, values: Tensor) -> Tensor: ...
    def mask(self, x: Tensor, places: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class PatchSearch:
    """Rank pairs of place and rival class by the model's gradient, then attack the best pairs."""

    tries: int = 2
    """How many pairs of place and rival class to attack. For a linear model, the first pair gives
    the exact worst margin."""
    steps: int = 4
    """The number of gradient steps on the patch's pixels, for each pair."""

    def __post_init__(self) -> None:
        require(self.tries > 0 and self.steps > 0, "tries and steps must be positive.")

    def supports(self, setting: AttackSetting) -> bool | str:
        return isinstance(setting.threat, Placeable) or "it needs the threat `patch`"

    def perturb(self, problem: AttackProblem) -> Tensor:
        threat, x = cast(Placeable, problem.threat), problem.x
        with torch.no_grad():
            loss, goals = _goals(problem, x)
        best = Best(x)
        best.offer(x, loss)
        aims = goals.argsort(dim=1, descending=True)[:, :RIVALS]
        low, high = threat.corners(x)
        forecasts = []
        for aim in aims.unbind(dim=1):
            _, slope = value_and_gradient(partial(_aimed, problem, aim), x)
            gains = threat.totals(slope * (high.where(slope > 0, low) - x))
            forecasts.append(goals.gather(1, aim[:, None]) + gains)
        places, forecast = forecasts[0].shape[1], torch.cat(forecasts, dim=1)
        order = forecast.argsort(dim=1, descending=True, stable=True)
        # A gradient is only a local guide, and may vanish, so every second try is random.
        chance = torch.empty_like(forecast).uniform_(generator=problem.generator)
        shuffled = chance.scatter(1, order[:, : (self.tries + 1) // 2], 2.0).argsort(dim=1)
        for turn in range(min(self.tries, 2 * order.shape[1])):
            explores = turn % 2 == 1 and self.tries > 2
            rows = torch.arange(len(x), device=x.device)
            if problem.seeks_errors:
                rows = rows[~problem.scoring.wrong(-best.value)]
            if not len(rows):
                break
            index = turn // 2 if self.tries > 2 else turn % order.shape[1]
            choice = (shuffled if explores else order)[rows, index]
            found = self._climb(
                problem.select(rows), aims[rows, choice // places], choice % places, explores
            )
            best.offer(x.index_put((rows,), found.point), _scattered(found.value, rows, len(x)))
        return best.point

    def _climb(self, problem: AttackProblem, aim: Tensor, place: Tensor, random: bool) -> Best:
        threat, point = cast(Placeable, problem.threat), problem.x
        under = threat.mask(point, place)
        low, high = (corner.where(under, point) for corner in threat.corners(point))
        if random:
            coin = torch.empty_like(point).bernoulli_(0.5, generator=problem.generator)
            point = high.where(coin > 0, low)
        best = Best(point)
        for step in range(self.steps):
            value, slope = value_and_gradient(partial(_aimed, problem, aim), point)
            best.offer(point, value)
            point = (point + (high - low) * slope.sign() / (step + 1)).clamp(low, high)
        with torch.no_grad():
            best.offer(point, problem.loss(point))
        return best


def _scattered(values: Tensor, rows: Tensor, count: int) -> Tensor:
    return values.new_full((count,), -torch.inf).index_put((rows,), values)


def _goals(problem: AttackProblem, point: Tensor) -> tuple[Tensor, Tensor]:
    """The loss (rows,), and the different ways (rows, J) to raise it."""
    if not problem.seeks_errors and problem.scoring.kind != "regression":
        loss = problem.loss(point)
        return loss, loss[:, None]
    outputs = problem.outputs(point)
    return problem.scoring.losses(outputs, problem.y), -problem.scoring.margins(outputs, problem.y)


def _aimed(problem: AttackProblem, aim: Tensor, point: Tensor) -> Tensor:
    """A function with the value of the loss, and the gradient of one goal."""
    loss, goals = _goals(problem, point)
    steer = goals.gather(1, aim[:, None])[:, 0]
    return loss.detach() + (steer - steer.detach())


OFFERS = {"patch": PatchSearch}
