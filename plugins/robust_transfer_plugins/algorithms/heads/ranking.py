"""Which sources help: each one's held-out robust loss on the target, and what it adds."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from robust_transfer.contracts import Auxiliary, Fit, Ranked, Task, Training
from robust_transfer.nn import MultiTask, Normalize
from robust_transfer.solvers import deal_folds
from robust_transfer.solvers.heads import Penalty, head_solver
from robust_transfer_plugins.algorithms.transfer.sources import features_of

_FOLDS, _LAM, _CRUSHING_LAM = 5, 0.01, 1e4
_LEAST_DIVERSITY = 0.25
"""A copy of a useful source still brings more data, so it stays ahead of a lucky useless one."""


def rank_tasks(
    model: MultiTask, sources: Sequence[Task], target: Task, training: Training, fit: Fit
) -> list[Ranked]:
    """A source task stands for its head on the representation that all of them shaped."""
    shared = copy.deepcopy(model)
    functions = [_in_units_of(task, shared.task_model(i)) for i, task in enumerate(sources)]
    return _ranked(functions, target, training, fit)


def rank_models(
    models: Sequence[Auxiliary], target: Task, training: Training, fit: Fit
) -> list[Ranked]:
    """A model stands for its outputs, or for its features if it has no head for the target."""
    functions = [
        features_of(model)
        if model.head is None
        else _in_units_of(target, nn.Sequential(features_of(model), copy.deepcopy(model.head)))
        for model in models
    ]
    return _ranked(functions, target, training, fit)


def _spread(y: Tensor) -> float:
    return float(y.std(correction=0)) or 1.0


def _in_units_of(task: Task, function: nn.Module) -> nn.Module:
    """Logits keep their size: a source that has learnt nothing has small ones."""
    if task.classes is not None:
        return function
    scaling = Normalize((1,))
    scaling.mean.fill_(task.y.mean())
    scaling.deviation.fill_(_spread(task.y))
    return nn.Sequential(function, scaling)


def _ranked(
    functions: Sequence[nn.Module], target: Task, training: Training, fit: Fit
) -> list[Ranked]:
    task = replace(target, augment=None)
    if task.classes is None:
        task = replace(task, y=(task.y - task.y.mean()) / _spread(task.y))
    traits = fit.setup.objective_traits(training.objective)
    robust = Training(
        "certified" if traits.certifies else "adversarial",
        min_steps=100,
        min_epochs=2,
        learning_rate=0.05,
        class_weight=training.class_weight,
    )
    folds = deal_folds(task, _FOLDS, fit.generator("folds"))

    def held_out_loss(index: int, lam: float) -> float:
        own = fit.at(f"source-{index}")
        solver = head_solver(functions[index].eval(), task, robust, own)
        return solver.held_out_losses([Penalty(lam)], folds, own)[0]

    constant = held_out_loss(0, _CRUSHING_LAM)
    losses = [held_out_loss(index, _LAM) for index in range(len(functions))]
    gains = [1 - loss / constant if constant > 0 else 0.0 for loss in losses]
    with torch.no_grad():
        batches = torch.arange(len(task)).split(256)
        outputs = [torch.cat([f(task.inputs(rows)) for rows in batches]) for f in functions]
    return [
        Ranked(index, losses[index], gains[index], diversity)
        for index, diversity in greedy_order(gains, outputs)
    ]


def greedy_order(gains: Sequence[float], outputs: Sequence[Tensor]) -> list[tuple[int, float]]:
    """Indices by gain times diversity: the share of the length of a source's centred outputs
    (rows, K) that no linear map of the earlier sources' outputs explains."""
    left = {index: part.double() - part.double().mean(dim=0) for index, part in enumerate(outputs)}
    lengths = [float(part.norm()) or 1.0 for part in left.values()]

    def diversity(index: int) -> float:
        return float(left[index].norm()) / lengths[index]

    def merit(index: int) -> float:
        return min(gains[index], gains[index] * max(diversity(index), _LEAST_DIVERSITY))

    order = []
    while left:
        best = max(left, key=merit)
        order.append((best, diversity(best)))
        axes, sizes, _ = torch.linalg.svd(left.pop(best), full_matrices=False)
        axes = axes[:, sizes > 1e-4 * lengths[best]]  # the rest is rounding
        for part in left.values():
            part -= axes @ (axes.T @ part)
    return order
