"""Encoding new rows of a table as a model's training rows were encoded."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import numpy as np
from torch import Tensor

from robust_transfer.contracts.data import Doubt
from robust_transfer_plugins.datasets import table_features
from robust_transfer_plugins.datasets.names import Array
from robust_transfer_plugins.datasets.table_cells import DECIMALS
from robust_transfer_plugins.datasets.table_columns import Columns, Page
from robust_transfer_plugins.datasets.table_features import UNKNOWN, Feature
from robust_transfer_plugins.datasets.table_files import Dialect, Sheet, from_frame, read_sheet


def encode(
    source: Any, encoding: Mapping[str, Any], report: Callable[[Doubt], None]
) -> tuple[Tensor, list[str]]:
    """The inputs in a file or a DataFrame, and each row's number. Columns are found by name."""
    table, sheet = read_table(source, encoding)
    features = read_features(table, encoding, report, "The model needs all of its features")
    for feature in features:
        if feature.fill is None:
            advice = "Only a model trained with data.missing=impute can fill it in."
            table.refuse(feature.absent, feature.name, f"{{}} is a missing value. {advice}")
    (page,) = table.pages
    if len(empty := np.setdiff1d(sheet.numbers, page.numbers)):
        message = (
            f"{sheet.origin}: {len(empty):,} empty rows, such as row {empty[0]}, were skipped and "
            "have no prediction. To have every value of a row imputed, write NA in its cells."
        )
        report(Doubt("skipped", None, [], message))
    return table_features.encode(features, np.arange(len(table))), list(map(str, page.numbers))


def read_table(source: Any, encoding: Mapping[str, Any]) -> tuple[Columns, Sheet]:
    if isinstance(source, str | PathLike):
        header = encoding["header"] and tuple(encoding["header"])
        names = [column["name"] for column in encoding["columns"]]
        sheet = read_sheet(
            Path(source), Dialect(delimiter=encoding["delimiter"], header=header), names
        )
    else:
        sheet = from_frame(source, "The DataFrame")
    # In a DataFrame or in Parquet, an empty row is a row whose values are all missing.
    page = Page(sheet, DECIMALS[encoding["decimal"]], keep_empty_rows=not sheet.has_padding)
    return Columns([page], encoding["missing_values"], encoding["match_case"]), sheet


def read_features(
    table: Columns, encoding: Mapping[str, Any], report: Callable[[Doubt], None], need: str
) -> list[Feature]:
    """`need` begins the message about a column that is not there."""
    features = []
    for column in encoding["columns"]:
        name = table.header(column["name"], need)
        if column["categories"] is None:
            feature = table_features.numeric(table, name, "The model needs one there.")
        else:
            found = table_features.categorical(table, name)
            feature = found.restricted(column["categories"], encoding["match_case"])
        feature = replace(feature, fill=column["fill"], range=column.get("range"))
        for kind, rows, problem in _doubts(feature):
            if count := int(rows.sum()):
                others = f" The same goes for {count - 1:,} more of the rows." * (count > 1)
                message = f"{table.fault(int(rows.argmax()), name, problem)}{others}"
                report(Doubt(kind, column["name"], np.flatnonzero(rows).tolist(), message))
        features.append(feature)
    return features


def _doubts(feature: Feature) -> Iterator[tuple[Literal["imputed", "unknown", "far"], Array, str]]:
    """Each kind of doubt, the rows that raise it, and a sentence in which {} stands for a cell."""
    if feature.fill is not None:
        fill = (
            repr(feature.categories[int(feature.fill)])
            if feature.categories
            else f"{feature.fill:g}"
        )
        yield (
            "imputed",
            feature.absent,
            f"{{}} is missing, so it is imputed: filled in with {fill}.",
        )
    if feature.categories is not None:
        problem = "{} is a new category, so it is encoded as none of the known ones."
        yield "unknown", feature.values == UNKNOWN, problem
    elif feature.range is not None:
        low, high = feature.range
        values, width = feature.values.astype(np.float64), high - low
        problem = f"{{}} lies far outside the training range, {low:.10g} to {high:.10g}."
        yield "far", (values < low - width) | (values > high + width), problem
