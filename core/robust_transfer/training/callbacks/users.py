"""Users' Lightning callbacks, which are reset before every gradient stage of a run.

Lightning is imported only if there are any.
"""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from robust_transfer.errors import choices, require
from robust_transfer.training.objectives import StageObjective
from robust_transfer.training.validation import LEVELS, Validation

TRAINING_FIGURES = ("objective", "learning_rate", "threat_share")
VALIDATION_FIGURES = (
    "val_error",
    "val_loss",
    *(f"validation_{level}_{measure}" for level in LEVELS for measure in ("error", "loss")),
)
_FIRST_STATE = "_state_before_stage"


@dataclass(eq=False)
class UserCallbacks:
    callbacks: Sequence[Any]
    log: Callable[[Mapping[str, float], int], None] | None = None
    """Receives what they log, under keys that start with the stage's name."""
    folder: Path | None = None
    """Each stage's callbacks put their files in a folder of its name in here."""
    used: set[int] = field(default_factory=set)

    def for_stage(self, figures: Collection[str]) -> list[Any]:
        """All but those that monitor one of the product's figures which this stage lacks."""
        lacking = {*TRAINING_FIGURES, *VALIDATION_FIGURES} - set(figures)
        chosen = [each for each in self.callbacks if _monitored(each) not in lacking]
        self.used.update(map(id, chosen))
        return chosen

    def log_for(self, stage: str, metrics: Mapping[str, float], step: int) -> None:
        if self.log:
            self.log({f"{stage}/{key}": value for key, value in metrics.items()}, step)

    def warnings(self) -> list[str]:
        return [
            f"The callback {type(each).__name__} never ran: no stage took gradient steps"
            + (f" and measured {_monitored(each)}." if _monitored(each) else ".")
            for each in self.callbacks
            if id(each) not in self.used
        ]


def figure_names(objective: StageObjective, validation: Validation | None) -> list[str]:
    """What a stage's callbacks can monitor."""
    ramps = objective.stage.training.ramp and objective.traits.uses_threat
    measured = [*validation.names, *validation.short_names] if validation else []
    return [*(name for name in TRAINING_FIGURES if ramps or name != "threat_share"), *measured]


def check_callbacks(callbacks: Sequence[Any], has_validation_rows: bool) -> None:
    if not callbacks:
        return
    import pytorch_lightning as pl

    for each in callbacks:
        require(
            isinstance(each, pl.Callback),
            f"A callback must be an instance of pytorch_lightning.Callback, which {each!r} is not. "
            "The classes of `lightning.pytorch` are different ones.",
        )
        require(
            not isinstance(each, pl.callbacks.GradientAccumulationScheduler),
            f"{type(each).__name__} would cut a stage's steps, so that eps and the learning rate "
            "might never reach the end of their schedules. Set the stage's `accumulate` instead.",
        )
    known = [*TRAINING_FIGURES, *VALIDATION_FIGURES, "epoch", "step"]
    others_may_log = not all(_is_stock(type(each)) for each in callbacks)
    for each in callbacks:
        name, monitor = type(each).__name__, _monitored(each)
        if monitor and not (others_may_log or monitor.startswith("lr-")):
            hint = choices(monitor, known)
            require(monitor in known, f"{name} monitors {monitor!r}, which is not logged. {hint}")
        require(
            has_validation_rows or monitor not in VALIDATION_FIGURES,
            f"{name} monitors {monitor}, but the data has no validation rows. "
            "Set data.validation_size.",
        )


def copies_of(callbacks: Sequence[Any]) -> list[Any]:
    """Copies for a baseline, so that the user's objects describe the run's own model."""

    def copied(callback: Any) -> Any:
        try:
            return copy.deepcopy(callback)
        except TypeError:  # it holds something like an open file
            return callback

    return [copied(each) for each in callbacks]


@contextmanager
def as_new(callbacks: Sequence[Any]) -> Iterator[None]:
    """Undo what the callbacks' last stage did to their state, in this run or an earlier one.

    A callback's state is its `state_dict`. Lightning's own keep more than they declare, such as a
    timer's start, so all attributes of theirs that a stage changed are put back.
    """
    before = []
    for each in callbacks:
        state, attributes = vars(each).pop(_FIRST_STATE, ({}, {}))
        if state:
            each.load_state_dict(state)
        vars(each).update(attributes)
        own = vars(each) if _extends_a_stock_callback(each) else {}
        kept = {name: copy.copy(v) if isinstance(v, dict) else v for name, v in own.items()}
        declared = {} if _is_stock(type(each).state_dict) else each.state_dict()
        before.append((copy.deepcopy(declared), kept))
    try:
        yield
    finally:
        for each, (state, kept) in zip(callbacks, before, strict=True):
            changed = {name: v for name, v in kept.items() if vars(each).get(name) is not v}
            vars(each)[_FIRST_STATE] = (state, changed)
            for name in ("log", "log_dict"):  # Lightning adds these, and they hold the whole stage
                vars(each).pop(name, None)


def _monitored(callback: Any) -> str | None:
    monitor = getattr(callback, "monitor", None)
    return monitor if isinstance(monitor, str) else None


def _extends_a_stock_callback(callback: Any) -> bool:
    return sum(map(_is_stock, type(callback).__mro__)) > 1


def _is_stock(code: Any) -> bool:
    return bool(code.__module__.startswith("pytorch_lightning."))
