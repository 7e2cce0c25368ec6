"""Columns that tie rows together: the patient or subject that a row is about, or its time."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from robust_transfer.contracts.data import names_a_time
from robust_transfer.theory.negligible import could_shift_bracket, could_widen_bracket
from robust_transfer_plugins.datasets import table_cells as cells
from robust_transfer_plugins.datasets.assembly import Splits
from robust_transfer_plugins.datasets.names import Array, fold
from robust_transfer_plugins.datasets.table_columns import Columns
from robust_transfer_plugins.datasets.table_features import DATE, Feature, identities

_SUBJECTS = (
    "patient|subject|subj|participant|person|individual|respondent|user|customer|client|student|"
    "pupil|employee|speaker|writer|author|donor|animal|mouse|rat|mrn|ssn|email"
)
# Alone, these may be a count or a kind, such as the size of a family.
_WITH_A_SUFFIX = "pat|member|child|household|family|account"
_SUFFIXES = "id|uid|uuid|no|nr|num|number|code|key|name"
_SUBJECT = re.compile(f"({_SUBJECTS})({_SUFFIXES})?|({_WITH_A_SUFFIX})({_SUFFIXES})|p?id|uu?id")
_ID_WORDS = {"id", "uid", "uuid"}
_FEWEST_GROUPS = 15
_MOST_ROWS = 5000


def shared_subjects(
    table: Columns,
    columns: Sequence[str],
    features: Sequence[Feature],
    plan: Splits,
    kept: Array,
    declared: Sequence[str],
) -> Iterator[str]:
    """A caveat for the first of the columns whose subjects are on both sides of the split.

    A column counts if its name says that it identifies a subject, or if the rows that share a
    value are much alike. The user's `declared` categories count only by their name.
    """
    rows = {use: kept[part.rows] for use, part in plan.target.items()}
    target, test = np.concatenate(list(rows.values())), rows["test"]
    y = np.concatenate([part.y for part in plan.target.values()])
    likeness = _Likeness(features, target, y, plan.target["test"].classes is not None)
    trained = np.concatenate([at for use, at in rows.items() if use != "test"])
    by_name = {feature.name: feature for feature in features}
    hints = [name for name in columns if not _ID_WORDS.isdisjoint(_words(name))]
    for name in dict.fromkeys([*filter(_names_a_subject, columns), *hints, *_outer(columns)]):
        named, feature = _names_a_subject(name), by_name.get(name)
        hinted = named or name in hints
        if hinted or feature is None:
            codes = _codes(table, name)
        elif fold(name) in map(fold, declared) or (feature.values[target[:1000]] % 1 > 0).any():
            continue
        else:
            codes = np.where(feature.absent, np.nan, feature.values)
        # Names such as S12_1 and S12_2 number the rows of a subject.
        distinct = len(np.unique(codes[target])) == len(target)
        if by_stem := distinct and feature is None and not named:
            codes, hinted = _codes(table, name, stem=True), False
        if len(np.unique(codes[target][~np.isnan(codes[target])])) < (
            3 if hinted else _FEWEST_GROUPS
        ):
            continue
        seen, where = _in_target(codes[test], codes[trained])
        if seen and (named or likeness.is_high(codes, name, hinted=hinted)):
            advice = (
                f"Set data.group_column={name!r} to keep the rows of each on one side of the split."
            )
            if by_stem:
                advice = "Put that start in a column, and set data.group_column to it."
            elif not hinted and feature is not None:
                advice += " If new rows will have these same values, list it in data.categorical."
        elif named and (seen := _in_sources(codes, features, plan, kept, name)):
            where = "a source row"
            advice = (
                "Take those subjects out of the sources. If each task numbers its own, make the "
                "names distinct, as in north-17."
            )
        else:
            continue
        what = f"start of {name!r}" if by_stem else repr(name)
        yield (
            f"{seen:,} of the {len(test):,} test rows have the same {what} as {where}. Rows of "
            "one subject or group are not independent, so the error on new ones may be much "
            f"higher. {advice}"
        )
        return


def subject_columns(columns: Sequence[str]) -> list[str]:
    return list(filter(_names_a_subject, columns))


def subject_share(table: Columns, columns: Sequence[str], plan: Splits, kept: Array) -> float:
    """The share of test rows whose named subject is also another target row's."""
    rows = {use: kept[part.rows] for use, part in plan.target.items()}
    test, shares = rows.pop("test"), [0.0]
    for name in filter(_names_a_subject, columns):
        codes = _codes(table, name)
        own, trained = codes[test][~np.isnan(codes[test])], codes[np.concatenate([*rows.values()])]
        if len(np.unique(own)) >= 3:
            shares.append((len(own) - len(np.setdiff1d(own, trained))) / len(test))
    return max(shares)


def splitting_advice(table: Columns, columns: Sequence[str]) -> str:
    """What the table offers to split by, should its rows prove dependent."""
    for name in _outer(columns):
        sample = cells.as_text(table.pages[0].column(name, "data")[1][:200])
        if (
            cells.matching(sample, r"\d[-/. ].+[-/. ]\d").any()
            and cells.matching(sample, DATE).mean() > 0.5
        ):
            form = "" if cells.matching(sample, r"^\d{4}-").any() else " and data.time_format"
            return f"To test on later rows, set data.time_column={name!r}{form}."
    if time := next(filter(names_a_time, columns), None):
        return f"If {time!r} orders the rows in time, set data.time_column={time!r}."
    return (
        "The table has no column of dates or subjects to split by, so the figures hold only for "
        "more rows from the same batches."
    )


def _outer(columns: Sequence[str]) -> Sequence[str]:
    """In a wide table, identifiers and dates stand near one of the ends."""
    return [*columns[:25], *columns[25:][-5:]]


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def _names_a_subject(name: str) -> bool:
    return bool(_SUBJECT.fullmatch("".join(_words(name))))


def _codes(table: Columns, name: str, *, stem: bool = False) -> Array:
    """A number for each different cell, in their natural order, and NaN for a missing one.

    With `stem`, a cell's last word does not count.
    """
    import pyarrow.compute as pc

    text = pc.utf8_lower(table.text(name))
    if stem:
        text = pc.replace_substring_regex(text, r"[-_/ ][^-_/ ]+$", "")
    distinct = pc.unique(text)
    padded = pc.utf8_lpad(distinct, 20)
    ranks = pc.rank(padded).to_numpy().astype(np.float64)
    codes = ranks[pc.index_in(text, distinct).to_numpy()]
    return np.where(cells.among(text, table.missing), np.nan, codes)


def _in_target(test: Array, train: Array) -> tuple[int, str]:
    """How many test rows share a subject with another target row, and that row's description.

    The count is 0 if it is too small to matter.
    """
    seen, known = int(np.isin(test, train).sum()), test[~np.isnan(test)]
    if could_shift_bracket(seen / len(test), len(test)):
        return seen, "a training row"
    repeats = len(known) - len(np.unique(known))
    return repeats * could_widen_bracket(repeats, len(test)), "another test row"


def _in_sources(
    codes: Array, features: Sequence[Feature], plan: Splits, kept: Array, name: str
) -> int:
    """How many test rows have a subject of the sources, or 0 if that cannot matter."""
    test = codes[kept[plan.target["test"].rows]]
    theirs = [codes[kept[part.rows]] for part in plan.sources]
    count = int(np.isin(test, np.concatenate([[], *theirs])).sum())
    if not could_shift_bracket(count / len(test), len(test)):
        return 0
    parts = [*plan.sources, *plan.target.values()]
    rows = kept[np.concatenate([part.rows for part in parts])]
    first = np.nanmin(codes[rows])
    ours = np.concatenate([codes[kept[part.rows]] for part in plan.target.values()])
    if not all(first in own for own in [*theirs, ours]):
        return count
    # Every task starts at the same number, so each may count its own subjects.
    y = np.concatenate([part.y for part in parts])
    likeness = _Likeness(features, rows, y, parts[0].classes is not None)
    return count if likeness.is_high(codes, name, hinted=True) else 0


class _Likeness:
    """How much rows that share a value in one column agree in the label and in the others."""

    def __init__(
        self, features: Sequence[Feature], rows: Array, y: Array, has_classes: bool
    ) -> None:
        self.features, self.rows = features, rows
        self.label = Feature("", y, () if has_classes else None)

    @cached_property
    def distinct(self) -> Array:
        """Places of rows that are no copy of another, in a random order."""
        at_rows = [replace(feature, values=feature.values[self.rows]) for feature in self.features]
        first = np.unique(identities(at_rows), return_index=True)[1]
        return np.random.default_rng(0).permutation(first)

    def is_high(self, codes: Array, name: str, *, hinted: bool) -> bool:
        """For a `hinted` column, any agreement beyond chance is enough."""
        codes = codes[self.rows]
        order = self.distinct[np.argsort(codes[self.distinct], kind="stable")][:_MOST_ROWS]
        same = np.flatnonzero(codes[order][1:] == codes[order][:-1])
        if len(np.unique(codes[order][same])) < (5 if hinted else _FEWEST_GROUPS):
            return False
        if not hinted and len(same) < len(order) / 4:
            return False
        groups = np.unique(codes[order], return_inverse=True)[1]
        by_chance = 4 / np.sqrt(len(same))

        def agrees(feature: Feature, values: Array, least: float) -> bool:
            scores = _scores(values, feature.categories is not None)
            if _correlation(scores[same], scores[same + 1]) <= max(
                by_chance, 0 if hinted else least
            ):
                return False
            # An ordinary feature, such as age, also makes rows with nearby values alike.
            means = np.bincount(groups, scores) / np.bincount(groups)
            return hinted or _correlation(means[1:], means[:-1]) < 0.5

        if agrees(self.label, self.label.values[order], 0.6):
            return True
        others = [feature for feature in self.features if feature.name != name][:20]
        alike = sum(agrees(feature, feature.values[self.rows[order]], 0.3) for feature in others)
        return alike >= max(2, len(others) / 2)


def _scores(values: Array, categorical: bool) -> Array:
    """Ranks of numbers, or for categories whether each is the most common one."""
    distinct, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    if categorical:
        return np.asarray(values == distinct[counts.argmax()], dtype=np.float64)
    return np.asarray((counts.cumsum() - counts / 2)[codes])


def _correlation(a: Array, b: Array) -> float:
    a, b = a - a.mean(), b - b.mean()
    return float(a @ b / max(np.sqrt((a @ a) * (b @ b)), 1e-12))
