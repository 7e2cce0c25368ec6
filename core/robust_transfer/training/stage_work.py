"""All that a rank needs to train one gradient stage."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from robust_transfer.attacking import at_rest
from robust_transfer.contracts import Stage, Threat
from robust_transfer.randomness import stream
from robust_transfer.training.batches import Batches, Minibatch
from robust_transfer.training.checkpoints import Checkpoint
from robust_transfer.training.episodes import EpisodeBatches, EpisodeStep
from robust_transfer.training.objectives import StageObjective, Step
from robust_transfer.training.validation import Validation

EpochHook = Callable[[int, int, Mapping[str, float]], None]
"""Receives the number of finished epochs, the number in all, and that epoch's figures."""


@dataclass(frozen=True)
class Reporting:
    """Where a stage's work goes. Only rank 0 keeps any of it."""

    on_epoch: EpochHook | None = None
    save: Callable[[Checkpoint], object] | None = None
    log: Callable[[Mapping[str, float], int], None] | None = None
    """Receives what users' callbacks log, with the step."""


@dataclass(frozen=True, eq=False)
class StageWork:
    objective: StageObjective
    seed: int
    start: Checkpoint | None = None
    validation: Validation | None = None
    callbacks: Sequence[Any] = ()
    """The user's Lightning callbacks."""
    folder: Path | None = None
    """Where those put their files unless told otherwise."""

    @property
    def stage(self) -> Stage:
        return self.objective.stage

    def batches(self, rank: int = 0, ranks: int = 1) -> Batches:
        kind = EpisodeBatches if self.stage.episodes else Batches
        return kind(self.stage, self.seed, self.objective.traits.attacks, rank, ranks)

    def step(self, data: Minibatch, threat: Threat, generator: torch.Generator, *rest: Any) -> Step:
        kind = EpisodeStep if self.stage.episodes else Step
        return kind(self.objective, data, threat, generator, *rest)

    def final_objective(self, batches: Batches, device: torch.device) -> float:
        """The regularised objective on all of the stage's rows, at the threat's full size.

        Each rank gives a part of it, and the parts add up.
        """
        stage, objective = self.stage, self.objective
        generator, size = stream(self.seed, "final", device=device), stage.training.batch_size

        def total(batch_size: int) -> float:
            threat, value = objective.setup.threat, objective.objective.value
            mine = batches.whole(batch_size)
            steps = (self.step(batch.to(device), threat, generator) for batch in mine)
            losses = sum(float(step.mean(value).detach()) for step in steps)
            terms = (term() for term in (stage.penalty, stage.proximal_penalty) if term)
            return losses + sum(float(torch.as_tensor(t).detach()) for t in terms) / batches.ranks

        stage.model.to(device).eval()
        try:
            if objective.traits.plain_loss is None:  # it may take gradients of its own
                return total(size)
            with at_rest(stage.model), torch.no_grad():
                return total(max(256, size))
        finally:
            stage.model.cpu()
