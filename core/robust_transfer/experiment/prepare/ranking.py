"""Ranking a job's sources for its target, and the job that is left when it keeps the best."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from robust_transfer.bounds.independence import repeated_rows
from robust_transfer.config.ranking import RankingConfig
from robust_transfer.contracts import Ranked, Task, is_frozen
from robust_transfer.contracts.algorithm_abilities import ChecksTasks, RanksSources, uses_auxiliary
from robust_transfer.errors import InputError, PluginError, require
from robust_transfer.experiment.prepare.job import Job
from robust_transfer.randomness import stream


def settings_of(job: Job) -> RankingConfig | None:
    ranking = job.config.ranking
    return RankingConfig() if ranking is True else ranking or None


def _ranks_models(job: Job) -> bool:
    return uses_auxiliary(job.config.algorithm)


def candidates(job: Job) -> list[str]:
    return [
        each.name for each in (job.setup.auxiliary if _ranks_models(job) else job.tasks.sources)
    ]


def check_ranking(job: Job) -> None:
    if (settings := settings_of(job)) is None:
        return
    algorithm, count, rows = job.config.algorithm, len(candidates(job)), len(job.tasks.train)
    name = job.registry.name_of(algorithm)
    require(
        isinstance(algorithm, RanksSources), f"ranking: the algorithm {name!r} cannot rank sources."
    )
    what = "auxiliary models" if _ranks_models(job) else "source tasks"
    require(count, f"ranking: the algorithm {name!r} ranks {what}, and the run has none.")
    require(
        _ranks_models(job) or not is_frozen(job.setup.representation),
        "ranking: a frozen representation learns nothing from source tasks.",
    )
    require(rows > 1, "ranking needs at least 2 training rows.")
    require(
        (settings.keep or 0) <= count, f"ranking.keep is {settings.keep}, of only {count} {what}."
    )
    require(
        (settings.rows or 0) < rows,
        f"ranking.rows is {settings.rows}, which leaves none of the {rows:,} training rows.",
    )
    if settings.keep and isinstance(algorithm, ChecksTasks):
        kept = narrowed(job, range(settings.keep))
        try:
            algorithm.check(kept.tasks.sources, kept.tasks.train, kept.setup)
        except InputError as error:
            raise InputError(f"With ranking.keep={settings.keep}: {error}") from error


def divided_rows(job: Job) -> tuple[Task, Task]:
    """The training rows that rank the sources, and those that the model learns from."""
    settings, train = settings_of(job), job.tasks.train
    if not (settings and settings.rows):
        return train, train
    # Blind to the labels, so that the rest are still independent draws.
    order = torch.randperm(len(train), generator=stream(job.config.seed, "ranking rows"))
    spent, rest = order[: settings.rows], order[settings.rows :]
    return train.select(spent.sort().values), train.select(rest.sort().values)


def narrowed(job: Job, kept: Sequence[int]) -> Job:
    """The job with only the kept sources, and without the training rows that chose them."""
    tasks, setup = replace(job.tasks, train=divided_rows(job)[1]), job.setup
    if _ranks_models(job):
        setup = replace(setup, auxiliary=tuple(setup.auxiliary[index] for index in kept))
        if not any(model.source for model in job.setup.auxiliary):
            return replace(job, tasks=tasks, setup=setup)
        names = {model.source for model in setup.auxiliary}
        sources = tuple(task for task in tasks.sources if task.name in names)
    else:
        sources = tuple(tasks.sources[index] for index in kept)
        names = {task.name for task in sources}
    tests = tuple(task for task in tasks.source_tests if task.name in names)
    return replace(job, tasks=replace(tasks, sources=sources, source_tests=tests), setup=setup)


def chosen(job: Job, ranking: Sequence[Ranked]) -> tuple[Job, dict[str, Any]]:
    """The job to go on with, and facts for the run's record and its bounds."""
    settings, names = settings_of(job), candidates(job)
    assert settings
    if sorted(entry.index for entry in ranking) != list(range(len(names))):
        name = job.registry.name_of(job.config.algorithm)
        raise PluginError(f"The algorithm {name!r} must rank each source exactly once.")
    kept = sorted(entry.index for entry in ranking[: settings.keep])
    table = [
        {
            "name": names[entry.index],
            **{key: getattr(entry, key) for key in ("loss", "gain", "diversity")},
            "kept": entry.index in kept,
        }
        for entry in ranking
    ]
    if len(kept) == len(names):
        return job, {"ranking": table}
    left = narrowed(job, kept)
    # Guarantees look for copies of their rows in the kept sources, but the choice read them all.
    dropped = [task for task in job.tasks.sources if task not in left.tasks.sources]
    unseen = settings.rows and not repeated_rows(left.tasks.train, dropped).any()
    by = "rows set aside" if unseen else "training rows"
    return left, {"ranking": table, "sources_chosen_by": by}


def doubts_about(table: Sequence[dict[str, Any]]) -> list[str]:
    """Warnings on the table that `chosen` made."""
    idle = [entry["name"] for entry in table if entry["kept"] and entry["gain"] <= 0]
    warning = (
        f"ranking.keep kept {len(idle)} source(s) that did no better than a constant predictor, "
        f"such as {next(iter(idle), '')!r}. Keep fewer, or give the choice more rows."
    )
    return [warning] if idle else []
