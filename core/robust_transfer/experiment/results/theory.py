"""The bounds of a run: every few epochs of the target's training if asked, and at the end."""

import copy
import json
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from robust_transfer.bounds.evidence import Effort, Evidence
from robust_transfer.bounds.figure import draw_bounds
from robust_transfer.bounds.quantities import Quantities
from robust_transfer.bounds.records import bound_metrics, choose_bounds, describe, evaluate_bounds
from robust_transfer.contracts import Fitted, Quantity, SolverStage, Stage, Task, Unavailable
from robust_transfer.evaluation import Report
from robust_transfer.experiment.results.measure import plan_of
from robust_transfer.experiment.running.learning import Learner
from robust_transfer.nn import MultiTask
from robust_transfer.theory.conditions import ConditionViolated

_ASKED_FOR = {
    "stability_refits": ("stability/distance", "stability/squared_distance"),
    "diversity_pool": ("diversity/nu", "diversity/eps"),
    "best_in_class": ("target/best_risk", "target/excess_risk"),
}
_SETTINGS = ("hypothesis", "biased", "lam")
# No bound reads these, but they are cheap, and tell how tight the quantity on the left is.
_BESIDE = {
    "target/robust_complexity": ("target/clean_complexity",),
    "linear/robust_complexity": ("linear/clean_complexity",),
    "psat/gradient_norm": (
        "psat/sampled_lipschitz",
        "psat/sampled_smoothness",
        "psat/sampled_input_smoothness",
    ),
}
# Nothing about the sources changes while the target trains, so each run measures them once.
_about_sources: WeakKeyDictionary[Learner, dict[str, Quantity]] = WeakKeyDictionary()


def bounds_in_training(learner: Learner, stage: Stage | SolverStage) -> dict[str, float]:
    """Bound metrics for the stage's model as it stands. The test rows are not handed over."""
    model = stage.model.task_model(0) if isinstance(stage.model, MultiTask) else stage.model
    evidence = _evidence(learner, copy.deepcopy(model).eval(), learner.job.tasks.validation, {})
    evidence = replace(
        evidence,
        outline=replace(evidence.outline, facts=_facts_so_far(learner)),
        fits={**evidence.fits, f"adapt/{stage.name}": Fitted(stage, math.nan, 0, 0.0)},
        effort=Effort(evidence.effort.sign_draws),  # estimators that retrain wait for the end
    )
    return bound_metrics(_evaluate(learner, evidence)[0])


def _facts_so_far(learner: Learner) -> dict[str, Any]:
    """An algorithm may record its facts only at the end, but its settings give some away."""
    algorithm = learner.job.config.algorithm
    facts = {key: getattr(algorithm, key) for key in _SETTINGS if hasattr(algorithm, key)}
    if isinstance(facts.get("lam"), float):
        facts["lam_chosen_by"] = "fixed"
    return {**facts, **learner.ledger.facts, "unfinished": True}


def final_bounds(
    learner: Learner, model: nn.Module, reports: Mapping[str, Report], artifacts: Path
) -> tuple[list[dict[str, Any]], list[str]]:
    """Records and warnings for the finished model. It also stores the figure and the quantities."""
    known = {"train": reports["train"], "heldout": reports["test"]}
    evidence = _evidence(learner, model, learner.job.tasks.test, known)
    records, warnings, quantities = _evaluate(learner, evidence)
    for key, names in _ASKED_FOR.items():
        for name in names if getattr(evidence.effort, key) else ():
            try:
                quantities.get(name)
            except (Unavailable, ConditionViolated) as error:
                warnings.append(f"evaluation.{key} measured nothing: {error}.")
    for name in (other for key in quantities.computed() for other in _BESIDE.get(key, ())):
        with suppress(Unavailable, ConditionViolated):
            quantities.get(name)
    computed = {name: describe(quantity) for name, quantity in quantities.computed().items()}
    (artifacts / "quantities.json").write_text(json.dumps(computed, indent=2), encoding="utf-8")
    try:
        draw_bounds(artifacts / "bounds.png", records)
    except Exception as error:  # a plugin's record may hold anything
        warnings.append(f"The figure of the bounds could not be drawn: {error!r}")
    return records, list(dict.fromkeys([*warnings, *quantities.failures]))


def bounds_of(learner: Learner, model: nn.Module) -> tuple[list[dict[str, Any]], list[str]]:
    """Records and warnings for a finished model that no run has evaluated."""
    return _evaluate(learner, _evidence(learner, model, learner.job.tasks.test, {}))[:2]


def _evaluate(
    learner: Learner, evidence: Evidence
) -> tuple[list[dict[str, Any]], list[str], Quantities]:
    job, quantities = learner.job, Quantities(evidence, _about_sources.get(learner))
    bounds = choose_bounds(job.config.bounds, evidence.outline, job.registry)
    records, warnings = evaluate_bounds(bounds, evidence, quantities)
    computed = quantities.computed().items()
    _about_sources[learner] = {name: q for name, q in computed if name.startswith("source/")}
    return records, warnings, quantities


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
        truth=tasks.truth,
        caveats=tasks.caveats,
        cautions=tasks.cautions,
        filled_from_train=tasks.filled_from_train,
        reports=reports,
        algorithm=job.config.algorithm,
        effort=Effort(
            asked.sign_draws, asked.stability_refits, asked.diversity_pool, asked.best_in_class
        ),
    )
