"""The parts of a head's objective that every solver needs."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor, nn

import robust_transfer
from robust_transfer.contracts import Scoring, Setup, Task, Training
from robust_transfer.nn import Box, interval_lower_bounds
from robust_transfer.solvers.folds import out_of_fold


def plain_loss(
    training: Training, setup: Setup
) -> Literal["clean", "attacked", "certified"] | None:
    """Which loss the stage minimises, if a solver may take the place of its gradient steps."""
    return None if training.needs_steps else setup.objective_traits(training.objective).plain_loss


def for_folds(training: Training) -> Training:
    """Folds have no validation rows, so they train to their last step."""
    return replace(training, keep="last", patience=None)


def row_weights(task: Task, training: Training) -> Tensor:
    """Each row's weight in the objective. They add up to 1."""
    weights = torch.ones(len(task), dtype=torch.float64)
    if task.classes is not None and training.class_weight == "balanced":
        weights /= task.y.bincount()[task.y]
    return weights / weights.sum()


def counted(weights: Tensor, setup: Setup) -> Tensor:
    """The weights to which the penalty and the norm limit apply: all but a `free_bias`. A view."""
    return weights[:, :-1] if setup.head.free_bias else weights


@torch.no_grad()
def robust_losses(model: nn.Module, task: Task, training: Training, setup: Setup) -> Tensor:
    """Each row's loss under the training objective's attack or certificate."""
    scoring, traits = Scoring(task.kind, setup.loss), setup.objective_traits(training.objective)
    losses = []
    for rows in torch.arange(len(task)).split(256):
        x, y = task.inputs(rows), task.y[rows]
        worst = None
        if not traits.uses_threat:
            worst = scoring.losses(model.eval()(x), y)
        elif traits.certifies and not traits.attacks:
            matrix, offset = scoring.specification(y, task.outputs, x.dtype)
            _, lower = interval_lower_bounds(model.eval(), Box.around(x, setup.threat), matrix)
            worst = scoring.worst_losses(lower + offset)
        if worst is None:
            worst = robust_transfer.evaluate(
                model,
                x,
                y,
                threat=setup.threat,
                attacks=[setup.attack],
                certifiers=[],
                loss=setup.loss,
                # It marks a regression, whose labels here might all be 0 or 1.
                tolerance=None if task.classes else 1e-30,
            ).losses["attacked"]
        losses.append(worst)
    return torch.cat(losses)


def held_out_loss(
    model_of: Callable[[int, Tensor], nn.Module],
    folds: Tensor,
    task: Task,
    training: Training,
    setup: Setup,
) -> float:
    """The mean robust loss of each fold's rows under `model_of(fold, held)`."""

    def losses(fold: int, held: Tensor) -> Tensor:
        return robust_losses(model_of(fold, held), task.select(held), training, setup)

    return float(out_of_fold(folds, losses) @ row_weights(task, training))
