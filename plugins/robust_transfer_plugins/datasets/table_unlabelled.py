"""A table's unlabelled rows: its own, and those of a second file."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from robust_transfer.contracts.data import Doubt
from robust_transfer_plugins.datasets import table_dropping, table_new_rows
from robust_transfer_plugins.datasets.names import Array, fold, number
from robust_transfer_plugins.datasets.splitting import TRAIN, USES
from robust_transfer_plugins.datasets.table_columns import Columns
from robust_transfer_plugins.datasets.table_features import Feature


@dataclass(frozen=True, eq=False)
class Candidates:
    """Rows of a table that may serve as unlabelled ones."""

    table: Columns
    features: Sequence[Feature]
    rows: Array


def second_file(
    source: Any, encoding: Mapping[str, Any], missing: str, warnings: list[str]
) -> Candidates:
    """A file's or a DataFrame's rows, encoded as the labelled ones are."""
    table, _ = table_new_rows.read_table(source, encoding)

    def report(doubt: Doubt) -> None:
        # A few labelled rows show little of a column's range. Other units affect most rows.
        if len(doubt.rows) > {"far": 0.5, "unknown": 0.05}.get(doubt.kind, 1) * len(table):
            table.warnings.append(doubt.message)

    features = table_new_rows.read_features(table, encoding, report, "data.unlabelled")
    rows = table_dropping.complete(table, features, {}, missing)
    warnings += [f"Unlabelled rows: {warning}" for warning in table.warnings]
    return Candidates(table, features, rows)


def excluded(
    table: Columns,
    held_out: Mapping[str, set[Any]],
    split_column: str | None,
    task: tuple[str | None, str | None],
) -> Iterator[tuple[Array, str]]:
    """Rows that must not be trained on, with each reason. A column that is absent says nothing.

    `held_out` has, for each column that names subjects, those of the test and validation rows.
    """
    task_column, target = task
    if task_column and target and task_column in table.pages[0]:
        keys, others = _keys(table, task_column)
        yield ~np.isin(keys, [_key(target), ""])[others], "belong to another task"
    if split_column and split_column in table.pages[0]:
        keys, codes = _keys(table, split_column)
        marked = np.array([USES.get(key, TRAIN) != TRAIN for key in keys])
        yield marked[codes], "are marked for testing or validation"
    for name, subjects in held_out.items():
        if name in table.pages[0]:
            keys, codes = _keys(table, name)
            shared = np.array([key in subjects for key in keys])
            yield shared[codes], f"have the same {name!r} as a test or validation row"


def subjects_of(table: Columns, name: str, rows: Array) -> set[str]:
    keys, codes = _keys(table, name)
    return {keys[code] for code in np.unique(codes[rows])} - {""}


def _keys(table: Columns, name: str) -> tuple[list[str], Array]:
    """A key for each different cell, and each row's index among them. An empty cell has ""."""
    names, _ = table.names(name, only_empty_is_missing=True)
    return [*map(_key, names.names), ""], names.codes


def _key(name: str) -> str:
    """The same for 17, 017 and 17.0, which two files may spell differently."""
    value = number(name)
    return repr(value) if abs(value) < 2**53 else fold(name)
