"""For training attacks: a goal other than the loss, and gradients that survive float16."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from robust_transfer.contracts import AttackGoal, Loss, LossConstants, Scoring, TaskKind

_HALF_GRADIENT_SIZE = 16.0


class _SmallestScore:
    """A placeholder loss. With a loss set, attacks do not stop at a row's first error."""

    def value(self, scores: Tensor, kind: TaskKind) -> Tensor:
        return -scores.amin(dim=1)

    def constants(self, reach: float, kind: TaskKind, outputs: int = 1) -> LossConstants:
        return LossConstants()


@dataclass(frozen=True, kw_only=True)
class GoalScoring(Scoring):
    """Scores outputs by an objective's goal. `rows` holds the rows last passed to the model."""

    goal: AttackGoal
    clean: Tensor
    loss: Loss | None = field(default_factory=_SmallestScore)
    rows: list[Tensor] = field(default_factory=list)

    def losses(self, outputs: Tensor, y: Tensor) -> Tensor:
        return self.goal(outputs, self.clean[self.rows[0]], y, self.kind)


def keeping_small_gradients(forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """forward(x). In float16, each row's gradient is scaled up on its way through the network.

    The gradient of a confident row would otherwise round to zero, and the row go unattacked.
    """
    device = x.device.type
    half = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.float16
    if not (half and x.requires_grad and torch.is_grad_enabled()):
        return forward(x)
    sizes: list[Tensor] = []

    def scale_up(gradient: Tensor) -> Tensor:
        sizes[:] = [gradient.abs().amax(dim=1).clamp(min=1e-36) / _HALF_GRADIENT_SIZE]
        return gradient / sizes[0][:, None]

    x = x.view_as(x)
    x.register_hook(lambda gradient: gradient * sizes[0].view(-1, *[1] * (gradient.ndim - 1)))
    outputs = forward(x)
    if outputs.requires_grad:
        outputs.register_hook(scale_up)
    return outputs
