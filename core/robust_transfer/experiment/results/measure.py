"""A model's reports, and the metrics that are read from them."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from statistics import fmean

import torch
from torch import Tensor, nn

from robust_transfer.attacking import refusal
from robust_transfer.contracts import AttackSetting, Fitted, FromScratch, Task
from robust_transfer.evaluation import Plan, Report, assess
from robust_transfer.evaluation.chunks import attacked_outputs
from robust_transfer.evaluation.diagnostics import SAME_PREDICTION
from robust_transfer.experiment.prepare.job import Job
from robust_transfer.experiment.reuse.description import smoothing_of
from robust_transfer.nn import MultiTask, is_affine
from robust_transfer.randomness import stream

_CONSTANT_WINS = "A constant predictor does at least as well"


def plan_of(job: Job) -> Plan:
    config, evaluation = job.config, job.config.evaluation
    return Plan(
        config.threat,
        evaluation.attacks,
        evaluation.certifiers,
        job.registry,
        config.loss,
        evaluation.tolerance,
        evaluation.batch_size,
        config.seed,
        train=job.tasks.train,
    )


def split_metrics(split: str, report: Report, task: Task, model: nn.Module) -> dict[str, float]:
    metrics = report.metrics()
    if task.classes is None:
        metrics["clean_rmse"] = _rmse(report.outputs, task)
        if report.attacked_loss is not None:
            metrics["attacked_rmse"] = _rmse(attacked_outputs(report, model), task)
    return {f"target/{split}/{name}": value for name, value in metrics.items()}


def _rmse(outputs: Tensor, task: Task) -> float:
    return float((outputs[:, 0].double() - task.y).square().mean().sqrt())


def class_recall(report: Report, task: Task) -> dict[str, dict[str, float | None]]:
    """For each class with test rows, the share that is right: clean, attacked and certified."""
    recall: dict[str, dict[str, float | None]] = {}
    for index, name in enumerate(task.classes or ()):
        if (rows := task.y == index).any():
            right = {
                "clean": ~report.wrong,
                "attacked": ~report.broken,
                "certified": report.certified,
            }
            recall[name] = {"rows": int(rows.sum())}
            for level, flags in right.items():
                computed = getattr(report, f"{level}_error") is not None
                recall[name][level] = float(flags[rows].double().mean()) if computed else None
    return recall


def source_metrics(job: Job, fits: Mapping[str, Fitted], device: torch.device) -> dict[str, float]:
    """Means over the source tasks, on a sample of each one's rows, under the training attack."""
    models = dict(_source_models(fits))
    training = {task.name: task for task in job.tasks.sources}
    budget = job.config.evaluation.source_rows
    metrics: dict[str, float] = {}
    for split, tasks in (("train", job.tasks.sources), ("test", job.tasks.source_tests)):
        tasks = tuple(task for task in tasks if task.name in models and budget)
        figures: dict[str, list[float]] = defaultdict(list)
        for task in tasks:
            order = torch.randperm(
                len(task), generator=stream(job.config.seed, "sources", task.name)
            )
            sample, model = task.select(order[: max(1, budget // len(tasks))]), models[task.name]
            setting = AttackSetting(job.config.threat, task.kind, is_affine(model))
            attacks = (
                job.config.evaluation.attacks
                if refusal(job.config.attack, setting)
                else [job.config.attack]
            )
            plan = replace(
                plan_of(job),
                attacks=attacks,
                certifiers=() if smoothing_of(job) else job.config.evaluation.certifiers,
                seek_errors=False,
                tighten=False,
                train=training.get(task.name),
            )
            for name, value in assess(model.to(device), sample, plan).metrics().items():
                figures[name].append(value)
            model.cpu()
        metrics |= {
            f"source/{split}/{n}": fmean(v) for n, v in figures.items() if len(v) == len(tasks)
        }
    return metrics


def _source_models(fits: Mapping[str, Fitted]) -> Iterator[tuple[str, nn.Module]]:
    for path, fitted in fits.items():
        model = fitted.stage.model
        for index, task in enumerate(fitted.stage.tasks if path.startswith("pretrain/") else ()):
            yield task.name, model.task_model(index) if isinstance(model, MultiTask) else model


def compare_with_baselines(
    job: Job, metrics: Mapping[str, float], baselines: Mapping[str, Mapping[str, float]]
) -> tuple[dict[str, float], list[str]]:
    """The gains over scratch, and a warning for each rival that is clearly better under attack."""
    gains: dict[str, float] = {}
    warnings = []
    split, rows = ("test", job.tasks.test) if job.tasks.test else ("cv", job.tasks.train)
    kind = "test" if job.tasks.test else "cross-validated"
    measure = "error" if f"target/{split}/attacked_error" in metrics else "loss"
    if job.config.decision:  # a threshold gives up plain error for the rare class's sake
        measure = "balanced_error"
    for label, theirs in baselines.items():
        other = job.baselines[label].config
        same_rule = {
            "error": other.evaluation.tolerance == job.config.evaluation.tolerance,
            "loss": other.loss == job.config.loss,
            "balanced_error": measure == "balanced_error",
        }
        for name in same_rule:
            key = f"target/{split}/attacked_{name}"
            if not (same_rule[name] and key in metrics and key in theirs):
                continue
            gain, algorithm = theirs[key] - metrics[key], other.algorithm
            scratch = isinstance(algorithm, FromScratch) and algorithm.from_scratch
            if job.tasks.test and (label == "scratch" or scratch):
                gain_key = f"transfer/{name}_gain"
                gains[gain_key] = min(gain, gains.get(gain_key, gain))
            if name == measure and -gain > _noise(name, metrics[key], len(rows)):
                warnings.append(
                    f"The baseline {label!r} beats this run: its attacked {kind} {name} is "
                    f"{theirs[key]:.4g} against {metrics[key]:.4g}."
                )
    ours, constant = (
        metrics.get(f"target/{split}/attacked_{measure}"),
        metrics.get(f"constant/{split}/{measure}"),
    )
    if ours is not None and constant is not None and constant <= ours:
        warnings.append(
            f"{_CONSTANT_WINS}: its {kind} {measure} is {constant:.4g} under any attack, "
            f"against {ours:.4g}."
        )
    return gains, warnings


def worth_repeating(warning: str) -> bool:
    """Whether a baseline's warning concerns its parent run. The table shows that it is weak."""
    return not warning.startswith((_CONSTANT_WINS, SAME_PREDICTION))


def _noise(measure: str, value: float, rows: int) -> float:
    """About one standard error of a mean over the test rows. A smaller gap may be luck."""
    spread = math.sqrt(value * (1 - value)) if measure != "loss" else abs(value)
    return spread / math.sqrt(rows)
