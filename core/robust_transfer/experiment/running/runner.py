"""One tracked run, and its baselines as nested runs."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from robust_transfer.config.callbacks import build_callbacks
from robust_transfer.config.convert import Converter
from robust_transfer.config.layers import ConfigSource, read
from robust_transfer.contracts import Fitted, SolverStage, Stage
from robust_transfer.errors import PluginError, require
from robust_transfer.experiment.prepare import Job, prepare
from robust_transfer.experiment.results.findings import findings
from robust_transfer.experiment.results.measure import compare_with_baselines
from robust_transfer.experiment.results.result import Result
from robust_transfer.experiment.results.theory import bounds_in_training
from robust_transfer.experiment.running.decision import decide
from robust_transfer.experiment.running.learning import Learner, stage_cache
from robust_transfer.experiment.running.lifecycle import ending, interruptible
from robust_transfer.experiment.running.progress import Progress, showing
from robust_transfer.experiment.running.ranks import check_ranks, on_rank_zero, ranks
from robust_transfer.experiment.running.recording import publish, record_inputs, run_name
from robust_transfer.experiment.running.rehearsal import require_storable
from robust_transfer.experiment.running.saved_job import (
    CHECKPOINTS,
    ORDER,
    read_measured,
    read_order,
    write_measured,
    write_order,
)
from robust_transfer.experiment.running.saving import store_model
from robust_transfer.experiment.running.shards import assess_on_all
from robust_transfer.reports import store_page
from robust_transfer.tracking.location import command_for, redact
from robust_transfer.training.callbacks.users import UserCallbacks, check_callbacks, copies_of
from robust_transfer.training.digest import digest
from robust_transfer.training.distributed import Crew, World
from robust_transfer.training.fitter import Ledger

if TYPE_CHECKING:
    from pytorch_lightning import Callback

    from robust_transfer.tracking.run import TrackedRun
    from robust_transfer.tracking.store import Store

CURVE_POINTS = 100
_log = logging.getLogger("robust_transfer")


def run(
    config: ConfigSource,
    overrides: Sequence[str] = (),
    *,
    plugins: Sequence[str | Path] = (),
    progress: bool = False,
    callbacks: Sequence["Callback"] = (),
) -> Result:
    """Train, evaluate and track one experiment.

    `config` is a shipped name, a file or a dict; `overrides` are `key=value` strings; `plugins`
    are Python files; `callbacks` are Lightning callbacks for every gradient stage.
    Warnings go to the `robust_transfer` logger and into the result.
    """

    def lead() -> Result:
        job = prepare(config, overrides, plugins)
        check_ranks(job.config.trainer)
        from robust_transfer.tracking.store import Store  # slow to import, so mistakes come first

        return _carry_out(job, partial(Store, job.config.tracking.uri), progress, callbacks)

    return on_rank_zero(lead)


def resume(
    run_id: str,
    overrides: Sequence[str] = (),
    *,
    tracking_uri: str | None = None,
    plugins: Sequence[str | Path] = (),
    progress: bool = False,
    callbacks: Sequence["Callback"] = (),
) -> Result:
    """Continue a run from its checkpoints. If it has finished, return its result.

    Overrides may change where the run computes and where its data lies, but not what it does.
    A run that was given `callbacks` needs them again.
    """

    def lead() -> Result:
        from robust_transfer.tracking.store import Store

        tracking = read({}, overrides).resolved().get("tracking")
        uri = tracking_uri or (tracking.get("uri") if isinstance(tracking, Mapping) else None)
        store = Store(uri, create=False)
        stored = store.get(run_id)
        tags, folder = stored.data.tags, store.folder_of(stored)
        require("sweep" not in tags, f"The run {run_id} is a sweep: give its command again.")
        if stored.info.status == "FINISHED":
            result = stored_result(store, run_id)
            return replace(result, details={**result.details, "store": store.shown})
        require(
            (folder / ORDER).is_file(),
            f"The run {run_id} has no checkpoints in {store.work}. Resume it from the folder where "
            f"it began, on {tags.get('host', 'the same machine')} or with the same file system.",
        )
        job = read_order(folder, overrides, plugins, callbacks)
        check_ranks(job.config.trainer)
        return _carry_out(job, lambda: store, progress, callbacks, run_id, tags.get("baseline"))

    return on_rank_zero(lead)


def stored_result(store: "Store", run_id: str) -> Result:
    with store.artifact(run_id, "result.json") as file:
        return Result.read(file)


def _carry_out(
    job: Job,
    open_store: Callable[[], "Store"],
    progress: bool,
    callbacks: Sequence["Callback"],
    earlier: str | None = None,
    label: str | None = None,
) -> Result:
    for warning in job.warnings:
        _log.warning("%s", warning)
    with interruptible(), showing(progress) as shown:
        result = execute(
            job, open_store(), shown, label=label, earlier=earlier, callbacks=callbacks
        )
    for warning in result.warnings[len(job.warnings) :]:
        _log.warning("%s", warning)
    return result


def execute(
    job: Job,
    store: "Store",
    progress: Progress,
    parent: str | None = None,
    label: str | None = None,
    *,
    earlier: str | None = None,
    tags: Mapping[str, str] | None = None,
    cache: Path | None = None,
    crew: Crew | None = None,
    callbacks: Sequence["Callback"] = (),
) -> Result:
    """Run a job as a new run, or go on with `earlier`, an unfinished run of the same job.

    `label` marks a baseline. Source stages are shared through the folder `cache`, if given.
    """
    require(isinstance(callbacks, Sequence), "Give callbacks as a list.")
    converter = Converter(job.registry, job.layer.folders)
    own = [*build_callbacks(job.config.trainer.callbacks, converter), *callbacks]
    check_callbacks(own, job.tasks.validation is not None)
    for_baselines = {name: copies_of(callbacks) for name in job.baselines}
    if earlier:
        tracked = store.reopen(earlier)
    else:
        require_storable(job)
        tags = {**(tags or {}), **({"baseline": label} if label else {})}
        tracked = store.start(job.config.experiment, run_name(job, label), tags, parent)
    with ending(tracked), ranks(job, crew) as world:
        write_order(tracked.folder, job, callbacks)
        record_inputs(tracked, job)
        if not parent:
            again = command_for(store.shown, "run", "--resume", tracked.id)
            progress.say(f"run {tracked.id} (if it stops: {again})")
            for note in job.tasks.notes:
                progress.say(f"note: {note}")
        nested = _nested_runs(store, tracked.id) if earlier else {}
        if job.baselines and any(model.source for model in job.setup.auxiliary):
            cache = cache or tracked.folder / "stages"  # baselines start from the same models
        measured = read_measured(tracked.folder)
        result, step = measured or _train_and_measure(
            job, world, tracked, progress, label, cache, own
        )
        write_measured(tracked.folder, result, step)
        publish(tracked, result, step)  # safe before any baseline can fail

        def baseline(name: str) -> Result:
            run_id, status = nested.get(name, (None, None))
            if run_id and status == "FINISHED":
                return stored_result(store, run_id)
            return execute(
                job.baselines[name],
                *(store, progress, tracked.id, name),
                earlier=run_id,
                cache=cache,
                crew=world.crew,
                callbacks=for_baselines[name],
            )

        result = _with_baselines(job, result, baseline)
        publish(tracked, result, step)
        if tracked.flush():  # a store that is away would only be waited for again
            store_page(store, tracked.id)
    return result


def _nested_runs(store: "Store", parent: str) -> dict[str, tuple[str, str]]:
    """The id and status of the latest run of each baseline."""
    runs = reversed(store.tagged({"mlflow.parentRunId": parent}))
    return {run.data.tags.get("baseline", ""): (run.info.run_id, run.info.status) for run in runs}


def _train_and_measure(
    job: Job,
    world: World,
    tracked: "TrackedRun",
    progress: Progress,
    label: str | None,
    cache: Path | None,
    callbacks: Sequence["Callback"],
) -> tuple[Result, int]:
    """The result, and the step at which the curves of the bounds end."""
    every, prefix = job.config.evaluation.bounds_every, f"baseline {label}: " if label else ""

    def bound_step() -> int:
        """Counted from the finished fits, which a resumed run does not watch again."""
        fits = (fit for key, fit in learner.ledger.fits.items() if key.startswith("adapt/"))
        return sum(_epochs(fit) // every * every for fit in fits) if every else 0

    def observe(
        path: str, stage: Stage | SolverStage, epoch: int, epochs: int, figures: Mapping[str, float]
    ) -> None:
        progress.show(f"{prefix}training the {stage.name} stage", epoch, epochs)
        if epoch % -(-epochs // CURVE_POINTS) == 0 or epoch in (1, epochs) or epoch < 10:
            tracked.log_metrics({f"curves/{stage.name}/{k}": v for k, v in figures.items()}, epoch)
        if every and epoch % every == 0 and path.startswith("adapt/"):
            tracked.log_metrics(bounds_in_training(learner, stage), bound_step() + epoch)

    def log(metrics: Mapping[str, float], step: int) -> None:
        tracked.log_metrics({f"curves/{key}": value for key, value in metrics.items()}, step)

    resumed = (tracked.folder / CHECKPOINTS).exists()
    shared = stage_cache(job, cache, tracked.id) if cache else None
    learner = Learner(job, world, Ledger(), observe, tracked.folder / CHECKPOINTS, cache=shared)
    if callbacks:
        learner.callbacks = UserCallbacks(callbacks, log, tracked.artifacts / "callbacks")
        if shared:  # a callback may change what a stage learns
            learner.cache = replace(shared, context=f"{shared.context} {digest(callbacks)}")
    (model, decision), ledger = decide(learner, learner.learn()), learner.ledger
    if learner.callbacks and not (label or resumed or ledger.reused):
        ledger.warnings += learner.callbacks.warnings()
    store_model(tracked.artifacts / "model", job, model, decision)
    tracked.log_params({f"fitted.{key}": value for key, value in ledger.facts.items()})
    for path, origin in ledger.reused.items():
        tracked.set_tags({f"reused.{path}": origin})
        progress.say(f"{prefix}reusing {path} from run {origin}")
    progress.show(f"{prefix}attacking and certifying")
    result = findings(tracked.id, learner, model, tracked.artifacts, partial(assess_on_all, world))
    details = {**result.details, "link": tracked.link, "store": tracked.store}
    details |= {"reused": ledger.reused, "decision": decision and asdict(decision)}
    return replace(result, details=details), bound_step() + bool(bound_step())


def _epochs(fitted: Fitted) -> int:
    if isinstance(fitted.stage, SolverStage):
        return fitted.steps
    rows = sum({id(task.x): len(task) for task in fitted.stage.tasks}.values())
    return fitted.stage.training.epochs_for(rows)


def _with_baselines(job: Job, result: Result, baseline: Callable[[str], Result]) -> Result:
    done, failures = {}, []
    for label in job.baselines:
        try:
            done[label] = baseline(label)
        except (PluginError, OSError):  # a full disk or a lost rank: resuming can cure those
            raise
        except Exception as error:
            failures.append(
                redact(f"The baseline {label!r} failed, so there is no comparison with it: {error}")
            )
    theirs = [
        f"The baseline {label!r}: {warning}"
        for label, other in done.items()
        for warning in other.warnings
        if warning not in result.warnings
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
