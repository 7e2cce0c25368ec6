"""A parent run with one nested run for each point of a grid. Sweeps and studies are built on it."""

import logging
from collections import Counter
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from robust_transfer.config.runtime import TrainerConfig
from robust_transfer.errors import require
from robust_transfer.experiment.running.lifecycle import ending, interruptible
from robust_transfer.experiment.running.progress import Progress, showing
from robust_transfer.experiment.running.ranks import check_device, launch
from robust_transfer.reports import store_page
from robust_transfer.studies.sweeps.grid import Grid, Point
from robust_transfer.studies.sweeps.points import Outcome, run_point, stored_outcomes
from robust_transfer.studies.sweeps.slurm import on_slurm, slurm_parameters
from robust_transfer.studies.sweeps.workers import Died, environments, in_workers
from robust_transfer.tracking.run import TrackedRun
from robust_transfer.tracking.store import Store

_log = logging.getLogger("robust_transfer")


@dataclass(frozen=True)
class Placement:
    """Where the points run."""

    jobs: int | None = None
    """How many run at once. None: one, or on Slurm as many as it allows."""
    slurm: bool = False
    slurm_options: Sequence[str] = field(default_factory=tuple)

    def __post_init__(self) -> None:
        require(self.jobs is None or self.jobs > 0, f"--jobs must be positive, not {self.jobs}.")
        require(self.slurm or not self.slurm_options, "--slurm-option needs --slurm.")


class _PointsFailed(Exception):
    """Marks the parent FAILED."""


@contextmanager
def nested_runs(
    grid: Grid, name: str, identity: str, placement: Placement, *, progress: bool = False
) -> Iterator[tuple[TrackedRun, list[Outcome]]]:
    """Run the points that are missing, then give the parent run and every outcome, in order.

    The block adds its summary to the parent, which then gets its page, and ends FAILED if any
    point did. A parent with the same `identity`, a hash, is continued.
    """
    require(not launch(), "Start this command once, not under torchrun or as several srun tasks.")
    parameters = None
    if placement.slurm:
        parameters = slurm_parameters(placement.slurm_options, grid, placement.jobs)
    elif devices := [point.devices for point in grid.points if point.gpu]:
        check_device(TrainerConfig("gpu" if grid.wants_gpu else "auto", max(devices)))
    for warning in grid.warnings:
        _log.warning("%s", warning)
    with interruptible():
        store = Store(grid.tracking_uri)
        if placement.slurm and store.location.database:
            _log.warning("SQLite is unsafe on a network file system. Use a tracking server.")
        with store.lock:
            tags, exact = {"sweep": identity}, bool(grid.run_name)
            found = store.tagged(tags)
            parent = (
                store.reopen(found[0].info.run_id)
                if found
                else store.start(grid.experiment, grid.run_name or name, tags, exact=exact)
            )
        try:
            with ending(parent):
                with showing(progress) as shown:
                    outcomes = _outcomes(grid, parent.id, store, placement, parameters, shown)
                yield parent, outcomes
                if parent.flush():
                    store_page(store, parent.id)
                if failed := sum(outcome.result is None for outcome in outcomes):
                    raise _PointsFailed(f"{failed} of {len(outcomes)} runs failed.")
        except _PointsFailed:
            pass


def _outcomes(
    grid: Grid,
    parent: str,
    store: Store,
    placement: Placement,
    slurm: Mapping[str, Any] | None,
    progress: Progress,
) -> list[Outcome]:
    stored = stored_outcomes(store, grid.points, parent)
    done = {each.point.key: replace(each, earlier=True) for each in stored if each.result}
    missing = _kin_apart([point for point in grid.points if point.key not in done])
    progress.say(f"run {parent}: {len(missing)} of {len(grid.points)} points to do")
    if slurm is not None and missing:
        done |= {o.point.key: o for o in on_slurm(missing, parent, store, slurm, progress)}
    elif missing:
        with closing(_run_here(missing, parent, grid, placement.jobs or 1)) as outcomes:
            for outcome in outcomes:
                done[outcome.point.key] = outcome
                progress.say(f"[{len(done)}/{len(grid.points)}] {_news(outcome)}")
        store.reconcile()  # a worker may have died
    return [done[point.key] for point in grid.points]


def _kin_apart(points: Sequence[Point]) -> list[Point]:
    """Put points with different source stages first, so that workers seldom wait for each other."""
    seen: Counter[str] = Counter()
    turns = {}
    for point in points:
        turns[point.key] = seen[point.kin]
        seen[point.kin] += 1
    return sorted(points, key=lambda point: turns[point.key])


def _run_here(
    points: Sequence[Point], parent: str, grid: Grid, jobs: int
) -> Generator[Outcome, None, None]:
    run = partial(run_point, parent=parent, uri=grid.tracking_uri)
    if jobs == 1:
        yield from map(run, points)
        return
    gpus = torch.cuda.device_count() if any(point.gpu for point in points) else 0
    each = max(point.devices for point in points)
    places = environments(min(jobs, len(points)), gpus, each, torch.get_num_threads())
    if len(places) < min(jobs, len(points)):
        _log.warning("There are GPUs for %d jobs at once, not %d.", len(places), jobs)
    with closing(in_workers(run, points, places)) as results:
        for point, result in results:
            yield Outcome(point, error=str(result)) if isinstance(result, Died) else result


def _news(outcome: Outcome) -> str:
    if outcome.result is None:
        return f"{outcome.point.name}: failed. {outcome.error}"
    reused = outcome.result.details.get("reused", {}).items()
    notes = "".join(f", reusing {path} from run {origin}" for path, origin in reused)
    return f"{outcome.point.name}: finished{notes}"
