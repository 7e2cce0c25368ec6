"""The replicates of one point of a study, untracked. Replicate i is the run with seed + i."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from robust_transfer.config.convert import Converter
from robust_transfer.contracts import Task, Threat
from robust_transfer.experiment.prepare import Job
from robust_transfer.experiment.prepare.checks import check_tasks, every_task
from robust_transfer.experiment.prepare.provenance import fingerprint
from robust_transfer.experiment.prepare.threats import fit_threat
from robust_transfer.experiment.results.theory import bounds_of
from robust_transfer.experiment.running.learning import Learner, stage_cache
from robust_transfer.randomness import isolated, stream
from robust_transfer.studies.rates.batching import Pretrained, Trainer
from robust_transfer.studies.rates.measures import MEASURES, Replicate
from robust_transfer.training.distributed import World
from robust_transfer.training.fitter import Ledger

_MOST_AT_ONCE, _MOST_VALUES = 128, 2**22
_BOUNDED = 5
_AGREEMENT = 2e-3
_COMPARED_ROWS = 256


@dataclass
class Sample:
    """What was found at one point."""

    values: dict[str, list[float]]
    """For each measure or metric, one number a replicate."""
    bounds: list[dict[str, Any]] = field(default_factory=list)
    """The bounds' records, of some or all replicates."""
    warnings: list[str] = field(default_factory=list)
    disagreement: float | None = None
    """Between a batched replicate's outputs and a single run's, relative to their size."""


@dataclass(eq=False)
class Sampler:
    replicates: int
    cache: Path
    """For the single runs' source stages."""
    _learning: str = ""
    _pretrained: dict[str, Pretrained] = field(default_factory=dict)

    def sample(
        self, job: Job, measures: Sequence[str], bounds: Sequence[str], same_learning: str
    ) -> Sample:
        """Source stages are reused where the rows and `same_learning` are as before.

        The last replicate also trains as a single run. That checks the batch.
        """
        name_of, trainer = job.registry.name_of, Trainer()
        asked = (b for b in job.config.bounds if not isinstance(b, str) and name_of(b) in bounds)
        job = replace(job, config=replace(job.config, bounds=tuple(asked)))
        if same_learning != self._learning:
            self._learning, self._pretrained = same_learning, {}
        sample, kept = self._measure(job, measures, trainer)
        if kept[-1].learned is None:
            return sample
        last, cache = kept[-1].job, stage_cache(job, self.cache, "study")
        single = Learner(last, World(), Ledger(), cache=cache).learn()
        disagreement = _disagreement(single, kept[-1].model, last.tasks.test)
        if disagreement <= _AGREEMENT:
            sample.disagreement = disagreement
        else:
            self._pretrained = {}
            sample, kept = self._measure(job, measures, Trainer(batched=False))
            trainer.obstacles = {"every stage": "a batched replicate differed from its single run"}
        slow = trainer.obstacles.items()
        sample.warnings[:0] = [f"Trained one at a time ({stage}): {why}." for stage, why in slow]
        for one in kept:
            assert one.learned
            learner = Learner(one.job, World(), one.learned.ledger)
            learner.transferred = one.learned.transferred
            records, warnings = bounds_of(learner, one.model)
            sample.bounds += records
            sample.warnings += warnings
        return sample

    def _measure(
        self, job: Job, measures: Sequence[str], trainer: Trainer
    ) -> tuple[Sample, list[Replicate]]:
        """It also returns the last few replicates, which the bounds are evaluated on."""
        sample, fits = (
            Sample({name: [] for name in measures}),
            max(MEASURES[m].fits for m in measures),
        )
        shared: dict[str, float] = {}
        kept: list[Replicate] = []
        first_kept = job.config.seed + self.replicates - _BOUNDED
        for jobs in self._groups(job):
            group = [Replicate(each, shared=shared) for each in jobs]
            if fits:
                pretrained = self._pretrain(jobs, trainer, first_kept)
                rows = [each.tasks.train for each in jobs]
                rows += map(_neighbour, jobs) if fits > 1 else []
                learned = trainer.adapt(
                    list(zip(jobs * fits, pretrained * fits, rows, strict=True))
                )
                for index, one in enumerate(group):
                    one.learned = learned[index]
                    one.neighbour = learned[index + len(jobs)] if fits > 1 else None
                    sample.warnings += one.learned.ledger.warnings
            for name in measures:
                sample.values[name] += map(MEASURES[name].of, group)
            kept = [*kept, *group][-_BOUNDED:]
        return sample, kept

    def _groups(self, job: Job) -> Iterator[list[Job]]:
        values = sum(task.x.numel() for task in every_task(replace(job.tasks, source_tests=())))
        count = math.ceil(self.replicates / max(1, min(_MOST_AT_ONCE, _MOST_VALUES // values)))
        convert = Converter(job.registry, job.layer.folders).convert
        threat = convert(job.layer.resolved()["threat"], Threat, "threat")
        for offsets in torch.arange(self.replicates).tensor_split(count):
            yield [_reseeded(job, threat, job.config.seed + i) for i in offsets.tolist()]

    def _pretrain(self, jobs: list[Job], trainer: Trainer, first_kept: int) -> list[Pretrained]:
        keys = [
            f"{job.config.seed} {job.setup.threat} {fingerprint(job.tasks.sources)}" for job in jobs
        ]
        missing = {k: job for k, job in zip(keys, jobs, strict=True) if k not in self._pretrained}
        for key, found in zip(missing, trainer.pretrain(list(missing.values())), strict=True):
            if missing[key].config.seed < first_kept:
                found[1].fits.clear()  # they hold the source rows, which only the bounds read
            self._pretrained[key] = found
        return [self._pretrained[key] for key in keys]


def _reseeded(job: Job, threat: Threat, seed: int) -> Job:
    """The job with another seed. `threat` is the configured one, before it has seen any rows."""
    with isolated(seed, "data"):
        tasks = job.config.data.load(stream(seed, "data"))
    tasks = replace(tasks, source_tests=())
    check_tasks(tasks, job.registry.name_of(job.config.data))
    fitted = fit_threat(threat, tasks)
    threat = fitted.threat
    config, setup = replace(job.config, seed=seed, threat=threat), replace(job.setup, threat=threat)
    return replace(
        job, config=config, setup=setup, tasks=tasks, threat_saw_target=fitted.saw_target
    )


def _neighbour(job: Job) -> Task:
    """The training rows, with a test row in place of one of them."""
    train, test, generator = job.tasks.train, job.tasks.test, stream(job.config.seed, "neighbour")
    row, other = (torch.randint(len(task), (), generator=generator) for task in (train, test))
    x, y = train.x.clone(), train.y.clone()
    x[row], y[row] = test.x[other], test.y[other]
    return replace(train, x=x, y=y)


@torch.no_grad()
def _disagreement(single: nn.Module, batched: nn.Module, task: Task) -> float:
    ours, theirs = (model(task.inputs(slice(_COMPARED_ROWS))) for model in (single, batched))
    return float((ours - theirs).norm() / ours.norm().clamp_min(1e-2))
