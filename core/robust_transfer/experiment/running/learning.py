"""Calling the algorithm's `pretrain` and `adapt`, each with its own random stream."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from robust_transfer.bounds.parts import take_source_parts
from robust_transfer.contracts import Head, SourceParts, Task
from robust_transfer.errors import PluginError, require
from robust_transfer.experiment.prepare.job import Job
from robust_transfer.experiment.prepare.provenance import code_digest
from robust_transfer.experiment.prepare.ranking import (
    candidates,
    chosen,
    divided_rows,
    doubts_about,
    settings_of,
)
from robust_transfer.experiment.running.ranks import world_of
from robust_transfer.randomness import isolated
from robust_transfer.training.callbacks.users import UserCallbacks
from robust_transfer.training.distributed import World
from robust_transfer.training.fitter import Fitter, Ledger, Observer
from robust_transfer.training.stage_cache import StageCache
from robust_transfer.training.validation import ValidationRows


@dataclass(eq=False)
class Learner:
    job: Job
    world: World
    ledger: Ledger
    observer: Observer | None = None
    checkpoints: Path | None = None
    transferred: Any = None
    cache: StageCache | None = None
    """For the source stages."""
    source_parts: SourceParts | Exception | None = None
    """A copy of what was transferred, taken before the target is seen."""
    callbacks: UserCallbacks | None = None
    validation: ValidationRows | None = None
    """The rows that validate the target's stages, once those have begun."""

    def learn(self) -> nn.Module:
        """Pretrain on the sources, then adapt to the target's training rows."""
        if settings_of(self.job):
            self._choose_sources()
        else:
            self._pretrain()
        return self._adapt(self.job.tasks.train, "adapt")

    def pretrain(self) -> None:
        """The source phase alone, for callers that go on to adapt to many samples."""
        settings = settings_of(self.job)
        require(
            not (settings and settings.keep),
            "ranking.keep chooses sources for one sample, so replicates cannot share a source "
            "phase. Use `run` or `sweep`.",
        )
        self._pretrain()

    def _choose_sources(self) -> None:
        """Pretrain on every source and rank them. If some are dropped, pretrain again on the rest.

        Both are ordinary source phases, so the cache's keys tell them apart by their tasks.
        """
        job, settings, observer = self.job, settings_of(self.job), self.observer
        survey = self
        if settings and settings.keep and settings.keep < len(candidates(job)):

            def observe(path: str, stage: Any, *progress: Any) -> None:
                if observer:
                    observer(path, replace(stage, name=f"survey-{stage.name}"), *progress)

            folder = self.checkpoints and self.checkpoints / "survey"
            survey = replace(self, ledger=Ledger(), observer=observe, checkpoints=folder)
        survey._pretrain()
        # Sources are compared by what they add to a constant, which therefore costs nothing.
        free = replace(job, setup=replace(job.setup, head=Head(free_bias=True)))
        algorithm: Any = job.config.algorithm
        *sources, rows = self._cast(*job.tasks.sources, divided_rows(job)[0])
        ranking = replace(self, job=free, ledger=Ledger(), observer=None)._phase(
            "rank", lambda fit: algorithm.rank(survey.transferred, sources, rows, fit)
        )
        self.job, facts = chosen(job, self.world.check_in("ranking").share(ranking))
        self.ledger.facts.update(facts)
        if "sources_chosen_by" in facts:
            self.ledger.warnings += doubts_about(facts["ranking"])
        if survey is not self:
            self._pretrain()

    def _pretrain(self) -> None:
        algorithm, sources = self.job.config.algorithm, self.job.tasks.sources
        self.transferred = self._phase(
            "pretrain", lambda fit: algorithm.pretrain(self._cast(*sources), fit)
        )
        with _default_type(self._float_type):
            self.source_parts = take_source_parts(algorithm, self.transferred)

    def refit(self, train: Task, label: str) -> nn.Module:
        """Adapt again, untracked and in this process. The label `adapt` is the run's stream."""
        world = self.world.alone()
        return Learner(self.job, world, Ledger(), transferred=self.transferred)._adapt(train, label)

    def _adapt(self, train: Task, path: str) -> nn.Module:
        algorithm, rows = self.job.config.algorithm, self.job.tasks.validation
        (train,) = self._cast(train)
        if rows is not None:
            tolerance = self.job.config.evaluation.tolerance
            self.validation = ValidationRows(self._cast(rows)[0], train, tolerance)
        model = self._phase(
            path,
            lambda fit: algorithm.adapt(
                self.transferred, train, replace(fit, validation=self.validation)
            ),
        )
        if not isinstance(model, nn.Module):
            name = self.job.registry.name_of(algorithm)
            raise PluginError(f"The algorithm {name!r} must return an nn.Module from adapt.")
        return model.eval()

    def _phase(self, path: str, work: Callable[[Fitter], Any]) -> Any:
        job = self.job
        seed = job.config.seed
        unlabelled = job.setup.unlabelled if path != "pretrain" else None  # they are the target's
        fit = Fitter(
            replace(job.setup, unlabelled=unlabelled and self._cast(unlabelled)[0]),
            job.registry,
            seed,
            path,
            self.world,
            self.ledger,
            self.observer,
            self.checkpoints,
            self.cache if path == "pretrain" else None,
            callbacks=self.callbacks if path != "rank" else None,
        )
        with isolated(seed, path), _default_type(self._float_type):
            return work(fit)

    @property
    def _float_type(self) -> torch.dtype:
        return torch.float64 if self.world.precision == "64-true" else torch.float32

    def _cast(self, *tasks: Task) -> tuple[Task, ...]:
        """The tasks in the run's precision. Inputs that were shared stay shared."""

        def cast(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(self._float_type) if tensor.is_floating_point() else tensor

        inputs = {key: cast(x) for key, x in {id(task.x): task.x for task in tasks}.items()}
        return tuple(replace(task.converted(inputs[id(task.x)]), y=cast(task.y)) for task in tasks)


def stage_cache(job: Job, folder: Path, origin: str) -> StageCache:
    """The cache in a folder, as this job's code and devices see it. `origin` is the job's run."""
    trainer = job.config.trainer
    devices = (trainer.ranks, world_of(job).gpu)
    return StageCache(folder, f"{code_digest(job.registry)} {devices}", origin)


def pretrained(job: Job, cache: Path, origin: str = "untracked") -> Learner:
    """A learner whose source stages are trained, or loaded if the cache has them.

    Its `refit` then adapts to any rows, and `ledger.reused` says what was loaded.
    """
    alone = replace(job.config, trainer=replace(job.config.trainer, devices=1, num_nodes=1))
    shared = stage_cache(replace(job, config=alone), cache, origin)
    learner = Learner(job, world_of(job), Ledger(), cache=shared)
    learner.pretrain()
    return learner


@contextmanager
def _default_type(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
