"""What a publisher's image preprocessing does, found by running it on test patterns.

Each family of models has its own rules for sizes and rounding, so its settings are not interpreted
here. The result is checked on a further image, which makes a mistake an error.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from robust_transfer.errors import require

Processor = Callable[[Image.Image], Tensor]
"""From an image to a model's input (channels, height, width)."""
_FILTERS = [Image.Resampling[name] for name in ("BILINEAR", "BICUBIC", "LANCZOS", "NEAREST")]
_GREY_LEVELS = 2.0  # the processor rounds to whole ones after resizing each axis


@dataclass(frozen=True)
class Window:
    """The stretch of one axis that is kept, in pixels, and the filter that resamples it."""

    start: float
    stop: float
    resample: Image.Resampling

    def matrix(self, side: int, size: int) -> Tensor:
        """The linear map (size, side)."""
        basis = Image.fromarray(np.eye(side, dtype=np.float32))
        box = (0, self.start, side, self.stop)
        return torch.from_numpy(np.array(basis.resize((side, size), self.resample, box)))


@dataclass(frozen=True)
class Preprocessing:
    size: tuple[int, int]
    windows: tuple[Window, Window]
    order: tuple[int, ...]
    """For each of the model's channels, the image's."""
    mean: tuple[float, ...]
    std: tuple[float, ...]
    """For pixels from 0 to 1."""


def measure(processor: Processor, channels: int, height: int, width: int) -> Preprocessing:
    """What the processor does to images of this size."""

    def processed(pixels: Tensor) -> Tensor:
        array = pixels.expand(channels, height, width).permute(1, 2, 0).to(torch.uint8).numpy()
        return processor(Image.fromarray(array if channels > 1 else array[..., 0])).double()

    def centre(colour: Tensor) -> Tensor:
        image = processed(colour.view(-1, 1, 1))
        return image[:, image.shape[1] // 2, image.shape[2] // 2]

    black = centre(torch.zeros(channels))
    gains = torch.stack([centre(colour) - black for colour in 255 * torch.eye(channels)], dim=1)
    gain, order = gains.max(dim=1)

    def levels(pixels: Tensor) -> Tensor:
        return 255 * (processed(pixels) - black.view(-1, 1, 1)) / gain.view(-1, 1, 1)

    # In the middle of the range, no filter overshoots into clipping.
    generator = torch.Generator().manual_seed(0)
    noise = torch.randint(80, 176, (channels, height, width), generator=generator).float()
    column, row, shorter = noise[0, :, 0], noise[0, 0], min(height, width)
    expected = levels(noise)
    _, rows, columns = expected.shape
    reach = max(rows, columns) / shorter
    down = _window(column, levels(column[:, None])[0, :, columns // 2], reach)
    across = _window(row, levels(row)[0, rows // 2], reach)
    found = down.matrix(height, rows) @ noise[order] @ across.matrix(width, columns).T
    require(
        (found - expected).abs().max() <= _GREY_LEVELS,
        f"The publisher's preprocessing does more to {height}×{width} images than to resize, crop "
        "and normalise them. Set `resize: bilinear`, and give size, mean and std yourself.",
    )
    mean, std = (
        tuple(round(value, 6) for value in values.tolist()) for values in (-black / gain, 1 / gain)
    )
    return Preprocessing((rows, columns), (down, across), tuple(order.tolist()), mean, std)


def _window(line: Tensor, result: Tensor, zoom: float) -> Window:
    """The resizing and central crop that best explain how one line of pixels became `result`.

    `zoom` is the factor by which the image would be enlarged if its shorter side were not cropped.
    """
    side, size, wanted = len(line), len(result), result.numpy()
    image, errors = Image.fromarray(line[None].numpy()), {}
    for resample in _FILTERS:
        for length in range(size, max(size, side, int(1.5 * zoom * side)) + 1):
            resized = np.asarray(image.resize((length, 1), resample))[0]
            for start in {(length - size) // 2, (length - size + 1) // 2}:
                window = Window(start * side / length, (start + size) * side / length, resample)
                errors[window] = np.square(resized[start : start + size] - wanted).sum()
    return min(errors, key=errors.__getitem__)
