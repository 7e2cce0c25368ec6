"""Norm balls: every x' in the domain with ‖(x' − x) / scale‖ ≤ eps."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, Self

import torch
from torch import Tensor

from robust_transfer.contracts import Ball, Inputs, Tasks
from robust_transfer.errors import require
from robust_transfer.nn.devices import doubled
from robust_transfer_plugins.threats import features, geometry


@dataclass(frozen=True)
class NormBall:
    """Allows every x′ in the domain with ‖(x′ − x) / scale‖ ≤ eps."""

    eps: float
    """Required: the largest norm that a change may have."""
    domain: features.Domain = None
    """The range that inputs stay in: a pair such as `[0, 1]`, or a pair for each channel or
    feature. Data outside it are refused. With null, there is no limit."""
    scale: tuple[float, ...] | Mapping[str, float] | None = None
    """Each feature's multiple of eps, as a list or by name. A feature with 0 cannot change."""
    fixed: tuple[str, ...] | None = None
    """The features or categorical columns that cannot change. With null, they are those that the
    dataset marks, such as encoded categories. A list replaces that default."""
    units: Literal["raw", "std"] = "raw"
    """`raw` measures eps in the data's own units. `std` measures it in each feature's standard
    deviation over the source rows, or without sources over the target's training rows."""
    scale_origin: str | None = None
    """A run fills this in. It names the rows whose standard deviations went into `scale`."""

    norm: ClassVar[float]
    label: ClassVar[str]

    def __post_init__(self) -> None:
        require(0 <= self.eps < math.inf, f"eps must be finite and not negative, not {self.eps}.")
        features.check_ends(self.domain)
        scale = self.scale.values() if isinstance(self.scale, Mapping) else self.scale or ()
        require(all(0 <= s < math.inf for s in scale), "scale must be finite and not negative.")
        width = max(high - low for low, high in features.pairs(self.domain))
        require(
            self.norm < math.inf or self.scale or self.units != "raw" or self.eps <= width,
            f"eps {self.eps:g} is wider than the whole domain. Did you mean {self.eps:g}/255?",
        )

    def for_tasks(self, tasks: Tasks) -> Self:
        """Fold names, fixed features and standard deviations into one `scale` for each feature."""
        inputs = tasks.described_inputs
        fixed = self._fixed(inputs)
        if not fixed and self.units == "raw" and not isinstance(self.scale, Mapping):
            return self
        scale, origin = self._given_scale(inputs), self.scale_origin
        if self.units == "std":
            deviation, origin = features.deviations(tasks)
            scale *= deviation
        scale[fixed] = 0
        return replace(
            self, scale=tuple(scale.tolist()), fixed=(), units="raw", scale_origin=origin
        )

    @property
    def sized_on_target(self) -> bool:
        """True for the resolved config of a run that took deviations from its training rows."""
        return (self.scale_origin or "").endswith(features.TARGET_ROWS)

    def advice_for(self, tasks: Tasks) -> list[str]:
        inputs = tasks.described_inputs
        fixed, free = self._fixed(inputs), self.eps * self._given_scale(inputs) > 0
        free[fixed] = False
        starved = features.without_spread(tasks, free) if self.units == "std" else []
        if isinstance(self.scale, Mapping):  # a budget that is given by name is meant
            named = features.feature_indices(list(self.scale), inputs, "scale")
            free[[index for group in named for index in group]] = False
        return [*starved, *features.indicators(tasks, free, fixed)]

    def _fixed(self, inputs: Inputs) -> list[int]:
        if self.fixed is None:
            return list(inputs.fixed)
        return [i for group in features.feature_indices(self.fixed, inputs, "fixed") for i in group]

    def _given_scale(self, inputs: Inputs) -> Tensor:
        """`scale` as one number for each feature."""
        ones = torch.ones(1, *inputs.shape, dtype=torch.float64)
        if not isinstance(self.scale, Mapping):
            return (ones * features.spread(self.scale or (1.0,), ones, "scale")).flatten()
        scale, named = ones.flatten(), features.feature_indices(list(self.scale), inputs, "scale")
        for indices, value in zip(named, self.scale.values(), strict=True):
            scale[indices] = value
        return scale

    def check(self, x: Tensor) -> None:
        require(
            self.units == "raw" and not self.fixed and not isinstance(self.scale, Mapping),
            "threat.units, threat.fixed and a scale by name need a run's dataset. "
            "Here, give threat.scale as a list, with 0 for a feature that cannot change.",
        )
        self._scale(x)
        features.check_domain(self.domain, x)

    def describe(self) -> str:
        units = " (scaled by feature)" if self.scale else ""
        if self.scale_origin:
            units = f" standard deviations of {self.scale_origin}"
        return f"{self.label} changes up to {self.eps:.4g}{units}"

    def scaled(self, factor: float) -> Self:
        return replace(self, eps=self.eps * factor)

    def ball(self, x: Tensor) -> Ball:
        return Ball(self.norm, self.eps * self._scale(x))

    def enclosure(self, x: Tensor) -> tuple[Tensor, Tensor]:
        radii = self.eps * self._scale(x) if self.scale else self.eps
        if self.domain is None:
            return x - radii, x + radii
        low, high = features.domain_box(self.domain, x)
        # An input that rounding left just outside the domain still belongs to its own set.
        return (x - radii).maximum(low).minimum(x), (x + radii).minimum(high).maximum(x)

    def contains(self, x: Tensor, candidate: Tensor) -> Tensor:
        ulp = torch.finfo(x.dtype).eps * (x.abs() + candidate.abs())
        lower, upper = self.enclosure(x)
        slack = ulp + 1e-6 * (upper - lower)
        boxed = ((candidate >= lower - slack) & (candidate <= upper + slack)).flatten(1).all(dim=1)
        if self.norm == math.inf:
            return boxed
        change = doubled(self._shrunk(((candidate - x).abs() - ulp).clamp_min(0), x))
        length: Tensor = torch.linalg.vector_norm(change, self.norm, dim=1)
        return boxed & (length <= self.eps * (1 + 1e-5)).to(x.device)

    def sample(self, x: Tensor, generator: torch.Generator) -> Tensor:
        """Uniform in the ball, then clipped to the domain."""
        change = self.eps * self._uniform(torch.empty_like(x).flatten(1), generator)
        return (x + change.view_as(x) * self._scale(x)).clamp(*self.enclosure(x))

    def project(self, x: Tensor, candidate: Tensor) -> Tensor:
        change = candidate - x
        sizes = self._project(self._shrunk(change.abs(), x), self._room(x, change.flatten(1)))
        return self._moved(x, sizes, change)

    def extreme(self, x: Tensor, direction: Tensor) -> Tensor:
        weights = (direction.abs() * self._scale(x)).flatten(1)
        return self._moved(
            x, self._furthest(weights, self._room(x, direction.flatten(1))), direction
        )

    def support(self, x: Tensor, directions: Tensor) -> Tensor:
        weights = directions.abs() * self._scale(x).expand_as(x[0]).flatten()
        return self._support(weights, self._room(x, directions))

    def log_covering_number(self, dimension: int, scale: float) -> float:
        """d log(1 + 2 eps / s), the volume bound for covering a ball by smaller ones of its norm.

        An l1 or l2 ball of radius s lies in the Euclidean one; a cube does after shrinking by √d.
        """
        radius = self.eps * (max(self.scale) if isinstance(self.scale, tuple) and self.scale else 1)
        return dimension * math.log1p(2 * radius * dimension ** max(0, 0.5 - 1 / self.norm) / scale)

    def _scale(self, x: Tensor) -> Tensor:
        listed = self.scale if self.scale and not isinstance(self.scale, Mapping) else (1.0,)
        return features.spread(listed, x, "scale")

    def _shrunk(self, sizes: Tensor, x: Tensor) -> Tensor:
        """Raw sizes in units of the scale, flattened. A fixed feature has size zero."""
        scale = self._scale(x)
        return ((sizes / scale).where(scale > 0, 0.0) if self.scale else sizes).flatten(1)

    def _room(self, x: Tensor, directions: Tensor) -> Tensor:
        """How far the domain lets each feature go its way, for directions (rows, [J,] features)."""
        low, high = features.domain_box(self.domain, x)
        up, down = (
            self._shrunk(gap.clamp_min(0), x).clamp(max=self.eps) for gap in (high - x, x - low)
        )
        if directions.ndim == 3:
            up, down = up[:, None], down[:, None]
        return up.where(directions > 0, down)

    def _moved(self, x: Tensor, sizes: Tensor, direction: Tensor) -> Tensor:
        return (x + direction.sign() * sizes.view_as(x) * self._scale(x)).clamp(*self.enclosure(x))

    def _uniform(self, blank: Tensor, generator: torch.Generator) -> Tensor:
        raise NotImplementedError

    def _project(self, sizes: Tensor, room: Tensor) -> Tensor:
        return sizes.minimum(room)

    def _furthest(self, weights: Tensor, room: Tensor) -> Tensor:
        return room

    def _support(self, weights: Tensor, room: Tensor) -> Tensor:
        return (weights * self._furthest(weights.detach(), room)).sum(dim=-1)


@dataclass(frozen=True)
class Linf(NormBall):
    """Every feature may change by up to eps."""

    norm = math.inf
    label = "linf"
    whole_ball = True

    def project(self, x: Tensor, candidate: Tensor) -> Tensor:
        return candidate.clamp(*self.enclosure(x))

    def ascent(self, point: Tensor, gradient: Tensor) -> Tensor:
        return gradient.sign() * (self.eps * self._scale(point))

    def _uniform(self, blank: Tensor, generator: torch.Generator) -> Tensor:
        return blank.uniform_(-1, 1, generator=generator)


@dataclass(frozen=True)
class L2(NormBall):
    """The change has Euclidean length up to eps."""

    norm = 2.0
    label = "l2"
    whole_ball = True

    def ascent(self, point: Tensor, gradient: Tensor) -> Tensor:
        scale = self._scale(point)
        return geometry.unit((gradient * scale).flatten(1)).view_as(point) * (self.eps * scale)

    def _uniform(self, blank: Tensor, generator: torch.Generator) -> Tensor:
        radius = torch.empty_like(blank[:, :1]).uniform_(generator=generator) ** (
            1 / blank.shape[1]
        )
        return geometry.unit(blank.normal_(generator=generator)) * radius

    def _project(self, sizes: Tensor, room: Tensor) -> Tensor:
        return geometry.l2_project(sizes, room, self.eps)

    def _furthest(self, weights: Tensor, room: Tensor) -> Tensor:
        return geometry.l2_furthest(weights, room, self.eps)

    def _support(self, weights: Tensor, room: Tensor) -> Tensor:
        return geometry.l2_support(weights, room, self.eps)


@dataclass(frozen=True)
class L1(NormBall):
    """The sizes of all changes add up to at most eps."""

    norm = 1.0
    label = "l1"
    whole_ball = True

    def ascent(self, point: Tensor, gradient: Tensor) -> Tensor:
        return self.extreme(point, gradient) - point

    def _uniform(self, blank: Tensor, generator: torch.Generator) -> Tensor:
        sizes = blank.new_empty(len(blank), blank.shape[1] + 1).exponential_(generator=generator)
        signs = 2 * blank.bernoulli_(0.5, generator=generator) - 1
        return signs * sizes[:, :-1] / sizes.sum(dim=1, keepdim=True)

    def _project(self, sizes: Tensor, room: Tensor) -> Tensor:
        return geometry.l1_project(sizes, room, self.eps)

    def _furthest(self, weights: Tensor, room: Tensor) -> Tensor:
        return geometry.l1_furthest(weights, room, self.eps)


OFFERS = {"linf": Linf, "l2": L2, "l1": L1}
