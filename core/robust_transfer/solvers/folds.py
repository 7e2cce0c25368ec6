"""Cross-validation: dealing rows into folds, scoring held-out rows, and searching for a penalty."""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from robust_transfer.contracts import Task

_PAST_THE_BEST = 1.02
_WORTH_A_STEP = 0.005
_MOST_EXTENSIONS = 10


def deal_folds(task: Task, count: int, generator: torch.Generator) -> Tensor:
    """Each row's fold, (rows,). The folds are stratified: each gets a similar mix of labels."""
    order = torch.randperm(len(task), generator=generator)
    return order[task.y[order].argsort(stable=True)].argsort() % min(count, len(task))


def held_out(folds: Tensor) -> Tensor:
    """Which rows each fold holds out: (folds, rows) booleans."""
    return folds == torch.arange(int(folds.max()) + 1)[:, None]


def fold_weights(folds: Tensor, weights: Tensor) -> Tensor:
    """Each fold's training weights, (folds, rows): zero on its held-out rows, and summing to 1."""
    weights = weights * ~held_out(folds)
    return weights / weights.sum(dim=1, keepdim=True)


def out_of_fold(folds: Tensor, losses_of: Callable[[int, Tensor], Tensor]) -> Tensor:
    """Each row's loss under the model that did not learn from it, (..., rows).

    `losses_of(fold, held)` gives the losses (..., held rows) of the rows in the mask `held`,
    under a model that was fitted on the others.
    """
    parts = [losses_of(fold, held).double() for fold, held in enumerate(held_out(folds))]
    return torch.cat(parts, dim=-1)[..., folds.argsort(stable=True).argsort()]


def held_out_mean(losses: Tensor, folds: Tensor, weights: Tensor) -> Tensor:
    """The weighted mean over held-out rows, from every fold's losses (..., folds, rows)."""
    return (out_of_fold(folds, lambda fold, held: losses[..., fold, held]) * weights).sum(dim=-1)


def search_penalty(
    loss_of: Callable[[float], float], grid: Iterable[float], extend: bool = True
) -> dict[float, float]:
    """The held-out loss of each penalty that was tried, from the largest penalty down.

    The search goes down the grid until the loss is 2% above its best: weaker penalties only overfit
    more, and are the slowest to solve. If the best is at an end of the grid, `extend` goes on past
    that end in factors of 10, for as long as each step gains 0.5% or more than the step before it.
    """
    losses: dict[float, float] = {}

    def attempt(lam: float) -> float:
        loss = loss_of(lam)
        losses[lam] = math.inf if math.isnan(loss) else loss
        return losses[lam]

    lams = sorted(set(grid), reverse=True)
    for lam in lams:
        if attempt(lam) > _PAST_THE_BEST * min(losses.values()):
            break
    best = min(losses, key=losses.__getitem__)
    if extend and len(losses) > 1 and best > 0 and best in (lams[0], lams[-1]):
        factor, inner = (10.0, lams[1]) if best == lams[0] else (0.1, lams[-2])
        last_gain = losses[inner] - losses[best]
        for _ in range(_MOST_EXTENSIONS):
            beyond = float(f"{best * factor:.12g}")
            gain = losses[best] - attempt(beyond)
            if not gain > min(_WORTH_A_STEP * losses[best], last_gain):
                break
            best, last_gain = beyond, gain
    return dict(sorted(losses.items(), reverse=True))
