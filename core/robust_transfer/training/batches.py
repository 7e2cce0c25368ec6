"""A stage's rows as a `Dataset` of batches, each a function of the seed and its number alone.

So any worker can build any batch, ranks agree on a batch without talking, and a checkpoint needs
no random state.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Sampler

from robust_transfer.contracts import Stage, Task, TaskKind, Training
from robust_transfer.lazy.workers import ReadAhead
from robust_transfer.nn.multitask import group_tasks
from robust_transfer.randomness import derive, stream
from robust_transfer.training.pool import Pool, as_floats


@dataclass(eq=False)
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

    def to(self, device: torch.device, non_blocking: bool = True) -> "Block":
        parts = (self.rows, self.task, self.y, self.weight)
        tensors = (t.to(device, non_blocking=non_blocking) for t in parts)
        return Block(self.group, self.kind, self.outputs, *tensors)


@dataclass(eq=False)
class Minibatch:
    """Weighted so that Σ weight · loss estimates the mean over tasks of each task's mean loss."""

    x: Tensor
    blocks: tuple[Block, ...]
    number: int = 0
    """Its place among all batches of the stage."""

    @property
    def y(self) -> Tensor:
        """For callbacks. In a stage with one task, these are the labels of `x`."""
        return torch.cat([block.y for block in self.blocks])

    def to(self, device: torch.device, non_blocking: bool = True) -> "Minibatch":
        """Streamed pixels travel as bytes, and become floats here."""
        x = as_floats(self.x.to(device, non_blocking=non_blocking))
        return replace(
            self, x=x, blocks=tuple(block.to(device, non_blocking) for block in self.blocks)
        )


def row_weights(task: Task, training: Training) -> Tensor:
    """Each row's weight in its task's mean loss. They average 1."""
    if task.classes is None or training.class_weight == "none":
        return torch.ones(len(task), dtype=torch.float64)
    weights = 1 / task.y.bincount().double()[task.y]
    return weights / weights.mean()


class Batches(Dataset[Minibatch]):
    """This rank's share of every batch. The mean loss over ranks is the whole batch's loss.

    An epoch visits each distinct input once, with every task that labels it. But the worst attack
    differs from task to task. So if the stage is `attacked`, each input is attacked for one of its
    tasks, chosen at random, and its loss is reweighted so that the expectation is unchanged.
    """

    def __init__(
        self, stage: Stage, seed: int, attacked: bool = False, rank: int = 0, ranks: int = 1
    ) -> None:
        self.stage, self.seed, self.attacked = stage, seed, attacked
        self.rank, self.ranks = rank, ranks
        tasks, training = stage.tasks, stage.training
        pools = list({id(task.x): task for task in tasks}.values())
        self.pool = Pool(pools)
        self.rows = sum(map(len, pools))
        self.epochs = training.epochs_for(self.rows)
        self.per_epoch = -(-self.rows // training.batch_size)
        self.steps_per_epoch = -(-self.per_epoch // training.accumulate)
        self.steps = self.epochs * self.steps_per_epoch
        self.most_ranks = self.rows // self.per_epoch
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
                weights.append(row_weights(task, self.stage.training) / (len(task) * len(tasks)))
        row, order = torch.cat(rows).sort(stable=True)
        self.place, self.label, self.weight = (
            torch.cat(v)[order] for v in (places, labels, weights)
        )
        self.count = row.bincount()
        self.first = self.count.cumsum(0) - self.count

    def __len__(self) -> int:
        return self.epochs * self.per_epoch

    def __getitem__(self, number: int) -> Minibatch:
        epoch, position = divmod(number, self.per_epoch)
        if self._epoch[0] != epoch:
            order = self.stage.order
            if order is None:
                order = torch.randperm(self.rows, generator=stream(self.seed, "order", epoch))
            self._epoch = (epoch, order.tensor_split(self.per_epoch))
        rows = self._epoch[1][position]
        generator = stream(self.seed, "batch", number)
        luck, augment = torch.rand(len(rows), generator=generator), self.stage.tasks[0].augment
        mine, scale = slice(self.rank, None, self.ranks), self.ranks * self.rows / len(rows)
        if self.pool.stored:
            x = self.pool.read(rows[mine], derive(self.seed, "epoch", epoch))
            if augment:
                # Its draws depend on a row's place, so our rows also fill the other ranks' places.
                places = (torch.arange(len(rows)) // self.ranks).clamp(max=len(x) - 1)
                x = augment(as_floats(x)[places], generator)[mine]
        else:
            x = as_floats(self.pool.read(rows))
            x = (augment(x, generator) if augment else x)[mine]
        dtype = as_floats(x[:0]).dtype
        return Minibatch(x, self._blocks(rows[mine], luck[mine], scale, dtype), number)

    def loader(self, first: int) -> DataLoader[Minibatch]:
        """An epoch's batches at a time, from the batch numbered `first`."""
        sampler = EpochSampler(self.per_epoch, first)
        if self.pool.stored:
            return ReadAhead(self.__getitem__, sampler, self.pool.workers, again=True)
        return DataLoader(self, batch_size=None, sampler=sampler)

    def whole(self, batch_size: int) -> Iterator[Minibatch]:
        """This rank's batches of one pass without augmentation. All ranks' losses add up."""
        generator = stream(self.seed, "whole")
        batch_size = min(batch_size, self.pool.most_rows(self.stage.training.batch_size))
        batches = torch.arange(self.rows).split(batch_size)
        inputs = map(as_floats, self.pool.ahead(batches[self.rank :: self.ranks]))
        for number, rows in enumerate(batches):
            luck = torch.rand(len(rows), generator=generator)
            if number % self.ranks == self.rank:
                yield Minibatch(x := next(inputs), self._blocks(rows, luck, 1.0, x.dtype))

    def _blocks(
        self, rows: Tensor, luck: Tensor, scale: float, dtype: torch.dtype
    ) -> tuple[Block, ...]:
        count, local = self.count[rows], torch.arange(len(rows))
        if self.attacked:
            pairs = self.first[rows] + (luck * count).long().minimum(count - 1)
            weight = self.weight[pairs] * count * scale
        else:
            local = local.repeat_interleave(count)
            pairs = (self.first[rows] - count.cumsum(0) + count)[local] + torch.arange(len(local))
            weight = self.weight[pairs] * scale
        group, task = self.place[pairs].unbind(dim=1)
        blocks = []
        for index in group.unique().tolist() if len(self.groups) > 1 else [0]:
            example = self.stage.tasks[self.groups[index][0]]
            chosen = group == index if len(self.groups) > 1 else slice(None)
            y = self.label[pairs[chosen]].to(dtype if example.classes is None else torch.long)
            parts = (local[chosen], task[chosen], y, weight[chosen].to(dtype))
            blocks.append(Block(index, example.kind, example.outputs, *parts))
        return tuple(blocks)


class EpochSampler(Sampler[int]):
    """The numbers of an epoch's batches. A resumed stage skips those before `first`."""

    def __init__(self, per_epoch: int, first: int = 0) -> None:
        self.per_epoch, self.first, self.epoch = per_epoch, first, first // per_epoch

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self.per_epoch

    def __iter__(self) -> Iterator[int]:
        start = self.epoch * self.per_epoch
        return iter(range(max(start, self.first), start + self.per_epoch))
