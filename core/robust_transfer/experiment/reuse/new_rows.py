"""New rows from a file or from memory, read as a model's dataset read its own."""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from robust_transfer.contracts import Doubt, Inputs, NewRows, ReadsInputs, ReadsNewRows, Task
from robust_transfer.errors import InputError, require
from robust_transfer.registry import Registry


def read_rows(
    rows: Any,
    dataset: str,
    inputs: Inputs,
    training_range: Sequence[Sequence[float]] | None,
    registry: Registry,
) -> NewRows:
    """A model whose features have names also takes them already encoded, as an array."""
    columns = [column["name"] for column in inputs.encoding.get("columns", ())]
    if isinstance(rows, str | os.PathLike):
        rows = Path(rows).expanduser()
        require(rows.exists(), f"There is no file {rows}.")
        is_array = rows.suffix.casefold() in (".npy", ".npz")
    else:
        rows = _in_memory(rows, columns or inputs.names or ())
        is_array = not (columns and isinstance(rows, pd.DataFrame))
    if columns and not is_array:
        return _read(reader_of(dataset, registry), rows, inputs)
    reader = reader_of("arrays" if is_array and inputs.names else dataset, registry)
    if isinstance(rows, Path):
        new = _read(reader, rows, inputs)
    else:
        new = _read_array(reader, _numbers(rows, inputs), inputs)
    far = _far(new, inputs, training_range) if training_range else []
    return replace(new, doubts=(*new.doubts, *far))


def reader_of(dataset: str, registry: Registry) -> Any:
    """The dataset's class. One that cannot read new rows, or was never registered, takes arrays."""
    if dataset in registry.names("dataset") or registry.problems:
        reader = registry.find("dataset", dataset)
        if issubclass(reader, ReadsNewRows | ReadsInputs):
            return reader
    return registry.find("dataset", "arrays")


def _read(reader: Any, rows: Any, inputs: Inputs) -> NewRows:
    """A dataset's own `read_inputs` outranks a `read_new_rows` that it only inherits."""
    owner = next(c for c in reader.__mro__ if {"read_new_rows", "read_inputs"} & vars(c).keys())
    if "read_new_rows" in vars(owner):
        new: NewRows = reader.read_new_rows(rows, inputs)
        return new
    if isinstance(rows, Path):
        return NewRows(*reader.read_inputs(rows, inputs))
    with tempfile.TemporaryDirectory() as folder:
        rows.rename(columns=str).to_parquet(path := Path(folder, "rows.parquet"), index=False)
        return NewRows(*reader.read_inputs(path, inputs))


def _in_memory(rows: Any, names: Sequence[str]) -> Any:
    """A DataFrame if its columns have names, or can take the model's in order; else an array."""
    if isinstance(rows, Tensor):
        rows = (rows.float() if rows.dtype == torch.bfloat16 else rows).detach().cpu().numpy()
    if isinstance(rows, list) and rows and isinstance(rows[0], dict):
        rows = pd.DataFrame(rows)
    if isinstance(rows, pd.DataFrame):
        numbered = list(rows.columns) == list(range(rows.shape[1]))
        if not numbered or (names and set(names) <= set(map(str, rows.columns))):
            return rows
    try:
        array = np.asarray(rows)
    except ValueError as error:
        raise InputError(f"The rows must be a rectangular array: {error}") from error
    require(
        array.ndim > 1,
        f"The rows must be a file, a DataFrame or an array of shape (rows, ...), but this "
        f"{type(rows).__name__} has shape {array.shape}.",
    )
    by_position = names and array.shape[1:] == (len(names),) and array.dtype != np.uint8
    return pd.DataFrame(array, columns=names).infer_objects() if by_position else array


def _numbers(rows: Any, inputs: Inputs) -> Any:
    """A DataFrame's columns are found by name, if it has any of those that the model knows."""
    if isinstance(rows, pd.DataFrame):
        rows = rows.rename(columns=str)
        if inputs.names and rows.columns.isin(inputs.names).any():
            absent = [name for name in inputs.names if name not in rows]
            require(not absent, f"The rows lack the columns {', '.join(map(repr, absent))}.")
            rows = rows[list(inputs.names)]
    try:
        array = np.asarray(rows)
        return array if array.dtype.kind in "biuf" else array.astype(float)
    except (TypeError, ValueError) as error:
        raise InputError(f"The rows must be an array of numbers: {error}") from error


def _read_array(reader: Any, array: Any, inputs: Inputs) -> NewRows:
    """Through a file, since that is all that a dataset plugin must be able to read."""
    with tempfile.TemporaryDirectory() as folder:
        np.save(path := Path(folder, "rows.npy"), array)
        try:
            return _read(reader, path, inputs)
        except InputError as error:
            raise InputError(str(error).replace(str(path), "The array")) from error


def _far(new: NewRows, inputs: Inputs, training_range: Sequence[Sequence[float]]) -> list[Doubt]:
    """A value is far outside the range when it is more than the range's width beyond an end."""
    low, high = torch.tensor(training_range, dtype=torch.float64)
    x = new.x if new.x.ndim == 2 else torch.stack(new.x.flatten(1).aminmax(dim=1), dim=1)
    x = Task("new", x, x[:, 0], None).inputs()
    margin = high - low + 1e-6 * high.abs().maximum(low.abs())
    far = (x < low - margin) | (x > high + margin)
    if new.x.ndim == 2 and inputs.names:
        masks: dict[str | None, Tensor] = dict(zip(inputs.names, far.T, strict=True))
    else:
        masks = {None: far.any(dim=1)}
    doubts = []
    for name, mask in masks.items():
        if rows := mask.nonzero()[:, 0].tolist():
            message = (
                f"{len(rows):,} of {len(x):,} rows have values{f' of {name!r}' if name else ''} "
                f"far outside the training range. The first is row {new.names[rows[0]]}."
            )
            doubts.append(Doubt("far", name, rows, message))
    return doubts
