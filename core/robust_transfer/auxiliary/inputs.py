"""Layers that turn the target's raw inputs into what a model expects.

Cropping and resizing are written as linear layers, so every certifier has a rule for them.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn

from robust_transfer.auxiliary.origins import Found
from robust_transfer.auxiliary.preprocessing import Preprocessing, Window, measure
from robust_transfer.config.auxiliary import AuxiliaryConfig
from robust_transfer.contracts import Task, Tasks
from robust_transfer.errors import require
from robust_transfer.nn import Normalize
from robust_transfer.nn.affine import linear_layer
from robust_transfer.nn.layers import Permute, Reshape


def input_layers(
    entry: AuxiliaryConfig, found: Found, tasks: Tasks
) -> tuple[nn.Sequential, list[str]]:
    """The layers, and warnings that complete "The model ..."."""
    inputs, preferred, published = tasks.described_inputs, dict(found.preferred), None
    shape, white, doubts = tuple(inputs.shape), None, list[str]()
    if found.processor and len(shape) in (2, 3):
        published = measure(found.processor, preferred["channels"], *shape[-2:])
        if not (entry.mean and entry.std):
            white, doubts = _white(tasks)
        preferred["size"] = published.size
        for key in ("mean", "std"):
            preferred[key] = tuple((white or 1) * value for value in getattr(published, key))
    entry = replace(entry, **{k: v for k, v in preferred.items() if getattr(entry, k) is None})
    layers: list[nn.Module] = []
    names = tuple(inputs.names or ())
    if found.features and names and entry.match == "names" and found.features != names:
        layers.append(_columns(found.features, names))
        shape = (len(found.features),)
    if entry.crop or entry.size or entry.channels:
        require(
            len(shape) in (2, 3),
            f"crop, size and channels are for images, but the target's inputs have shape {shape}.",
        )
        if len(shape) == 2:
            layers.append(Reshape(shape := (1, *shape)))
        layers, shape = _resized(layers, shape, entry, published, white)
    if entry.mean or entry.std:
        layers.append(_normalization(entry.mean or (0.0,), entry.std or (1.0,), shape))
    wanted = entry.shape or found.shape or shape
    if len(shape) == 3 and shape != wanted == (*shape[1:], shape[0]) and not entry.shape:
        layers.append(Permute((0, 2, 3, 1)))  # the model has its channels last
    elif wanted != shape:
        # Two image shapes with as many values are not the same pixels in another layout.
        flat = entry.shape or min(len(wanted), len(shape)) == 1 or len(wanted) != len(shape)
        require(
            flat and math.prod(wanted) == math.prod(shape),
            f"{found.name} takes inputs of shape {wanted}, but the target gives {shape}."
            + " Set size, crop or channels to bridge them." * (len(shape) > 1),
        )
        layers.append(Reshape(wanted))
    return nn.Sequential(*layers), doubts


def _white(tasks: Tasks) -> tuple[float | None, list[str]]:
    """The value of a white pixel, or None if the inputs do not seem to be plain pixels."""
    if tasks.described_inputs.encoding.get("bytes") == "as_is":
        return 255, []
    ends = Task("ends", tasks.train.extremes(), tasks.train.y[:2], None).inputs()
    low, high = float(ends.min()), float(ends.max())
    if low >= 0 and high <= 1:
        return 1, []
    white = 255 if low >= 0 and 128 < high <= 255 else None
    return white, [
        f"takes the inputs for pixels from 0 to {white or 1}, and they run from {low:.3g} to "
        f"{high:.3g}. If that is wrong, give `mean` and `std` in the data's own units."
    ]


def _columns(wanted: tuple[str, ...], given: tuple[str, ...]) -> nn.Module:
    places = {name.strip().casefold(): index for index, name in enumerate(given)}
    lacking = [name for name in wanted if name.strip().casefold() not in places]
    require(
        not lacking,
        f"It needs the features {', '.join(map(repr, lacking[:10]))}, which the target lacks. "
        "If only the names differ, set match: position.",
    )
    order = [given.index(n) if n in given else places[n.strip().casefold()] for n in wanted]
    return linear_layer(torch.eye(len(given))[order])


def _resized(
    layers: list[nn.Module],
    shape: tuple[int, ...],
    entry: AuxiliaryConfig,
    published: Preprocessing | None,
    white: float | None,
) -> tuple[list[nn.Module], tuple[int, ...]]:
    channels, *sides = shape
    require(
        (entry.crop or 0) <= min(sides),
        f"crop is {entry.crop}, but the target's images are {sides[0]}×{sides[1]}.",
    )
    kept = [entry.crop or side for side in sides]
    size = [entry.size] * 2 if isinstance(entry.size, int) else list(entry.size or kept)
    windows = published.windows if published else (None, None)
    if size != sides or kept != sides or (published and not entry.crop):
        for side, length, window in reversed(list(zip(sides, size, windows, strict=True))):
            matrix = _resampling(side, entry.crop, length, window)
            layers = [*layers, linear_layer(matrix), Permute((0, 1, 3, 2))]
            if white and (matrix < 0).any():
                # An image file would clip what the filter overshoots. Half a grey level of room
                # keeps the gradient of areas that are exactly black or white.
                layers.append(nn.Hardtanh(-white / 510, white + white / 510))
    if entry.channels not in (None, channels):
        require(channels in (1, 3), f"The target's {channels} channels are neither grey nor RGB.")
        mix = nn.Conv2d(channels, entry.channels, 1, bias=False)
        luma = [0.299, 0.587, 0.114] if channels == 3 else [1.0] * 3
        mix.weight.data = torch.tensor(luma).view_as(mix.weight)
        layers, channels = [*layers, mix], entry.channels
    if published and published.order != tuple(range(channels)) and channels == 3:
        swap = nn.Conv2d(3, 3, 1, bias=False)
        swap.weight.data = torch.eye(3)[list(published.order)].view_as(swap.weight)
        layers = [*layers, swap]
    return layers, (channels, *size)


def _resampling(side: int, crop: int | None, size: int, window: Window | None) -> Tensor:
    """The matrix (size, side) that crops one axis and resizes it, with antialiasing.

    `window` is the publisher's way, whose crop gives way to the user's. Otherwise it is bilinear.
    """
    kept = crop or side
    start = (side - kept) // 2
    if window:
        window = replace(window, start=0, stop=crop) if crop else window
        return nn.functional.pad(window.matrix(kept, size), (start, side - kept - start))
    basis = torch.eye(side)[None, None, :, start : start + kept]
    resized = nn.functional.interpolate(basis, (side, size), mode="bilinear", antialias=True)
    matrix: Tensor = resized[0, 0].T
    return matrix


def _normalization(
    mean: tuple[float, ...], std: tuple[float, ...], shape: tuple[int, ...]
) -> Normalize:
    count = max(len(mean), len(std))
    require(
        count in (1, shape[0], math.prod(shape)) and {len(mean), len(std)} <= {1, count},
        f"mean and std need one number, one a channel or one a feature for inputs {shape}.",
    )
    layer = Normalize((count, *[1] * (len(shape) - 1)) if count in (1, shape[0]) else shape)
    for buffer, values in ((layer.mean, mean), (layer.deviation, std)):
        buffer.view(-1).copy_(torch.tensor(values))
    return layer
