"""The steps of one run and its baselines. Every rank executes them, and only rank 0 has a store."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from robust_transfer.config.callbacks import build_callbacks
from robust_transfer.config.convert import Converter
from robust_transfer.errors import PluginError
from robust_transfer.experiment.prepare import Job
from robust_transfer.experiment.prepare.streamed import after_reading
from robust_transfer.experiment.results.measure import compare_with_baselines, worth_repeating
from robust_transfer.experiment.results.result import Result
from robust_transfer.experiment.running.lifecycle import end_after, ending
from robust_transfer.experiment.running.names import name_in_experiment
from robust_transfer.experiment.running.progress import Progress
from robust_transfer.experiment.running.ranks import world_of
from robust_transfer.experiment.running.recording import publish, record_inputs
from robust_transfer.experiment.running.rehearsal import require_storable
from robust_transfer.experiment.running.saved_job import read_measured, write_measured, write_order
from robust_transfer.experiment.running.training import train_and_measure
from robust_transfer.reports import store_page
from robust_transfer.tracking.location import SOURCE, command_for, redact
from robust_transfer.training.callbacks.users import check_callbacks, copies_of
from robust_transfer.training.distributed import World

if TYPE_CHECKING:
    from pytorch_lightning import Callback

    from robust_transfer.tracking.run import TrackedRun
    from robust_transfer.tracking.store import Store


@dataclass(frozen=True)
class Request:
    """How a job is to be run, besides its config."""

    parent: str | None = None
    label: str | None = None
    """The baseline's label, if this job is a baseline."""
    earlier: str | None = None
    """An unfinished run of the same job, to go on with."""
    tags: Mapping[str, str] = field(default_factory=dict)
    cache: Path | None = None
    """The folder through which runs share source stages."""
    callbacks: Sequence["Callback"] = ()
    begun: Path | None = None
    """A folder that gets a file named after each run, for a launcher that outlives rank 0."""
    name: str | None = None
    """The run name of a baseline, which is made from its parent's."""


def run_on(
    world: World, job: Job, store: "Store | None", progress: Progress, request: Request
) -> Result:
    """Every rank returns the result, once rank 0 has ended the run."""
    callbacks, result = callbacks_of(job, request), None
    for_baselines = {name: copies_of(request.callbacks) for name in job.baselines}
    with _tracked(world, job, store, request) as tracked:
        nested, measured, cache = {}, None, request.cache
        if tracked and store:
            measured = read_measured(tracked.folder)
            _record_start(tracked, after_reading(job) if measured else job, request, progress)
            nested = _nested_runs(store, tracked.id) if request.earlier else {}
            if job.baselines and any(model.source for model in job.setup.auxiliary):
                cache = cache or tracked.folder / "stages"  # baselines start from the same models
        if world.share(measured is None):
            measured = train_and_measure(
                job, world, tracked, progress, request.label, cache, callbacks
            )
        if tracked and measured:
            write_measured(tracked.folder, *measured)
            publish(tracked, *measured)  # safe before any baseline can fail

        done, failures = {}, []
        for name, other in job.baselines.items():
            earlier, status = nested.get(name, (None, None))
            parent = tracked.id if tracked else None
            theirs = Request(parent, name, earlier, {}, cache, for_baselines[name], request.begun)
            theirs = replace(theirs, name=f"{name} of {tracked.name}" if tracked else None)
            try:
                done[name] = _baseline(world, other, store, progress, theirs, status == "FINISHED")
            except (PluginError, OSError):  # a full disk or a lost rank: resuming can cure those
                raise
            except Exception as error:
                if not world.give_up(error):
                    raise
                failure = f"The baseline {name!r} failed, so there is no comparison with it"
                failures.append(redact(f"{failure}: {error}"))

        if tracked and store and measured:
            result = _compared(job, measured[0], done, failures)
            publish(tracked, result, measured[1])
            if tracked.flush():  # a store that is away would only be waited for again
                store_page(store, tracked.id)
    result = world.share(result)
    assert result
    return result


def callbacks_of(job: Job, request: Request) -> list["Callback"]:
    """The config's callbacks, then those given from Python."""
    converter = Converter(job.registry, job.layer.folders)
    callbacks = [*build_callbacks(job.config.trainer.callbacks, converter), *request.callbacks]
    check_callbacks(callbacks, job.tasks.validation is not None)
    return callbacks


def stored_result(store: "Store", run_id: str) -> Result:
    with store.artifact(run_id, "result.json") as file:
        return Result.read(file)


@contextmanager
def _tracked(
    world: World, job: Job, store: "Store | None", request: Request
) -> Iterator["TrackedRun | None"]:
    if store is None:
        yield None
        return
    if not request.earlier:
        require_storable(job)
    with world.undisturbed():
        if request.earlier:
            run = store.reopen(request.earlier)
        else:
            tags = {**request.tags, **({"baseline": request.label} if request.label else {})}
            tags |= {SOURCE: str(job.layer.file)} if job.layer.file else {}
            given = request.name or job.config.tracking.run_name
            name = given or name_in_experiment(job, store)
            exact = bool(given and not request.parent)
            run = store.start(job.config.experiment, name, tags, request.parent, exact=exact)
    with world.peers.watch.guarding(partial(end_after, run)) if world.peers else ending(run):
        if request.begun:
            (request.begun / run.id).touch()
        yield run


def _record_start(tracked: "TrackedRun", job: Job, request: Request, progress: Progress) -> None:
    write_order(tracked.folder, job, request.callbacks)
    record_inputs(tracked, job)
    if not request.parent:
        again = command_for(tracked.store, "run", "--resume", tracked.id)
        progress.say(f"run {tracked.id} (if it stops: {again})")
        for note in job.tasks.notes:
            progress.say(f"note: {note}")


def _nested_runs(store: "Store", parent: str) -> dict[str, tuple[str, str]]:
    """The id and status of the latest run of each baseline."""
    runs = reversed(store.tagged({"mlflow.parentRunId": parent}))
    return {run.data.tags.get("baseline", ""): (run.info.run_id, run.info.status) for run in runs}


def _baseline(
    world: World,
    job: Job,
    store: "Store | None",
    progress: Progress,
    request: Request,
    finished: bool,
) -> Result:
    """On the run's ranks, or on rank 0 if it asks for one device or for another kind."""
    theirs, result = world_of(job, world), None
    if world.share(finished):
        result = store and stored_result(store, str(request.earlier))
    elif job.config.trainer.ranks > 1 and theirs.gpu == world.gpu:
        return run_on(theirs, job, store, progress, request)
    elif store:
        result = run_on(theirs.alone(), job, store, progress, request)
    result = world.share(result)
    assert result
    return result


def _compared(job: Job, result: Result, done: Mapping[str, Result], failures: list[str]) -> Result:
    theirs = [
        f"The baseline {label!r}: {warning}"
        for label, other in done.items()
        for warning in other.warnings
        if warning not in result.warnings and worth_repeating(warning)
    ]
    gains, warnings = compare_with_baselines(
        job, result.metrics, {k: r.metrics for k, r in done.items()}
    )
    return replace(
        result,
        metrics=result.metrics | gains,
        baselines={k: {"run_id": r.run_id, "metrics": r.metrics} for k, r in done.items()},
        warnings=[*result.warnings, *failures, *theirs, *warnings],
    )
