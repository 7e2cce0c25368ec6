"""The bounds of a run: every few epochs of the target's training if asked, and at the end."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from robust_transfer.bounds.evidence import Evidence
from robust_transfer.bounds.records import bound_metrics, choose_bounds, evaluate_bounds
from robust_transfer.contracts import SolverStage, Stage, Task
from robust_transfer.evaluation import Report
from robust_transfer.experiment.learning import Learner
from robust_transfer.experiment.measure import plan_of
from robust_transfer.nn import MultiTask


def bounds_in_training(learner: Learner, stage: Stage | SolverStage) -> dict[str, float]:
    """Bound metrics for the stage's model as it stands. The test rows are not handed over."""
    model = stage.model.task_model(0) if isinstance(stage.model, MultiTask) else stage.model
    evidence = _evidence(learner, copy.deepcopy(model).eval(), learner.job.tasks.validation, {})
    return bound_metrics(_evaluate(learner, evidence)[0])


def final_bounds(
    learner: Learner, model: nn.Module, reports: Mapping[str, Report], artifacts: Path
) -> tuple[list[dict[str, Any]], list[str]]:
    """Records and warnings for the finished model."""
    known = {"train": reports["train"], "heldout": reports["test"]}
    return _evaluate(learner, _evidence(learner, model, learner.job.tasks.test, known))


def _evaluate(learner: Learner, evidence: Evidence) -> tuple[list[dict[str, Any]], list[str]]:
    job = learner.job
    return evaluate_bounds(
        choose_bounds(job.config.bounds, evidence.outline, job.registry), evidence
    )


def _evidence(
    learner: Learner, model: nn.Module, heldout: Task | None, reports: dict[str, Report]
) -> Evidence:
    job, tasks = learner.job, learner.job.tasks
    return Evidence(
        outline=job.outline(learner.ledger.facts),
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
        reports=reports,
    )
