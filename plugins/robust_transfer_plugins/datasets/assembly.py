"""Assigning labelled rows to tasks. It happens before inputs are read, so unused ones never are."""

import hashlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from robust_transfer.contracts import Inputs, Task, Tasks
from robust_transfer.errors import require
from robust_transfer_plugins.datasets.augmentation import Augmentation
from robust_transfer_plugins.datasets.limits import MAX_TASKS
from robust_transfer_plugins.datasets.names import Array, Names, find, listing
from robust_transfer_plugins.datasets.splitting import (
    TRAIN,
    Layout,
    Splitting,
    few_groups,
    shuffled,
)

Classes = tuple[tuple[str, ...], ...]
"""Each entry is one class, or several that merge into one."""
UNKNOWN_GROUPS = (
    "The groups of the unlabelled rows are not known, so they may share groups with the test "
    "rows. Put them among the data's own rows, or give a table of them the group column."
)


@dataclass(frozen=True, eq=False)
class Rows:
    """All that is known of each row apart from its input."""

    labels: Names | Array
    """Classes, or numbers for regression."""
    tasks: Names | None = None
    layout: Layout = field(default_factory=Layout)
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Part:
    """A task without its inputs."""

    name: str
    rows: Array
    y: Array
    classes: tuple[str, ...] | None

    def select(self, chosen: Array) -> "Part":
        return replace(self, rows=self.rows[chosen], y=self.y[chosen])

    def task(self, x: Tensor) -> Task:
        y = torch.tensor(self.y, dtype=torch.float32 if self.classes is None else torch.int64)
        return Task(self.name, x, y, self.classes)


@dataclass(frozen=True, eq=False)
class Splits:
    sources: tuple[Part, ...]
    source_tests: tuple[Part, ...]
    target: Mapping[str, Part]
    """`train`, and `validation` and `test` where they have rows."""
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    caveats: tuple[str, ...]
    test_only: bool = False
    unlabelled: Array = field(default_factory=lambda: np.empty(0, np.int64))
    """The target's rows that are used without their labels."""
    sources_tied: bool = False

    @property
    def reference(self) -> Array:
        """The rows that statistics may come from: the sources', or else the training rows."""
        parts = self.sources or [self.target["train"]]
        return np.unique(np.concatenate([part.rows for part in parts]))


@dataclass(frozen=True, kw_only=True)
class Assembly(Splitting):
    """The settings that all datasets of labelled rows share."""

    target_task: str | None = None
    """The task to learn. It is needed when there are several tasks."""
    source_tasks: tuple[str, ...] | None = None
    """The tasks to transfer from. With null, they are all the other tasks."""
    source_size: int | None = None
    """The most rows to use from each source."""
    classes: Classes | None = None
    """The classes to keep. An inner list merges its classes: `[[3, 4, 5], [6, 7]]` makes two.
    For `evaluate CONFIG`, a list of all the data's classes may add others that no row has."""
    class_groups: Mapping[str, Classes] | None = None
    """Makes tasks from one labelled set, by giving each task's name and its classes, as in
    `{animals: [cat, dog], vehicles: [ship, truck]}`."""
    augment: Augmentation | None = None
    """Random changes to the training rows."""
    test_only: bool = False
    """Test on every row, unless training rows are marked or given a size. The command `evaluate
    CONFIG` sets it, and `run` refuses it."""
    unlabelled: Literal["rest"] | Path | Any = None
    """Unlabelled inputs of the target, in any form that `predict` takes, or `rest` for the rows
    that the split leaves unused. With either, a table's rows with an empty label are unlabelled
    too."""
    unlabelled_size: int | None = None
    """The most unlabelled rows to use."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.source_size is None or self.source_size > 0, "source_size must be positive.")
        require(
            self.unlabelled_size is None or (self.unlabelled_size > 0 and self.has_unlabelled),
            "unlabelled_size must be positive, and goes with unlabelled.",
        )
        require(not (self.classes and self.class_groups), "Give classes or class_groups, not both.")

    @property
    def has_unlabelled(self) -> bool:
        return self.unlabelled is not None

    @property
    def unlabelled_source(self) -> Any:
        """The file or object that holds unlabelled rows, if they are not the data's own."""
        return None if isinstance(self.unlabelled, str) else self.unlabelled

    def some_unlabelled(self, rows: Array, generator: torch.Generator) -> Array:
        """At most `unlabelled_size` of the rows. It leaves the generator's stream as it is."""
        require(
            len(rows),
            "data.unlabelled leaves no rows. `rest` takes those that the split does not use, so "
            "limit the others with data.train_size and data.test_size. Rows that are marked for "
            "testing, or share a group with a test or validation row, do not count.",
        )
        return np.sort(shuffled(rows, generator.initial_seed())[: self.unlabelled_size])

    def plan(self, rows: Rows, generator: torch.Generator, *, hold_out: bool = True) -> Splits:
        """Which rows each task gets. Without `hold_out`, the target's rows all train."""
        # A seed for each choice, so that the target's split leaves the sources as they were.
        seeds = torch.randint(2**62, (3,), generator=generator).tolist()
        split_seed, source_seed, shared_seed = seeds
        notes, warnings = list(rows.notes), list(rows.warnings)
        target, sources = self._roles(self._parts(rows, notes))
        if self.class_groups:
            target, sources = _disjoint(target, sources, shared_seed, notes)
        require(len(target.rows), f"data: the target {target.name!r} has no rows.")
        if target.classes is not None:
            found = [target.classes[code] for code in np.unique(target.y)]
            found = list(target.classes) if self.test_only else found
            require(
                len(found) > 1,
                f"data: the target {target.name!r} has only one class, {listing(found)}. "
                "It needs at least two.",
            )
        lone = [part.name for part in sources if part.classes and len(part.classes) < 2]
        if lone:
            warnings.append(f"Sources with only one class are left out: {listing(lone)}.")
        used, held = self._sources([p for p in sources if p.name not in lone], rows, source_seed)
        if idle := sorted({p.name for p in sources} - {p.name for p in used} - set(lone)):
            warnings.append(f"Sources with no training rows are left out: {listing(idle)}.")
        sized = self.train_size or self.train_fraction or self.shots or self.validation_size
        marked = rows.layout.uses is not None and (rows.layout.uses[target.rows] == TRAIN).any()
        if self.test_only and not (sized or marked):
            plan = Splits(used, held, {}, tuple(notes), tuple(warnings), (), test_only=True)
            return self._all_tested(plan, target, rows.layout.groups, split_seed)
        if not hold_out:
            whole = {"train": target, "test": target}
            return Splits(used, held, whole, tuple(notes), tuple(warnings), ())

        labels = None if target.classes is None else Names(target.y, target.classes)
        split = self.divide(target.rows, labels, rows.layout, split_seed)
        chosen = {"train": split.train, "validation": split.validation, "test": split.test}
        parts = {u: target.select(target.rows.searchsorted(r)) for u, r in chosen.items() if len(r)}
        sizes = [f"{len(part.rows):,} {use}" for use, part in parts.items()]
        if unused := len(target.rows) - sum(map(len, chosen.values())):
            sizes.append(f"{unused:,} unused")
        digest = hashlib.blake2b(b"/".join(r.tobytes() for r in chosen.values()), digest_size=4)
        notes.append(
            f"The target's {len(target.rows):,} rows are split {split.method}: "
            f"{', '.join(sizes)} (split {digest.hexdigest()})."
        )
        caveats = split.caveats
        if "test" in parts:
            caveats += tuple(_shared_groups(rows.layout.groups, parts["test"], used))
        tied = any(rows.layout.ties(part.rows) for part in used)
        plan = Splits(used, held, parts, tuple(notes), tuple(warnings), caveats, sources_tied=tied)
        if not self.has_unlabelled or self.unlabelled_source is not None:
            return plan
        rest = split.rest(target.rows, rows.layout)
        rest = self.some_unlabelled(rest, generator) if len(rest) else rest
        return replace(plan, unlabelled=rest)

    def _all_tested(self, plan: Splits, target: Part, groups: Array | None, seed: int) -> Splits:
        total, count = len(target.rows), self.test_size or len(target.rows)
        require(count <= total, f"data.test_size is {count}, but there are only {total:,} rows.")
        part = target.select(np.sort(shuffled(np.arange(total), seed)[:count]))
        note = f"Of the target's {total:,} rows, {count:,} are tested and none is for training."
        plan = replace(plan, target={"train": part, "test": part}, notes=(*plan.notes, note))
        if groups is None or (blocks := len(np.unique(groups[part.rows]))) == count:
            return plan
        return replace(plan, caveats=(few_groups(count, blocks),))

    def plan_as_sources(self, rows: Rows, seed: int) -> Splits:
        """Every task as a source for some other dataset's target."""
        notes = list(rows.notes)
        used, held = self._sources(self._parts(rows, notes), rows, seed)
        return Splits(used, held, {}, tuple(notes), rows.warnings, ())

    def build(self, plan: Splits, read: Callable[[Array], Tensor], inputs: Inputs) -> Tasks:
        """The tasks of a plan. `read` gives the inputs of the rows that it is asked for."""
        parts = {"test": plan.target["test"]} if plan.test_only else plan.target
        target = {use: part.task(read(part.rows)) for use, part in parts.items()}
        target = {"train": target["test"], **target} if plan.test_only else target
        return Tasks(
            sources=self.augmented(tasks_of(plan.sources, read), inputs),
            train=self.augmented([target["train"]], inputs)[0],
            test=target.get("test") or target["train"].without_rows(),
            validation=target.get("validation"),
            source_tests=tuple(tasks_of(plan.source_tests, read)),
            inputs=inputs,
            sampling="shots" if self.shots else "independent",
            caveats=plan.caveats,
            warnings=plan.warnings,
            notes=plan.notes,
            positions={use: torch.tensor(part.rows) for use, part in parts.items()},
            test_only=plan.test_only,
            sources_tied=plan.sources_tied,
        )

    def augmented(self, tasks: Sequence[Task], inputs: Inputs) -> tuple[Task, ...]:
        return self.augment.applied(tasks, inputs.fixed) if self.augment else tuple(tasks)

    def _parts(self, rows: Rows, notes: list[str]) -> list[Part]:
        labels = rows.labels
        everything = np.arange(len(labels.codes if isinstance(labels, Names) else labels))
        require(
            rows.tasks is None or len(rows.tasks.names) <= MAX_TASKS,
            f"data: there are more than the limit of {MAX_TASKS:,} tasks.",
        )
        by_task = rows.tasks.rows_by_name() if rows.tasks else {"target": everything}
        if not isinstance(labels, Names):
            require(
                not (self.classes or self.class_groups),
                "data.classes and data.class_groups need classes, but the label is read as a "
                "number. Set data.kind=classification.",
            )
            return [Part(name, own, labels[own], None) for name, own in by_task.items()]
        if self.class_groups:
            require(len(by_task) == 1, "data.class_groups needs data that have only one task.")
            parts = [
                _part(name, everything, _chosen(labels, classes, f"data.class_groups.{name}"))
                for name, classes in self.class_groups.items()
            ]
        elif self.test_only and (whole := _among(labels, self.classes or ())):
            return [Part(name, own, whole.codes[own], whole.names) for name, own in by_task.items()]
        else:
            kept = _chosen(labels, self.classes, "data.classes") if self.classes else labels
            parts = [_part(name, own, kept) for name, own in by_task.items()]
        if self.classes or self.class_groups:
            used = len(np.unique(np.concatenate([part.rows for part in parts])))
            notes.append(f"The chosen classes hold {used:,} of the {len(everything):,} rows.")
        return parts

    def _roles(self, parts: list[Part]) -> tuple[Part, list[Part]]:
        names = [part.name for part in parts]
        require(
            self.target_task is not None or len(parts) == 1,
            f"data.target_task is required, as there are {len(parts):,} tasks: {listing(names)}.",
        )
        require(
            self.target_task in (None, "target") or names != ["target"],
            f"data.target_task is {self.target_task!r}, but the data name no tasks. Say where "
            "the tasks are (a task column, array or folder), or leave target_task out.",
        )
        target = parts[find(self.target_task or names[0], names, "data.target_task", "task")]
        if self.source_tasks is None:
            return target, [part for part in parts if part is not target]
        wanted = sorted({find(n, names, "data.source_tasks", "task") for n in self.source_tasks})
        sources = [parts[index] for index in wanted]
        require(target not in sources, f"data.source_tasks holds the target, {target.name!r}.")
        return target, sources

    def _sources(
        self, sources: list[Part], rows: Rows, seed: int
    ) -> tuple[tuple[Part, ...], tuple[Part, ...]]:
        used, held = [], []
        for part in sources:
            uses = rows.layout.uses
            trains = np.ones(len(part.rows), bool) if uses is None else uses[part.rows] == TRAIN
            if trains.any():
                used.append(self._capped(part.select(trains), seed))
                if not trains.all():
                    held.append(self._capped(part.select(~trains), seed))
        return tuple(used), tuple(held)

    def _capped(self, part: Part, seed: int) -> Part:
        """At most `source_size` rows. Sources with the same inputs keep the same rows."""
        if self.source_size is None:
            return part
        return part.select(np.sort(shuffled(np.arange(len(part.rows)), seed)[: self.source_size]))


def _chosen(labels: Names, classes: Classes, key: str) -> Names:
    """The labels as indices into `classes`, and -1 for any other."""
    codes = np.full(len(labels.names), -1)
    names: list[str] = []
    for entry in classes:
        wanted = entry if isinstance(entry, tuple | list) else [entry]
        members = [find(name, labels.names, key, "class") for name in wanted]
        require(members and (codes[members] < 0).all(), f"{key} has an empty or repeated class.")
        codes[members] = len(names)
        names.append("+".join(labels.names[member] for member in members))
    require(len(names) > 1, f"{key} must list at least two classes.")
    return Names(codes[labels.codes], tuple(names))


def _among(labels: Names, classes: Classes) -> Names | None:
    """The labels as indices into `classes`, if those are all the labels' own and some more."""
    entries = [entry if isinstance(entry, tuple | list) else [entry] for entry in classes]
    names = tuple(str(entry[0]) for entry in entries if len(entry) == 1)
    if len(set(names)) < len(classes) or not set(labels.names) < set(names):
        return None
    return Names(np.array([names.index(name) for name in labels.names])[labels.codes], names)


def _part(name: str, rows: Array, labels: Names) -> Part:
    """A task has the classes that its rows have, or both classes where there are only two."""
    rows = rows[labels.codes[rows] >= 0]
    if len(labels.names) == 2:
        return Part(name, rows, labels.codes[rows], labels.names)
    present, y = np.unique(labels.codes[rows], return_inverse=True)
    return Part(name, rows, y, tuple(labels.names[code] for code in present))


def _disjoint(
    target: Part, sources: list[Part], seed: int, notes: list[str]
) -> tuple[Part, list[Part]]:
    """Halve the rows of classes that the target shares with a source, so that none serves both."""
    if not sources:
        return target, sources
    shared = np.intersect1d(target.rows, np.concatenate([part.rows for part in sources]))
    if not len(shared):
        return target, sources
    ours, theirs = np.array_split(shuffled(shared, seed), 2)
    notes.append(
        f"{len(shared):,} rows are in classes of both the target and a source. Each side has half."
    )
    target = target.select(~np.isin(target.rows, theirs))
    return target, [part.select(~np.isin(part.rows, ours)) for part in sources]


def _shared_groups(groups: Array | None, test: Part, sources: Sequence[Part]) -> list[str]:
    """A caveat, if the sources hold rows of the test rows' groups."""
    if groups is None or not sources:
        return []
    shared = np.isin(groups[test.rows], groups[np.concatenate([part.rows for part in sources])])
    if not shared.any():
        return []
    return [
        f"{shared.sum():,} of the {len(shared):,} test rows ({100 * shared.mean():.3g}%) have a "
        "group that also occurs in the sources. If those are the same groups, the test rows are "
        "not independent of the sources. If each task numbers its own groups, make the names "
        "distinct, as in north-17."
    ]


def tasks_of(parts: Sequence[Part], read: Callable[[Array], Tensor]) -> list[Task]:
    """Tasks with identical inputs get one `x` object. Streamed ones must be the same rows."""
    sizes = Counter(len(part.rows) for part in parts)
    seen: dict[bytes, Tensor] = {}
    tasks = []
    for part in parts:
        x = read(part.rows)
        if sizes[len(part.rows)] > 1:
            values = x.contiguous().numpy() if isinstance(x, Tensor) else part.rows.copy()
            x = seen.setdefault(hashlib.blake2b(values.data).digest(), x)
        tasks.append(part.task(x))
    return tasks
