"""The rows of a stage, as batches that depend on nothing but the step number."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from robust_transfer.contracts import Stage, Task, TaskKind
from robust_transfer.nn.multitask import group_tasks
from robust_transfer.randomness import stream


@dataclass(frozen=True)
class Block:
    """The (input, task) pairs of a batch whose tasks have heads of one size."""

    group: int
    kind: TaskKind
    outputs: int
    rows: Tensor
    """Indices into the batch's inputs."""
    task: Tensor
    """Indices into the group's heads."""
    y: Tensor
    weight: Tensor


@dataclass(frozen=True)
class Batch:
    """Weighted so that Σ weight · loss estimates the mean over tasks of each task's mean loss."""

    x: Tensor
    blocks: tuple[Block, ...]


class Batches:
    """An epoch visits each distinct input once, with every task that labels it.

    An attack must differ from task to task, so under attack an input meets one of its tasks, drawn
    at random, and weighs as much as all of them.
    """

    def __init__(self, stage: Stage, seed: int) -> None:
        self.stage, self.seed = stage, seed
        tasks = stage.tasks
        pools = list({id(task.x): task for task in tasks}.values())
        same_type = len({task.x.dtype for task in pools}) == 1
        x = [task.x if same_type else task.inputs() for task in pools]
        self.pool = Task("pool", x[0] if len(x) == 1 else torch.cat(x), torch.empty(0), None)
        self.rows = len(self.pool.x)
        self.per_epoch = -(-self.rows // stage.training.batch_size)
        self.smallest = self.rows // self.per_epoch
        self.steps = self.per_epoch * stage.training.epochs_for(self.rows)
        self.groups = group_tasks(tasks)
        self._index_pairs(tasks, pools)
        self._epoch: tuple[int, Sequence[Tensor]] = (-1, ())

    def _index_pairs(self, tasks: Sequence[Task], pools: Sequence[Task]) -> None:
        """List every (input, task) pair, sorted by input."""
        starts, start = {}, 0
        for pool in pools:
            starts[id(pool.x)], start = start, start + len(pool)
        rows, places, labels, weights = [], [], [], []
        for group, members in enumerate(self.groups):
            for position, task in enumerate(tasks[index] for index in members):
                rows.append(starts[id(task.x)] + torch.arange(len(task)))
                places.append(torch.tensor([group, position]).expand(len(task), 2))
                labels.append(task.y.double())
                weights.append(self._row_weights(task) / (len(task) * len(tasks)))
        row, order = torch.cat(rows).sort(stable=True)
        self.place, self.label, self.weight = (
            torch.cat(v)[order] for v in (places, labels, weights)
        )
        self.count = row.bincount()
        self.first = self.count.cumsum(0) - self.count

    def _row_weights(self, task: Task) -> Tensor:
        if task.classes is None or self.stage.training.class_weight == "none":
            return torch.ones(len(task), dtype=torch.float64)
        weights = 1 / task.y.bincount().double()[task.y]
        return weights / weights.mean()

    def at(self, step: int, device: torch.device, rank: int = 0, ranks: int = 1) -> Batch:
        """One rank's share of a step's batch. The mean over ranks is the whole batch's loss."""
        epoch, position = divmod(step, self.per_epoch)
        if self._epoch[0] != epoch:
            order = self.stage.order
            if order is None:
                order = torch.randperm(self.rows, generator=stream(self.seed, "order", epoch))
            self._epoch = (epoch, order.tensor_split(self.per_epoch))
        rows = self._epoch[1][position]
        generator = stream(self.seed, "batch", step)
        luck, x = torch.rand(len(rows), generator=generator), self.pool.inputs(rows)
        if augment := self.stage.tasks[0].augment:
            x = augment(x, generator)
        mine, scale = slice(rank, None, ranks), ranks * self.rows / len(rows)
        return self._assemble(rows[mine], x[mine], luck[mine], scale, device)

    def whole(self, device: torch.device) -> Iterator[Batch]:
        """Every row once, without augmentation, weighted so that the batches' losses add up."""
        generator = stream(self.seed, "whole")
        for rows in torch.arange(self.rows).split(max(256, self.stage.training.batch_size)):
            luck = torch.rand(len(rows), generator=generator)
            yield self._assemble(rows, self.pool.inputs(rows), luck, 1.0, device)

    def _assemble(
        self, rows: Tensor, x: Tensor, luck: Tensor, scale: float, device: torch.device
    ) -> Batch:
        count, local = self.count[rows], torch.arange(len(rows))
        if self.stage.training.objective in ("adversarial", "trades"):
            pairs = self.first[rows] + (luck * count).long().minimum(count - 1)
            weight = self.weight[pairs] * count * scale
        else:
            local = local.repeat_interleave(count)
            pairs = (self.first[rows] - count.cumsum(0) + count)[local] + torch.arange(len(local))
            weight = self.weight[pairs] * scale
        group, task = self.place[pairs].unbind(dim=1)
        blocks = []
        for index in group.unique().tolist():
            example, chosen = self.stage.tasks[self.groups[index][0]], group == index
            y = self.label[pairs[chosen]].to(x.dtype if example.classes is None else torch.long)
            parts = (local[chosen], task[chosen], y, weight[chosen].to(x.dtype))
            blocks.append(
                Block(index, example.kind, example.outputs, *(t.to(device) for t in parts))
            )
        return Batch(x.to(device), tuple(blocks))
