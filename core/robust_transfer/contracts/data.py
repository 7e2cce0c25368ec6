"""Tasks, and the datasets that supply them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol, Self

import torch
from torch import Tensor

TaskKind = Literal["binary", "multiclass", "regression"]


@dataclass(frozen=True, eq=False)
class Task:
    """Labelled rows of one task.

    `x` is (rows, ...) in raw units, or uint8 pixels that stand for x / 255. `y` is (rows,): an
    int64 index into `classes`, or a float when `classes` is None (regression). Tasks that label
    the same inputs share one `x` object, so that one pass through a network serves them all.
    """

    name: str
    x: Tensor
    y: Tensor
    classes: tuple[str, ...] | None
    augment: Callable[[Tensor, torch.Generator], Tensor] | None = None

    def __len__(self) -> int:
        return len(self.y)

    @property
    def kind(self) -> TaskKind:
        if self.classes is None:
            return "regression"
        return "binary" if len(self.classes) == 2 else "multiclass"

    @property
    def outputs(self) -> int:
        """How many numbers a model returns for a row. Two classes share one logit."""
        return len(self.classes) if self.classes and len(self.classes) > 2 else 1

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.x.shape[1:])

    def inputs(self, rows: Tensor | slice = slice(None)) -> Tensor:
        """The chosen rows as floats, ready for a model."""
        x = self.x[rows]
        return x / 255 if x.dtype == torch.uint8 else x

    def select(self, rows: Tensor | slice) -> Self:
        return replace(self, x=self.x[rows], y=self.y[rows])


@dataclass(frozen=True)
class Inputs:
    """What one input looks like. It is stored with the model, so it holds only JSON values."""

    shape: tuple[int, ...]
    names: tuple[str, ...] | None = None
    """One name a feature, for flat inputs."""
    fixed: tuple[int, ...] = ()
    """Features that a threat leaves alone by default, such as encoded categories."""
    encoding: Mapping[str, Any] = field(default_factory=dict)
    """Whatever the dataset needs to read new rows in the same way."""


@dataclass(frozen=True, eq=False)
class Tasks:
    """Source tasks, and the target task's rows split by use."""

    sources: tuple[Task, ...]
    train: Task
    test: Task
    validation: Task | None = None
    source_tests: tuple[Task, ...] = ()
    """Held-out rows of source tasks, matched to them by name."""
    inputs: Inputs | None = None
    sampling: Literal["independent", "shots"] = "independent"
    """How the training rows were drawn. A fixed count for each class is not independent."""
    caveats: tuple[str, ...] = ()
    """Reasons to doubt that the rows are fresh and independent. They void the guarantees."""
    cautions: tuple[str, ...] = ()
    """Reasons why a valid bound may say less than it seems to. They go on the bounds."""
    warnings: tuple[str, ...] = ()
    truth: Any = None
    """For synthetic data, the process behind the rows."""
    notes: tuple[str, ...] = ()
    """What the dataset inferred or chose, such as the kind of label and the split."""
    positions: Mapping[str, Tensor] = field(default_factory=dict)
    """Where the rows of `train`, `validation` and `test` stand in the data, counted from 0."""
    filled_from_train: bool = False
    """Whether missing values were filled in from the training rows, which ties those together."""

    @property
    def described_inputs(self) -> Inputs:
        return self.inputs or Inputs(self.train.shape)


class Dataset(Protocol):
    def load(self, generator: torch.Generator) -> Tasks:
        """Read or draw the tasks. Every random choice comes from the generator."""
