"""Saving a stage: as a checkpoint for resuming, and in a cache that other runs can reuse."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock

from robust_transfer.contracts import SolverStage, Stage
from robust_transfer.training.checkpoints import (
    Checkpoint,
    can_store,
    read_checkpoint,
    save_checkpoint,
)
from robust_transfer.training.digest import digest
from robust_transfer.training.distributed import World

_log = logging.getLogger("robust_transfer")


@dataclass(frozen=True)
class StageCache:
    """A folder of finished stages, each under a hash of all that its training read."""

    folder: Path
    context: str
    """What affects a stage but is not part of it: the code and the devices."""
    origin: str = ""
    """The run that adds to the cache."""


class Keeper:
    """Saves and finds the checkpoints of one stage.

    Only weights and optimiser state are stored. That is not enough for a solver, or for a stage
    whose closures change anything else, so those get a checkpoint without a key and are run again.
    Only rank 0 has a file and a cache. It tells the other ranks what it finds there.
    """

    def __init__(
        self,
        stage: Stage | SolverStage,
        context: object,
        file: Path | None,
        cache: StageCache | None,
        world: World,
    ) -> None:
        self.stage, self.file, self.cache, self.world = stage, file, cache, world
        keyed = isinstance(stage, Stage) and (file or cache or world.size > 1)
        self.key = digest((stage, context)) if keyed else None
        self._outside = self.key and self._outside_state()
        self._entry = None
        if cache and self.key:
            self._entry = cache.folder / f"{digest((self.key, cache.context))}.safetensors"
        self._started = time.perf_counter()
        self.reused_from: str | None = None

    def _outside_state(self) -> str:
        weights = self.stage.model.state_dict(keep_vars=True).values()
        inputs = (task.x for task in self.stage.tasks)
        return digest(self.stage, ignore=[*weights, *inputs, *self.stage.tasks])

    def _fits(self, checkpoint: Checkpoint) -> bool:
        """A key of format 1 cannot be computed any more. But a run is resumed only with the data,
        settings and plugin files that it began with, so it is enough that the tensors match.
        """
        ours, theirs = self.stage.model.state_dict(), checkpoint.weights
        return ours.keys() == theirs.keys() and all(ours[k].shape == theirs[k].shape for k in ours)

    @contextmanager
    def earlier_work(self) -> Iterator[Checkpoint | None]:
        """Yield the latest checkpoint. Others who want this stage wait until the block ends."""
        with FileLock(self._entry.with_suffix(".lock")) if self._entry else nullcontext():
            own = read_checkpoint(self.file) if self.file else None
            if own and own.key and own.format == 1 and self._fits(own):
                own = replace(own, key=self.key)
            if own and own.key and own.key != self.key:
                _log.warning("The stage %r has changed, so it starts again.", self.stage.name)
            found = own if own and own.key and own.key == self.key else None
            shared = read_checkpoint(self._entry) if self._entry else None
            if shared and not (found and found.objective is not None):
                found, self.reused_from = shared, shared.origin
            self._started = time.perf_counter() - (found.seconds if found else 0)
            yield self.world.share(found)

    def save(self, checkpoint: Checkpoint) -> Checkpoint:
        """Store it, and return it with its key and the time that the stage has taken."""
        replayable = self.key and self._outside_state() == self._outside
        if not can_store(checkpoint.state):
            replayable, checkpoint = False, replace(checkpoint, state={})
        checkpoint = replace(
            checkpoint,
            key=self.key if replayable else None,
            seconds=time.perf_counter() - self._started,
            origin=self.cache.origin if self.cache else "",
        )
        with self.world.undisturbed():
            if self._entry and replayable and checkpoint.objective is not None:
                save_checkpoint(self._entry, checkpoint)
            if self.file:
                save_checkpoint(self.file, checkpoint)
        return checkpoint
