"""A robust-transfer dataset. Its fields are its config keys."""

from dataclasses import dataclass

import torch

from robust_transfer import hookimpl
from robust_transfer.contracts import Task, Tasks


@dataclass(frozen=True)
class ReleasedDatasetDataset:
    """Points of the unit square. Each task asks on which side of a line a point lies."""

    sources: int = 4
    train_size: int = 40

    def load(self, generator: torch.Generator) -> Tasks:
        def task(name, direction, rows):
            x = torch.rand(rows, 2, generator=generator)
            return Task(name, x, ((x - 0.5) @ direction > 0).long(), ("behind", "ahead"))

        target, *others = torch.randn(1 + self.sources, 2, generator=generator)
        return Tasks(
            sources=tuple(task(f"source-{i}", line, 200) for i, line in enumerate(others)),
            train=task("target", target, self.train_size),
            test=task("target", target, 500),
        )


@hookimpl
def register_datasets():
    return {"released_dataset": ReleasedDatasetDataset}
