"""Leaving out a table's incomplete or repeated rows, and what that does to the figures."""

from collections.abc import Mapping, Sequence

import numpy as np

from robust_transfer.errors import require
from robust_transfer.theory.negligible import could_shift_bracket
from robust_transfer_plugins.datasets.names import Array, Names, listing
from robust_transfer_plugins.datasets.table_columns import Columns
from robust_transfer_plugins.datasets.table_features import Feature, identities


def complete(
    table: Columns,
    features: Sequence[Feature],
    gaps: Mapping[str, Array],
    missing: str,
    label: str | None = None,
) -> Array:
    """The rows to keep, given the missing values in the features and in other columns."""
    holes = {f.name: absent for f in features if (absent := f.absent).any()}
    gaps = {name: absent for name, absent in gaps.items() if absent.any()}
    if missing == "impute" and holes:
        table.warnings.append(
            f"{sum(int(hole.sum()) for hole in holes.values()):,} missing values in "
            f"{listing(list(holes))} are filled with the median, or the most common category, "
            "of source rows (of training rows, where the sources have none)."
        )
    elif missing != "impute":
        gaps |= holes
    if not gaps:
        return np.arange(len(table))
    if missing == "error":
        name = min(gaps, key=lambda column: gaps[column].argmax())
        advice = (
            "Add data.missing=impute to fill in every such value (or data.missing=drop to "
            "leave such rows out)."
        )
        if table.text(name)[int(gaps[name].argmax())].as_py():  # an empty cell is always missing
            advice += " If it is a real value, take it out of data.missing_values."
        if name == label:
            advice += " data.unlabelled=rest keeps the target's rows that have no label."
        table.refuse(gaps[name], name, f"{{}} is a missing value. {advice}")
    incomplete = np.logical_or.reduce(list(gaps.values()))
    require(not incomplete.all(), f"data: every row lacks a value in {listing(list(gaps))}.")
    table.warnings.append(
        f"{incomplete.sum():,} of {len(table):,} rows are dropped for missing values in "
        f"{listing(list(gaps))}."
    )
    return np.flatnonzero(~incomplete)


def distinct(
    table: Columns,
    features: Sequence[Feature],
    tasks: Names | None,
    target: Array | None,
    kept: Array,
) -> Array:
    """The first of equal rows in each task. A source also loses the rows of the target."""
    identity = identities(features)[kept]
    owner = tasks.codes[kept] if tasks else np.zeros(len(kept), np.int64)
    keep = np.zeros(len(kept), bool)
    keep[np.unique(owner * len(table) + identity, return_index=True)[1]] = True
    ours = np.ones(len(kept), bool) if target is None else target[kept]
    keep &= ours | ~np.isin(identity, identity[ours])
    # A target row that takes a row out of the sources steers training, so it counts too.
    affected = ~keep[ours] | np.isin(identity[ours], identity[~ours])
    table.dropped["duplicates"] = affected.sum() / max(len(affected), 1)
    if not keep.all():
        table.warnings.append(
            f"{(~keep).sum():,} of {len(kept):,} rows are dropped as duplicates of others."
        )
    return kept[keep]


def doubts(table: Columns, test_rows: int) -> tuple[list[str], list[str]]:
    """Caveats and cautions for the target's rows that were left out."""
    caveats, cautions = [], []
    if could_shift_bracket(share := table.dropped.get("duplicates", 0), test_rows):
        caveats.append(
            f"data.duplicates=drop affected {share:.1%} of the target's rows, so the figures are "
            "those of the distinct rows. If equal rows can arise by chance, the error on new rows "
            "may be very different: set data.duplicates=keep."
        )
    if could_shift_bracket(share := table.dropped["missing"], test_rows):
        cautions.append(
            f"{share:.1%} of the target's rows were dropped for missing values, so the figures "
            "hold only for rows that lack none of those values."
        )
    return caveats, cautions
