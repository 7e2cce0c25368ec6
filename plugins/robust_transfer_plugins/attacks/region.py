"""The set that a threat allows around fixed inputs, precomputed so that attack steps are quick."""

from dataclasses import dataclass, fields, replace
from inspect import isfunction
from typing import Any, Self, cast

import torch
from torch import Tensor

from robust_transfer import AttackProblem
from robust_transfer.contracts import Projectable, Threat, WholeBall
from robust_transfer_plugins.threats.features import pairs

_NOT_GEOMETRY = {"advice_for", "check", "describe", "for_tasks", "log_covering_number"}


def by_row(values: Tensor, like: Tensor) -> Tensor:
    """One value a row, shaped to broadcast against `like`."""
    return values.view(-1, *[1] * (like.ndim - 1))


def total(values: Tensor) -> Tensor:
    """Each row's sum, shaped to broadcast against the rows."""
    return values.sum(dim=tuple(range(1, values.ndim)), keepdim=True)


def _squared_length(values: Tensor) -> Tensor:
    if values[:1].numel() > 4096:  # `vector_norm` is quicker, but its rounding grows with length
        return total(values.square())
    return by_row(torch.linalg.vector_norm(values.flatten(1), dim=1).square(), values)


def norm_of(threat: object) -> float | None:
    """The norm of a whole ball. A subclass that replaces its geometry has none."""
    if not (isinstance(threat, WholeBall) and threat.whole_ball):
        return None
    cls = type(threat)
    ball = next((base for base in cls.__mro__ if "whole_ball" in vars(base)), cls)
    for name in set(dir(ball)) - _NOT_GEOMETRY:
        declared = getattr(ball, name, None)
        is_geometry = name == "norm" or (isfunction(declared) and not name.startswith("__"))
        if is_geometry and getattr(cls, name) != declared:
            return None
    return threat.norm if threat.norm in (1, 2, torch.inf) else None


def widened(threat: Threat, factor: float) -> Threat:
    """A whole ball with a larger radius, though never one that is wider than its domain."""
    ball: Any = threat
    eps = ball.eps * factor
    if ball.norm == torch.inf and not ball.scale:
        eps = min(eps, max(high - low for low, high in pairs(ball.domain)))
    return cast(Threat, replace(ball, eps=eps))


def edge_point(problem: AttackProblem) -> Tensor:
    """A random point on the rim of the set: for linf, a corner."""
    threat, x = cast(Projectable, problem.threat), problem.x
    direction = torch.empty_like(x).uniform_(-1, 1, generator=problem.generator)
    return threat.project(x, x + threat.ascent(x, direction))


def region_of(threat: Threat, x: Tensor) -> "AllowedSet":
    if norm := norm_of(threat):
        ball = cast(WholeBall, threat)
        lower, upper = ball.enclosure(x)
        if norm == torch.inf:
            return Cube(ball, x, lower, upper)
        if not ball.scale:
            return (Round if norm == 2 else Diamond)(ball, x, lower, upper, lower - x, upper - x)
    return AllowedSet(cast(Projectable, threat), x)


@dataclass(frozen=True, eq=False)
class AllowedSet:
    """Any threat with a projection. The subclasses do the same in fewer passes over memory."""

    threat: Projectable
    x: Tensor

    def project(self, candidate: Tensor) -> Tensor:
        return self.threat.project(self.x, candidate)

    def advance(self, point: Tensor, gradient: Tensor, share: Tensor | float) -> Tensor:
        """A projected step uphill whose length is this share of the radius."""
        return self.project(point + share * self.threat.ascent(point, gradient.nan_to_num(0.0)))

    def hasten(self, point: Tensor, gradient: Tensor, share: float, spare: Tensor) -> Tensor:
        """A faster `advance`, which may overwrite `spare` and may project less closely."""
        return self.advance(point, gradient, share)

    def select(self, rows: Tensor) -> Self:
        tensors = (field.name for field in fields(self) if field.name != "threat")
        return replace(self, **{name: getattr(self, name)[rows] for name in tensors})


@dataclass(frozen=True, eq=False)
class Cube(AllowedSet):
    """An linf ball within its domain."""

    threat: WholeBall
    lower: Tensor
    upper: Tensor

    def project(self, candidate: Tensor) -> Tensor:
        return candidate.clamp(self.lower, self.upper)

    def advance(self, point: Tensor, gradient: Tensor, share: Tensor | float) -> Tensor:
        return self.hasten(point, gradient, share, torch.empty_like(point))

    def hasten(
        self, point: Tensor, gradient: Tensor, share: Tensor | float, spare: Tensor
    ) -> Tensor:
        step = torch.sign(gradient, out=spare)  # the sign of NaN is 0
        if self.threat.scale or isinstance(share, Tensor):
            torch.addcmul(point, step, share * self.threat.ball(point).radii, out=step)
        else:
            torch.add(point, step, alpha=share * self.threat.eps, out=step)
        return step.clamp_(self.lower, self.upper)


@dataclass(frozen=True, eq=False)
class Round(AllowedSet):
    """An l2 ball within its domain. `down` and `up` are the box's corners less x."""

    threat: WholeBall
    lower: Tensor
    upper: Tensor
    down: Tensor
    up: Tensor

    def advance(self, point: Tensor, gradient: Tensor, share: Tensor | float) -> Tensor:
        return self._fit(self._stepped(point, gradient, share, torch.empty_like(point)))

    def hasten(self, point: Tensor, gradient: Tensor, share: float, spare: Tensor) -> Tensor:
        """Clip to the domain, then shrink into the ball. That is cheaper than projecting."""
        change = self._stepped(point, gradient, share, spare).clamp_(self.down, self.up)
        shrink = (self.threat.eps**2 / _squared_length(change)).nan_to_num(1.0).clamp(max=1).sqrt()
        return torch.addcmul(self.x, change, shrink, out=change).clamp_(self.lower, self.upper)

    def _stepped(
        self, point: Tensor, gradient: Tensor, share: Tensor | float, spare: Tensor
    ) -> Tensor:
        """The change from x after a step, before any projection."""
        change, squared = torch.sub(point, self.x, out=spare), _squared_length(gradient)
        if point.is_cpu and ((squared > 1e-24) & (squared < 1e24)).all():
            return change.addcmul_(gradient, share * self.threat.eps / squared.sqrt())
        # This is slower, but safe at any scale, and does not wait for a GPU.
        return change.add_(share * self.threat.ascent(point, gradient.nan_to_num(0.0)))

    def project(self, candidate: Tensor) -> Tensor:
        return self._fit(candidate - self.x)

    def _fit(self, change: Tensor) -> Tensor:
        """x + clamp(t · change), for a t at or just below the largest that fits the ball.

        The squared length is concave in t², so the secant through two values that are too long
        gives one that is short enough. Without a domain it is exact.
        """
        budget, scratch = self.threat.eps**2, torch.empty_like(change)
        squared = (budget / _squared_length(change)).nan_to_num(1.0).clamp(max=1)
        if self.threat.domain is not None:
            full = _squared_length(torch.clamp(change, self.down, self.up, out=scratch))
            guess = (budget / full).nan_to_num(1.0).clamp(max=1)
            torch.mul(change, guess.sqrt(), out=scratch)
            tried = _squared_length(scratch.clamp_(self.down, self.up))
            # Rounding must not make the secant look steeper than it is.
            over, fall = tried - budget * (1 + 2e-6), full * (1 - 2e-6) - tried
            excess = (over.clamp_min(0) / fall.clamp_min(0)).nan_to_num(0.0)
            squared = squared.maximum(guess - excess * (1 - guess))
        torch.addcmul(self.x, change, squared.sqrt(), out=change)
        return change.clamp_(self.lower, self.upper)


@dataclass(frozen=True, eq=False)
class Diamond(AllowedSet):
    """An l1 ball within its domain. `down` and `up` are the box's corners less x."""

    threat: WholeBall
    lower: Tensor
    upper: Tensor
    down: Tensor
    up: Tensor

    def advance(self, point: Tensor, gradient: Tensor, share: Tensor | float) -> Tensor:
        """Move only the steepest features that have room, and fewer of them as steps shorten."""
        blocked = torch.where(gradient > 0, point >= self.upper, point <= self.lower)
        steepness = gradient.nan_to_num(0.0).abs_().masked_fill_(blocked, 0).flatten(1)
        features = steepness.shape[1]
        count = max(1, min(12, features // 64), int(0.1 * features * min(float(share), 1) ** 2))
        chosen = steepness >= steepness.topk(count, dim=1).values[:, -1:]
        step = gradient.sign() * chosen.view_as(point) * ~blocked
        return self.project(point + step * (share * self.threat.eps / count))

    def project(self, candidate: Tensor) -> Tensor:
        """Shrink every change by the least amount that fits the ball, found by bisection."""
        change = candidate - self.x
        size, room = change.abs(), change.clamp(self.down, self.up).abs_()
        width = by_row(size.flatten(1).amax(dim=1), size)
        shift = width.clone()
        for _ in range(16):
            width = width / 2
            fits = total((size - (shift - width)).relu_().clamp_max_(room)) <= self.threat.eps
            shift -= width * fits
        shift *= total(room) > self.threat.eps
        change = size.sub_(shift).relu_().clamp_max_(room).copysign_(change)
        return change.add_(self.x).clamp_(self.lower, self.upper)
