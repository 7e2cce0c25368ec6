"""On-average stability, by learning again on samples that differ in one row."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from robust_transfer.contracts import Task
from robust_transfer.theory.estimate import Estimate, mean_of


@dataclass(frozen=True)
class Stability:
    """Both tend to err down: a few rare rows dominate the means, and few draws miss them."""

    distance: Estimate
    """E‖w − w'‖."""
    squared_distance: Estimate


def all_weights(model: nn.Module) -> Tensor:
    return torch.cat([tensor.detach().flatten().cpu() for tensor in model.parameters()])


def on_average_stability(
    *,
    learn: Callable[[Task], nn.Module],
    train: Task,
    spare: Task,
    refits: int,
    generator: torch.Generator,
    weights: Callable[[nn.Module], Tensor] = all_weights,
) -> Stability:
    """Replace a random row of `train` with a row of `spare`, `refits` times.

    `learn` must use the same random stream on every call, or its noise counts as instability.
    """

    def picks(rows: int) -> list[int]:
        order = torch.randperm(rows, generator=generator, device=generator.device)
        return order.repeat(-(-refits // rows))[:refits].tolist()

    original, distances = weights(learn(train)).double(), []
    for row, substitute in zip(picks(len(train)), picks(len(spare)), strict=True):
        x, y = train.x.clone(), train.y.clone()
        x[row], y[row] = spare.x[substitute], spare.y[substitute]
        distances.append(float((weights(learn(replace(train, x=x, y=y))) - original).norm()))
    return Stability(
        mean_of(distances, "down").at_least(0.0),
        mean_of([distance**2 for distance in distances], "down").at_least(0.0),
    )
