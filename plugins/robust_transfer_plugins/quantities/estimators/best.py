"""The least robust risk in a class, and a model's excess over it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from robust_transfer.contracts import Loss, Task, Threat
from robust_transfer.solvers import out_of_fold
from robust_transfer.theory.estimate import Estimate, mean_of
from robust_transfer_plugins.quantities.estimators.heads import HeadClass, best_head, head_class


@dataclass(frozen=True)
class Comparison:
    """The rival is only one member of the class, so the risk errs up and the excess down."""

    best_risk: Estimate
    excess_risk: Estimate


def compare(losses: Tensor, rival_losses: Tensor) -> Comparison:
    """From each row's robust loss under the model and under the rival, on rows new to both."""
    own, rival = losses.double().cpu(), rival_losses.double().cpu()
    return Comparison(mean_of(rival, "up").at_least(0.0), mean_of(own - rival, "down"))


def best_head_losses(
    *,
    body: nn.Module,
    plenty: Task,
    test: Task,
    threat: Threat,
    loss: Loss,
    generator: torch.Generator,
    norm_limit: float | None = None,
    auxiliary: nn.Module | None = None,
    like: Tensor | None = None,
    aim: Tensor | None = None,
) -> Tensor:
    """The robust losses on `test` of the best head on `body` for a large sample.

    With a synthetic task's true representation as `body`, this is the first paper's comparator.
    A body with no weights runs on the device of `like`. Where the worst case has to be searched
    for, `aim` is a head near the best, whose attacks the fit then has to withstand.
    """

    def on(task: Task, head: Tensor | None) -> HeadClass:
        if like is not None:
            task = replace(task, x=task.x.to(like.device))
        return head_class(
            body=body,
            task=task,
            threat=threat,
            loss=loss,
            generator=generator,
            auxiliary=auxiliary,
            aim=head,
            aim_only=aim is not None,
        )

    head = best_head(on(plenty, aim), norm_limit=norm_limit)
    return on(test, head).losses(head[None])[0]


def cross_fitted_losses(
    *,
    learn: Callable[[Task], nn.Module],
    losses: Callable[[nn.Module, Task], Tensor],
    train: Task,
    heldout: Task,
) -> Tensor:
    """Each held-out row's loss under a model that learnt from `train` and the other half."""

    def of_half(fold: int, held: Tensor) -> Tensor:
        x, y = torch.cat([train.x, heldout.x[~held]]), torch.cat([train.y, heldout.y[~held]])
        return losses(learn(replace(train, x=x, y=y)), heldout.select(held))

    return out_of_fold(1 - torch.arange(len(heldout)) % 2, of_half)
