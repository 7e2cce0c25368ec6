"""Random changes to one window of an input, for searches that use no gradients."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from random import Random
from typing import cast

import torch
from torch import Tensor

from robust_transfer import AttackProblem
from robust_transfer.contracts import WholeBall
from robust_transfer_plugins.attacks.region import AllowedSet, Cube, edge_point, norm_of, total

Window = tuple[slice, slice, slice, slice]


def as_images(x: Tensor) -> Tensor:
    """A view of contiguous rows as (rows, channels, height, width).

    Flat rows are one line, or a square if they could be a flattened image.
    """
    if x.ndim == 2:
        side = math.isqrt(x.shape[1])
        return x.view(len(x), 1, side if side >= 8 and side**2 == x.shape[1] else 1, -1)
    if x.ndim == 4 and x.shape[3] <= 4 < x.shape[1]:
        return x.movedim(3, 1)
    return x.view(len(x), -1, *x.shape[-2:])


@dataclass(frozen=True, eq=False)
class Windows:
    """All rows of a batch change the same window at a time, each in its own way."""

    channels: int
    height: int
    width: int
    random: Random

    @classmethod
    def of(cls, problem: AttackProblem) -> "Windows":
        seed = torch.randint(2**62, (), generator=problem.generator, device=problem.x.device)
        _, channels, height, width = as_images(problem.x.contiguous()).shape
        return cls(channels, height, width, Random(int(seed)))

    def size(self, area: float, least: int = 1) -> tuple[int, int]:
        """The sides of a window that covers this share of the input."""
        cells = area * self.height * self.width
        tall = min(self.height, max(least, round(math.sqrt(cells))))
        return tall, min(self.width, max(least, tall, round(cells / tall) * (tall == self.height)))

    def anywhere(self, size: tuple[int, int]) -> Window:
        top = self.random.randint(0, self.height - size[0])
        left = self.random.randint(0, self.width - size[1])
        return slice(None), slice(None), slice(top, top + size[0]), slice(left, left + size[1])

    def tiles(self, area: float) -> Iterator[Window]:
        """Windows that cover the input once, in random order, on a randomly shifted grid.

        Colour channels take turns. Many channels change together, which bounds the count.
        """
        tall, wide = self.size(area)
        deep = 1 if self.channels <= 4 else self.channels
        tops = range(-self.random.randrange(tall), self.height, tall)
        lefts = range(-self.random.randrange(wide), self.width, wide)
        corners = list(product(range(0, self.channels, deep), tops, lefts))
        self.random.shuffle(corners)
        for front, top, left in corners:
            rows, columns = slice(max(top, 0), top + tall), slice(max(left, 0), left + wide)
            yield slice(None), slice(front, front + deep), rows, columns


def _signs(like: Tensor, generator: torch.Generator, width: int = 1) -> Tensor:
    """A random sign for each row and channel of an image view: (rows, channels, 1, width)."""
    blank = like.new_empty(*like.shape[:2], 1, width)
    return blank.bernoulli_(0.5, generator=generator).mul_(2).sub_(1)


def first_point(problem: AttackProblem, region: AllowedSet, windows: Windows) -> Tensor:
    """Square's start: vertical stripes for linf, and a tiling of peaks for l2."""
    pattern = torch.zeros_like(problem.x, memory_format=torch.contiguous_format)
    images, norm = as_images(pattern), norm_of(problem.threat)
    if norm == math.inf:
        images += _signs(images, problem.generator, windows.width)
    elif norm == 2:
        for window in windows.tiles(1 / 25):
            tile = images[window]
            tile += _peaks(tile, windows) * _signs(tile, problem.generator)
    else:
        return edge_point(problem)
    return region.advance(problem.x, pattern, 1.0)


def to_corner(point: Tensor, cube: Cube, window: Window, generator: torch.Generator) -> Tensor:
    """Square's linf move: each channel of the window goes to one end of its range."""
    candidate = point.clone(memory_format=torch.contiguous_format)
    now, lower, upper = (as_images(t)[window] for t in (candidate, cube.lower, cube.upper))
    high = torch.rand(*now.shape[:2], 1, 1, generator=generator, device=now.device) < 0.5
    same = (upper.where(high, lower) == now).flatten(1).all(dim=1)  # that would waste a query
    now.copy_(upper.where(high ^ same[:, None, None, None], lower))
    return candidate


def move_mass(problem: AttackProblem, point: Tensor, windows: Windows, area: float) -> Tensor:
    """Square's l2 move: the budget of two windows, and any that is unspent, goes to the first."""
    radii = cast(WholeBall, problem.threat).ball(point).radii
    change = ((point - problem.x) / radii).nan_to_num(0.0, 0.0, 0.0).contiguous()
    images, size = as_images(change), windows.size(area, least=3 if windows.height > 1 else 1)
    gaining, losing = windows.anywhere(size), windows.anywhere(size)
    shape = _peaks(images[gaining], windows) * _signs(images, problem.generator)
    shape = _unit(shape + _unit(images[gaining]))
    images[gaining], images[losing] = 0, 0
    freed = (1 - total(images.square())).clamp_min(0) / images.shape[1]
    images[gaining] = shape * freed.sqrt()
    return problem.x + change * radii


def nudge(
    problem: AttackProblem, region: AllowedSet, point: Tensor, window: Window, share: float
) -> Tensor:
    """A move for any threat with a projection: a step that pushes the window one way."""
    pattern = torch.zeros_like(point, memory_format=torch.contiguous_format)
    images = as_images(pattern)
    images[window] = _signs(images[window], problem.generator)
    return region.advance(point, pattern, share)


def _unit(images: Tensor) -> Tensor:
    """Each channel scaled to length 1."""
    return images / images.square().sum(dim=(2, 3), keepdim=True).sqrt().clamp_min(1e-12)


def _peaks(like: Tensor, windows: Windows) -> Tensor:
    """Two opposite peaks that fill the window, side by side or one above the other."""
    tall, wide = like.shape[2:]
    if tall > 1 and windows.random.random() < 0.5:
        return _side_by_side(wide, tall).T.to(like)
    return _side_by_side(tall, wide).to(like)


@lru_cache(maxsize=256)
def _side_by_side(tall: int, wide: int) -> Tensor:
    def peak(columns: int) -> Tensor:
        down, across = ((torch.arange(n) - n // 2).abs() for n in (tall, columns))
        rings = torch.arange(1.0, max(tall, columns) // 2 + 2) ** -2
        return rings.flip(0).cumsum(0).flip(0)[down[:, None].maximum(across)]

    both = torch.cat([peak(wide // 2), -peak(wide - wide // 2)], dim=1)
    length: Tensor = both.norm()
    return both / length
