"""Choosing a table's features, and turning them into inputs."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from robust_transfer.errors import require
from robust_transfer_plugins.datasets import limits
from robust_transfer_plugins.datasets import table_cells as cells
from robust_transfer_plugins.datasets.names import Array, fold, listing
from robust_transfer_plugins.datasets.table_columns import Columns

MOST_INFERRED_CATEGORIES = 1000
UNKNOWN = -2
"""The code of a category that the model does not know."""
_INDEX_NAMES = ("index", "idx", "id", "#", "row", "row id", "row_id", "rowid", "no", "no.", "nr")
_ID_NAME = re.compile(r"(?i:(^|[\W_])id($|[\W_]))|[a-z]I[Dd]$")
DATE = r"^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/. ](\d\d?|\pL{3,9})[-/. ]\d{2,4})([ T].*)?$"
_QUANTITY = r"^([$€£¥<>~(] ?-?[\d.,]+\)?|[+-]?[\d.,]*\d( ?[%€$£°].?| \pL[\pL/]{0,5})?|[\d.,]+-)$"
_ADVICE = "Correct it, or list the column in data.categorical or data.drop."


@dataclass(frozen=True, eq=False)
class Feature:
    """A column of float32 numbers, or of codes into `categories`. NaN or -1 is missing."""

    name: str
    values: Array
    categories: tuple[str, ...] | None = None
    fill: float | int | None = None
    """What stands in for a missing value."""
    range: Sequence[float] | None = None
    """The least and the greatest number in the source and training rows."""

    @property
    def absent(self) -> Array:
        return np.isnan(self.values) if self.categories is None else self.values == -1

    @property
    def names(self) -> list[str]:
        if self.categories is None:
            return [self.name]
        return [f"{self.name}={category}" for category in self.categories]

    def restricted(self, categories: Sequence[str], match_case: bool) -> "Feature":
        """With codes into other categories. One that is not among them is `UNKNOWN`."""
        index = {cells.key(name, match_case): code for code, name in enumerate(categories)}
        codes = [index.get(cells.key(name, match_case), UNKNOWN) for name in self.categories or ()]
        return Feature(self.name, np.take([*codes, -1], self.values), tuple(categories))

    def imputing(self, *choices: Array) -> "Feature":
        """Fill with the median, or the most common category, of the first rows that have any."""
        present = ~self.absent
        if self.categories is not None:
            present &= self.values != UNKNOWN
        known = next((self.values[r][present[r]] for r in choices if present[r].any()), None)
        require(known is not None, f"The column {self.name!r} has no values to impute from.")
        assert known is not None
        if self.categories is None:
            return replace(self, fill=float(np.median(known)))
        return replace(self, fill=int(np.bincount(known).argmax()))

    def describe(self) -> dict[str, Any]:
        categories = None if self.categories is None else list(self.categories)
        return {"name": self.name, "categories": categories, "fill": self.fill, "range": self.range}


def numeric(table: Columns, name: str, advice: str) -> Feature:
    return Feature(name, np.asarray(table.numbers(name, advice, truths=True), dtype=np.float32))


def categorical(table: Columns, name: str) -> Feature:
    names, _ = table.names(name)
    return Feature(name, names.codes, names.names)


def inferred(table: Columns, name: str, *, chosen: bool) -> Feature | str:
    """The feature, or for a column that the user has not `chosen`, a reason to leave it out."""
    if table.is_declared_categorical(name):
        return categorical(table, name)
    if table.holds_durations(name):
        reason = "holds durations or times of day"
        require(not chosen, f"data.columns: {name!r} {reason}. Turn them into numbers first.")
        return f"{reason} (turn them into numbers to use them)"
    values = table.numbers(name, _ADVICE, optional=True)
    if values is not None:
        if not chosen and np.isnan(values).all():
            return "is empty"
        if not chosen and _counts_rows(table, name, values):
            return "numbers the rows, like an identifier (see data.columns)"
        return Feature(name, values.astype(np.float32))
    text = table.text(name)
    filled = int((~cells.among(text, table.missing)).sum())
    if cells.matching(text, DATE).sum() > filled / 2:
        require(not chosen, f"data.columns: {name!r} holds dates. Turn them into numbers first.")
        return "holds dates (data.time_column splits by them)"
    quantities = cells.matching(text, _QUANTITY)
    if quantities.sum() > filled / 2 and not table.holds_truths(name):
        odd = quantities & ~cells.matching(text, r"^[+-]?\d+$")
        problem = "{} is not a plain number. Remove its unit or sign, check data.decimal, or list"
        table.refuse(odd, name, f"{problem} the column in data.categorical or data.drop.")
    feature = categorical(table, name)
    count = len(feature.categories or ())
    if count > min(MOST_INFERRED_CATEGORIES, max(20, filled / 2)) or count == filled > 5:
        reason = f"has {count:,} different texts, like an identifier (see data.categorical)"
        require(not chosen, f"data.columns: {name!r} {reason}.")
        return reason
    return feature


def _counts_rows(table: Columns, name: str, values: Array) -> bool:
    first = all(fold(page.headers[0]) == fold(name) for page in table.pages)
    index = any(fold(name) in page.index for page in table.pages)
    named = index or fold(name) in _INDEX_NAMES or _ID_NAME.search(name)
    if not named and not first:
        return False
    parts = np.split(values, np.cumsum(table.sizes)[:-1])
    if named:
        parts = [part[~np.isnan(part)] for part in parts]
        return all((p % 1 == 0).all() and len(np.unique(p)) == len(p) for p in parts)
    return len(values) >= 10 and all(p[0] in (0, 1) and (np.diff(p) == 1).all() for p in parts)


def fitted(
    features: Sequence[Feature], rows: Mapping[str, Array], *, impute: bool, most: int | None
) -> Iterator[Feature]:
    """Features whose categories, ranges and fills come from the `reference` and `train` rows.

    A column keeps its `most` common categories.
    """
    seen = np.union1d(rows["reference"], rows["train"])
    for feature in features:
        values = feature.values[seen][~feature.absent[seen]]
        if feature.categories is not None:
            codes, counts = np.unique(values, return_counts=True)
            codes = np.sort(codes[np.argsort(-counts, kind="stable")[:most]])
            feature = feature.restricted([feature.categories[c] for c in codes], match_case=True)
        elif len(values):
            feature = replace(feature, range=[float(values.min()), float(values.max())])
        yield feature.imputing(rows["reference"], rows["train"]) if impute else feature


def check_categories(features: Sequence[Feature], rows: int) -> None:
    """Refuse columns with so many categories that their indicators would fill memory."""
    wide = [f for f in features if len(f.categories or ()) > MOST_INFERRED_CATEGORIES]
    count = sum(len(feature.categories or ()) for feature in wide)
    require(
        4 * count * rows <= limits.MAX_CATEGORY_BYTES,
        f"data: {listing([feature.name for feature in wide])} has {count:,} categories. One "
        f"feature for each, on {rows:,} rows, takes {4 * count * rows / 2**30:.1f} GiB of "
        "memory, and training takes several times that. Keep only the most common ones, as "
        "with data.max_categories=100, or list the column in data.drop.",
    )


def check_width(features: Sequence[Feature], rows: int) -> int:
    width = sum(len(feature.names) for feature in features)
    require(
        width <= limits.MAX_FEATURES,
        f"data: encoding gives {width:,} features, above the limit of {limits.MAX_FEATURES:,}.",
    )
    limits.check_size(4 * width * rows, f"data: holding {rows:,} rows of {width:,} features")
    return width


def encode(features: Sequence[Feature], rows: Array) -> Tensor:
    """(rows, features), with one column of 0 and 1 for each category."""
    x = np.zeros((len(rows), check_width(features, len(rows))), dtype=np.float32)
    # Writing a column at a time is fast only while the block stays in the cache.
    for start in range(0, len(rows), 8192):
        block, chosen, column = x[start : start + 8192], rows[start : start + 8192], 0
        for feature in features:
            values = feature.values[chosen]
            if feature.fill is not None:
                values[replace(feature, values=values).absent] = feature.fill
            if feature.categories is None:
                block[:, column] = values
                column += 1
            else:
                known = np.flatnonzero(values >= 0)
                block[known, column + values[known]] = 1
                column += len(feature.categories)
    return torch.from_numpy(x)


def identities(features: Sequence[Feature]) -> Array:
    """A number for each row, which is the same for rows with equal features."""
    import pandas as pd

    frame = pd.DataFrame({index: feature.values for index, feature in enumerate(features)})
    return np.asarray(frame.groupby(list(frame.columns), dropna=False, sort=False).ngroup())
