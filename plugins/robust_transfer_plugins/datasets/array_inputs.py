"""An array of inputs: reading it, checking it, and bringing it into the model's layout."""

import math
from collections.abc import Mapping, Sized
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import Dataset as TorchDataset

from robust_transfer.contracts import Inputs, Tasks
from robust_transfer.errors import InputError, require
from robust_transfer.lazy import ArrayRows, DatasetRows, RowSource
from robust_transfer.lazy.sources import RANDOM, plain
from robust_transfer_plugins.datasets.array_files import Archive, read_array
from robust_transfer_plugins.datasets.names import Array, find

_CHANNELS = (1, 3, 4)


def as_array(value: Any, key: str) -> Array:
    if isinstance(value, str | Path):
        require(
            not Path(value).name.startswith("<"),
            f"{key} was a Python object, which a run does not store. Pass it again.",
        )
        return read_array(Path(value), mapped=key == "data.x")
    try:
        if hasattr(value, "columns") and key in ("data.x", "data.unlabelled"):
            return np.asarray(value.to_numpy(dtype=np.float32, na_value=np.nan))
        array = np.asarray(plain(value))
        if array.dtype == object and array.ndim:
            for row, item in enumerate(array.flat):
                absent = item is None or str(item) in ("nan", "<NA>", "NaT")
                require(not absent, f"{key} has a missing value at index {row}.")
            array = np.array(array.tolist())
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        hint = " The dataset `table` encodes text columns." if hasattr(value, "columns") else ""
        raise InputError(f"{key} is not a rectangular array of numbers.{hint}") from error
    return array


def checked_inputs(x: Array, what: str, convert: bool = True) -> Array:
    """Without `convert`, no value is read."""
    require(x.dtype.kind in "biuf", f"{what} must hold real numbers, not {x.dtype}.")
    require(x.ndim and x.size, f"{what} is empty, with shape {x.shape}.")
    x = x[:, None] if x.ndim == 1 else x
    if x.dtype == np.uint8 or not convert:
        return x
    with np.errstate(over="ignore"):
        x = x.astype(np.float32, copy=False)
    if not (math.isfinite(x.min()) and math.isfinite(x.max())):
        index = np.unravel_index(np.isfinite(x).argmin(), x.shape)
        raise InputError(f"{what} is {x[index]} at index {[int(i) for i in index]}.")
    return x


def layout_of(shape: tuple[int, ...], setting: str, what: str) -> str:
    if setting != "auto":
        return setting
    if len(shape) != 4:
        return "channels_first" if len(shape) == 3 else "as_is"
    first, last = shape[1] in _CHANNELS, shape[3] in _CHANNELS
    require(
        not (first and last),
        f"{what} has shape {shape}, so its channels could come first or last. "
        "Set data.layout to channels_first or channels_last.",
    )
    return "channels_last" if last else "channels_first"


def in_layout(x: Array, layout: str) -> Array:
    if layout != "as_is" and x.ndim == 3:
        return x[:, None]
    return x.transpose(0, 3, 1, 2) if layout == "channels_last" and x.ndim == 4 else x


def inputs_in_file(path: Path, inputs: Inputs, mapped: bool = False) -> Array:
    if path.suffix.casefold() != ".npz":
        return read_array(path, mapped)
    archive = Archive(path)
    key = archive.keys[0] if len(archive.keys) == 1 else inputs.encoding.get("key", "x")
    return archive[archive.keys[find(key, archive.keys, str(path), "array")]]


def like_inputs(raw: Array, inputs: Inputs, where: str) -> Array:
    """New rows in the layout of the model's inputs. Bytes and plain numbers must not be mixed."""
    layouts = (inputs.encoding.get("layout", "as_is"), "as_is", "channels_first")
    forms = (in_layout(raw, layout) for layout in layouts)
    x = next((form for form in forms if form.shape[1:] == tuple(inputs.shape)), raw)
    require(
        x.shape[1:] == tuple(inputs.shape),
        f"{where} has shape {raw.shape}, but the model takes rows of shape "
        f"{tuple(inputs.shape)}, along a first axis.",
    )
    if inputs.encoding.get("bytes") == "as_is":
        return x
    require(
        x.dtype != np.uint8 or inputs.encoding.get("bytes", True) or len(inputs.shape) == 3,
        f"{where} holds bytes, which stand for x / 255, but the model was trained on plain "
        "numbers. Save it as floats.",
    )
    if x.dtype != np.uint8 and inputs.encoding.get("bytes"):
        require(
            x.max() <= 1 + 1e-6,
            f"{where} has values up to {x.max():g}, but the model takes pixels: "
            "uint8, or floats in [0, 1].",
        )
    return x


def unlabelled_rows(
    given: Any, tasks: Tasks, encoding: Mapping[str, Any]
) -> tuple[RowSource, int, Tasks]:
    """The rows of a file, an array or a torch Dataset; their number; and the tasks, with a caveat
    if random transforms could hide copies among them.
    """
    what, inputs = "data.unlabelled", replace(tasks.described_inputs, encoding=encoding)
    if isinstance(given, TorchDataset):
        require(isinstance(given, Sized), f"{what} must be a Dataset that has a length.")
        source = DatasetRows([_WithoutLabels(given)], what)
        source.arrange = partial(like_inputs, inputs=inputs, where=what)
        if source.randomness()[0].any():
            tasks = replace(tasks, caveats=(*tasks.caveats, RANDOM))
        return source, len(source), tasks
    if hasattr(given, "columns") and inputs.names:
        columns = [str(name) for name in given.columns]
        given = given.iloc[:, [find(name, columns, what, "column") for name in inputs.names]]
    raw = (
        inputs_in_file(given, inputs, mapped=True)
        if isinstance(given, Path)
        else as_array(given, what)
    )
    x = like_inputs(checked_inputs(raw, what, convert=not ArrayRows(raw).is_mapped), inputs, what)
    return ArrayRows(x), len(x), tasks


@dataclass(frozen=True, eq=False)
class _WithoutLabels:
    """A Dataset of inputs, or of tuples that begin with one, as a Dataset of (x, 0)."""

    items: Any

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, row: int) -> tuple[Any, int]:
        item = self.items[row]
        return item[0] if isinstance(item, tuple | list) else item, 0
