"""Arrays in files or in memory."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from robust_transfer.contracts import Inputs, Tasks
from robust_transfer.contracts.data import LabelType
from robust_transfer.errors import InputError, choices, require
from robust_transfer.lazy import ArrayRows, RowSource
from robust_transfer.lazy.sources import RANDOM
from robust_transfer.lazy.workers import default_workers
from robust_transfer_plugins.datasets import limits
from robust_transfer_plugins.datasets.array_files import Archive
from robust_transfer_plugins.datasets.array_inputs import (
    as_array,
    checked_inputs,
    in_layout,
    inputs_in_file,
    layout_of,
    like_inputs,
    unlabelled_rows,
)
from robust_transfer_plugins.datasets.assembly import UNKNOWN_GROUPS, Rows
from robust_transfer_plugins.datasets.holding import Streamable
from robust_transfer_plugins.datasets.labels import MOST_INFERRED_CLASSES, Labelled
from robust_transfer_plugins.datasets.names import Array, Names, find, fold, listing, spell
from robust_transfer_plugins.datasets.splitting import USES, Layout, uses_of
from robust_transfer_plugins.datasets.torch_data import TorchData

_ROLES = ("x", "y", "task", "split", "group", "time")
_LABEL_TYPES: dict[str, LabelType] = {"b": "boolean", "i": "integer", "u": "integer", "f": "float"}
# What astype(str) makes of a missing value.
_MISSING = ("", "nan", "NaN", "<NA>", "NaT")
# How Keras and others name the inputs and labels of a ready-made split.
_PAIRS = (("x_{}", "y_{}"), ("{}_x", "{}_y"), ("{}_data", "{}_target"), ("{}_images", "{}_labels"))


@dataclass(frozen=True, kw_only=True)
class Arrays(Streamable, Labelled):
    """Arrays `x` and `y`, and optionally `task` and one of `split`, `group` and `time`.

    Each has one entry for each row. Give them together in `path`, or one by one. Each of the six
    keys takes an .npy or IDX file, or from Python a tensor, an array or a DataFrame.
    """

    path: Path | None = None
    """An .npz file that holds the arrays."""
    keys: Mapping[str, str] | None = None
    """The file's own names for the arrays, as in `{x: images, y: digits}`."""
    x: Path | Any = None
    """The inputs."""
    y: Path | Any = None
    """The labels."""
    task: Path | Any = None
    """The name or number of each row's task."""
    split: Path | Any = None
    """Marks each row as `train`, `validation` or `test`."""
    group: Path | Any = None
    """Each row's group. The rows of one group stay on one side of the target's split."""
    time: Path | Any = None
    """Each row's time. The target trains on its earliest rows, and is tested on later ones."""
    dataset: Any = None
    """From Python, a torch Dataset of (x, y) or (x, y, task), a DataLoader or a data module."""
    layout: Literal["auto", "channels_first", "channels_last", "as_is"] = "auto"
    """The order of the axes: `channels_first` or `channels_last` for images, which become
    (channels, height, width). `auto` goes by the shape. `as_is` keeps any shape."""

    def __post_init__(self) -> None:
        super().__post_init__()
        given = [value is not None for value in (self.path, self.x, self.dataset)]
        require(sum(given) == 1, "Give one of path (an .npz file), x with y, or dataset.")
        for role in self.keys or ():
            require(role in _ROLES, f"keys has no {role!r}. {choices(role, _ROLES)}")

    def load(self, generator: torch.Generator) -> Tasks:
        seed = generator.initial_seed()  # a draw from it would change the split
        data = None if self.dataset is None else TorchData.of(self.dataset, self.stream is False)
        arrays, warnings, streams = self._gather(data, seed)
        where = f"{self.path}: " if self.path else "data."
        require("y" in arrays, "data.y is required with data.x.")
        raw = checked_inputs(arrays.pop("x"), f"{where}x", convert=not streams)
        layout = layout_of(raw.shape, self.layout, f"{where}x")
        x = in_layout(raw, layout)
        notes = []
        if x.shape != raw.shape:
            notes.append(f"Inputs of shape {raw.shape[1:]} are images of shape {x.shape[1:]}.")
        if x.dtype == np.uint8:
            notes.append("x holds bytes, so they are read as pixels: x / 255, in [0, 1].")
        arrays["y"] = _without_one_hot(arrays["y"])
        columns = {role: _column(a, len(x), f"{where}{role}") for role, a in arrays.items()}
        for role in ("y", "task"):
            if role in columns:
                _refuse_missing_names(columns[role], f"{where}{role}")
        labels, note = self._labels(columns["y"])
        tasks = Names.of(columns["task"]) if "task" in columns else None
        marks = _marks(columns, where)
        plan = self.plan(Rows(labels, tasks, marks, (note, *notes), tuple(warnings)), generator)
        names = tuple(map(str, self.x.columns)) if hasattr(self.x, "columns") else None
        encoding = {
            "key": (self.keys or {}).get("x", "x"),
            "layout": layout,
            "bytes": bool(x.dtype == np.uint8),
        }
        inputs = Inputs(x.shape[1:], names, encoding=encoding)
        if data:
            data.source.arrange = partial(in_layout, layout=layout)
        if streams:
            source: RowSource = data.source if data else ArrayRows(x)
            read = self.lazy_reader(plan, source, seed, data.random if data else None)
            built = self.build(plan, read, inputs)
        else:
            built = self.build(plan, lambda rows: torch.from_numpy(x[rows]).contiguous(), inputs)
            if data and self.stream is None:
                built = data.redrawing(built, plan, seed)
        if self.unlabelled_source is not None:
            others, count, built = unlabelled_rows(self.unlabelled, built, encoding)
            built = self.with_unlabelled(built, others, count, generator)
            if marks.groups is not None:
                built = replace(built, caveats=(*built.caveats, UNKNOWN_GROUPS))
        elif self.has_unlabelled:
            own: RowSource = data.source if data and streams else ArrayRows(x)
            built = self.with_unlabelled(built, own, plan.unlabelled, generator)
        label_type = _LABEL_TYPES.get(columns["y"].dtype.kind, "text")
        hint = "If you know each row's time or group, give the array data.time or data.group."
        advice = {} if built.caveats else {"dependence": hint}
        if self.layout == "auto" and raw.ndim == 3:
            advice["shape"] = (
                f"Each row of shape {raw.shape[1:]} was read as an image of shape {x.shape[1:]}. "
                "If it is a series, set data.layout to as_is (layout: as_is)."
            )
        caveats = (*built.caveats, RANDOM) if data and data.drawn_once else built.caveats
        return replace(built, label_type=label_type, advice=advice, caveats=caveats)

    @staticmethod
    def read_inputs(path: Path, inputs: Inputs) -> tuple[Tensor, list[str]]:
        """New rows from an .npy, IDX or .npz file, named by their index."""
        x = like_inputs(checked_inputs(inputs_in_file(path, inputs), str(path)), inputs, str(path))
        as_is = inputs.encoding.get("bytes") == "as_is"  # the model takes them in their own units
        return torch.from_numpy(x.astype(np.float32 if as_is else x.dtype)), [
            *map(str, range(len(x)))
        ]

    def _gather(
        self, data: TorchData | None, seed: int
    ) -> tuple[dict[str, Array], list[str], bool]:
        """The arrays by role, warnings, and whether the inputs are streamed."""
        arrays: dict[str, Array] = {}
        warnings = []
        if self.path is not None:
            archive = Archive(self.path)
            arrays, used = _from_archive(archive, self.keys or {})
            if unused := [key for key in archive.keys if key not in used]:
                warnings.append(
                    f"{self.path} has arrays that are not used: {listing(unused, 30)}. data.keys "
                    f"gives a role ({', '.join(_ROLES)}) to an array that covers all the rows."
                )
        given = {role: getattr(self, role) for role in _ROLES}
        own = {r: as_array(v, f"data.{r}") for r, v in given.items() if v is not None}
        if data:
            source = data.source
            streams = self.streams(len(source), source.shape, source.dtype.itemsize)
            return self._from_torch(data, seed, streams) | own, list(data.warnings), streams
        x = (arrays := arrays | own)["x"]
        # An array that is in memory already gains nothing from being streamed.
        large = self.streams(1, x.shape, 1 if x.dtype == np.uint8 else 4)
        streams = large and bool(self.stream or ArrayRows(x).is_mapped)
        if not streams and ArrayRows(x).is_mapped:
            limits.check_size(x.nbytes, "data.x: holding the array")
        return arrays, warnings, streams

    def _from_torch(self, data: TorchData, seed: int, streams: bool) -> dict[str, Array]:
        """If the inputs are streamed, `x` has only their shape and type."""
        source, first = data.source, data.source.first[0]
        if not streams:
            limits.check_size(len(source) * first.nbytes, "data.dataset: holding the inputs")
            x, *others = source.columns(range(len(source)), seed)
        else:
            x = np.broadcast_to(first, (len(source), *first.shape))
            others = [] if self.y is not None else source.other_columns(seed, default_workers())
        source.labels = others[0] if self.y is None else None
        arrays = dict(zip(_ROLES, (x, *others), strict=False))
        return arrays if data.split is None else arrays | {"split": data.split}

    def _labels(self, y: Array) -> tuple[Names | Array, str]:
        if y.dtype.kind not in "iuf":
            return self.interpret(Names.of(y), "y")
        # An integer type says "classes" unless most of its values are seen only once.
        most = max(MOST_INFERRED_CLASSES, 0 if y.dtype.kind == "f" else len(y) // 2)
        return self.interpret(y, "y", most)


def _from_archive(archive: Archive, keys: Mapping[str, str]) -> tuple[dict[str, Array], list[str]]:
    """The arrays by role, and the names of those that were read."""
    found = {fold(key): key for key in archive.keys}
    for pair in _PAIRS if "x" not in found and not keys else ():
        uses = [use for use in USES if all(name.format(use) in found for name in pair)]
        if len(uses) > 1:
            x, y = ([found[name.format(use)] for use in uses] for name in pair)
            return _joined(archive, uses, x, y), [*x, *y]
    wanted = {role: role for role in _ROLES if role in found} | dict(keys)
    for role in ("x", "y"):
        require(
            role in wanted,
            f"{archive.path} has no array {role!r}, only {listing(archive.keys) or 'nothing'}. "
            f"Name it with data.keys.{role}.",
        )
    where = str(archive.path)
    names = {r: archive.keys[find(k, archive.keys, where, "array")] for r, k in wanted.items()}
    return {role: archive[name] for role, name in names.items()}, list(names.values())


def _joined(
    archive: Archive, uses: list[str], inputs: list[str], labels: list[str]
) -> dict[str, Array]:
    """The arrays of a ready-made split, end to end."""
    x, y = ([archive[key] for key in keys] for keys in (inputs, labels))
    y = [part[:, 0] if part.shape[1:] == (1,) else part for part in y]
    where = f"{archive.path}: the arrays of its splits disagree in shape or type"
    for keys, parts in ((inputs, x), (labels, y)):
        for key, part in zip(keys, parts, strict=True):
            pixels = parts is x and (part.dtype == np.uint8) != (x[0].dtype == np.uint8)
            require(
                _form(part) == _form(parts[0]) and not pixels,
                f"{where}: {keys[0]} is {parts[0].dtype} of shape {parts[0].shape}, "
                f"but {key} is {part.dtype} of shape {part.shape}.",
            )
    for key, rows, part in zip(labels, x, y, strict=True):
        require(
            rows.ndim and rows.shape[:1] == part.shape[:1],
            f"{where}: {key} has shape {part.shape}, but its inputs have shape {rows.shape}.",
        )
        _refuse_missing_names(part, f"{archive.path}: {key}")
    split = np.repeat(uses, [len(part) for part in x])
    return {"x": np.concatenate(x), "y": np.concatenate(y), "split": split}


def _form(array: Array) -> tuple[tuple[int, ...], str]:
    """What arrays must share to be joined without a change of meaning."""
    return array.shape[1:], "f" if array.dtype.kind in "biu" else array.dtype.kind


def _refuse_missing_names(array: Array, what: str) -> None:
    if array.dtype.kind in "US" and array.ndim == 1:
        absent = np.isin(np.char.strip(array), np.array(_MISSING, array.dtype.kind))
        if absent.any():
            row = int(absent.argmax())
            raise InputError(f"{what} has a missing value, {spell(array[row])!r}, at index {row}.")


def _without_one_hot(y: Array) -> Array:
    wide = y.ndim == 2 and y.shape[1] > 1 and y.dtype.kind in "biuf"
    if wide and np.isin(y, (0, 1)).all() and (y.sum(axis=1) == 1).all():
        return np.asarray(y.argmax(axis=1))
    return y


def _column(array: Array, rows: int, what: str) -> Array:
    require(
        array.shape in ((rows,), (rows, 1)),
        f"{what} must have one entry for each of the {rows:,} rows of x, not shape {array.shape}.",
    )
    require(array.dtype.kind in "biufUSM", f"{what} must hold numbers or text, not {array.dtype}.")
    array = array.reshape(rows)
    if array.dtype.kind in "fM":
        row = int(np.isfinite(array).argmin())
        require(np.isfinite(array[row]), f"{what} is {array[row]} at index {row}.")
    return array


def _marks(columns: Mapping[str, Array], where: str) -> Layout:
    given = [role for role in ("split", "group", "time") if role in columns]
    require(len(given) < 2, f"{where}{' and '.join(given)} each decide the split. Give only one.")
    if "split" in columns:
        return Layout(uses=uses_of(Names.of(columns["split"]), f"{where}split"))
    if "time" in columns:
        require(columns["time"].dtype.kind in "iufM", f"{where}time must hold numbers or dates.")
    return Layout(groups=columns.get("group"), times=columns.get("time"))


OFFERS = {"arrays": Arrays}
