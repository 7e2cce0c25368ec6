"""Stage 1: one robust predictor for all sources, with a small offset for each task.

Several kinds of model are each trained three times, leaving out a third of the sources. The kinds
are mixed by how they do on the sources that they left out, and the three mixtures are averaged.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from robust_transfer.contracts import Fit, SolverStage, Task
from robust_transfer_plugins.algorithms.pooling.descent import descend
from robust_transfer_plugins.algorithms.pooling.network import Hidden, Rows, WorstCase
from robust_transfer_plugins.algorithms.pooling.ramps import Ramps

FOLDS = 3
_BATCH, _RATE, _REPORTS = 192, 0.045, 10
_MIXING_ROWS, _LEAST_SHARE = 3000, 0.05


@dataclass(frozen=True)
class Kind:
    """A kind of model: the standard deviations of the normal priors on its weights."""

    name: str
    slope: float
    """Of each standardised column."""
    bend: float
    """Of each ramp, around that slope."""


ADDITIVE = (
    Kind("linear, strong penalty", 0.1, 0.02),
    Kind("linear", 1.0, 0.02),
    Kind("additive", 0.4, 0.15),
    Kind("additive, weak penalty", 1.0, 0.6),
)
NETWORK = Kind("network", 0.4, 0.15)


@dataclass(frozen=True, eq=False)
class Pool:
    """The rows of all sources."""

    rows: Rows
    task: Tensor
    fold: Tensor
    ramps: Ramps
    worst: WorstCase
    outputs: int

    @property
    def tasks(self) -> int:
        return int(self.task.max()) + 1


def deal_sources(task: Tensor, generator: torch.Generator) -> Tensor:
    """Each row's fold. Folds hold whole tasks, unless one would then have most of the rows."""
    sizes = task.bincount()
    fold_of, loads = torch.zeros_like(sizes), [0] * FOLDS
    for index in sizes.argsort(descending=True, stable=True).tolist():
        fold_of[index] = lightest = loads.index(min(loads))
        loads[lightest] += int(sizes[index])
    if min(loads) and max(loads) <= 0.6 * len(task):
        return fold_of[task]
    return torch.randperm(len(task), generator=generator) % FOLDS


class Members(nn.Module):
    """The weights of a model of each kind for each fold, and the offsets of the tasks."""

    def __init__(
        self, pool: Pool, kinds: Sequence[Kind], units: int, generator: torch.Generator
    ) -> None:
        super().__init__()
        self.pool = pool
        self.noise: Tensor | None = None
        columns, ramps, outputs = len(pool.ramps.mean), len(pool.ramps), pool.outputs
        heads, tasks = (FOLDS, len(kinds), outputs), pool.tasks
        slope, bend = (torch.tensor([[[getattr(k, n)]] for k in kinds]) for n in ("slope", "bend"))
        sloped = tasks > 1 and outputs * columns <= min(512, 200_000 / tasks)
        small = min(1.0, 4 / columns**0.5)
        # For each block of weights: its shape, its prior's deviation, and the scale of its steps.
        blocks: dict[str, tuple[Any, ...]] = {
            "slope": ((*heads, columns), slope, slope.clamp(max=small)),
            "bend": ((*heads, ramps), bend, bend.clamp(max=small)),
            "bias": ((*heads, 1), 10.0, 1.0),
            "out": ((*heads, units), 0.5, 0.5),
            "unit_slope": ((FOLDS, units, columns), 0.5, small / 2),
            "unit_bend": ((FOLDS, units, ramps), 0.25, small / 2),
            "unit_bias": ((FOLDS, units), 10.0, 1.0),
            "task_bias": ((tasks, FOLDS, len(kinds), outputs), 0.7, 1.0),
            "task_scale": ((tasks, FOLDS, len(kinds), 1), 0.2, 0.2),
            "task_slope": ((tasks, outputs, columns * sloped), 0.3 / columns**0.5, small / 10),
        }
        self.shapes = {name: block[0] for name, block in blocks.items()}
        self.prior, self.scale = (
            torch.cat([(block[i] * torch.ones(block[0])).flatten() for block in blocks.values()])
            for i in (1, 2)
        )
        self.free = nn.Parameter(torch.zeros(len(self.scale)))
        start = self._blocks(self.free.data)
        start["unit_slope"].normal_(std=1.5 / small / columns**0.5, generator=generator)
        start["unit_bias"].normal_(std=0.3, generator=generator)
        start["out"].normal_(std=0.1, generator=generator)
        if pool.worst.scoring.kind != "regression":
            odds = (pool.rows.y.bincount(pool.rows.weight, max(outputs, 2)) + 1).log()
            start["bias"] += (odds.diff() if outputs == 1 else odds - odds.mean())[:, None]

    def _blocks(self, flat: Tensor) -> dict[str, Tensor]:
        parts = flat.split([torch.Size(shape).numel() for shape in self.shapes.values()])
        return {n: part.view(s) for (n, s), part in zip(self.shapes.items(), parts, strict=True)}

    def models(self, weights: dict[str, Tensor] | None = None) -> tuple[Hidden, Tensor]:
        """Each fold's hidden layer, and heads (folds, kinds, outputs, ramps + units + 1)."""
        w, ramps = weights or self._blocks(self.free.detach() * self.scale), self.pool.ramps
        direct = torch.addcmul(w["bend"], w["slope"].index_select(-1, ramps.column), ramps.rise)
        inner = w["unit_slope"].index_select(-1, ramps.column)
        hidden = Hidden(torch.addcmul(w["unit_bend"], inner, ramps.gentle_rise), w["unit_bias"])
        return hidden, torch.cat([direct, w["out"], w["bias"]], dim=-1)

    def objective(self, batch: Tensor) -> Tensor:
        """The negative log posterior a row, as the mean over the models."""
        pool, flat = self.pool, self.free * self.scale
        w, rows, task = self._blocks(flat), pool.rows[batch], pool.task[batch]
        hidden, heads = self.models(w)
        middle, reach = pool.worst.outputs(pool.worst.bands(rows, hidden), heads)
        stretch = w["task_scale"].index_select(0, task).transpose(0, 1).exp()
        offset = w["task_bias"].index_select(0, task).transpose(0, 1)
        if w["task_slope"].numel():
            columns = pool.ramps.by_column(rows.centre * pool.ramps.gentle_rise)
            tilt = (w["task_slope"].index_select(0, task) * columns[:, None]).sum(dim=-1)
            offset = offset + tilt[:, None]
        losses = pool.worst.losses(torch.addcmul(offset, middle, stretch), reach * stretch, rows.y)
        used = rows.weight * (pool.fold[batch] != torch.arange(FOLDS)[:, None])
        mean_loss = (used[:, None] @ losses)[:, 0] / used.sum(dim=1, keepdim=True).clamp_min(1e-9)
        seen = len(pool.task) * (FOLDS - 1) / FOLDS
        penalty = (flat / self.prior).square().sum() / (2 * seen)
        if pool.worst.scoring.kind == "regression":
            # The noise level is a running mean. The batch's own would discount large labels.
            level = mean_loss.detach() + 1e-3 * pool.worst.typical_loss
            self.noise = level if self.noise is None else self.noise.lerp(level, 0.05)
            mean_loss = mean_loss / (2 * self.noise)
        return (mean_loss.sum() + penalty) / mean_loss.numel()


def train(name: str, members: Members, steps: int, task: Task, fit: Fit) -> tuple[Hidden, Tensor]:
    count, generator = len(members.pool.task), fit.generator(f"{name} batches")

    def objective() -> Tensor:
        if count <= _BATCH:
            return members.objective(torch.arange(count))
        return members.objective(torch.randint(count, (_BATCH,), generator=generator))

    values, chunk = descend([members.free], objective, steps, _RATE), -(-steps // _REPORTS)

    def advance() -> tuple[float, bool]:
        return fmean(islice(values, chunk)), False

    fit(SolverStage(name, members, [task], advance, -(-steps // chunk)))
    return members.models()


def mixture(pool: Pool, hidden: Hidden, heads: Tensor, generator: torch.Generator) -> Tensor:
    """The shares of the kinds that do best on held-out rows, once each task has a bias."""
    limit = min(_MIXING_ROWS, 300_000 // pool.outputs)
    order = torch.randperm(len(pool.task), generator=generator)
    # With many tasks, take the rows of a few, so that each bias has enough of them.
    order = order[(pool.task[order] % -(-pool.tasks * 20 // limit)).argsort(stable=True)][:limit]
    order, parts = order[pool.fold[order].argsort(stable=True)], []
    for fold in pool.fold[order].unique().split(1):
        bands = pool.worst.bands(pool.rows[order[pool.fold[order] == fold]], hidden[fold])
        parts.append(pool.worst.outputs(bands, heads[fold]))
    middle, reach = (torch.cat(part, dim=1) for part in zip(*parts, strict=True))
    rows, (_, task) = pool.rows[order], pool.task[order].unique(return_inverse=True)
    logits = torch.zeros(heads.shape[1], requires_grad=True)
    bias = torch.zeros(int(task.max()) + 1, 1, pool.outputs, requires_grad=True)

    def objective() -> Tensor:
        shares = logits.softmax(dim=0)[:, None]
        mixed = ((part * shares).sum(dim=2, keepdim=True) for part in (middle, reach))
        losses = pool.worst.losses(next(mixed) + bias[task], next(mixed), rows.y).flatten()
        prior = bias.square().sum() / 2 + logits.square().sum() / 8
        return pool.worst.surprise(losses @ rows.weight / rows.weight.sum()) + prior / len(order)

    for _ in descend([logits, bias], objective, 25, 0.35):
        pass
    shares = logits.detach().softmax(dim=0)
    shares = shares * (shares >= _LEAST_SHARE)
    return shares / shares.sum()
