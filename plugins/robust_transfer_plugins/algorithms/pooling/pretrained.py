"""Training the pooled predictor on the sources, and what that passes on to the target's stage."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from robust_transfer.contracts import Fit, Task
from robust_transfer_plugins.algorithms.pooling.labels import pooled_task
from robust_transfer_plugins.algorithms.pooling.network import Encoder, Hidden, ball_of
from robust_transfer_plugins.algorithms.pooling.ramps import Ramps
from robust_transfer_plugins.algorithms.pooling.sources import (
    ADDITIVE,
    NETWORK,
    Members,
    Pool,
    deal_sources,
    mixture,
    train,
)

_SAMPLE = 1000


@dataclass(frozen=True, eq=False)
class Pretrained:
    pool: Pool
    encoder: Encoder
    origin: Tensor
    """Each ramp's mean on the sources. The features are measured from it."""
    classes: tuple[str, ...] | None
    hidden: Hidden
    heads: Tensor
    """Each fold's head on its own hidden units: (folds, outputs, ramps + units + 1)."""
    column_scale: Tensor
    """How far each column's slope is expected to differ between tasks."""
    shares: dict[str, float]
    """What each kind of model contributes."""
    task_classes: tuple[tuple[str, ...] | None, ...]
    """Each source's own classes."""

    @property
    def head(self) -> Tensor:
        """The mean of the folds' predictors, as one head on the units of all."""
        ramps = len(self.pool.ramps)
        direct, units, bias = self.heads.tensor_split([ramps, self.heads.shape[-1] - 1], dim=-1)
        units = units.transpose(0, 1).flatten(1) / len(units)
        return torch.cat([direct.mean(dim=0), units, bias.mean(dim=0)], dim=-1)

    def ramp_layers(self) -> nn.Module:
        return self.pool.ramps.module(self.origin)

    def in_label_units(self, head: Tensor) -> Tensor:
        return self.encoder.in_label_units(head)


def pretrained(
    tasks: Sequence[Task], width: int, steps: int, class_weight: str, fit: Fit
) -> Pretrained:
    task, index = pooled_task(tasks)
    ball = ball_of(fit.setup.threat, task)
    assert ball
    ramps = Ramps.fitted(task.x, ball.radii.expand_as(task.x[0]), task.outputs)
    origin = ramps.values(task.x[:: -(-len(task) // (10 * _SAMPLE))]).mean(dim=0)
    encoder = Encoder.of(task, _Centred(ramps, origin), ramps.movable, class_weight, fit.setup)
    fold = deal_sources(index, fit.generator("folds"))
    pool = Pool(encoder.rows(task), index, fold, ramps, encoder.worst, task.outputs)
    generator, steps = fit.generator("start"), min(steps, 60 + int(8 * len(task) ** 0.5))

    members = Members(pool, ADDITIVE, 0, generator)
    hidden, additive = train("additive", members, max(steps // 3, min(steps, 60)), task, fit)
    kinds, heads = [*ADDITIVE], additive
    if width and len(task) >= 3 * width:
        members = Members(pool, [NETWORK], width, generator)
        hidden, network = train("source", members, steps, task, fit)
        blank = additive.new_zeros(*additive.shape[:-1], width)
        padded = torch.cat([additive[..., :-1], blank, additive[..., -1:]], dim=-1)
        kinds, heads = [*ADDITIVE, NETWORK], torch.cat([padded, network], dim=1)
    shares = mixture(pool, hidden, heads, generator)
    if kinds[-1] is NETWORK and not shares[-1]:
        hidden = Hidden(hidden.weight[:, :0], hidden.bias[:, :0])
        kinds, heads, shares = [*ADDITIVE], additive, shares[:-1]
    return Pretrained(
        pool,
        encoder,
        origin,
        task.classes,
        hidden,
        (heads * shares[:, None, None]).sum(dim=1),
        _column_scale(pool, additive[..., :-1].mean(dim=(0, 1))),
        {kind.name: round(share, 3) for kind, share in zip(kinds, shares.tolist(), strict=True)},
        tuple(each.classes for each in tasks),
    )


@dataclass(frozen=True, eq=False)
class _Centred:
    ramps: Ramps
    origin: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return self.ramps.values(x).sub_(self.origin)


def _column_scale(pool: Pool, slopes: Tensor) -> Tensor:
    """Half of the variance is shared evenly, and half goes to the columns that matter most.

    Slopes with these deviations give a function of unit variance.
    """
    ramps, sample = pool.ramps, pool.rows.centre[:: -(-len(pool.task) // _SAMPLE)]

    def variance(weights: Tensor) -> Tensor:
        return ramps.by_column(sample * weights).var(dim=0, correction=0)

    spread = variance(ramps.gentle_rise)
    effect = torch.stack([variance(row) for row in slopes[:20]]).sum(dim=0) / (spread + 0.02)
    share = 1 + effect / (effect.mean() + 1e-12)
    return (share / (share @ spread + 0.1)).sqrt()
