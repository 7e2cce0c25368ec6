"""Choosing a solver, from what the objective, the loss, the penalty and the threat declare."""

import math
from dataclasses import replace

import torch
from torch import nn

from robust_transfer import solvers
from robust_transfer.contracts import Fit, Setup, Task, Training
from robust_transfer.solvers.heads.attacked import BankSolver, suits_a_bank
from robust_transfer.solvers.heads.convex import MOST_VALUES, ConvexSolver, as_convex
from robust_transfer.solvers.heads.gradient import GradientSolver
from robust_transfer.solvers.heads.multitask import MultiTaskSolver
from robust_transfer.solvers.heads.objective import plain_loss
from robust_transfer.solvers.heads.predictor import HeadSolver, Predictor, PredictorSolver

AUGMENTED_COPIES = 8
"""Cached features cannot be augmented afresh at each step, so a row gets this many fixed draws."""
_MULTICLASS_TOLERANCE, _FOLD_TOLERANCE = 1e-4, 3e-3


def predictor_solver(
    predictor: Predictor, task: Task, training: Training, setup: Setup
) -> PredictorSolver:
    """The convex solver where the problem allows it, and else gradient steps."""
    convex = as_convex(predictor, task, training, setup)
    return convex or GradientSolver(predictor, task, setup, training)


def head_solver(body: nn.Module, task: Task, training: Training, fit: Fit) -> HeadSolver:
    """The quickest solver for a head on a fixed body. Its model is `Sequential(Frozen, Linear)`."""
    rows = None if task.is_random else _with_copies(task, fit.generator("augment"))
    if rows is not None and (convex := _convex(body, rows, training, fit.setup)):
        # Newton's last digits cost a step or two. With many classes they cost most of the time.
        tolerance = convex.tolerance if task.outputs == 1 else _MULTICLASS_TOLERANCE
        rough = convex.fold_tolerance if task.outputs == 1 else _FOLD_TOLERANCE
        return replace(convex, tolerance=tolerance, fold_tolerance=rough)
    if rows is not None and suits_a_bank(body, rows, training, fit.setup):
        return BankSolver(body, rows, training, fit)
    return MultiTaskSolver(body, task, training)


def _convex(body: nn.Module, task: Task, training: Training, setup: Setup) -> ConvexSolver | None:
    """The convex solver. To mix in the clean loss, each row is added again with radius 0."""
    predictor, share = Predictor(task.shape, task.outputs, body), training.clean_weight
    robust = as_convex(predictor, task, replace(training, clean_weight=0.0), setup)
    if robust is None or not share or plain_loss(training, setup) == "clean":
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
