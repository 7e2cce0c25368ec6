"""Planning: measure held-out tasks, fit the curve, and record it as one run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from robust_transfer.config.layers import ConfigSource, read
from robust_transfer.contracts import Tasks
from robust_transfer.errors import require
from robust_transfer.experiment.prepare import Job
from robust_transfer.experiment.prepare.held_out_tasks import Episode, most_labels, share_inputs
from robust_transfer.experiment.results.cross_validation import folds_of
from robust_transfer.experiment.running.learning import Learner
from robust_transfer.experiment.running.lifecycle import ending, interruptible
from robust_transfer.experiment.running.progress import showing
from robust_transfer.experiment.running.ranks import check_device
from robust_transfer.experiment.running.recording import describe_threat, record_inputs
from robust_transfer.registry import discover
from robust_transfer.studies.planning.figure import draw_plan
from robust_transfer.studies.planning.forecast import (
    FEWEST_SIZES,
    REACH,
    Forecast,
    Target,
    forecast,
)
from robust_transfer.studies.planning.trials import (
    Trials,
    capacity,
    job_with_held_out_tasks,
    usual_repeats,
)
from robust_transfer.tracking.run import TrackedRun
from robust_transfer.tracking.store import Store

_FEW_TASKS = 5
_LARGE_MISS = 0.03


@dataclass(frozen=True)
class Question:
    wanted: float | None = None
    vary: str = "labels"
    level: str = "certified"
    sizes: Sequence[int] = ()
    tasks: int | None = None
    repeats: int | None = None

    def __post_init__(self) -> None:
        require(self.vary in ("labels", "sources"), "--vary is labels or sources.")
        levels = ("certified", "attacked", "clean")
        require(self.level in levels, "--level is certified, attacked or clean.")
        for name in ("wanted", "tasks", "repeats"):
            value, option = getattr(self, name), "error" if name == "wanted" else name
            require(value is None or 0 < value < np.inf, f"--{option} must be positive.")
        require(
            not self.sizes or (len(set(self.sizes)) >= FEWEST_SIZES and min(self.sizes) > 0),
            f"--sizes needs at least {FEWEST_SIZES} different positive numbers.",
        )

    def labels(self, tasks: Tasks) -> int:
        """The most labels that a held-out task is to give."""
        if self.vary == "sources":
            return len(tasks.train)
        return max(self.sizes, default=REACH * len(tasks.train))


def plan(
    source: ConfigSource,
    overrides: Sequence[str],
    question: Question,
    *,
    plugins: Sequence[str | Path] = (),
    progress: bool = False,
) -> Forecast:
    layer = read(source, overrides)
    job = job_with_held_out_tasks(layer, discover(plugins), question.tasks, question.labels)
    tasks, config = job.tasks, job.config
    has_errors = tasks.train.classes or config.evaluation.tolerance
    require(
        not has_errors or (question.wanted or 0) < 1,
        f"--error is a share, such as 0.1 for 10%, and cannot be {question.wanted}.",
    )
    require(config.trainer.ranks == 1, "plan runs on one device. Set trainer.devices=1.")
    check_device(config.trainer)
    measure = f"{question.level}_{'error' if has_errors else 'loss'}"
    sizes = (_labels if question.vary == "labels" else _sources)(tasks, question.sizes)
    most = sizes[-1] if question.vary == "labels" else len(tasks.train)
    repeats = question.repeats or usual_repeats(job, most)
    store = Store(config.tracking.uri)
    name = config.tracking.run_name or f"plan: {question.vary} for {tasks.train.name}"
    with (
        interruptible(),
        showing(progress) as shown,
        ending(tracked := store.start(config.experiment, name, {"plan": question.vary})),
    ):
        record_inputs(tracked, job)
        trials = Trials(job, measure, repeats, shown.show)
        if question.vary == "labels":
            learner = trials.pretrained(tasks.sources)
            errors, own = trials.over_labels(learner, sizes), len(tasks.train)
        else:
            errors, learner = trials.over_sources(sizes, len(tasks.train))
            own = sizes[-1]
        found, curve = forecast(question.vary, measure, sizes, errors, question.wanted)
        if tasks.test or len(tasks.train) > 1:  # after the fit, which it has no part in
            found = replace(found, target=_target(trials, learner, own, float(curve.at(own)[0])))
        details: dict[str, object] = {
            "task": tasks.train.name,
            "threat": describe_threat(config.threat, job.registry),
            "labels": len(tasks.train),
            "sources": len(tasks.sources),
            "held_out_tasks": [task.name for task in tasks.held_out_tasks],
            "repeats": repeats,
            "link": tracked.link,
            "store": tracked.store,
        }
        found = replace(found, details=details, warnings=_doubts(job, found), run_id=tracked.id)
        draw_plan(tracked.artifacts / "plan.png", found, curve, errors)
        _record(tracked, found)
    return found


def _target(trials: Trials, learner: Learner, size: int, expected: float) -> Target:
    tasks = trials.job.tasks
    tested = Episode(tasks.train, tasks.validation, tasks.test)
    splits = [tested] if tasks.test else folds_of(trials.job)
    rows = [len(split.test) for split in splits]
    value = np.average([trials.score(learner, split, "adapt") for split in splits], weights=rows)
    return Target(size, expected, float(value), sum(rows), not tasks.test)


def _labels(tasks: Tasks, given: Sequence[int]) -> list[int]:
    """With shots, every size is a multiple of the number of classes."""
    classes, held = len(tasks.train.classes or ()), tasks.held_out_tasks
    step = classes if tasks.sampling == "shots" else 1
    if given:
        most = min(most_labels(task, tasks) for task in held)
        require(
            max(given) <= most, f"--sizes: the held-out tasks can give {most:,} labels at most."
        )
        require(
            not any(size % step for size in given),
            f"--sizes counts labels, so with shots each must be a multiple of the {step} classes.",
        )
        return sorted(set(given))
    fewest = step if tasks.sampling == "shots" else max(5, 2 * classes)
    most = max(REACH * len(tasks.train), REACH * fewest)
    most = min(most, *(capacity(task, tasks) for task in held))
    return _ladder(fewest, most, step, f"The held-out tasks can give only {most} labels each")


def _sources(tasks: Tasks, given: Sequence[int]) -> list[int]:
    count, labels = len(tasks.sources), len(tasks.train)
    require(
        all(most_labels(task, tasks) >= labels for task in tasks.held_out_tasks),
        f"The held-out tasks are too small to give the target's {labels:,} labels and be tested.",
    )
    require(max(given, default=0) <= count, f"--sizes: only {count} source tasks are not held out.")
    return sorted(set(given)) or _ladder(1, count, 1, f"Only {count} source tasks are not held out")


def _ladder(fewest: int, most: int, step: int, shortage: str) -> list[int]:
    """Five sizes that double, if there is room for that."""
    rungs = np.geomspace(min(max(fewest, most / 16), most), most, 5)
    sizes = sorted({step * int(rung / step + 1e-6) for rung in rungs} - {0})
    require(len(sizes) >= FEWEST_SIZES, f"{shortage}, which is too few to draw a curve.")
    return sizes


def _doubts(job: Job, found: Forecast) -> list[str]:
    held, warnings = job.tasks.held_out_tasks, list(job.warnings)
    if len(held) < _FEW_TASKS:
        warnings.append(
            f"Only {len(held)} source task(s) are held out, so the interval says little about how "
            "much the target may differ from them."
        )
    if job.setup.unlabelled:
        warnings.append("The held-out tasks have no unlabelled rows, so they use the target's.")
    if job.tasks.sources_tied:
        warnings.append(
            "The source tasks' rows are tied by group or time, but plan splits them at random. For "
            "new groups or later rows, the forecast may be far too hopeful."
        )
    if share_inputs(held):
        warnings.append(
            f"The held-out tasks label the same {len(held[0]):,} inputs. The interval leaves out "
            "the luck of that sample."
        )
    check, is_error = found.check, found.measure.endswith("error")
    if check is None:
        warnings.append(
            f"The forecast beyond the measured sizes is unchecked: a check needs {FEWEST_SIZES} "
            "sizes up to a quarter of the largest."
        )
    elif check.measured is not None:
        scale = 1.0 if is_error else 5 * check.measured
        if abs(check.forecast - check.measured) > _LARGE_MISS * scale:
            warnings.append("The check missed by a wide margin, so the forecast may do so too.")
    if target := found.target:
        gap, expected = target.measured - target.forecast, min(target.forecast, 1.0)
        deviation = math.sqrt(expected * (1 - expected)) if is_error else 2 * target.forecast
        margin = _LARGE_MISS * (1.0 if is_error else 5 * target.forecast)
        if abs(gap) > margin + 2 * deviation / math.sqrt(target.rows):
            warnings.append(
                f"The target does clearly {'worse' if gap > 0 else 'better'} than the average "
                "held-out task. Unless that is the luck of its labels, expect its curve to lie "
                f"{'above' if gap > 0 else 'below'} the forecast."
            )
    if found.measure == "certified_error" and found.points[-1].forecast > 0.9:
        warnings.append(
            "Almost nothing is certified. Train with `objective: certified`, or plan for "
            "--level attacked."
        )
    return warnings


def _record(tracked: TrackedRun, found: Forecast) -> None:
    """The step of each curve is the size, so MLflow draws forecast and measurement together."""
    (tracked.artifacts / "plan.json").write_text(found.to_json(), encoding="utf-8")
    tracked.log_params({"plan.vary": found.vary, "plan.measure": found.measure})
    for point in found.points:
        low, high = point.interval
        values = {
            "forecast": point.forecast,
            "lower": low,
            "upper": high,
            "measured": point.measured,
        }
        tracked.log_metrics(
            {f"plan/{k}": v for k, v in values.items() if v is not None}, point.size
        )
    if check := found.check:
        values = {"forecast": check.forecast, "measured": check.measured}
        tracked.log_metrics({f"plan/check/{k}": v or 0.0 for k, v in values.items()}, check.size)
    if found.target:
        tracked.log_metrics({"plan/target": found.target.measured}, found.target.size)
    if answer := found.answer:
        tracked.log_params({"plan.wanted": answer.wanted})
        tracked.set_tags({"plan.status": answer.status})
        tracked.log_metrics({"plan/needed": answer.size} if answer.size else {})
    if found.warnings:
        tracked.set_tags({"warnings": "\n".join(found.warnings)})
