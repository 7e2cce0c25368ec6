"""Fitting the threat to the data, and what it then allows each feature."""

import copy
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from robust_transfer.contracts import (
    AdvisingThreat,
    DependsOnData,
    Enclosed,
    Piecewise,
    SizedOnTarget,
    Task,
    Tasks,
    Threat,
)
from robust_transfer.contracts.data import sampled
from robust_transfer.training.digest import digest

_SAMPLED_ROWS = 256
_NOTICEABLE_ROUNDING = 0.01
_MISLEADING_ROUNDING = 0.1


@dataclass(frozen=True)
class FittedThreat:
    threat: Threat
    saw_target: bool
    """Whether it may depend on the target's training rows. Bounds on those rows forbid that."""


def fit_threat(threat: Threat, tasks: Tasks) -> FittedThreat:
    """The threat with its settings from the data. It is never handed a held-out row.

    It is fitted twice: once with the target's training rows, and once with zeros in their place.
    Only if the two agree does it count as fixed in advance, and the second is then the one used.
    """
    admitted = isinstance(threat, SizedOnTarget) and threat.sized_on_target
    if not isinstance(threat, DependsOnData):
        return FittedThreat(threat, admitted)
    blind = _fitted_blindly(threat, tasks)
    fitted = threat.for_tasks(_with_target(tasks, tasks.train))
    if blind is not None and digest(blind) == digest(fitted):
        return FittedThreat(blind, admitted)
    return FittedThreat(fitted, saw_target=True)


def _fitted_blindly(threat: DependsOnData, tasks: Tasks) -> Threat | None:
    (train,) = sampled([tasks.train])
    blank = Task(train.name, torch.zeros_like(train.x), torch.zeros_like(train.y), train.classes)
    inputs = replace(tasks.described_inputs, encoding={})  # it holds the training rows' ranges
    try:
        return copy.deepcopy(threat).for_tasks(replace(_with_target(tasks, blank), inputs=inputs))
    except Exception:  # it needs the real rows, or it will fail on them too and say why
        return None


def _with_target(tasks: Tasks, train: Task) -> Tasks:
    tasks = replace(tasks, source_tests=(), held_out_tasks=(), positions={})
    return replace(tasks, train=train, test=train, validation=None)


def threat_advice(threat: Threat, tasks: Tasks) -> list[str]:
    """The configured threat's own warnings."""
    if not isinstance(threat, AdvisingThreat):
        return []
    return list(threat.advice_for(_with_target(tasks, tasks.train)))


def feature_budgets(threat: Threat, task: Task) -> Tensor | None:
    """The most that each feature of a flat input can change, in its own units: (features,).

    None if the inputs are not flat, or the threat has no enclosing box.
    """
    if len(task.shape) != 1:
        return None
    x = _sample(task).double()
    if isinstance(threat, Enclosed):
        lower, upper = threat.enclosure(x)
        return torch.maximum(upper - x, x - lower).amax(dim=0)
    pieces = threat.pieces(x) if isinstance(threat, Piecewise) else ()
    budgets = [b for piece in pieces if (b := feature_budgets(piece, task)) is not None]
    return torch.stack(budgets).amax(dim=0) if budgets else None


def with_rounding_doubts(threat: Threat, tasks: Tasks) -> Tasks:
    """The tasks, with a warning if float32 rounds a feature by a noticeable share of its budget.

    Where the share is large, the threat that is attacked is not the user's, which is a caveat.
    """
    budgets = feature_budgets(threat, tasks.test or tasks.train)
    if budgets is None:
        return tasks
    x = _sample(tasks.test or tasks.train)
    size = x.abs().quantile(0.9, dim=0)
    steps = (size.nextafter(torch.tensor(torch.inf)) - size).double()
    shares = (steps / 2 / budgets).where(budgets > 0, 0)
    coarse = shares.argsort(descending=True)[: int((shares > _NOTICEABLE_ROUNDING).sum())].tolist()
    if not coarse:
        return tasks
    names = tasks.described_inputs.names
    worst, *others = (repr(names[i]) if names else str(i) for i in coarse)
    first = coarse[0]
    warning = (
        f"Models take 32-bit floats, which round the feature {worst} to steps of "
        f"{steps[first]:.3g}, while the threat lets it change by {budgets[first]:.3g}. The figures "
        "are then those of the rounded values. Subtract an offset, such as "
        f"{float(f'{x[:, first].median():.7g}'):.12g}, from it in the data and in new rows."
    )
    if others:
        warning += f" The same goes for {', '.join(others[:10])}{', ...' * (len(others) > 10)}."
    tasks = replace(tasks, warnings=tuple(dict.fromkeys([*tasks.warnings, warning])))
    if shares[first] > _MISLEADING_ROUNDING:
        return replace(tasks, caveats=tuple(dict.fromkeys([*tasks.caveats, warning])))
    return replace(tasks, cautions=tuple(dict.fromkeys([*tasks.cautions, warning])))


def _sample(task: Task) -> Tensor:
    return task.inputs(slice(None, None, -(-len(task) // _SAMPLED_ROWS)))
