"""Stages that train on episodes, whose heads are the class means of the episode itself."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from robust_transfer.attacking import at_rest
from robust_transfer.contracts import Stage, Threat
from robust_transfer.nn import Box, MultiTask, enclose
from robust_transfer.nn.multitask import nearest_mean_head
from robust_transfer.randomness import derive, stream
from robust_transfer.training.batches import Batches, Block, Minibatch
from robust_transfer.training.objectives import Bounds, Head, Step
from robust_transfer.training.pool import as_floats, read_rows


class EpisodeBatches(Batches):
    """Each block is an episode: a few rows from each of a few classes of one task."""

    def __init__(
        self, stage: Stage, seed: int, attacked: bool = False, rank: int = 0, ranks: int = 1
    ) -> None:
        super().__init__(stage, seed, attacked, rank, ranks)
        assert stage.episodes
        self.episodes = stage.episodes
        rows = self.episodes.ways * self.episodes.shots
        self.per_batch = max(1, stage.training.batch_size // rows)
        self.most_ranks = self.per_batch  # ranks share whole episodes
        self.classes = [
            [part for part in task.y.argsort(stable=True).split(counts) if len(part) > 1]
            for task in stage.tasks
            for counts in [task.y.bincount().tolist()]
        ]

    def __getitem__(self, number: int) -> Minibatch:
        mine = range(self.rank, self.per_batch, self.ranks)
        streams = [stream(self.seed, "episode", number, n) for n in mine]
        tasks = [int(torch.randint(len(self.classes), (), generator=each)) for each in streams]
        batch = self._batch(tasks, streams, self.ranks / self.per_batch, augment=True)
        return replace(batch, number=number)

    def whole(self, batch_size: int) -> Iterator[Minibatch]:
        """This rank's share of one episode of every task."""
        for task in range(self.rank, len(self.classes), self.ranks):
            generator = stream(self.seed, "whole", task)
            yield self._batch([task], [generator], 1 / len(self.classes), augment=False)

    def _batch(
        self, tasks: list[int], streams: list[torch.Generator], weight: float, augment: bool
    ) -> Minibatch:
        inputs: list[Tensor] = []
        blocks = []
        for index, generator in zip(tasks, streams, strict=True):
            task, classes = self.stage.tasks[index], self.classes[index]
            chosen = torch.randperm(len(classes), generator=generator)[: self.episodes.ways]
            parts = [
                rows[torch.randperm(len(rows), generator=generator)[: self.episodes.shots]]
                for rows in (classes[c] for c in chosen.tolist())
            ]
            draw = derive(generator.initial_seed(), "draw") if augment else None
            x = as_floats(read_rows(task, torch.cat(parts), draw))
            y = torch.repeat_interleave(torch.tensor([len(part) for part in parts]))
            rows = sum(map(len, inputs)) + torch.arange(len(y))
            tensors = (rows, torch.zeros_like(y), y, x.new_full(y.shape, weight / len(y)))
            blocks.append(Block(0, "multiclass", len(parts), *tensors))
            inputs.append(task.augment(x, generator) if augment and task.augment else x)
        return Minibatch(torch.cat(inputs), tuple(blocks))


class EpisodeStep(Step):
    """A row is judged by the nearest class mean, with itself left out of its own class's mean.

    The means are those of the clean rows' features. If the objective certifies, they are those of
    the centres of the features' boxes.
    """

    def head(self, block: Block) -> Head:
        weights, bias = self._nearest_mean(block)

        def outputs(features: Tensor, rows: Tensor | None, pairs: Tensor | slice) -> Tensor:
            chosen = (features if rows is None else features[rows]).to(weights.dtype)
            with torch.autocast(features.device.type, enabled=False):
                return (weights[pairs] @ chosen[..., None])[..., 0] + bias[pairs]

        return outputs

    def head_to_attack(self, block: Block) -> Head:
        with torch.no_grad(), at_rest(self.model):
            return self.once("at rest", lambda: replace(self, stand_ins=None)).head(block)

    def bounds(self, x: Tensor, threat: Threat) -> Bounds:
        assert isinstance(self.model, MultiTask)
        return _EpisodeBounds(self, enclose(self.model.body, Box.around(x, threat)))

    def own_bounds(self, block: Block, matrix: Tensor, x: Tensor, threat: Threat) -> Tensor:
        bounds = self._run(self.bounds, x, threat, shared=False)
        assert isinstance(bounds, _EpisodeBounds)
        return bounds.within(bounds.box, block, matrix)[1]

    def _nearest_mean(self, block: Block) -> tuple[Tensor, Tensor]:
        """For each row, a head's weights (rows, K, k) and biases (rows, K)."""

        def compute() -> tuple[Tensor, Tensor]:
            if not self.bound.traits.certifies:
                features = self.features(self.data.x).to(self.data.x.dtype)
            with torch.autocast(self.data.x.device.type, enabled=False):
                if self.bound.traits.certifies:
                    bounds = self.shared_bounds()
                    assert isinstance(bounds, _EpisodeBounds)
                    features = bounds.box.centre
                points = features[block.rows]
                own = torch.nn.functional.one_hot(block.y, block.outputs).to(points)
                sums, counts = own.T @ points, own.sum(dim=0)
                means = (sums - own[..., None] * points[:, None]) / (counts - own)[..., None]
                return nearest_mean_head(means)

        return self.once(("head", block), compute)


@dataclass(frozen=True, eq=False)
class _EpisodeBounds:
    step: EpisodeStep
    box: Box

    def __call__(self, block: Block, matrix: Tensor) -> tuple[Tensor, Tensor]:
        return self.within(self.box.select(block.rows), block, matrix)

    def within(self, box: Box, block: Block, matrix: Tensor) -> tuple[Tensor, Tensor]:
        weights, bias = self.step._nearest_mean(block)
        lower = replace(box, ball=None).smallest(matrix @ weights)
        clean = (weights @ box.clean[..., None])[..., 0] + bias
        return clean, lower + (matrix @ bias[..., None])[..., 0]
