"""Tables: one file with a task column, or one file a task."""

import warnings as python_warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from robust_transfer.contracts.data import Doubt, Inputs, NewRows, Task, Tasks
from robust_transfer.errors import require
from robust_transfer_plugins.datasets import (
    table_cells,
    table_dropping,
    table_features,
    table_new_rows,
    table_subjects,
    table_unlabelled,
)
from robust_transfer_plugins.datasets.assembly import UNKNOWN_GROUPS, Rows, Splits
from robust_transfer_plugins.datasets.labels import Labelled
from robust_transfer_plugins.datasets.names import Array, Names, find, fold, listing
from robust_transfer_plugins.datasets.splitting import TRAIN, USES, Layout
from robust_transfer_plugins.datasets.table_columns import Columns, Page
from robust_transfer_plugins.datasets.table_features import Feature
from robust_transfer_plugins.datasets.table_files import DataFrame, Dialect, from_frame, read_sheet
from robust_transfer_plugins.datasets.table_paths import task_files

_ROLES = ("label_column", "task_column", "split_column", "group_column", "time_column")


@dataclass(frozen=True, kw_only=True)
class Table(Dialect, Labelled):
    """CSV, TSV, Parquet or Excel. Every column with no other role is a feature."""

    path: Path | DataFrame | Mapping[str, Path | DataFrame] | tuple[Path, ...] | None = None
    """One file. If each task has its own file, give a folder, a list, or a mapping such as `{north:
    a.csv, south: b.xlsx}`. From Python, a DataFrame can stand for any file."""
    frame: Any = None
    """Another place to give a DataFrame, or a mapping from tasks' names to DataFrames."""
    label_column: str
    """Required: the column to predict."""
    task_column: str | None = None
    """The column that names each row's task, such as its site."""
    split_column: str | None = None
    """A column that marks each row as `train`, `validation` or `test`."""
    group_column: str | None = None
    """A column such as a patient's id. The rows of one group stay on one side of the target's
    split."""
    time_column: str | None = None
    """A column of times. The target trains on its earliest rows, and is tested on later ones."""
    time_format: str | None = None
    """How the times are written, such as `%d/%m/%Y`. With null, they are numbers or ISO dates."""
    columns: tuple[str, ...] | None = None
    """The columns to use as features. With null, they are all that have no other role."""
    drop: tuple[str, ...] = ()
    """Columns to leave out of the features."""
    categorical: tuple[str, ...] = ()
    """Columns to encode as categories even if they look like numbers."""
    missing: Literal["error", "impute", "drop"] = "error"
    """What to do about a missing value. `error` stops, and names the row and column. `drop` leaves
    the row out. `impute` fills in the median or the most common category."""
    missing_values: tuple[str, ...] = table_cells.MISSING
    """What stands for a missing value, besides an empty cell. A task may still have such a name."""
    duplicates: Literal["keep", "drop"] = "keep"
    """`keep` uses every row. `drop` keeps only the first row with given features in each task, and
    removes the target's rows from the sources."""
    decimal: Literal["auto", "point", "comma", ".", ","] = "auto"
    """The decimal mark, `point` or `comma`, for text in which `1.234` could be either. Cells that
    are stored as numbers keep their values."""
    match_case: bool = False
    """Whether labels, tasks and categories that differ only in letter case are different."""
    max_categories: int | None = None
    """Each column keeps this many of its most common categories. The rest are encoded as zeros."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            (self.path is None) != (self.frame is None),
            "Give path, the table's file or folder (or from Python a frame, but not both).",
        )
        require(
            self.max_categories is None or self.max_categories > 0,
            "max_categories must be positive.",
        )
        ways = [key for key in _ROLES[2:] if getattr(self, key)]
        require(len(ways) < 2, f"{' and '.join(ways)} each decide the split. Give only one.")
        require(
            self.delimiter in (None, "tab", "\\t", "space")
            or (len(self.delimiter or "") == 1 and (self.delimiter or "").isascii()),
            f"delimiter must be one character, tab or space, not {self.delimiter!r}.",
        )
        named = [fold(getattr(self, key)) for key in _ROLES if getattr(self, key)]
        require(len(set(named)) == len(named), f"{', '.join(_ROLES)} must be different columns.")
        require(
            fold(self.label_column) not in map(fold, self.columns or ()),
            f"columns lists the features, so it cannot hold the label {self.label_column!r}.",
        )

    def load(self, generator: torch.Generator) -> Tasks:
        return self._load(generator, hold_out=True)

    def load_for_training(self, generator: torch.Generator) -> Tasks:
        """Every row of the target trains. Nothing is held out, so `test` is `train` again."""
        return self._load(generator, hold_out=False)

    @staticmethod
    def read_new_rows(source: Any, inputs: Inputs) -> NewRows:
        """A file's or a DataFrame's rows, and what was imputed, unknown or far out of range."""
        doubts: list[Doubt] = []
        x, names = table_new_rows.encode(source, inputs.encoding, doubts.append)
        return NewRows(x, names, tuple(doubts))

    @staticmethod
    def read_inputs(path: Path, inputs: Inputs) -> tuple[Tensor, list[str]]:
        """Like `read_new_rows`, with each doubt as a Python warning."""
        return table_new_rows.encode(
            path, inputs.encoding, lambda doubt: python_warnings.warn(doubt.message, stacklevel=4)
        )

    def _load(self, generator: torch.Generator, *, hold_out: bool) -> Tasks:
        table, found, rows, kept, blank = self._read()
        plan = self.plan(rows, generator, hold_out=hold_out)
        by_use = {use: kept[chosen] for use, chosen in _by_use(plan).items()}
        if plan.test_only:  # an outside model has a feature for each category, tested or not
            by_use |= {"reference": kept, "train": kept}
        impute, most = self.missing == "impute", self.max_categories
        features = list(table_features.fitted(found, by_use, impute=impute, most=most))
        parts = (*plan.sources, *plan.source_tests, *plan.target.values())
        used = len(np.unique(np.concatenate([part.rows for part in parts])))
        if most is None:
            table_features.check_categories(features, used)
        table_features.check_width(features, used)
        inputs = self._inputs(features)
        tasks = self.build(plan, lambda at: table_features.encode(features, kept[at]), inputs)
        reference = by_use["reference"] if plan.sources else slice(0)
        filled = impute and any(f.absent.any() and f.absent[reference].all() for f in features)
        warnings = [] if most else _new_categories(found, features, by_use["held_out"])
        roles = {fold(getattr(self, key) or "") for key in _ROLES}
        others = [name for name in table.shared_headers() if fold(name) not in roles]
        caveats, cautions = table_dropping.doubts(table, len(tasks.test or tasks.train))
        subjects: list[str] = []
        share = float(table.dropped.get("duplicates", 0))
        unsplit = not hold_out or plan.test_only or self.group_column is not None
        if not unsplit and len(tasks.test):
            subjects += table_subjects.shared_subjects(
                table, others, found, plan, kept, self.categorical
            )
            share += table_subjects.subject_share(table, others, plan, kept)
        elif not unsplit and len(tasks.train) > 4:
            train = plan.target["train"]
            held = np.arange(len(train.rows)) % 5 == 0
            fold_plan = replace(
                plan, target={"train": train.select(~held), "test": train.select(held)}
            )
            found_in_fold = table_subjects.shared_subjects(
                table, others, found, fold_plan, kept, self.categorical
            )
            subjects += [each.replace("test rows", "rows of a fold") for each in found_in_fold]
        explained = subjects or tasks.caveats
        advice = {} if explained else {"dependence": table_subjects.splitting_advice(table, others)}
        if self.has_unlabelled:
            own = table_unlabelled.Candidates(table, features, np.r_[blank, kept[plan.unlabelled]])
            # Where subjects are on both sides of the split already, a caveat says so.
            keys = [] if subjects else table_subjects.subject_columns(others)
            keys = [self.group_column] if self.group_column else keys
            held = by_use["held_out"] if hold_out else kept[:0]
            apart = {key: table_unlabelled.subjects_of(table, key, held) for key in keys}
            tasks = self._with_unlabelled(tasks, own, apart, generator)
        if len(blank):
            cautions.append(
                f"{len(blank):,} of the target's rows have no label. The figures hold for rows "
                "like the labelled ones, and for the others only if labels are missing at random."
            )
        return replace(
            tasks,
            warnings=(*tasks.warnings, *warnings),
            caveats=(*caveats, *subjects, *tasks.caveats),
            cautions=tuple(cautions),
            doubtful_share=0.0 if caveats or subjects else share,
            advice=advice,
            positions={use: torch.from_numpy(kept)[at] for use, at in tasks.positions.items()},
            filled_from_train=filled,
            label_type=table.label_type(self.label_column),
            origins=table.origins(),
        )

    def _with_unlabelled(
        self,
        tasks: Tasks,
        own: table_unlabelled.Candidates,
        held_out: Mapping[str, set[str]],
        generator: torch.Generator,
    ) -> Tasks:
        parts, warnings, caveats = [own], list(tasks.warnings), tasks.caveats
        if (source := self.unlabelled_source) is not None:
            encoding = tasks.described_inputs.encoding
            parts.append(table_unlabelled.second_file(source, encoding, self.missing, warnings))
            for name in (name for name in held_out if name not in parts[-1].table.pages[0]):
                caveats += (UNKNOWN_GROUPS,) if self.group_column else ()
                warnings.append(
                    f"The unlabelled rows have no column {name!r}, so nothing shows whether they "
                    "come from the test rows' subjects."
                )
        x = []
        for part in parts:
            rows, task = part.rows, (self.task_column, self.target_task)
            for out, why in table_unlabelled.excluded(
                part.table, held_out, self.split_column, task
            ):
                if count := out[rows].sum():
                    warnings.append(f"{count:,} unlabelled rows are left out, as they {why}.")
                rows = rows[~out[rows]]
            x.append(table_features.encode(part.features, rows))
        chosen = self.some_unlabelled(np.arange(sum(map(len, x))), generator)
        unlabelled = Task.without_labels(torch.cat(x)[chosen])
        return replace(tasks, unlabelled=unlabelled, warnings=tuple(warnings), caveats=caveats)

    def _inputs(self, features: Sequence[Feature]) -> Inputs:
        names = tuple(name for feature in features for name in feature.names)
        encoded = [feature.categories is not None for feature in features for _ in feature.names]
        encoding = {
            "columns": [feature.describe() for feature in features],
            "missing_values": list(self.missing_values),
            "match_case": self.match_case,
            "decimal": self.decimal,
            "delimiter": self.delimiter,
            "header": self.header and list(self.header),
            "label": self.label_column,
        }
        return Inputs((len(names),), names, tuple(np.flatnonzero(encoded).tolist()), encoding)

    def _read(self) -> tuple[Columns, list[Feature], Rows, Array, Array]:
        """The table, the features of every row, facts about the kept rows, which those are, and
        which of the target's rows are unlabelled.
        """
        notes: list[str] = []
        skipped: list[str] = []
        pages = self._pages(notes, skipped)
        table = Columns(list(pages.values()), self.missing_values, self.match_case)
        roles = {
            key: table.header(getattr(self, key), f"data.{key}")
            for key in _ROLES
            if getattr(self, key) is not None
        }
        features = self._features(table, roles, notes)
        marks = {key: self._marks(table, key, name) for key, name in roles.items()}
        tasks = marks["task_column"][0] if self.task_column else None
        if tasks is None and list(pages) != [""]:
            tasks = Names.spelt(np.repeat(np.arange(len(pages)), table.sizes), list(pages))
        gaps = {roles[key]: absent for key, (_, absent) in marks.items()}
        if (target := self._target_rows(tasks)) is not None:
            # Sources are not split, so their rows need no split, group or time.
            gaps |= {roles[key]: gaps[roles[key]] & target for key in _ROLES[2:] if key in roles}
        ours = np.ones(len(table), bool) if target is None else target
        label = roles["label_column"]
        blank = gaps[label] & ours & self.has_unlabelled
        gaps |= {n: gaps[n] & ~blank for k, n in roles.items() if k != "group_column"}
        kept = table_dropping.complete(table, features, gaps, self.missing, label)
        ours, blank, kept = ours & ~blank, kept[blank[kept]], kept[~blank[kept]]
        require(len(kept), f"data: no row has a value in the label {label!r}.")
        table.dropped["missing"] = 1 - ours[kept].sum() / max(ours.sum(), 1)
        if self.duplicates == "drop":
            kept = table_dropping.distinct(table, features, tasks, target, kept)
        values = {key: _at(column, kept) for key, (column, _) in marks.items()}
        labels, note = self._labels(table, roles["label_column"], values["label_column"], kept)
        layout = Layout(*(values.get(key) for key in _ROLES[2:]))
        warnings = tuple(dict.fromkeys([*skipped, *table.warnings]))
        rows = Rows(labels, tasks and _at(tasks, kept), layout, (note, *notes), warnings)
        return table, features, rows, kept, blank

    def _pages(self, notes: list[str], warnings: list[str]) -> dict[str, Page]:
        """Each sheet under the task that it stands for, or under "" if it is the only one."""
        decimal = table_cells.DECIMALS[self.decimal]
        given: Any = self.path if self.frame is None else self.frame
        if not isinstance(given, Mapping):
            one = self.frame is not None or isinstance(given, DataFrame)
            given = {"": given} if one else task_files(given, notes, warnings)
        require(given, "data.path names no files.")
        pages = {}
        for name, source in given.items():
            if self.frame is None and isinstance(source, Path):
                sheet = read_sheet(source, self, [self.label_column])
            else:
                sheet = from_frame(source, f"The DataFrame {name!r}" if name else "The DataFrame")
            pages[name] = Page(sheet, decimal)
        return pages

    def _features(
        self, table: Columns, roles: Mapping[str, str], notes: list[str]
    ) -> list[Feature]:
        headers = {fold(h): h for page in reversed(table.pages) for h in page.headers}
        for name in self.drop:
            find(name, list(headers.values()), "data.drop", "column")
        skipped = {fold(name) for name in self.drop}
        if self.columns is None:
            skipped |= {fold(name) for name in roles.values()}
        extra = [h for h in headers.values() if h not in table.pages[0]]
        wanted = [*table.pages[0].headers, *extra] if self.columns is None else self.columns
        forced = {table.header(name, "data.categorical") for name in self.categorical}
        features = []
        if any(page.has_index for page in table.pages):
            notes.append("The column with no name is read as an index, not as a feature.")
        for name in dict.fromkeys(name for name in wanted if fold(name) not in skipped):
            key = "data.columns" if self.columns else "The files' columns differ (see data.drop)"
            name = table.header(name, key)
            if name in forced:
                features.append(table_features.categorical(table, name))
            elif isinstance(
                found := table_features.inferred(table, name, chosen=bool(self.columns)), str
            ):
                table.warnings.append(f"The column {name!r} is no feature, as it {found}.")
            else:
                features.append(found)
        require(features, f"{table.pages[0].origin} has no column left to use as a feature.")
        if encoded := [feature.name for feature in features if feature.categories is not None]:
            notes.append(f"Encoded as categories, and fixed by default: {listing(encoded, 30)}.")
        return features

    def _marks(self, table: Columns, key: str, name: str) -> tuple[Any, Array]:
        """A column with a role, and the rows in which it is missing."""
        if key == "label_column":
            return self._label_cells(table, name)
        if key == "time_column":
            times = table.times(name, self.time_format)
            return times, np.isnan(times)
        names, absent = table.names(name, only_empty_is_missing=True)
        require(not absent.all(), f"data.{key}: the column {name!r} is empty.")
        if key == "split_column":
            uses = np.take([*(USES.get(fold(n), -1) for n in names.names), TRAIN], names.codes)
            table.refuse(uses < 0, name, "{} is not train, validation or test.")
            return uses, absent
        return (names if key == "task_column" else names.codes), absent

    def _label_cells(self, table: Columns, name: str) -> tuple[Names | Array, Array]:
        require(
            self.kind == "classification" or not table.holds_durations(name),
            f"The label {name!r} holds durations or times of day. Turn them into numbers first.",
        )
        values = None
        if self.kind == "regression" or self.threshold is not None:
            values = table.numbers(name, "Correct it.")
        elif self.kind == "auto" and not table.is_declared_categorical(name):
            advice = "If the labels are names, set data.kind=classification."
            values = table.numbers(name, advice, optional=True)
        return table.names(name) if values is None else (values, np.isnan(values))

    def _target_rows(self, tasks: Names | None) -> Array | None:
        if tasks is None or self.target_task is None or self.class_groups:
            return None
        target = find(self.target_task, tasks.names, "data.target_task", "task")
        return np.asarray(tasks.codes == target)

    def _labels(
        self, table: Columns, name: str, values: Names | Array, kept: Array
    ) -> tuple[Names | Array, str]:
        what = f"The label {name!r}"
        if isinstance(values, Names):
            count = len(np.unique(values.codes))
            require(
                self.kind != "auto" or count <= max(20, len(kept) / 2),
                f"{what} has {count:,} different texts, such as {values.names[0]!r}. Make them "
                "plain numbers, or if they are classes, set data.kind=classification.",
            )
        labels, note = self.interpret(values, what)
        if isinstance(labels, Names) and not isinstance(values, Names) and self.threshold is None:
            # Classes such as 01 keep their names.
            spelt = _at(table.names(name)[0], kept)
            if any(len(n) > 1 and n.isdigit() and n[0] == "0" for n in spelt.names):
                return spelt, note
        return labels, note


def _at(column: Any, rows: Array) -> Any:
    return replace(column, codes=column.codes[rows]) if isinstance(column, Names) else column[rows]


def _new_categories(found: Sequence[Feature], fitted: Sequence[Feature], rows: Array) -> list[str]:
    """A warning for each column in which more than a few held-out rows have new categories."""
    warnings = []
    for before, after in zip(found, fitted, strict=True):
        if before.categories is not None:
            new = before.values[rows][after.values[rows] == table_features.UNKNOWN]
            if len(new) > 0.05 * len(rows):
                warnings.append(
                    f"Held-out rows have categories of {before.name!r} that no training or source "
                    f"row has: {listing([before.categories[code] for code in np.unique(new)])}. "
                    "They are encoded as none of the known ones."
                )
    return warnings


def _by_use(plan: Splits) -> dict[str, Array]:
    held_out = [part.rows for use, part in plan.target.items() if use != "train"]
    train = plan.target["train"].rows
    return {
        "reference": plan.reference,
        "train": train,
        "held_out": np.concatenate([train[:0], *held_out]),
    }


OFFERS = {"table": Table}
