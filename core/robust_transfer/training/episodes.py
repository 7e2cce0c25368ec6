"""Stages that train on episodes, whose heads are the class means of the episode itself."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from robust_transfer.contracts import Scoring, Stage, Threat
from robust_transfer.errors import InputError
from robust_transfer.nn import Box, MultiTask, enclose
from robust_transfer.nn.multitask import nearest_mean_head
from robust_transfer.randomness import stream
from robust_transfer.training.batches import Batch, Batches, Block
from robust_transfer.training.objectives import Objective


class EpisodeBatches(Batches):
    """Each block is an episode: a few rows from each of a few classes of one task."""

    def __init__(self, stage: Stage, seed: int) -> None:
        super().__init__(stage, seed)
        assert stage.episodes
        self.episodes = stage.episodes
        rows = self.episodes.ways * self.episodes.shots
        self.smallest = max(1, stage.training.batch_size // rows)  # ranks share whole episodes
        self.classes = [
            [part for part in task.y.argsort(stable=True).split(counts) if len(part) > 1]
            for task in stage.tasks
            for counts in [task.y.bincount().tolist()]
        ]

    def at(self, step: int, device: torch.device, rank: int = 0, ranks: int = 1) -> Batch:
        streams = [stream(self.seed, "episode", step, n) for n in range(rank, self.smallest, ranks)]
        tasks = [int(torch.randint(len(self.classes), (), generator=each)) for each in streams]
        return self._batch(tasks, streams, ranks / self.smallest, device, augment=True)

    def whole(self, device: torch.device) -> Iterator[Batch]:
        """One episode of every task."""
        for task in range(len(self.classes)):
            generator = stream(self.seed, "whole", task)
            yield self._batch([task], [generator], 1 / len(self.classes), device, augment=False)

    def _batch(
        self,
        tasks: list[int],
        streams: list[torch.Generator],
        weight: float,
        device: torch.device,
        augment: bool,
    ) -> Batch:
        inputs: list[Tensor] = []
        blocks = []
        for index, generator in zip(tasks, streams, strict=True):
            task, classes = self.stage.tasks[index], self.classes[index]
            chosen = torch.randperm(len(classes), generator=generator)[: self.episodes.ways]
            parts = [
                rows[torch.randperm(len(rows), generator=generator)[: self.episodes.shots]]
                for rows in (classes[c] for c in chosen.tolist())
            ]
            x = task.inputs(torch.cat(parts))
            y = torch.repeat_interleave(torch.tensor([len(part) for part in parts]))
            rows = sum(map(len, inputs)) + torch.arange(len(y))
            tensors = (rows, torch.zeros_like(y), y, x.new_full(y.shape, weight / len(y)))
            blocks.append(Block(0, "multiclass", len(parts), *(t.to(device) for t in tensors)))
            inputs.append(task.augment(x, generator) if augment and task.augment else x)
        return Batch(torch.cat(inputs).to(device), tuple(blocks))


class EpisodeObjective(Objective):
    """A row is judged by the nearest class mean, with itself left out of its own class's mean."""

    def __call__(self, batch: Batch, threat: Threat, generator: torch.Generator) -> Tensor:
        assert isinstance(self.model, MultiTask)
        with torch.autocast(batch.x.device.type, enabled=False):
            if self.training.objective == "certified":
                box = enclose(self.model.body, Box.around(batch.x, threat))
            else:
                features = self.model.body(batch.x)
                box = Box(features, features, torch.zeros_like(features))
            losses = [b.weight @ self._episode(box.select(b.rows), b) for b in batch.blocks]
        return torch.stack(losses).sum()

    def _episode(self, box: Box, block: Block) -> Tensor:
        own = torch.nn.functional.one_hot(block.y, block.outputs).to(box.centre)
        sums, counts = own.T @ box.centre, own.sum(dim=0)
        means = (sums - own[..., None] * box.centre[:, None]) / (counts - own)[..., None]
        weights, bias = nearest_mean_head(means)
        scoring = Scoring("multiclass", self.loss)
        matrix, _ = scoring.specification(block.y, block.outputs, box.centre.dtype)
        lower = replace(box, ball=None).smallest(matrix @ weights)
        worst = scoring.worst_losses(lower + (matrix @ bias[..., None])[..., 0])
        if worst is None:
            raise InputError("Episodes need a decreasing loss, or one with `worst`.")
        if not self.training.clean_weight:
            return worst
        clean = (weights @ box.clean[..., None])[..., 0] + bias
        return worst.lerp(scoring.losses(clean, block.y), self.training.clean_weight)
