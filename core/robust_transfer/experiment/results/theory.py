"""The bounds of a run: every few epochs of the target's training if asked, and at the end."""

import copy
import json
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from robust_transfer.bounds.evidence import Evidence
from robust_transfer.bounds.figure import draw_bounds
from robust_transfer.bounds.parts import take_source_parts
from robust_transfer.bounds.quantities import Quantities
from robust_transfer.bounds.records import bound_metrics, choose_bounds, describe, evaluate_bounds
from robust_transfer.contracts import (
    Effort,
    Fitted,
    Quantity,
    Requested,
    SolverStage,
    Stage,
    Task,
    Tasks,
    Unavailable,
)
from robust_transfer.errors import choices
from robust_transfer.evaluation import Report
from robust_transfer.experiment.prepare.held_out_tasks import share_inputs
from robust_transfer.experiment.prepare.screening_copies import overlap
from robust_transfer.experiment.results.measure import plan_of
from robust_transfer.experiment.results.refits import held_out_trials
from robust_transfer.experiment.running.learning import Learner
from robust_transfer.nn import MultiTask
from robust_transfer.theory.conditions import ConditionViolated

# Nothing about the sources changes while the target trains, so each run measures them once.
_about_sources: WeakKeyDictionary[Learner, dict[str, Quantity]] = WeakKeyDictionary()


def bounds_in_training(learner: Learner, stage: Stage | SolverStage) -> dict[str, float]:
    """Bound metrics for the stage's model as it stands. The test rows are not handed over.

    Nor are the validation rows, once they may have influenced the model.
    """
    steered = learner.validation is not None and learner.validation.steered
    heldout = None if steered else learner.job.tasks.validation
    model = stage.model.task_model(0) if isinstance(stage.model, MultiTask) else stage.model
    evidence = _evidence(learner, copy.deepcopy(model).eval(), heldout, {})
    evidence = replace(
        evidence,
        outline=replace(evidence.outline, facts={**learner.ledger.facts, "unfinished": True}),
        fits={**evidence.fits, f"adapt/{stage.name}": Fitted(stage, math.nan, 0, 0.0)},
        effort=Effort(evidence.effort.sign_draws),  # estimators that retrain wait for the end
    )
    return bound_metrics(_evaluate(learner, evidence)[0])


def final_bounds(
    learner: Learner, model: nn.Module, reports: Mapping[str, Report], artifacts: Path
) -> tuple[list[dict[str, Any]], list[str]]:
    """Records and warnings for the finished model. It also stores the figure and the quantities."""
    known = {"heldout" if use == "test" else use: report for use, report in reports.items()}
    evidence = _evidence(learner, model, learner.job.tasks.test or None, known)
    records, warnings, quantities = _evaluate(learner, evidence)
    warnings += _measure_requested(quantities)
    computed = {name: describe(quantity) for name, quantity in quantities.computed().items()}
    (artifacts / "quantities.json").write_text(json.dumps(computed, indent=2), encoding="utf-8")
    try:
        draw_bounds(artifacts / "bounds.png", records)
    except Exception as error:  # a plugin's record may hold anything
        warnings.append(f"The figure of the bounds could not be drawn: {error!r}")
    return records, list(dict.fromkeys([*warnings, *quantities.failures]))


def _measure_requested(quantities: Quantities) -> list[str]:
    """Compute what an `evaluation` key asks for, whether or not a bound reads it."""
    evidence, warnings = quantities.evidence, []
    for entry in evidence.plan.registry.entries:
        if entry.kind == "quantity" and isinstance(entry.cls, Requested):
            key = entry.cls.requested_by.get(entry.name, "")
            try:
                if getattr(evidence.effort, key, None):
                    quantities.get(entry.name)
            except (Unavailable, ConditionViolated) as error:
                warnings.append(f"evaluation.{key} measured nothing: {error}.")
    return warnings


def bounds_of(learner: Learner, model: nn.Module) -> tuple[list[dict[str, Any]], list[str]]:
    """Records and warnings for a finished model that no run has evaluated."""
    return _evaluate(learner, evidence_of(learner, model))[:2]


def evidence_of(learner: Learner, model: nn.Module) -> Evidence:
    """What the quantities of a finished model are computed from."""
    return _evidence(learner, model, learner.job.tasks.test or None, {})


def _evaluate(
    learner: Learner, evidence: Evidence
) -> tuple[list[dict[str, Any]], list[str], Quantities]:
    job, quantities = learner.job, Quantities(evidence, _about_sources.get(learner))
    bounds = choose_bounds(job.config.bounds, quantities.outline, job.registry)
    records, warnings = evaluate_bounds(bounds, evidence, quantities)
    names = job.registry.names("bound")
    warnings += [
        f"The algorithm claims {claim!r}, which is no bound. {choices(claim, names)}"
        for claim in sorted(evidence.outline.claims.difference(names))
    ]
    _about_sources[learner] = quantities.about_sources()
    return records, warnings, quantities


def _sources_overlap(tasks: Tasks) -> bool:
    return share_inputs(tasks.sources) or overlap(tasks.sources, (), tasks.described_inputs)


def _evidence(
    learner: Learner, model: nn.Module, heldout: Task | None, reports: dict[str, Report]
) -> Evidence:
    job, tasks, asked = learner.job, learner.job.tasks, learner.job.config.evaluation
    return Evidence(
        outline=replace(job.outline(learner.ledger.facts), stability_refits=asked.stability_refits),
        model=model,
        transferred=learner.transferred,
        sources=tasks.sources,
        train=tasks.train,
        heldout=heldout,
        plan=plan_of(job),
        fits=learner.ledger.fits,
        refit=learner.refit,
        sources_overlap=lambda: (
            share_inputs(tasks.sources) or overlap(tasks.sources, (), tasks.described_inputs)
        ),
        held_out_tasks=partial(held_out_trials, learner),
        truth=tasks.truth,
        caveats=tasks.caveats,
        cautions=tasks.cautions,
        doubtful_share=tasks.doubtful_share,
        filled_from_train=tasks.filled_from_train,
        threat_saw_target=job.threat_saw_target,
        reports=reports,
        algorithm=job.config.algorithm,
        source_parts=learner.source_parts
        or take_source_parts(job.config.algorithm, learner.transferred),
        effort=Effort(
            asked.sign_draws, asked.stability_refits, asked.diversity_pool, asked.best_in_class
        ),
    )
