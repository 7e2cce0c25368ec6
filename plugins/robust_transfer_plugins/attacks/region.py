"""A threat's set around fixed inputs, with what every step needs worked out once."""

from dataclasses import dataclass, fields, replace
from typing import Self, cast

import torch
from torch import Tensor

from robust_transfer import AttackProblem
from robust_transfer.contracts import Projectable, Threat
from robust_transfer_plugins.threats.balls import L1, L2, Linf, NormBall
from robust_transfer_plugins.threats.features import pairs

_NOT_GEOMETRY = {"check", "describe", "for_tasks", "log_covering_number"}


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
    """The norm of a built-in ball. A subclass that replaces its geometry has none."""
    for ball in (Linf, L2, L1):
        if isinstance(threat, ball):
            names = (name for name in dir(ball) if not name.startswith("__"))
            methods = (name for name in names if callable(getattr(ball, name)))
            own = {
                name for name in methods if getattr(type(threat), name) is not getattr(ball, name)
            }
            return ball.norm if threat.norm == ball.norm and own <= _NOT_GEOMETRY else None
    return None


def widened(threat: Threat, factor: float) -> Threat:
    """A built-in ball with a larger radius, though never one that is wider than its domain."""
    ball = cast(NormBall, threat)
    eps = ball.eps * factor
    if ball.norm == torch.inf and not ball.scale:
        eps = min(eps, max(high - low for low, high in pairs(ball.domain)))
    return replace(ball, eps=eps)


def edge_point(problem: AttackProblem) -> Tensor:
    """A random point on the rim of the set: for linf, a corner."""
    threat, x = cast(Projectable, problem.threat), problem.x
    direction = torch.empty_like(x).uniform_(-1, 1, generator=problem.generator)
    return threat.project(x, x + threat.ascent(x, direction))


def region_of(threat: Threat, x: Tensor) -> "AllowedSet":
    if isinstance(threat, NormBall) and norm_of(threat):
        lower, upper = threat.enclosure(x)
        if isinstance(threat, Linf):
            return Cube(threat, x, lower, upper)
        if isinstance(threat, L2) and not threat.scale:
            return Round(threat, x, lower, upper, lower - x, upper - x)
        if isinstance(threat, L1) and not threat.scale:
            return Diamond(threat, x, lower, upper, lower - x, upper - x)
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
        """`advance` at the least cost: it may overwrite `spare`, and may project less closely."""
        return self.advance(point, gradient, share)

    def select(self, rows: Tensor) -> Self:
        tensors = (field.name for field in fields(self) if field.name != "threat")
        return replace(self, **{name: getattr(self, name)[rows] for name in tensors})


@dataclass(frozen=True, eq=False)
class Cube(AllowedSet):
    """An linf ball within its domain."""

    threat: Linf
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

    threat: L2
    lower: Tensor
    upper: Tensor
    down: Tensor
    up: Tensor

    def advance(self, point: Tensor, gradient: Tensor, share: Tensor | float) -> Tensor:
        return self._fit(self._stepped(point, gradient, share, torch.empty_like(point)))

    def hasten(self, point: Tensor, gradient: Tensor, share: float, spare: Tensor) -> Tensor:
        """Clip, then shrink. The whole budget is used, if not in quite the best way."""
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

    threat: L1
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
