"""Running one point as a nested run: from the start, from its checkpoints, or not at all."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock

from robust_transfer import tracebacks
from robust_transfer.config.layers import Layer
from robust_transfer.errors import InputError, require
from robust_transfer.experiment import Result
from robust_transfer.experiment.prepare import prepare_layer
from robust_transfer.experiment.running.progress import Progress
from robust_transfer.experiment.running.runner import execute, stored_result
from robust_transfer.registry import discover
from robust_transfer.studies.sweeps.grid import Point, job_key
from robust_transfer.tracking.location import redact
from robust_transfer.tracking.store import PARENT, Store

_log = logging.getLogger("robust_transfer")


@dataclass(frozen=True)
class Outcome:
    """A point's result, or why it has none."""

    point: Point
    result: Result | None = None
    error: str | None = None
    earlier: bool = False
    """It had finished before this command began."""


def cache_of(store: Store) -> Path:
    """Where the runs of a store share source stages."""
    return store.location.folder / "cache"


def run_point(point: Point, parent: str, uri: str | None) -> Outcome:
    """Only an interruption raises: any other failure is the outcome."""
    try:
        store = Store(uri)
        naming = Layer({"tracking": {"run_name": point.name or None}})
        job = prepare_layer(point.layer.under(naming), discover(point.plugins))
        require(job_key(job) == point.key, "Its data or code has changed since the sweep began.")
        # The tasks of an earlier job array may still be in the queue.
        with FileLock(store.work / "points" / f"{parent}-{point.key}.lock"):
            earlier, status = _latest_run(store, point, parent)
            if earlier and status == "FINISHED":
                return Outcome(point, stored_result(store, earlier))
            tags, cache = {"point": point.key}, cache_of(store)
            return Outcome(
                point,
                execute(job, store, Progress(), parent, earlier=earlier, tags=tags, cache=cache),
            )
    except Exception as error:
        expected = isinstance(error, InputError | OSError | FloatingPointError)
        fault = None if isinstance(error, InputError) else tracebacks.plugin_fault(error)
        if tracebacks.wanted() or not (expected or fault):
            _log.warning("%s failed:\n%s", point.name, redact(tracebacks.in_full(error)))
        return Outcome(point, error=redact(fault or (str(error) if expected else repr(error))))


def _latest_run(store: Store, point: Point, parent: str) -> tuple[str | None, str | None]:
    try:
        runs = store.tagged({PARENT: parent, "point": point.key})
    except ConnectionError:  # the run starts offline
        return None, None
    return (runs[0].info.run_id, runs[0].info.status) if runs else (None, None)


def stored_outcomes(store: Store, points: tuple[Point, ...], parent: str) -> list[Outcome]:
    """What the store says about each point."""
    latest = {run.data.tags.get("point"): run for run in reversed(store.tagged({PARENT: parent}))}
    outcomes = []
    for point in points:
        outcome, run = Outcome(point, error="It never started."), latest.get(point.key)
        if run and run.info.status == "FINISHED":
            outcome = Outcome(point, stored_result(store, run.info.run_id))
        elif run:
            error = run.data.tags.get("error", f"Its run is {run.info.status}.")
            outcome = replace(outcome, error=error)
        outcomes.append(outcome)
    return outcomes
