"""What all sets of labelled images share: their size, and taking another set as the source."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from torch import Tensor

from robust_transfer.contracts.data import Dataset, Doubt, Inputs, NewRows, Tasks
from robust_transfer.errors import InputError, require
from robust_transfer_plugins.datasets import limits
from robust_transfer_plugins.datasets.array_files import read_array
from robust_transfer_plugins.datasets.array_inputs import unlabelled_rows
from robust_transfer_plugins.datasets.arrays import Arrays
from robust_transfer_plugins.datasets.assembly import Rows, Splits, tasks_of
from robust_transfer_plugins.datasets.holding import Streamable, rows_in
from robust_transfer_plugins.datasets.image_files import PEAK, ImageFiles, has_colour, pixels
from robust_transfer_plugins.datasets.names import Array, Names

if TYPE_CHECKING:
    from PIL.Image import Image

LARGEST_DEFAULT_SIDE = 256
_SURVEYED = 200
_DIM = 0.25

Album = tuple[Rows, Callable[[int], "Image"]]
"""The rows of a set, and a function that decodes the image of one."""


@dataclass(frozen=True, kw_only=True)
class Pictures(Streamable):
    size: int | tuple[int, int] | None = None
    """A side, or [height, width], that every image is stretched to. With null, it is the most
    common size, up to 256 a side."""
    crop: int | None = None
    """Keep only the central square of this side, before resizing."""
    channels: Literal[1, 3] | None = None
    """1 for grey or 3 for colour. With null, it is 3 if the images have colour."""
    source: Dataset | None = None
    """Another set of images, whose tasks become sources. It is resized to match, and has its own
    `crop`, `classes` and `source_size`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        sides = np.ravel([1 if self.size is None else self.size])
        require(sides.min() > 0, f"size must be positive, not {self.size}.")
        require(self.crop is None or self.crop > 0, f"crop must be positive, not {self.crop}.")
        if self.source is not None:
            require(
                isinstance(self.source, Pictures) and self.source.source is None,
                "source must be `images` or a named set such as `mnist`, with no source itself.",
            )

    def album(self) -> AbstractContextManager[Album]:
        raise NotImplementedError

    def load(self, generator: torch.Generator) -> Tasks:
        with self.album() as (rows, image):
            plan = self.plan(rows, generator)
            shape = self._shape(image, plan.reference)
            seen: Counter[str] = Counter()
            exposure = _Exposure(image)

            def watched(row: int) -> "Image":
                found = exposure.image(row)
                seen["resized"] += _cropped(found, self.crop) != shape[1:]
                seen["greyed"] += shape[0] == 1 and self.channels is None and has_colour(found)
                return found

            inputs = Inputs(shape, encoding={"crop": self.crop})
            tasks = self.build(plan, self._reader(plan, image, watched, shape), inputs)
            if self.has_unlabelled:
                tasks = self._with_unlabelled_images(tasks, plan, image, generator)
        resized = f"{seen['resized']:,} were resized"
        if self.streams(rows_in(plan), shape, 1):
            resized = "any of another size are resized"
        note = f"Images have the shape {shape} and lie in [0, 1]; {resized}."
        warnings = (*tasks.warnings, *exposure.warnings("images"))
        tasks = replace(tasks, notes=(*tasks.notes, note), warnings=warnings)
        if seen["greyed"]:
            warning = f"{seen['greyed']:,} colour images are read as grey, like most of the others."
            tasks = replace(tasks, warnings=(*tasks.warnings, f"{warning} See data.channels."))
        return self._with_source(tasks, generator)

    def _with_unlabelled_images(
        self, tasks: Tasks, plan: Splits, own: Callable[[int], "Image"], generator: torch.Generator
    ) -> Tasks:
        given, shape = self.unlabelled_source, tasks.train.shape

        def decoded(image: Callable[[int], "Image"], rows: Array | int) -> Tasks:
            identity = image.identity if isinstance(image, ImageFiles) else ""
            source = _PictureRows(image, shape, self.crop, identity)
            return self.with_unlabelled(tasks, source, rows, generator)

        if given is None:
            return decoded(own, plan.unlabelled)
        if not isinstance(given, Path) or given.suffix.casefold() in (".npy", ".npz"):
            source, count, tasks = unlabelled_rows(given, tasks, _ARRAY_ENCODING)
            return self.with_unlabelled(tasks, source, count, generator)
        with ImageFiles(given) as files:
            return decoded(files, len(files.names))

    def _reader(
        self,
        plan: Splits,
        image: Callable[[int], "Image"],
        watched: Callable[[int], "Image"],
        shape: tuple[int, ...],
    ) -> Callable[[Array], Tensor]:
        """`watched` decodes every image that is held, and a sample of those that are streamed."""
        if not self.streams(rows_in(plan), shape, 1):
            _check_size(rows_in(plan), shape)
            return lambda rows: stack(watched, rows, shape, self.crop)
        _check_size(min(rows_in(plan), _SURVEYED), shape)
        for row in _surveyed(plan.reference) if plan.sources or plan.target else ():
            watched(row)
        identity = image.identity if isinstance(image, ImageFiles) else ""
        return self.lazy_reader(plan, _PictureRows(image, shape, self.crop, identity))

    @staticmethod
    def read_new_rows(source: Any, inputs: Inputs) -> NewRows:
        """New rows from an image, a folder or zip of images, or arrays of the model's shape."""
        rows = _read_new_rows(Path(source), inputs)
        as_is = inputs.encoding.get("bytes") == "as_is"  # the model takes pixels from 0 to 255
        return replace(rows, x=rows.x.float()) if as_is else rows

    @classmethod
    def read_inputs(cls, path: Path, inputs: Inputs) -> tuple[Tensor, list[str]]:
        rows = cls.read_new_rows(path, inputs)
        return rows.x, rows.names

    @staticmethod
    def explain_encoding(inputs: Inputs) -> list[str]:
        (channels, height, width), crop = inputs.shape, inputs.encoding.get("crop")
        mode = "RGB" if channels == 3 else "grey (Pillow's mode L)"
        cropping = f"Keep the central {crop} by {crop} pixels, or as many as the image has."
        return [
            "Turn the image upright by its EXIF tag, and lay any transparency over white.",
            *([cropping] if crop else []),
            f"Convert it to {mode}, with 8 bits a channel.",
            f"Resize it to a width of {width} and a height of {height}, as Pillow's BILINEAR does.",
            "Order the axes as (channels, height, width).",
            *([] if inputs.encoding.get("bytes") == "as_is" else ["Divide by 255."]),
        ]

    def _shape(self, image: Callable[[int], "Image"], reference: Array) -> tuple[int, int, int]:
        sizes: Counter[tuple[int, int]] = Counter()
        colour = False
        if self.size is None or self.channels is None:
            for row in _surveyed(reference):
                found = image(row)
                sizes[_cropped(found, self.crop)] += 1
                colour = colour or has_colour(found)
        channels = self.channels or (3 if colour else 1)
        if self.size is not None:
            height, width = (self.size, self.size) if isinstance(self.size, int) else self.size
            return channels, height, width
        height, width = sizes.most_common(1)[0][0]
        shrink = min(1, LARGEST_DEFAULT_SIDE / max(height, width))
        return channels, max(1, round(height * shrink)), max(1, round(width * shrink))

    def _with_source(self, tasks: Tasks, generator: torch.Generator) -> Tasks:
        if not isinstance(self.source, Pictures):
            return tasks
        source = replace(self.source, source_size=self.source.source_size or self.source_size)
        source = replace(source, stream=self.stream) if source.stream is None else source
        inputs = tasks.described_inputs
        with source.album() as (rows, image):
            if rows.tasks is None and isinstance(rows.labels, Names):
                rows = replace(rows, tasks=Names(np.zeros_like(rows.labels.codes), ("source",)))
            plan = source.plan_as_sources(rows, int(torch.randint(2**62, (), generator=generator)))
            exposure = _Exposure(image)
            read = source._reader(plan, image, exposure.image, inputs.shape)
            used, held = (tasks_of(parts, read) for parts in (plan.sources, plan.source_tests))
        for task in used:
            require(task.y.unique().numel() > 1, f"data.source: {task.name!r} has only one class.")
        taken = {task.name for task in (tasks.train, *tasks.sources)}
        used, held = (
            [replace(t, name=f"source-{t.name}") if t.name in taken else t for t in group]
            for group in (used, held)
        )
        augmenter = source if source.augment else self
        return replace(
            tasks,
            sources=augmenter.augmented([*tasks.sources, *used], inputs),
            source_tests=(*tasks.source_tests, *held),
            notes=(*tasks.notes, *(f"Source: {note}" for note in plan.notes)),
            warnings=(*tasks.warnings, *plan.warnings, *exposure.warnings("source images")),
        )


@dataclass(frozen=True, eq=False)
class _PictureRows:
    image: Callable[[int], "Image"]
    shape: tuple[int, ...]
    crop: int | None
    identity: str

    dtype = torch.uint8

    def read(self, rows: Sequence[int], seed: int) -> Tensor:
        try:
            return stack(self.image, np.asarray(rows), self.shape, self.crop)
        except InputError as error:
            raise InputError(
                f"{error} Put a sound image in its place, under the same name: a run that it "
                "stopped can then be resumed."
            ) from error


def _surveyed(rows: Array) -> Array:
    return rows[:: -(-len(rows) // _SURVEYED)]


class _Exposure:
    """Decodes images, and keeps track of how much of their range the deep ones use."""

    def __init__(self, image: Callable[[int], "Image"]) -> None:
        self._image = image
        self._peaks: list[float] = []

    def image(self, row: int) -> "Image":
        found = self._image(row)
        if PEAK in found.info:
            self._peaks.append(found.info[PEAK])
        return found

    def warnings(self, what: str) -> list[str]:
        if (peak := max(self._peaks, default=1)) >= _DIM:
            return []
        return [
            f"{len(self._peaks):,} {what} of 16 bits or more reach only {peak:.1%} of their range, "
            f"so they are dark and keep at most {round(255 * peak) + 1} of 256 grey levels. "
            "Stretch them to the full range, or use the dataset `arrays`."
        ]


_ARRAY_ENCODING = {"layout": "channels_last", "bytes": True}


def _cropped(image: "Image", crop: int | None) -> tuple[int, int]:
    limit = crop or max(image.size)
    return min(image.height, limit), min(image.width, limit)


def _read_new_rows(path: Path, inputs: Inputs) -> NewRows:
    shape, crop = tuple(inputs.shape), inputs.encoding.get("crop")
    if path.suffix.casefold() in (".npy", ".npz"):
        encoding = {**_ARRAY_ENCODING, "bytes": inputs.encoding.get("bytes", True)}
        return NewRows(*Arrays.read_inputs(path, Inputs(shape, encoding=encoding)))
    if path.is_file() and "ubyte" in path.name:
        raw = read_array(path)
        require(raw.ndim == 3 and raw.dtype == np.uint8, f"{path} does not hold IDX images.")
        return _new_images(from_array(raw), list(map(str, range(len(raw)))), path, shape, crop)
    with ImageFiles(path) as files:
        names = files.names
        return _new_images(lambda row: files.image(names[row]), names, path, shape, crop)


def _new_images(
    image: Callable[[int], "Image"],
    names: list[str],
    path: Path,
    shape: tuple[int, ...],
    crop: int | None,
) -> NewRows:
    resized: list[int] = []

    def watched(row: int) -> "Image":
        found = image(row)
        if _cropped(found, crop) != shape[1:]:
            resized.append(int(row))
        return found

    x = stack(watched, np.arange(len(names)), shape, crop)
    if not resized:
        return NewRows(x, names)
    message = (
        f"{path}: {len(resized):,} of {len(names):,} images, such as {names[resized[0]]!r}, were "
        f"resized to {shape[1]}×{shape[2]} pixels. The threat applies to the resized images."
    )
    return NewRows(x, names, (Doubt("resized", None, resized, message),))


def stack(
    image: Callable[[int], "Image"], rows: Array, shape: tuple[int, ...], crop: int | None
) -> Tensor:
    """Decode straight into the one tensor that holds the rows."""
    _check_size(len(rows), shape)
    x = np.empty((len(rows), *shape), dtype=np.uint8)
    for place, row in enumerate(rows):
        x[place] = pixels(image(row), shape, crop)
    return torch.from_numpy(x)


def from_array(x: Array) -> Callable[[int], "Image"]:
    """For bytes of shape (rows, height, width) or (rows, height, width, 3)."""
    from PIL import Image

    return lambda row: Image.fromarray(x[row])


def _check_size(rows: int, shape: tuple[int, ...]) -> None:
    what = f"data.size: holding {rows:,} images of shape {shape}"
    limits.check_size(rows * math.prod(shape), what)
