"""The gap between a proof in real arithmetic and the model as it runs.

Inputs are rounded before the model sees them, so the set to certify is a little larger than the
threat's. The model's own arithmetic is rounded too, so a proved margin must clear an allowance.
"""

import math
from collections.abc import Iterable
from typing import Any, cast

import torch
from torch import Tensor, nn

from robust_transfer.adapter import Adapted
from robust_transfer.contracts import Ball, Enclosed, HasEps, InBall, Supported, Threat
from robust_transfer.evaluation.subject import Subject, outputs_of
from robust_transfer.nn.rounding import rounding_growth, rounding_reach
from robust_transfer.nn.tracing import without_global_hooks
from robust_transfer.randomness import stream

# A proved margin must exceed this share of the size of the numbers that it came from. That is
# about a hundred times the rounding of single precision.
ROUNDING = 1e-5
# It must also exceed this multiple of the rounding that the model's own margins are seen to have,
# which is the larger when big values cancel or the model runs in half precision.
OBSERVED_ROUNDING = 4.0
PROBES = 32  # the fewest points of the threat's set, over all rows, at which that is measured


def coarsest(*dtypes: torch.dtype) -> torch.dtype:
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)


def tie_width(model: nn.Module, precision: torch.dtype) -> float:
    """A gap between logits beyond which the model's rounded probabilities cannot be equal."""
    linked = isinstance(model, Adapted) and model.calling.link is not None
    return 8 * torch.finfo(precision).eps if linked else 0.0


def with_rounding(threat: Threat, x: Tensor, dtype: torch.dtype) -> Threat:
    """The threat as a certifier must see it for the rows x, if inputs are rounded to `dtype`.

    A set that grows by less than the share `ROUNDING` is left as it is: the allowance covers that.
    """
    if not isinstance(threat, Enclosed | Supported):
        return threat  # `observed_rounding` measures its inputs' rounding as well
    growth = rounding_growth(threat, x, dtype) if isinstance(threat, Enclosed) else math.inf
    if growth <= ROUNDING:
        return cast(Threat, threat)
    return cast(Threat, RoundedThreat(threat, dtype, _wider_eps(threat, x, dtype)))


def _wider_eps(threat: object, x: Tensor, dtype: torch.dtype) -> float | None:
    """The eps of a ball that holds the rounded points. None if the threat is no such ball."""
    if not (isinstance(threat, HasEps) and isinstance(threat, InBall) and (ball := threat.ball(x))):
        return None
    shares = (rounding_reach(threat, x, dtype) / ball.radii).where(ball.radii > 0, 0.0).flatten(1)
    return threat.eps * (1 + float(torch.linalg.vector_norm(shares, max(ball.norm, 1), 1).max()))


class RoundedThreat:
    """A threat whose `enclosure`, `ball`, `support` and `eps` hold its points after rounding too.

    In every other way it passes for the threat itself.
    """

    def __init__(self, threat: Any, dtype: torch.dtype, eps: float | None = None) -> None:
        self._threat, self._dtype = threat, dtype
        if eps is not None:
            self.eps = eps
        own = {"enclosure": self._enclosure, "ball": self._ball, "support": self._support}
        for name in dir(type(threat)):  # protocols look for methods without `__getattr__`
            if not name.startswith("_") and callable(getattr(type(threat), name)):
                vars(self)[name] = own.get(name) or getattr(threat, name)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._threat, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._threat)

    def __reduce__(self) -> tuple[Any, ...]:
        return RoundedThreat, (self._threat, self._dtype, vars(self).get("eps"))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return self.__reduce__()

    def reach(self, x: Tensor) -> Tensor:
        return rounding_reach(self._threat, x, self._dtype)

    def _enclosure(self, x: Tensor) -> tuple[Tensor, Tensor]:
        (lower, upper), reach = self._threat.enclosure(x), self.reach(x)
        return lower - reach, upper + reach

    def _support(self, x: Tensor, directions: Tensor) -> Tensor:
        extra = (directions.abs() @ self.reach(x).reshape(len(x), -1, 1))[..., 0]
        exact: Tensor = self._threat.support(x, directions)
        return exact + extra

    def _ball(self, x: Tensor) -> Ball | None:
        if (ball := self._threat.ball(x)) is None:
            return None
        reach, norm = self.reach(x), max(ball.norm, 1.0)
        if norm == math.inf:
            return Ball(norm, ball.radii + reach.amax(dim=0))
        radii = reach.amax(dim=0).maximum(ball.radii)
        share = (reach / radii).nan_to_num(0.0).flatten(1)
        return Ball(norm, radii * (1 + torch.linalg.vector_norm(share, norm, dim=1).max()))


@torch.no_grad()
def observed_rounding(
    subject: Subject,
    exact: nn.Module,
    clean: Tensor,
    batches: Iterable[tuple[Tensor, Tensor, Tensor]],
) -> Tensor:
    """How far each row's scores are from exact ones, and at least the typical distance: (rows,).

    The clean row alone could mislead: whole numbers, say, may pass through without any rounding.
    """
    threat, gaps = subject.threat, torch.zeros(len(clean), dtype=torch.float64)
    widened = isinstance(threat, Enclosed | Supported)
    generator = stream(0, "rounding", device=subject.placement[0])
    for rows, x, y in batches:
        for probe in range(1 + math.ceil(PROBES / len(clean))):
            point = subject.threat.sample(x if widened else x.double(), generator) if probe else x
            own = subject.own_outputs(point.to(x)) if probe else clean[rows].to(x.device)
            with without_global_hooks():
                true = outputs_of(exact, point.double())
            gap = subject.scoring.scores(own.double(), y) - subject.scoring.scores(true, y)
            gaps[rows] = gaps[rows].maximum(gap.abs().amax(dim=1).cpu())
    return gaps.maximum(gaps.nanmedian())
