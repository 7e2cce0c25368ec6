"""One tracked run, and its baselines as nested runs."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from robust_transfer.config.layers import ConfigSource
from robust_transfer.contracts import SolverStage, Stage
from robust_transfer.errors import PluginError
from robust_transfer.experiment.findings import findings
from robust_transfer.experiment.learning import Learner
from robust_transfer.experiment.lifecycle import ending, interruptible
from robust_transfer.experiment.measure import compare_with_baselines
from robust_transfer.experiment.prepare import Job, prepare
from robust_transfer.experiment.progress import Progress, showing
from robust_transfer.experiment.ranks import ranks
from robust_transfer.experiment.recording import record_inputs, run_name
from robust_transfer.experiment.result import Result
from robust_transfer.experiment.saving import store_model
from robust_transfer.experiment.theory import bounds_in_training
from robust_transfer.training.fitter import Ledger

if TYPE_CHECKING:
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
) -> Result:
    """Train, evaluate and track one experiment.

    `config` is a shipped name, a file or a dict; `overrides` are `key=value` strings; `plugins`
    are Python files. Warnings go to the `robust_transfer` logger and into the result.
    """
    job = prepare(config, overrides, plugins)
    for warning in job.warnings:
        _log.warning("%s", warning)
    from robust_transfer.tracking.store import Store  # slow to import, so mistakes come first

    with interruptible(), showing(progress) as shown:
        result = execute(job, Store(job.config.tracking.uri), shown)
    for warning in result.warnings[len(job.warnings) :]:
        _log.warning("%s", warning)
    return result


def execute(
    job: Job,
    store: "Store",
    progress: Progress,
    parent: str | None = None,
    label: str | None = None,
) -> Result:
    tags = {"baseline": label} if label else {}
    tracked = store.start(job.config.experiment, run_name(job, label), tags, parent)
    with ending(tracked):
        record_inputs(tracked, job)
        result, step = _train_and_measure(
            job, tracked, progress, f"baseline {label}: " if label else ""
        )
        _publish(tracked, result, step)  # safe before any baseline can fail
        result = _with_baselines(job, result, store, progress)
        _publish(tracked, result, step, only="transfer/")
    return result


def _train_and_measure(
    job: Job, tracked: "TrackedRun", progress: Progress, prefix: str
) -> tuple[Result, int]:
    """The result, and the step at which the curves of the bounds end."""
    every, hooked = job.config.evaluation.bounds_every, 0

    def observe(
        path: str, stage: Stage | SolverStage, epoch: int, epochs: int, figures: Mapping[str, float]
    ) -> None:
        nonlocal hooked
        progress.show(f"{prefix}training the {stage.name} stage", epoch, epochs)
        if epoch % -(-epochs // CURVE_POINTS) == 0 or epoch in (1, epochs) or epoch < 10:
            tracked.log_metrics({f"curves/{stage.name}/{k}": v for k, v in figures.items()}, epoch)
        if every and epoch % every == 0 and path.startswith("adapt/"):
            hooked += every
            tracked.log_metrics(bounds_in_training(learner, stage), hooked)

    with ranks(job) as world:
        learner = Learner(job, world, Ledger(), observe, tracked.folder / "checkpoints")
        model = learner.learn()
    store_model(tracked.artifacts / "model", job, model)
    tracked.log_params({f"fitted.{key}": value for key, value in learner.ledger.facts.items()})
    progress.show(f"{prefix}attacking and certifying")
    result = findings(tracked.id, learner, model, tracked.artifacts)
    return replace(result, details={**result.details, "link": tracked.link}), hooked + bool(hooked)


def _with_baselines(job: Job, result: Result, store: "Store", progress: Progress) -> Result:
    done, failures = {}, []
    for label, baseline in job.baselines.items():
        try:
            done[label] = execute(baseline, store, progress, result.run_id, label)
        except PluginError:
            raise
        except Exception as error:
            failures.append(
                f"The baseline {label!r} failed, so there is no comparison with it: {error}"
            )
    gains, warnings = compare_with_baselines(
        job, result.metrics, {k: r.metrics for k, r in done.items()}
    )
    return replace(
        result,
        metrics=result.metrics | gains,
        baselines={k: {"run_id": r.run_id, "metrics": r.metrics} for k, r in done.items()},
        warnings=[*result.warnings, *failures, *warnings],
    )


def _publish(tracked: "TrackedRun", result: Result, bound_step: int, only: str = "") -> None:
    (tracked.artifacts / "result.json").write_text(result.to_json(), encoding="utf-8")
    for key, value in result.metrics.items():
        if key.startswith(only):
            tracked.log_metrics({key: value}, bound_step if key.startswith("bound/") else 0)
    tracked.set_tags(
        {
            "attacks": [record["name"] for record in result.details["attacks"]],
            "certifiers": result.details["certifiers"],
        }
    )
    if result.warnings:
        tracked.set_tags({"warnings": "\n".join(result.warnings)})
    tracked.flush()
