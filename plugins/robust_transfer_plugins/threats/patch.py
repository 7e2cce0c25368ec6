"""A patch: one rectangle of the image, anywhere, takes any values in the domain."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.nn import functional

from robust_transfer.contracts import Attack, AttackSetting, Tasks, Threat
from robust_transfer.errors import require
from robust_transfer.nn.devices import doubled
from robust_transfer_plugins.attacks.patch import PatchSearch
from robust_transfer_plugins.threats import features


@dataclass(frozen=True)
class Patch:
    """One rectangle of pixels, anywhere in the image, may take any values in the domain."""

    size: int | tuple[int, int]
    """Required: the patch's side in pixels, or [height, width]."""
    domain: features.Domain = (0.0, 1.0)
    """The range of the pixels' values, and so of those in the patch."""
    channels: int | None = None
    """The number of channels. A run fills it in, for the covering number."""

    training_attack = "patch"
    example: ClassVar[dict[str, Any]] = {"size": 2}

    def __post_init__(self) -> None:
        require(min(self._sides) > 0, "size must be positive.")
        features.check_ends(self.domain)
        ends = [end for pair in features.pairs(self.domain) for end in pair]
        require(all(map(math.isfinite, ends)), "A patch needs a finite domain, such as [0, 1].")

    def for_tasks(self, tasks: Tasks) -> Self:
        return replace(self, channels=math.prod(tasks.train.shape[:-2]))

    def check(self, x: Tensor) -> None:
        height, width = features.image_size(x, "patch")
        fits = self._sides[0] <= height and self._sides[1] <= width
        require(fits, f"threat.size {self.size} does not fit images of {height}×{width} pixels.")
        features.check_domain(self.domain, x)

    def describe(self) -> str:
        return f"any {self._sides[0]}×{self._sides[1]} patch"

    def corners(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The least and the greatest value of each pixel under a patch."""
        low, high = features.domain_box(self.domain, x)
        return x.minimum(low), x.maximum(high)

    def totals(self, values: Tensor) -> Tensor:
        """The sum of values (rows, [channels,] height, width) under each place: (rows, places)."""
        summed = values.reshape(len(values), -1, *values.shape[-2:]).sum(dim=1, keepdim=True)
        return functional.avg_pool2d(summed, self._sides, 1, divisor_override=1).flatten(1)

    def mask(self, x: Tensor, places: Tensor) -> Tensor:
        """The pixels under each row's place, as booleans that broadcast against x."""
        across = x.shape[-1] - self._sides[1] + 1
        starts = (places // across, places % across)
        rows, columns = (
            (index >= start[:, None]) & (index < start[:, None] + side)
            for start, side, length in zip(starts, self._sides, x.shape[-2:], strict=True)
            for index in [torch.arange(length, device=x.device)]
        )
        under = rows[:, :, None] & columns[:, None]
        return under if x.ndim == 3 else under[:, None]

    def contains(self, x: Tensor, candidate: Tensor) -> Tensor:
        changed = doubled(candidate != x)
        covered = self.totals(changed).amax(dim=1) == changed.flatten(1).sum(dim=1)
        low, high = self.corners(x)
        ulp = torch.finfo(x.dtype).eps * candidate.abs()
        inside = (candidate >= low - ulp) & (candidate <= high + ulp)
        return covered.to(x.device) & inside.flatten(1).all(dim=1)

    def sample(self, x: Tensor, generator: torch.Generator) -> Tensor:
        places = torch.randint(self._places(x), (len(x),), generator=generator, device=x.device)
        low, high = self.corners(x)
        values = low.lerp(high, torch.empty_like(x).uniform_(generator=generator))
        return values.where(self.mask(x, places), x)

    def project(self, x: Tensor, candidate: Tensor) -> Tensor:
        values = candidate.clamp(*self.corners(x))
        return self._best(x, values, (candidate - x).square() - (candidate - values).square())

    def extreme(self, x: Tensor, direction: Tensor) -> Tensor:
        low, high = self.corners(x)
        values = high.where(direction > 0, low.where(direction < 0, x))
        return self._best(x, values, direction * (values - x))

    def support(self, x: Tensor, directions: Tensor) -> Tensor:
        down, up = ((end - x).flatten(1)[:, None] for end in self.corners(x))
        gains = (directions * up.where(directions > 0, down)).reshape(-1, *x.shape[1:])
        return self.totals(gains).amax(dim=1).view(len(x), -1)

    def pieces(self, x: Tensor) -> list[Threat]:
        """One box for each place, from the middle outwards, as the middle tends to fail first."""
        count, across = self._places(x), x.shape[-1] - self._sides[1] + 1
        middle = ((count // across - 1) / 2, (across - 1) / 2)
        order = sorted(range(count), key=lambda place: math.dist(divmod(place, across), middle))
        return [PlacedPatch(self, place) for place in order]

    def log_covering_number(self, dimension: int, scale: float) -> float:
        """The number of places, times a grid on the patch's values that is fine enough.

        Before a run has supplied the channels, every count that the dimension allows is covered.
        """
        pixels = math.prod(self._sides)
        values = min(dimension, pixels * (self.channels or dimension))
        width = max(high - low for low, high in features.pairs(self.domain))
        cells = max(1, math.ceil(width * math.sqrt(values) / (2 * scale)))
        return math.log(dimension / (self.channels or 1)) + values * math.log(cells)

    def attack_stages(
        self, setting: AttackSetting, default: Callable[[AttackSetting], list[Attack]]
    ) -> list[Attack]:
        if not setting.seeks_errors:
            return [PatchSearch(tries=8, steps=10)]
        if setting.linear:
            return [PatchSearch(tries=1, steps=1)]
        return [PatchSearch(), PatchSearch(tries=16, steps=10), PatchSearch(tries=96, steps=10)]

    @property
    def _sides(self) -> tuple[int, int]:
        return (self.size, self.size) if isinstance(self.size, int) else self.size

    def _places(self, x: Tensor) -> int:
        return (x.shape[-2] - self._sides[0] + 1) * (x.shape[-1] - self._sides[1] + 1)

    def _best(self, x: Tensor, values: Tensor, gains: Tensor) -> Tensor:
        return values.where(self.mask(x, self.totals(gains).argmax(dim=1)), x)


@dataclass(frozen=True)
class PlacedPatch:
    """A patch in one place, which is a box."""

    patch: Patch
    place: int

    def enclosure(self, x: Tensor) -> tuple[Tensor, Tensor]:
        under = self.patch.mask(x, torch.tensor([self.place], device=x.device))
        low, high = self.patch.corners(x)
        return low.where(under, x), high.where(under, x)

    def contains(self, x: Tensor, candidate: Tensor) -> Tensor:
        return (candidate == candidate.clamp(*self.enclosure(x))).flatten(1).all(dim=1)

    def sample(self, x: Tensor, generator: torch.Generator) -> Tensor:
        low, high = self.enclosure(x)
        return low.lerp(high, torch.empty_like(x).uniform_(generator=generator))


OFFERS = {"patch": Patch}
