"""Checks on streamed rows. Training starts after a look at a few; all are read once afterwards.

Until then a caveat stands in for the checks that need every row, so nothing is guaranteed.
"""

from collections.abc import Mapping
from dataclasses import replace

from robust_transfer.contracts import Fitted, Stage, Tasks
from robust_transfer.experiment.prepare.checks import check_domain, every_task
from robust_transfer.experiment.prepare.job import Job
from robust_transfer.experiment.prepare.screening import screen
from robust_transfer.lazy import LazyRows
from robust_transfer.lazy.sources import RANDOM

UNCHECKED = "The rows are streamed, and have not been checked for copies of the test rows yet."


def streamed_rows(tasks: Tasks) -> list[LazyRows]:
    return list({id(task.x): task.lazy for task in every_task(tasks) if task.lazy}.values())


def with_streaming_notes(tasks: Tasks, workers: int) -> Tasks:
    """Give the rows their workers, and say how the rows are read and what is left unchecked."""
    for task in every_task(tasks):
        if task.stored:
            task.stored.workers = workers
    notes, caveats, warnings = list(tasks.notes), list(tasks.caveats), list(tasks.warnings)
    if streamed := streamed_rows(tasks):
        notes.append(
            f"{sum(map(len, streamed)):,} rows are streamed, not held in memory. Statistics come "
            "from a sample of them. All are checked for copies and for the threat's domain after "
            "training."
        )
        caveats.append(UNCHECKED)
    if any(task.is_random for task in every_task(tasks)):
        notes.append(
            "The dataset has random transforms. Each epoch draws them afresh. Every figure is "
            "measured on one fixed draw"
            + (", also of the test rows." if tasks.test.is_random else " of the training rows.")
        )
        caveats.append(RANDOM)
        warnings.append(RANDOM)
    return replace(tasks, notes=tuple(notes), caveats=tuple(caveats), warnings=tuple(warnings))


def fully_checked(tasks: Tasks) -> Tasks:
    """Read every streamed row, and screen them all."""
    if UNCHECKED not in tasks.caveats:
        return tasks
    for rows in streamed_rows(tasks):
        rows.survey()
    return screen(replace(tasks, caveats=tuple(c for c in tasks.caveats if c != UNCHECKED)))


def after_reading(job: Job) -> Job:
    """The job with the checks that waited for the end of training."""
    if (tasks := fully_checked(job.tasks)) is job.tasks:
        return job
    check_domain(job.config.threat, tasks)
    warnings = tuple(dict.fromkeys([*job.warnings, *tasks.warnings]))
    return replace(job, tasks=tasks, warnings=warnings)


def frozen_draws(tasks: Tasks, fits: Mapping[str, Fitted]) -> list[str]:
    """A warning, if random transforms never ran again because no gradient stage read the rows."""
    stages = [fit.stage for fit in fits.values() if isinstance(fit.stage, Stage)]
    redrawn = {task.name for stage in stages for task in stage.tasks if task.is_random}
    if not tasks.train.is_random or tasks.train.name in redrawn:
        return []
    return ["The algorithm learnt from one fixed draw of the target's random transforms."]
