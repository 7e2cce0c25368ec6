"""scikit-learn's digits as a change of writer: the same question, asked of altered images."""

from dataclasses import dataclass

import torch
from torch import Tensor

from robust_transfer.contracts import Inputs, Task, Tasks
from robust_transfer.errors import require
from robust_transfer_plugins.datasets.arrays import Arrays

CLASSES = ("even", "odd")


@dataclass(frozen=True)
class SlantedDigits:
    """Is an 8×8 digit even or odd? The source's digits are upright, and the target's lean."""

    slant: float = 0.2
    """How far a row of pixels moves sideways, for each pixel of height."""
    decoys: int = 0
    """The number of further sources that teach nothing, because their pixels are shuffled."""
    source_size: int = 800
    """The number of upright images in the source."""
    train_size: int = 40
    """The number of the target's training images."""
    validation_size: int = 0
    """The number of the target's validation images."""

    def __post_init__(self) -> None:
        require(abs(self.slant) <= 1, "slant must lie between -1 and 1.")
        require(min(self.decoys, self.validation_size) >= 0, "Sizes cannot be negative.")
        require(
            min(self.source_size, self.train_size) > 1, "source_size and train_size must exceed 1."
        )

    def load(self, generator: torch.Generator) -> Tasks:
        from sklearn.datasets import load_digits  # slow to import

        images, digits = load_digits(return_X_y=True)
        x, y = torch.tensor(images).float().view(-1, 1, 8, 8) / 16, torch.tensor(digits) % 2
        sizes = [self.source_size, self.train_size, self.validation_size]
        require(
            sum(sizes) < len(x), f"data: the sizes leave none of the {len(x):,} images for testing."
        )
        order = torch.randperm(len(x), generator=generator)
        source, *parts = order.split([*sizes, len(x) - sum(sizes)])
        train, validation, test = (
            Task("slanted", self._slanted(x[rows]), y[rows], CLASSES) for rows in parts
        )
        sources = [Task("upright", x[source], y[source], CLASSES)]
        for index in range(self.decoys):
            shuffled = x[source].flatten(1)[:, torch.randperm(64, generator=generator)]
            sources.append(Task(f"decoy-{index}", shuffled.view(-1, 1, 8, 8), y[source], CLASSES))
        inputs = Inputs((1, 8, 8), encoding={"layout": "channels_last", "bytes": True})
        return Tasks(tuple(sources), train, test, validation or None, inputs=inputs)

    def _slanted(self, x: Tensor) -> Tensor:
        """Shear about the middle row, interpolating between neighbouring pixels."""
        places = torch.arange(8.0)
        origins = places + self.slant * (places[:, None] - 3.5)
        shares = (1 - (origins[..., None] - places).abs()).clamp_min(0)
        return torch.einsum("nchs,hws->nchw", x, shares).clamp(0, 1)

    read_inputs = staticmethod(Arrays.read_inputs)


OFFERS = {"slanted_digits": SlantedDigits}
