"""Training a run's model and measuring it. All ranks compute, and rank 0 records."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

from robust_transfer.contracts import Fitted, SolverStage, Stage
from robust_transfer.experiment.prepare import Job
from robust_transfer.experiment.prepare.streamed import after_reading, frozen_draws, streamed_rows
from robust_transfer.experiment.results.findings import evaluations_of, findings
from robust_transfer.experiment.results.result import Result
from robust_transfer.experiment.results.theory import bounds_in_training
from robust_transfer.experiment.running.decision import decide
from robust_transfer.experiment.running.learning import Learner, stage_cache
from robust_transfer.experiment.running.progress import Progress
from robust_transfer.experiment.running.ranks import device_name
from robust_transfer.experiment.running.recording import record_inputs
from robust_transfer.experiment.running.saved_job import CHECKPOINTS
from robust_transfer.experiment.running.saving import store_model
from robust_transfer.experiment.running.shards import assess_on_all
from robust_transfer.training.callbacks.users import UserCallbacks
from robust_transfer.training.digest import digest
from robust_transfer.training.distributed import World
from robust_transfer.training.fitter import Ledger

if TYPE_CHECKING:
    from pytorch_lightning import Callback

    from robust_transfer.tracking.run import TrackedRun

CURVE_POINTS = 100
_PARTED = (
    "The ranks came to different stages of the algorithm, probably because they round "
    "differently. Rank 0 trained the rest by itself."
)


def train_and_measure(
    job: Job,
    world: World,
    tracked: "TrackedRun | None",
    progress: Progress,
    label: str | None,
    cache: Path | None,
    callbacks: Sequence["Callback"],
) -> tuple[Result, int] | None:
    """On rank 0, the result and the step at which the curves of the bounds end."""
    devices, prefix = world.meet(device_name(world)), f"baseline {label}: " if label else ""
    learner = Learner(job, world, ledger := Ledger(), observer=lambda *_: None)
    learner.callbacks = UserCallbacks(callbacks) if callbacks else None
    resumed, decision = tracked and (tracked.folder / CHECKPOINTS).exists(), None
    if tracked:
        tracked.set_tags({"devices": ", ".join(f"{n} × {d}" for d, n in Counter(devices).items())})
        _record_into(tracked, learner, progress, prefix, cache)

    model = world.together(learner.learn, lambda: ledger.warnings.append(_PARTED))
    if tracked and model is not None:
        if streamed_rows(job.tasks):
            progress.show(f"{prefix}reading and checking every row")
            job, learner.job = after_reading(job), after_reading(learner.job)
            record_inputs(tracked, job)
        ledger.warnings += frozen_draws(job.tasks, ledger.fits)
        model, decision = decide(learner, model)
        if learner.callbacks and not (label or resumed or ledger.reused):
            ledger.warnings += learner.callbacks.warnings()
        store_model(tracked.artifacts / "model", job, model, decision)
        tracked.log_params({f"fitted.{key}": value for key, value in ledger.facts.items()})
        tracked.set_tags({f"ranks.{name}": ranks for name, (ranks, _) in ledger.speeds.items()})
        for path, origin in ledger.reused.items():
            tracked.set_tags({f"reused.{path}": origin})
            progress.say(f"{prefix}reusing {path} from run {origin}")

    progress.show(f"{prefix}attacking and certifying")
    start = time.perf_counter()
    reports = assess_on_all(world, model, evaluations_of(job))
    if not tracked or model is None:
        return None
    result = findings(tracked.id, learner, model, tracked.artifacts, reports, start)
    details = {**result.details, "link": tracked.link, "store": tracked.store, "devices": devices}
    details |= {"reused": ledger.reused, "decision": decision and asdict(decision)}
    step = _bound_step(learner)
    return replace(result, details=details), step + bool(step)


def _record_into(
    tracked: "TrackedRun", learner: Learner, progress: Progress, prefix: str, cache: Path | None
) -> None:
    """Give the learner the run's curves, its checkpoints and the cache of source stages."""
    every = learner.job.config.evaluation.bounds_every

    def observe(
        path: str, stage: Stage | SolverStage, epoch: int, epochs: int, figures: Mapping[str, float]
    ) -> None:
        progress.show(f"{prefix}training the {stage.name} stage", epoch, epochs)
        if epoch % -(-epochs // CURVE_POINTS) == 0 or epoch in (1, epochs) or epoch < 10:
            tracked.log_metrics({f"curves/{stage.name}/{k}": v for k, v in figures.items()}, epoch)
        if every and epoch % every == 0 and path.startswith("adapt/"):
            tracked.log_metrics(bounds_in_training(learner, stage), _bound_step(learner) + epoch)

    def log(metrics: Mapping[str, float], step: int) -> None:
        tracked.log_metrics({f"curves/{key}": value for key, value in metrics.items()}, step)

    learner.observer, learner.checkpoints = observe, tracked.folder / CHECKPOINTS
    learner.cache = shared = stage_cache(learner.job, cache, tracked.id) if cache else None
    if learner.callbacks:
        callbacks = learner.callbacks.callbacks
        learner.callbacks = UserCallbacks(callbacks, log, tracked.artifacts / "callbacks")
        if shared:  # a callback may change what a stage learns
            learner.cache = replace(shared, context=f"{shared.context} {digest(callbacks)}")


def _bound_step(learner: Learner) -> int:
    """Counted from the finished fits, which a resumed run does not watch again."""
    every = learner.job.config.evaluation.bounds_every
    fits = (fit for key, fit in learner.ledger.fits.items() if key.startswith("adapt/"))
    return sum(_epochs(fit) // every * every for fit in fits) if every else 0


def _epochs(fitted: Fitted) -> int:
    if isinstance(fitted.stage, SolverStage):
        return fitted.steps
    rows = sum({id(task.x): len(task) for task in fitted.stage.tasks}.values())
    return fitted.stage.training.epochs_for(rows)
