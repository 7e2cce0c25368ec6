"""From a trained model to a result: evaluation, the bracket, the constant predictor and bounds."""

import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from torch import nn

from robust_transfer.bounds.records import bound_metrics, choose_bounds
from robust_transfer.config.convert import dump
from robust_transfer.contracts import NeedsHeldOutTasks, Scoring, Task
from robust_transfer.evaluation import Plan, Report
from robust_transfer.experiment.prepare.job import Job
from robust_transfer.experiment.results.attack_ranking import rank_attacks
from robust_transfer.experiment.results.calibration import store_calibration
from robust_transfer.experiment.results.constant import constant_metrics
from robust_transfer.experiment.results.cross_validation import cross_validate
from robust_transfer.experiment.results.measure import (
    class_recall,
    plan_of,
    source_metrics,
    split_metrics,
)
from robust_transfer.experiment.results.outcomes import write_outcomes, write_split
from robust_transfer.experiment.results.pictures import draw_examples
from robust_transfer.experiment.results.rare_classes import rare_class_metrics
from robust_transfer.experiment.results.result import Result
from robust_transfer.experiment.results.theory import final_bounds
from robust_transfer.experiment.reuse.description import smoothing_of
from robust_transfer.experiment.running.learning import Learner
from robust_transfer.experiment.running.recording import describe_threat
from robust_transfer.theory.negligible import widened


def evaluations_of(job: Job) -> list[tuple[Task, Plan]]:
    """The target's training rows, then its test rows if it has any."""
    test = [(job.tasks.test, held_out_plan(job))] if job.tasks.test else []
    return [(job.tasks.train, plan_of(job)), *test]


def findings(
    run_id: str,
    learner: Learner,
    model: nn.Module,
    artifacts: Path,
    evaluated: Sequence[Report],
    start: float,
) -> Result:
    """`evaluated` has a report for each of `evaluations_of`, which began at the time `start`."""
    job, ledger = learner.job, learner.ledger
    tasks, device = job.tasks, learner.world.device
    reports = dict(zip(("train", "test"), evaluated, strict=False))
    metrics = split_metrics("train", reports["train"], tasks.train, model)
    report, doubts = evaluated[-1], list[str]()
    if tasks.test:
        metrics |= held_out_metrics(job, report, model)
        write_held_out(artifacts, job, report)
        store_calibration(artifacts / "model", job, model, report)
    else:
        estimates, doubts = cross_validate(learner)
        metrics |= estimates
        write_split(artifacts / "split.csv", tasks)
    metrics |= source_metrics(job, ledger.fits, device)
    for path, fitted in ledger.fits.items():
        metrics[f"time/{fitted.stage.name}"] = fitted.seconds
        if path.startswith("adapt/"):
            metrics["target/train/objective"] = fitted.objective
    metrics |= {f"time/throughput/{name}": speed for name, (_, speed) in ledger.speeds.items()}
    metrics["time/evaluation"] = time.perf_counter() - start

    start = time.perf_counter()
    learner, withheld = _with_bounds_that_hold(learner)
    bounds, failures = final_bounds(learner, model.to(device), reports, artifacts)
    failures += withheld
    metrics |= {**bound_metrics(bounds), "time/bounds": time.perf_counter() - start}
    warnings = [*job.warnings, *ledger.warnings, *report.warnings, *doubts, *failures]
    details = {**held_out_details(job, report), "facts": ledger.facts}
    if tasks.test and len(report.standings) > 1:
        details |= rank_attacks(artifacts, report)
    details["trained_on_attacks"] = _trained_on_attacks(learner)
    return Result(run_id, metrics, bounds, {}, list(dict.fromkeys(warnings)), details)


def _trained_on_attacks(learner: Learner) -> bool:
    """Whether the recorded objective attacks and does not certify, which leaves proofs loose."""
    job, objective = learner.job, learner.ledger.facts.get("objective", "")
    if objective not in job.registry.names("objective"):
        return False
    traits = job.setup.objective_traits(objective)
    return traits.attacks and not traits.certifies


def _with_bounds_that_hold(learner: Learner) -> tuple[Learner, list[str]]:
    """A decision threshold moves the model after training, so only held-out rows can bound it.

    The warnings name the other bounds that the config asked for.
    """
    job = learner.job
    if job.config.decision is None:
        return learner, []
    bounds = choose_bounds(job.config.bounds, job.outline(learner.ledger.facts), job.registry)
    kept = [
        b
        for b in bounds.values()
        if isinstance(b, NeedsHeldOutTasks) or all(name.startswith("heldout/") for name in b.needs)
    ]
    warnings = [
        f"The bound {name!r} is left out: it is about the model without a decision threshold."
        for name, bound in bounds.items()
        if bound not in kept and any(bound is named for named in job.config.bounds)
    ]
    config = replace(job.config, bounds=tuple(kept))
    return replace(learner, job=replace(job, config=config)), warnings


def held_out_plan(job: Job) -> Plan:
    return replace(plan_of(job), curve=job.config.evaluation.curve)


def write_held_out(artifacts: Path, job: Job, report: Report) -> None:
    threat = describe_threat(job.config.threat, job.registry)
    draw_examples(artifacts / "examples.png", job.tasks.test, report, threat)
    write_outcomes(artifacts / "rows.csv", job.tasks, report)
    write_split(artifacts / "split.csv", job.tasks)


def held_out_metrics(job: Job, report: Report, model: nn.Module) -> dict[str, float]:
    tasks, evaluation = job.tasks, job.config.evaluation
    metrics = split_metrics("test", report, tasks.test, model)
    metrics |= rare_class_metrics(report, tasks.test, model)
    if bracket := report.bracket(evaluation.delta):
        metrics["guarantee/robust_error_lower"] = widened(bracket[0], -tasks.doubtful_share)
        metrics["guarantee/robust_error_upper"] = widened(bracket[1], tasks.doubtful_share)
    scoring = Scoring(tasks.train.kind, job.config.loss, evaluation.tolerance)
    return metrics | constant_metrics(tasks.train, tasks.test, scoring)


def held_out_details(job: Job, report: Report) -> dict[str, Any]:
    tasks, name_of = job.tasks, job.registry.name_of
    return {
        "algorithm": name_of(job.config.algorithm),
        "loss": name_of(job.config.loss),
        "task": tasks.train.name,
        "kind": tasks.train.kind,
        "sources": len(tasks.sources),
        "held_out_tasks": len(tasks.held_out_tasks),
        "train_rows": len(tasks.train),
        "test_rows": len(tasks.test),
        "threat": describe_threat(job.config.threat, job.registry),
        "delta": job.config.evaluation.delta,
        "tolerance": job.config.evaluation.tolerance,
        "sampling": tasks.sampling,
        "caveats": list(tasks.caveats),
        "doubtful_share": tasks.doubtful_share,
        "notes": list(tasks.notes),
        "attack_names": [name_of(attack) for attack in job.config.evaluation.attacks],
        "attacks": [asdict(record) for record in report.attacks],
        "loss_attacks": [asdict(record) for record in report.loss_attacks],
        "certifiers": list(report.certifiers),
        "advice": report.advice,
        "diagnostics": list(report.diagnostics),
        "curve": [asdict(point) for point in report.curve],
        "recall": class_recall(report, tasks.test) if tasks.test else {},
        **_smoothing_details(job, report),
    }


def _smoothing_details(job: Job, report: Report) -> dict[str, Any]:
    if not (votes := report.votes):
        return {}
    counts = {"abstained": int(votes.abstained.sum()), "outvoted": int(votes.outvoted.sum())}
    chances = {"false_proof": votes.false_proof, "false_defeat": votes.false_defeat}
    settings = dump(smoothing_of(job), job.registry)
    return {"smoothing": {"certifier": settings, "passes": votes.passes, **counts, **chances}}
