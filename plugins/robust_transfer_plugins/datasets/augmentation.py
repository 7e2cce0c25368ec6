"""Random changes to training rows."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from robust_transfer.contracts import Task
from robust_transfer.contracts.data import sampled
from robust_transfer.errors import require


@dataclass(frozen=True)
class Augmentation:
    """Random changes to training rows. `noise` suits any numbers; the other keys need images."""

    shift: int = 0
    """The most pixels that an image moves along each axis."""
    rotate: float = 0
    """The most degrees that an image turns."""
    flip: bool = False
    """Mirror half of the images, left to right."""
    noise: float = 0
    """The size of added Gaussian noise, in standard deviations of each feature over the training
    rows. Categories get none."""
    crop: int = 0
    """Pad each side of an image with this many black pixels, and crop it back at random."""
    cutout: int = 0
    """The side of a black square at a random place, which may overhang the image's edge."""

    def __post_init__(self) -> None:
        require(
            all(0 <= size < math.inf for size in (self.shift, self.rotate, self.noise)),
            "shift, rotate and noise must be finite and not negative.",
        )
        require(min(self.crop, self.cutout) >= 0, "crop and cutout cannot be negative.")

    def applied(self, tasks: Sequence[Task], fixed: Collection[int]) -> tuple[Task, ...]:
        """The tasks with one augmenter between them, since they are trained in mixed batches."""
        if not tasks:
            return ()
        shape = tasks[0].shape
        require(
            len(shape) == 3 or self == Augmentation(noise=self.noise),
            "data.augment: crop, cutout, shift, rotate and flip need images, not inputs of "
            f"shape {shape}.",
        )
        augmenter = Augmenter(self)
        if self.noise:
            tasks_read = sampled(tasks)
            step = -(-sum(map(len, tasks_read)) // 4096)
            x = torch.cat([task.inputs(slice(None, None, step)) for task in tasks_read])
            deviation = self.noise * x.std(dim=0, correction=0)
            deviation.view(-1)[list(fixed)] = 0
            augmenter = Augmenter(self, (deviation, x.amin(dim=0), x.amax(dim=0)))
        return tuple(replace(task, augment=augmenter) for task in tasks)


@dataclass(frozen=True, eq=False)
class Augmenter:
    """Every result lies within the range of the data, and so within the threat's domain."""

    settings: Augmentation
    noise: tuple[Tensor, Tensor, Tensor] | None = None
    """Each feature's deviation, lowest value and highest value."""

    def __call__(self, x: Tensor, generator: torch.Generator) -> Tensor:
        if self.settings.shift or self.settings.rotate or self.settings.flip:
            x = self._moved(x, generator)
        if self.settings.crop:
            x = _cropped(x, self.settings.crop, generator)
        if self.settings.cutout:
            x = _cut_out(x, self.settings.cutout, generator)
        if self.noise is None:
            return x
        deviation, low, high = (part.to(x) for part in self.noise)
        draws = torch.randn(x.shape, generator=generator, device=generator.device).to(x)
        return (x + deviation * draws).clamp(low.minimum(x), high.maximum(x))

    def _moved(self, x: Tensor, generator: torch.Generator) -> Tensor:
        settings, (height, width) = self.settings, x.shape[-2:]
        draws = torch.rand(4, len(x), generator=generator, device=generator.device).to(x)
        right, down = (draws[:2] * (2 * settings.shift + 1)).floor() - settings.shift
        angle = (2 * draws[2] - 1) * math.radians(settings.rotate)
        mirror = torch.where((draws[3] < 0.5) & settings.flip, -1.0, 1.0)
        cos, sin = angle.cos(), angle.sin()
        # The grid runs from -1 to 1 along both axes, whatever their lengths.
        across = (mirror * cos, -sin * height / width, 2 * right / width)
        along = (mirror * sin * width / height, cos, 2 * down / height)
        matrices = torch.stack([*across, *along], dim=1).view(-1, 2, 3)
        grid = functional.affine_grid(matrices, list(x.shape), align_corners=False)
        moved = functional.grid_sample(x, grid, padding_mode="border", align_corners=False)
        return moved.clamp(x.amin((2, 3), keepdim=True), x.amax((2, 3), keepdim=True))


def _black(x: Tensor) -> Tensor:
    """Zero. For an image in other units than 0 to 1, the value in its range nearest to that."""
    low, high = x.amin((1, 2, 3), keepdim=True), x.amax((1, 2, 3), keepdim=True)
    return torch.zeros_like(low).clamp(low, high) * ((low < 0) | (high > 1))


def _cropped(x: Tensor, padding: int, generator: torch.Generator) -> Tensor:
    black, size = _black(x), (2, len(x), 1)
    draws = torch.randint(2 * padding + 1, size, generator=generator, device=generator.device)
    for axis, offset in zip((2, 3), draws.to(x.device) - padding, strict=True):
        source = (torch.arange(x.shape[axis], device=x.device) + offset)[:, None]
        source = source.unsqueeze(5 - axis)
        inside = source.clamp(0, x.shape[axis] - 1)
        x = x.gather(axis, inside.expand_as(x)).where(inside == source, black)
    return x


def _cut_out(x: Tensor, side: int, generator: torch.Generator) -> Tensor:
    """DeVries and Taylor (2017)."""
    covered = []
    for length in x.shape[2:]:
        centre = torch.randint(length, (len(x), 1), generator=generator, device=generator.device)
        place = torch.arange(length, device=x.device) - centre.to(x.device) + side // 2
        covered.append((place >= 0) & (place < side))
    return x.where(~(covered[0][:, None, :, None] & covered[1][:, None, None, :]), _black(x))
