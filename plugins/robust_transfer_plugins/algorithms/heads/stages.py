"""Gradient training of linear heads, with or without the body under them."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from robust_transfer.contracts import Fit, Stage, Task, Training
from robust_transfer.nn import Frozen, MultiTask


def train_heads(
    name: str, body: nn.Module, tasks: Sequence[Task], training: Training, fit: Fit
) -> MultiTask:
    """Minimise the mean over tasks of robust loss + lam · penalty(head), within the norm limits."""
    model, setup = MultiTask(body, tasks, fit.setup.head), fit.setup
    constrain = (
        None if isinstance(body, Frozen) else getattr(setup.representation, "constrain", None)
    )

    def stay_in_class(step_size: float) -> None:
        model.limit_heads()
        if constrain:
            constrain(body[-1])  # type: ignore[index]

    def penalty() -> Any:
        return training.lam * model.penalty(setup.regularizer)

    fit(Stage(name, model, tasks, training, penalty if training.lam else None, stay_in_class))
    return model
