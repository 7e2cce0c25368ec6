"""Tasks, and the datasets that supply them."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Protocol, Self, runtime_checkable

import torch
from torch import Tensor

from robust_transfer.lazy.rows import BATCH_VALUES, LazyRows

TaskKind = Literal["binary", "multiclass", "regression"]
LabelType = Literal["text", "integer", "float", "boolean"]
_SAMPLED_VALUES = 2**24


@dataclass(frozen=True, eq=False)
class Task:
    """Labelled rows of one task.

    `x` is (rows, ...) in raw units, or uint8 pixels that stand for x / 255. `y` is (rows,): an
    int64 index into `classes`, or a float when `classes` is None (regression). Tasks that label
    the same inputs share one `x` object, so that one pass through a network serves them all.

    For data that does not fit in memory, `x` is a `LazyRows`. The methods here work with both.
    """

    name: str
    x: Tensor
    y: Tensor
    classes: tuple[str, ...] | None
    """The names of the classes, or None for regression."""
    augment: Callable[[Tensor, torch.Generator], Tensor] | None = None
    """Changes a batch of inputs at random during training, given the batch and a generator."""
    redrawn: LazyRows | None = None
    """If the rows have random transforms, `x` holds one draw, and training takes new ones here."""

    def __post_init__(self) -> None:
        if self.redrawn is not None and self.redrawn.held is not self.x:  # `x` was replaced
            object.__setattr__(self, "redrawn", None)

    @classmethod
    def without_labels(cls, x: Tensor) -> Self:
        """Inputs alone, for `Tasks.unlabelled`. Every `y` is NaN."""
        return cls("unlabelled", x, torch.full((len(x),), math.nan), None)

    def __len__(self) -> int:
        return len(self.y)

    @property
    def kind(self) -> TaskKind:
        """`binary`, `multiclass` or `regression`."""
        if self.classes is None:
            return "regression"
        return "binary" if len(self.classes) == 2 else "multiclass"

    @property
    def outputs(self) -> int:
        """How many numbers a model returns for a row. Two classes share one logit."""
        return len(self.classes) if self.classes and len(self.classes) > 2 else 1

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one input."""
        return tuple(self.x.shape[1:])

    @property
    def lazy(self) -> LazyRows | None:
        """`x` if it is streamed, and None if it is in memory."""
        x: object = self.x
        return x if isinstance(x, LazyRows) else None

    @property
    def stored(self) -> LazyRows | None:
        """The rows that training reads, if it does not read them from memory."""
        return self.redrawn if self.lazy is None else self.lazy

    @property
    def is_random(self) -> bool:
        """Whether random transforms give other inputs in each epoch. `augment` is not counted."""
        return self.stored is not None and self.stored.random

    def inputs(self, rows: Tensor | slice = slice(None)) -> Tensor:
        """The chosen rows as floats, ready for a model."""
        x = self.x[rows]
        return x / 255 if x.dtype == torch.uint8 else x

    def select(self, rows: Tensor | slice) -> Self:
        """Those rows as a task. Streamed rows are not read."""
        if self.lazy is not None:
            return replace(self, x=self.lazy.select(rows), y=self.y[rows])  # type: ignore[arg-type]
        x = self.x[rows]
        again = self.redrawn and replace(self.redrawn.select(rows), held=x)
        return replace(self, x=x, y=self.y[rows], redrawn=again)

    def without_rows(self) -> "Task":
        """The same task with no rows. Use it as the `test` of a target that has no test rows."""
        x = torch.empty(0, *self.shape, dtype=self.x.dtype)
        return Task(self.name, x, self.y[:0], self.classes)

    def converted(self, x: Tensor) -> Self:
        """The task with the inputs `x`, which must be its own values in another dtype."""
        again = self.redrawn and replace(self.redrawn.to(x.dtype), held=x)
        return replace(self, x=x, redrawn=again)

    def batches(self, size: int | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        """Each batch's row numbers and `inputs`, in order. Workers read streamed rows ahead.

        By default, a batch holds about four million numbers.
        """
        size = size or max(1, BATCH_VALUES // max(1, math.prod(self.shape)))
        batches = torch.arange(len(self)).split(size)
        read = self.lazy.ahead(self.x.__getitem__, batches) if self.lazy else None
        for rows in batches:
            x = next(read) if read else self.x[rows]
            yield rows, x / 255 if x.dtype == torch.uint8 else x

    def extremes(self) -> Tensor:
        """(2, ...): each feature's lowest and highest value, in the type of `x`.

        For streamed rows they come from a sample, until a run has read them all.
        """
        if self.lazy is None:
            return torch.stack(self.x.aminmax(dim=0))
        return (self.lazy.surveyed or self.lazy.glance).extremes


def sampled(tasks: Sequence[Task]) -> list[Task]:
    """The tasks in memory, for statistics. Large streamed ones are cut to evenly spaced rows."""
    pools = {id(task.x): task for task in tasks}
    step = -(-sum(task.x.numel() for task in pools.values() if task.lazy) // _SAMPLED_VALUES)
    read = {key: task.x[::step] for key, task in pools.items() if task.lazy}
    return [replace(t, x=read[id(t.x)], y=t.y[::step]) if t.lazy else t for t in tasks]


@dataclass(frozen=True)
class Inputs:
    """What one input looks like. It is stored with the model, so it holds only JSON values."""

    shape: tuple[int, ...]
    """The shape of one input."""
    names: tuple[str, ...] | None = None
    """The name of each feature, if the inputs are flat."""
    fixed: tuple[int, ...] = ()
    """Features that a threat leaves alone by default, such as encoded categories."""
    encoding: Mapping[str, Any] = field(default_factory=dict)
    """Whatever the dataset needs to read new rows in the same way."""

    def column(self, index: int) -> str:
        """The column that a feature comes from: `ward` for the fixed feature `ward=a`."""
        name = self.names[index] if self.names else str(index)
        return name.partition("=")[0] if index in self.fixed else name


@dataclass(frozen=True, eq=False)
class Tasks:
    """Source tasks, and the target task's rows split by use."""

    sources: tuple[Task, ...]
    train: Task
    """The target's training rows."""
    test: Task
    """The target's test rows. If there are none, the run estimates its errors by
    cross-validation."""
    validation: Task | None = None
    """The target's validation rows, if it has any."""
    source_tests: tuple[Task, ...] = ()
    """Held-out rows of source tasks, matched to them by name."""
    inputs: Inputs | None = None
    """What one input looks like. Without it, only the shape is known."""
    sampling: Literal["independent", "shots"] = "independent"
    """How the training rows were drawn. `shots` means a fixed number from each class, and such rows
    do not count as `independent`."""
    caveats: tuple[str, ...] = ()
    """Reasons to doubt that the rows are fresh and independent. They void the guarantees."""
    cautions: tuple[str, ...] = ()
    """Reasons why a valid bound may say less than it seems to. They are shown with the bounds."""
    warnings: tuple[str, ...] = ()
    """Sentences that the run shows as warnings."""
    truth: Any = None
    """For synthetic data, the process behind the rows."""
    notes: tuple[str, ...] = ()
    """What the dataset inferred or chose, such as the kind of label and the split."""
    positions: Mapping[str, Tensor] = field(default_factory=dict)
    """Where the rows of `train`, `validation` and `test` stand in the data, counted from 0."""
    filled_from_train: bool = False
    """Whether missing values were filled in from the training rows, which ties those together."""
    label_type: LabelType | None = None
    """The type that the labels had in the data. None: judge by the names of the classes."""
    origins: Mapping[str, Any] = field(default_factory=dict)
    """Arrays such as `file` and `file_row` that say where the row at each position came from."""
    advice: Mapping[str, str] = field(default_factory=dict)
    """Sentences that say what these data allow a user to do about `copies` and `dependence`."""
    doubtful_share: float = 0.0
    """The share of test rows that may not be independent, if it is too small for a caveat. Such
    rows are copies, share a subject, or stand for dropped rows. Every guarantee is widened by this
    share."""
    held_out_tasks: tuple[Task, ...] = field(default=(), kw_only=True)
    """Tasks like the sources that pretraining never sees. They stand in for the target."""
    sources_tied: bool = field(default=False, kw_only=True)
    """Whether a source task's rows are tied by group or time, so that a random split of them
    promises too much."""
    test_only: bool = False
    """Whether there are no training rows. `train` then repeats the test rows, for `evaluate`."""
    unlabelled: Task | None = field(default=None, kw_only=True)
    """More inputs of the target, from `Task.without_labels`. The host takes out any that equal a
    labelled row."""

    @property
    def labels(self) -> tuple[bool | int | float | str, ...] | None:
        """The target's classes in the type that the data gave them. None for regression."""
        classes = self.train.classes
        return classes and _typed(classes, self.label_type)

    @property
    def described_inputs(self) -> Inputs:
        """`inputs`, or if that is None a description that holds only the shape."""
        return self.inputs or Inputs(self.train.shape)


def names_a_time(name: str) -> bool:
    """Whether a column's name, such as `visit_date` or `Year`, says that it holds times."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)
    times = {"time", "timestamp", "datetime", "date", "day", "week", "month", "year", "epoch"}
    return not times.isdisjoint(word.lower() for word in words)


def _typed(
    names: tuple[str, ...], wanted: LabelType | None
) -> tuple[bool | int | float | str, ...]:
    """Names that do not all spell the type, such as merged classes or the code 01, stay text."""
    truths = {"true": True, "false": False, "1": True, "0": False}
    whole = all(re.fullmatch(r"0|-?[1-9]\d*", name) for name in names)
    if whole and wanted in (None, "integer"):
        return tuple(map(int, names))
    if wanted in (None, "boolean") and all(name.casefold() in truths for name in names):
        return tuple(truths[name.casefold()] for name in names)
    if wanted == "float" and all(
        re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?(e[+-]\d+)?", n) for n in names
    ):
        return tuple(map(float, names))
    return names


@dataclass(frozen=True, eq=False)
class Doubt:
    """A warning about new rows: something that reading changed or noticed in them."""

    kind: Literal["imputed", "unknown", "far", "resized", "skipped"]
    """`imputed`: a value was filled in. `unknown`: a category is new. `far`: a value lies far
    outside the training range. `resized`: an image was resized. `skipped`: empty rows were left
    out."""
    column: str | None
    """The column that it is about, if it is about one."""
    rows: Sequence[int]
    """Indices into the rows that were read."""
    message: str
    """The warning, as a sentence for the user."""


@dataclass(frozen=True, eq=False)
class NewRows:
    """Rows to predict, encoded as the model's training rows were."""

    x: Tensor
    """The inputs, (rows, ...), ready for the model."""
    names: list[str]
    """What the user calls each row, such as its number in the file."""
    doubts: tuple[Doubt, ...] = ()

    def marks(self) -> list[str]:
        """Each row's doubts, as in "imputed: age; far: chol". A row with none gets ""."""
        marks: list[list[str]] = [[] for _ in self.names]
        for doubt in self.doubts:
            for row in doubt.rows:
                marks[row].append(f"{doubt.kind}: {doubt.column}" if doubt.column else doubt.kind)
        return ["; ".join(mark) for mark in marks]


class Dataset(Protocol):
    """Supplies a run's source tasks and its target task."""

    def load(self, generator: torch.Generator) -> Tasks:
        """Read or draw the tasks. Every random choice comes from the generator."""


@runtime_checkable
class HoldsOutTasks(Protocol):
    """A dataset that supplies held-out tasks itself. Else the host draws them from `sources`."""

    def load_holding_out(self, generator: torch.Generator, count: int) -> Tasks:
        """Like `load`, with the same target and `count` held-out tasks, or none if it has too few.

        No source may hold their inputs, or be made from them.
        """


@runtime_checkable
class ReadsNewRows(Protocol):
    """A dataset that reads rows for `predict`, and reports what it changed or doubts."""

    @staticmethod
    def read_new_rows(source: Any, inputs: Inputs) -> NewRows:
        """Read rows from a path or a Python object. `inputs` is the one that `load` returned."""


@runtime_checkable
class ReadsInputs(Protocol):
    """A dataset that reads rows for `predict` from a file, and has nothing to report."""

    @staticmethod
    def read_inputs(path: Path, inputs: Inputs) -> tuple[Tensor, list[str]]:
        """The rows, and a name for each."""
