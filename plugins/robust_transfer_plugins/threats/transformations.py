"""A finite set of shifts and rotations of an image."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from robust_transfer.contracts import Attack, AttackSetting
from robust_transfer.errors import require
from robust_transfer.nn.devices import doubled
from robust_transfer_plugins.attacks.enumerate import Enumerate
from robust_transfer_plugins.threats import features


@dataclass(frozen=True)
class Transformations:
    """Turn the image about its centre by one of a few angles, then shift it by whole pixels."""

    shift: int = 1
    """The most pixels that the image moves along each axis, in either direction."""
    angles: tuple[float, ...] = ()
    """The angles in degrees, anticlockwise. Zero is always included."""
    fill: float = 0.0
    """The value of the pixels that come into view."""
    domain: features.Domain = None
    """The range that the pixels lie in. With null, there is no limit."""

    training_attack = "enumerate"
    example: ClassVar[dict[str, Any]] = {"angles": [10]}

    def __post_init__(self) -> None:
        require(self.shift >= 0, "shift cannot be negative.")
        require(
            all(map(math.isfinite, (*self.angles, self.fill))), "angles and fill must be finite."
        )
        features.check_ends(self.domain)
        inside = all(low <= self.fill <= high for low, high in features.pairs(self.domain))
        require(inside, f"fill {self.fill:g} lies outside the domain.")

    def check(self, x: Tensor) -> None:
        size = features.image_size(x, "transformations")
        require(self.shift < min(size), f"threat.shift {self.shift} moves the whole image away.")
        features.check_domain(self.domain, x)

    def describe(self) -> str:
        turns = f" and turns by {', '.join(f'{a:g}°' for a in self.angles)}" if self.angles else ""
        return f"shifts of up to {self.shift} pixel{'s' * (self.shift != 1)}{turns}"

    def variants(self, x: Tensor) -> Iterator[Tensor]:
        height, width = x.shape[-2:]
        for angle in self._angles:
            padded = functional.pad(self._turned(x, angle), [self.shift] * 4, value=self.fill)
            for top, left in itertools.product(range(2 * self.shift + 1), repeat=2):
                yield padded[..., top : top + height, left : left + width].contiguous()

    def contains(self, x: Tensor, candidate: Tensor) -> Tensor:
        gap = (self.project(x, candidate) - candidate).abs().flatten(1).amax(dim=1)
        size = x.abs().flatten(1).amax(dim=1) + abs(self.fill)
        return gap <= 4 * torch.finfo(x.dtype).eps * size

    def project(self, x: Tensor, candidate: Tensor) -> Tensor:
        return features.nearest(self.variants(x), candidate)

    def sample(self, x: Tensor, generator: torch.Generator) -> Tensor:
        drawn = torch.randint(self._count, (len(x),), generator=generator, device=x.device)
        result = x.clone()
        for index, variant in enumerate(self.variants(x)):
            result[drawn == index] = variant[drawn == index]
        return result

    def log_covering_number(self, dimension: int, scale: float) -> float:
        """The log of the number of points, since a finite set covers itself."""
        return math.log(self._count)

    def attack_stages(
        self, setting: AttackSetting, default: Callable[[AttackSetting], list[Attack]]
    ) -> list[Attack]:
        return [Enumerate()]

    @property
    def _angles(self) -> list[float]:
        return sorted({0.0, *(angle % 360 for angle in self.angles)})

    @property
    def _count(self) -> int:
        return len(self._angles) * (2 * self.shift + 1) ** 2

    def _turned(self, x: Tensor, angle: float) -> Tensor:
        """Bilinear, in double precision so that inputs of either precision turn alike."""
        if angle == 0:
            return x
        height, width = x.shape[-2:]
        cos, sin = math.cos(math.radians(angle)), math.sin(math.radians(angle))
        images = doubled(x).reshape(1, -1, height, width) - self.fill
        matrix = [[[cos, -sin * height / width, 0], [sin * width / height, cos, 0]]]
        grid = functional.affine_grid(images.new_tensor(matrix), [1, 1, height, width], False)
        turned = functional.grid_sample(images, grid, align_corners=False) + self.fill
        return turned.reshape(x.shape).to(x.dtype).to(x.device)


OFFERS = {"transformations": Transformations}
