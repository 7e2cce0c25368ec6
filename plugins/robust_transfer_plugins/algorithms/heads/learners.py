"""The ways to fit a head on a frozen body, from the one that touches the body least."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar, Protocol

import torch
from torch import Tensor, nn

from robust_transfer import solvers
from robust_transfer.contracts import Fit, Setup, Task, Training
from robust_transfer.nn import Frozen
from robust_transfer_plugins.algorithms.heads.attacked import Attacked, suits_a_bank
from robust_transfer_plugins.algorithms.heads.stages import train_heads
from robust_transfer_plugins.algorithms.transfer.convex import (
    MOST_VALUES,
    Convex,
    as_convex,
    row_weights,
)
from robust_transfer_plugins.algorithms.transfer.descent import robust_losses
from robust_transfer_plugins.algorithms.transfer.predictor import Penalty, Predictor

AUGMENTED_COPIES = 8
"""Cached features cannot be augmented afresh at each step, so a row gets this many fixed draws."""
_MULTICLASS_TOLERANCE, _FOLD_TOLERANCE = 1e-4, 3e-3


class HeadLearner(Protocol):
    name: ClassVar[str]

    def held_out_loss(self, lam: float, folds: Tensor, fit: Fit) -> float:
        """The mean robust loss of rows under the heads that did not see them."""

    def fit(self, lam: float, fit: Fit) -> nn.Module:
        """Run the stage `target`, and return `Sequential(Frozen(body), Linear)`."""


@dataclass(frozen=True, eq=False)
class Enclosed:
    """Each row's features are enclosed once, and the head is the convex problem's minimiser."""

    convex: Convex

    name: ClassVar[str] = "convex"

    def held_out_loss(self, lam: float, folds: Tensor, fit: Fit) -> float:
        copies = self.convex.base.y.shape[1] // len(folds)
        return self.convex.held_out_losses([Penalty(lam)], folds.repeat(copies))[0]

    def fit(self, lam: float, fit: Fit) -> nn.Module:
        solution = self.convex.fit("target", Penalty(lam), fit)
        fit.record({"suboptimality": solution.suboptimality})
        return solution.model


@dataclass(frozen=True, eq=False)
class Gradient:
    """Every step attacks or encloses its batch anew."""

    body: nn.Module
    task: Task
    training: Training

    name: ClassVar[str] = "gradient"

    def held_out_loss(self, lam: float, folds: Tensor, fit: Fit) -> float:
        weights, total = row_weights(self.task, self.training), 0.0
        for fold in folds.unique().tolist():
            held = folds == fold
            rest = replace(self, task=self.task.select(~held))
            model = rest.fit(lam, fit.at(f"fold-{fold}-{lam:g}"))
            losses = robust_losses(model, self.task.select(held), self.training, fit.setup)
            total += float(losses.double() @ weights[held])
        return total

    def fit(self, lam: float, fit: Fit) -> nn.Module:
        training = replace(self.training, lam=lam)
        return train_heads("target", Frozen(self.body), [self.task], training, fit).task_model(0)


def quickest(body: nn.Module, task: Task, training: Training, fit: Fit) -> HeadLearner:
    """The learner that suits the objective, loss, threat and size."""
    rows = _with_copies(task, fit.generator("augment"))
    if rows is not None and (convex := _convex(body, rows, training, fit.setup)):
        # Newton's last digits cost a step or two. With many classes they cost most of the time.
        tolerance = convex.tolerance if task.outputs == 1 else _MULTICLASS_TOLERANCE
        rough = convex.fold_tolerance if task.outputs == 1 else _FOLD_TOLERANCE
        return Enclosed(replace(convex, tolerance=tolerance, fold_tolerance=rough))
    if rows is not None and suits_a_bank(body, rows, training, fit.setup):
        return Attacked(body, rows, training, fit)
    return Gradient(body, task, training)


def _convex(body: nn.Module, task: Task, training: Training, setup: Setup) -> Convex | None:
    """A share of the clean loss is each row once more, in a box of no size."""
    predictor, share = Predictor(task.shape, task.outputs, body), training.clean_weight
    robust = as_convex(predictor, task, replace(training, clean_weight=0.0), setup)
    if robust is None or not share or training.objective == "standard":
        return robust
    clean = as_convex(predictor, task, Training("standard"), setup)
    base, region = robust.base, robust.base.region
    if clean is None or region.norm != math.inf:
        return None
    radius = (region.radii * region.share).expand_as(region.centre)
    both = replace(
        base,
        region=solvers.Region.boxes(
            torch.cat([region.centre, clean.base.region.centre], dim=1),
            torch.cat([radius, torch.zeros_like(radius)], dim=1),
        ),
        y=base.y.repeat(1, 2),
        row_weights=torch.cat([(1 - share) * base.weights, share * base.weights], dim=1),
    )
    return replace(robust, base=both)


def _with_copies(task: Task, generator: torch.Generator) -> Task | None:
    """The rows, then their augmented copies in the same order. None if those are too large."""
    if task.augment is None:
        return task
    if task.x.numel() * AUGMENTED_COPIES > MOST_VALUES:
        return None
    x = task.inputs()
    copies = [x, *(task.augment(x.clone(), generator) for _ in range(AUGMENTED_COPIES))]
    return replace(task, x=torch.cat(copies), y=task.y.repeat(len(copies)), augment=None)
