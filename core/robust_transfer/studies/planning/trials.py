"""Held-out source tasks in the target's place, learnt with more and more labels or sources."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import median_high

import numpy as np
import torch
from numpy.typing import NDArray

from robust_transfer.config.convert import Converter
from robust_transfer.config.layers import Layer
from robust_transfer.contracts import Dataset, HoldsOutTasks, Task, Tasks
from robust_transfer.errors import InputError, require
from robust_transfer.evaluation import assess
from robust_transfer.experiment.prepare import Job, load_tasks
from robust_transfer.experiment.prepare.building import auxiliary_sources, prepare_tasks
from robust_transfer.experiment.prepare.held_out_tasks import (
    FEWEST_TEST_ROWS,
    Episode,
    episode,
    hold_out,
    most_labels,
)
from robust_transfer.experiment.results.refits import episode_plan, learn_episode
from robust_transfer.experiment.running.learning import Learner
from robust_transfer.experiment.running.ranks import world_of
from robust_transfer.randomness import stream
from robust_transfer.registry import Registry
from robust_transfer.training.fitter import Ledger

Table = NDArray[np.float64]
USUAL_TASKS = 12
_FEWEST_SPLITS, _MOST_SPLITS, _TEST_ROWS = 24, 48, 2000


def job_with_held_out_tasks(
    layer: Layer, registry: Registry, count: int | None, labels: Callable[[Tasks], int]
) -> Job:
    """`labels` says how many training rows a held-out task should be able to give.

    If fewer than half of the sources can, the median source sets the bar.
    """
    layer = layer.under(Layer({"baselines": {}, "bounds": []}))
    tasks, values = load_tasks(layer, registry), layer.resolved()
    convert = Converter(registry, layer.folders).convert
    supplies = isinstance(convert(values["data"], Dataset, "data"), HoldsOutTasks)
    if supplies:
        tasks = load_tasks(layer, registry, held_out=count or USUAL_TASKS)
    room = [most for task in tasks.sources if (most := capacity(task, tasks)) > 0]
    if room and not tasks.held_out_tasks:
        bar = min(labels(tasks), median_high(room))
        small = [task.name for task in tasks.sources if capacity(task, tasks) < bar]
        stay = {*small, *auxiliary_sources(layer, registry)}
        able = sum(task.name not in stay for task in tasks.sources)
        count = count or max(1, min(USUAL_TASKS, able, len(tasks.sources) // 3))
        tasks = hold_out(tasks, convert(values.get("seed", 0), int, "seed"), count, [*stay], bar)
    require(
        tasks.held_out_tasks,
        f"plan holds {count or 1} source task(s) out, and needs at least one more to pretrain on. "
        f"The data has {len(tasks.sources)}, of which {len(room)} are of the target's kind and "
        f"have more than {FEWEST_TEST_ROWS} rows.",
    )
    return prepare_tasks(layer, registry, tasks)


def capacity(task: Task, tasks: Tasks) -> int:
    """The most labels that leave the task a fair number of test rows."""
    return min(most_labels(task, tasks), 2 * len(task) // 3)


def usual_repeats(job: Job, labels: int) -> int:
    """Splits of each held-out task. Tasks with few test rows get more, to even out the noise."""
    held, draw = job.tasks.held_out_tasks, stream(job.config.seed, "plan")
    rows = np.mean([len(episode(task, job.tasks, labels, labels, draw).test) for task in held])
    return int(np.ceil(np.clip(_TEST_ROWS / rows, _FEWEST_SPLITS, _MOST_SPLITS) / len(held)))


@dataclass(frozen=True)
class Trials:
    job: Job
    measure: str
    """A figure of a report, such as `certified_error`."""
    repeats: int
    """Random splits of each held-out task."""
    show: Callable[[str, int, int], None] = lambda *_: None

    def pretrained(self, sources: Sequence[Task]) -> Learner:
        job = replace(self.job, tasks=replace(self.job.tasks, sources=tuple(sources)))
        doing = f"pretraining on {len(sources)} source tasks"
        learner = Learner(
            job, world_of(job), Ledger(), lambda _, __, at, end, ___: self.show(doing, at, end)
        )
        learner.pretrain()
        return learner

    def over_labels(self, learner: Learner, sizes: Sequence[int]) -> Table:
        """(tasks, repeats, sizes). As sizes grow, a split adds training rows to those it has."""
        return np.stack([self._column(learner, size, max(sizes)) for size in sizes], axis=-1)

    def over_sources(self, sizes: Sequence[int], labels: int) -> tuple[Table, Learner]:
        """(tasks, repeats, sizes), and the last learner. Each set of sources holds the last."""
        sources, columns = self.job.tasks.sources, []
        order = torch.randperm(len(sources), generator=stream(self.job.config.seed, "plan"))
        for size in sizes:
            learner = self.pretrained([sources[index] for index in order[:size].sort().values])
            columns.append(self._column(learner, labels, labels))
        return np.stack(columns, axis=-1), learner

    def _column(self, learner: Learner, labels: int, most: int) -> Table:
        tasks = self.job.tasks
        found = np.empty((len(tasks.held_out_tasks), self.repeats))
        for done, (index, repeat) in enumerate(np.ndindex(found.shape), start=1):
            label, task = f"plan/{index}/{repeat}", tasks.held_out_tasks[index]
            split = episode(task, tasks, labels, most, stream(self.job.config.seed, label))
            try:
                found[index, repeat] = self.score(learner, split, label)
            except InputError as error:
                raise InputError(
                    f"The task {task.name!r} with {labels} labels: {error} --sizes sets the sizes."
                ) from error
            self.show(f"learning held-out tasks from {labels} labels", done, found.size)
        return found

    def score(self, learner: Learner, split: Episode, label: str) -> float:
        """Certificates also spare the attacks the rows that they prove."""
        level, _, kind = self.measure.partition("_")
        plan = episode_plan(self.job, split)
        plan = replace(
            plan,
            attacks=plan.attacks if level == "attacked" else (),
            certifiers=() if level == "clean" else plan.certifiers,
            tighten=level == "certified",
            loss=plan.loss if kind == "loss" else None,
            seek_errors=kind == "error",
        )
        report = assess(learn_episode(learner, split, label), split.test, plan)
        if (value := report.metrics().get(self.measure)) is None:
            raise InputError(f"The {level} {kind} cannot be measured. Choose another --level.")
        return value
