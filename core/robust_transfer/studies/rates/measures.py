"""What a study can measure on a replicate without making it a run."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from robust_transfer.bounds.parts import take_source_parts
from robust_transfer.contracts import (
    HasModelParts,
    HasScoreLaw,
    Scoring,
    SharedSubspace,
    SourceParts,
    Task,
)
from robust_transfer.errors import require
from robust_transfer.evaluation import assess
from robust_transfer.experiment.prepare import Job
from robust_transfer.experiment.results.measure import plan_of
from robust_transfer.nn import Sum, is_affine
from robust_transfer.randomness import stream
from robust_transfer.solvers.affine import WorstCase, losses_between
from robust_transfer.solvers.rademacher import margin_complexity
from robust_transfer.studies.rates.affine import matrix_of
from robust_transfer.studies.rates.batching import Learned
from robust_transfer.studies.rates.best import least_risk, least_risk_near
from robust_transfer.theory.conditions import ConditionViolated
from robust_transfer.theory.diversity import linear_diversity
from robust_transfer.theory.linear_complexity import robust_linear_complexity

_MOST_INPUTS = 4096
_SIGN_PAIRS = 16


@dataclass(eq=False)
class Replicate:
    job: Job
    learned: Learned | None = None
    neighbour: Learned | None = None
    """Learned in the same way, but with one training row replaced."""
    shared: dict[str, float] = field(default_factory=dict)
    """Figures that are the same for all replicates of a point."""

    @property
    def model(self) -> nn.Module:
        assert self.learned
        return self.learned.model

    @cached_property
    def exact(self) -> WorstCase:
        return WorstCase(self.job.setup.threat, self.job.tasks.train.inputs(slice(1)).double())

    @property
    def scoring(self) -> Scoring:
        return Scoring(self.job.tasks.train.kind, self.job.setup.loss)

    @property
    def has_closed_form(self) -> bool:
        return self.job.tasks.train.outputs == 1 and self.exact.knows(self.scoring)

    @property
    def has_law(self) -> bool:
        """Whether a linear model's population risk has a closed form."""
        known = isinstance(self.job.tasks.truth, HasScoreLaw)
        return known and self.has_closed_form and self.exact.ball is not None

    @torch.no_grad()
    def matrix(self, model: nn.Module) -> Tensor | None:
        shape = self.job.tasks.train.shape
        linear = math.prod(shape) <= _MOST_INPUTS and is_affine(model)
        return matrix_of(model, shape).double() if linear else None

    def risk(self, model: nn.Module, task: Task | None = None) -> float:
        """The mean robust loss on a task's rows, or else in the population or on the test rows."""
        matrix = self.matrix(model) if self.has_closed_form else None
        if matrix is not None and task is None and self.has_law:
            return self.population_risk(matrix[0])
        task = task or self.job.tasks.test
        if matrix is not None:
            x = task.inputs().double().flatten(1)
            return float(self.exact.losses(matrix, x, task.y, self.scoring).mean())
        loss = assess(model, task, plan_of(self.job)).attacked_loss
        require(loss is not None, "A nonlinear model's risk needs one of evaluation.attacks.")
        return loss or 0.0

    def population_risk(self, weights: Tensor) -> float:
        assert self.exact.ball
        scores, chances = self.job.tasks.truth.score_law(weights)
        reach = self.exact.ball.reach(weights[:-1])
        # With the label 1 an output is its own margin, and with the label 0 its own residual.
        label = torch.tensor(int(self.scoring.kind == "binary"))
        low, high = scores[:, None] - reach, scores[:, None] + reach
        return float(losses_between(low, high, label, self.scoring) @ chances)

    def linear(self, learned: Learned | None, measure: str, instead: str) -> Tensor:
        assert learned
        matrix = self.matrix(learned.model)
        require(matrix is not None, f"The measure {measure} needs a linear model. Use {instead}.")
        assert matrix is not None
        return matrix


def _gap(one: Replicate) -> float:
    return one.risk(one.model) - one.risk(one.model, one.job.tasks.train)


def _excess_risk(one: Replicate) -> float:
    """Over the best linear model, or under a norm limit the best within it of the auxiliary one."""
    job, ball, instead = one.job, one.exact.ball, "a run's metric bound/NAME/empirical"
    convex = job.setup.loss.constants(1.0, job.tasks.train.kind).convex
    limit = job.setup.head.norm_limit
    centred = bool(limit and job.setup.auxiliary)
    norms = (2,) if centred else (2, math.inf)
    even = ball is not None and ball.norm in norms and len(ball.radii.unique()) == 1
    require(
        one.has_law and even and convex,
        "The measure excess_risk needs synthetic data with one output, a convex loss, and a whole "
        "l2 ball. A whole linf ball will do too, but not with head.norm_limit beside auxiliary "
        f"models. Use {instead}.",
    )
    assert ball
    weights = one.linear(one.learned, "excess_risk", instead)[0]
    best = one.shared.get("best")
    if best is None:
        direction = (job.tasks.truth.target_head[0] @ job.tasks.truth.basis).double()
        if centred:
            centre = one.matrix(_auxiliary(one, "excess_risk"))
            assert centre is not None  # the whole model is linear
            best = least_risk_near(one.population_risk, direction, centre[0], limit or 0.0)
        else:
            best = least_risk(one.population_risk, direction, limit, sparse=ball.norm != 2)
        if ball.norm == 2 and not centred:  # then it does not depend on the direction
            one.shared["best"] = best
    return one.population_risk(weights) - best


def _stability(one: Replicate) -> float:
    instead = "evaluation.stability_refits, and the metric bound/htl_lemma_4_1/empirical"
    first, second = (
        one.linear(each, "stability", instead) for each in (one.learned, one.neighbour)
    )
    return float((first - second).norm())


def _auxiliary(one: Replicate, measure: str) -> nn.Module:
    assert one.learned
    algorithm, transferred = one.job.config.algorithm, one.learned.transferred
    sources = take_source_parts(algorithm, transferred)
    functions = sources.auxiliary if isinstance(sources, SourceParts) else ()
    beta = one.learned.ledger.facts.get("beta")
    if functions and isinstance(algorithm, HasModelParts):
        beta = algorithm.model_parts(transferred, one.model, one.learned.ledger.facts).beta
    require(functions and beta, f"The measure {measure} needs a model that adds `auxiliary`.")
    total = Sum(*functions).eval()
    total.weights.data = torch.tensor(beta)
    return total


def _diversity(one: Replicate) -> float:
    truth = one.job.tasks.truth
    known = isinstance(truth, SharedSubspace) and len(truth.source_heads)
    require(known and one.has_closed_form, "The measure diversity needs synthetic source tasks.")
    heads = {"source_heads": truth.source_heads[:, 0], "target_head": truth.target_head[0]}
    try:
        return linear_diversity(**heads, feature_energy=len(truth.basis)).diversity
    except ConditionViolated:  # the sources do not span the target's head
        return 0.0


def _margin_class(one: Replicate) -> dict[str, Any]:
    ball = one.exact.ball
    even = ball is not None and ball.norm in (2, math.inf) and len(ball.radii.unique()) == 1
    require(
        even and one.job.tasks.train.kind == "binary",
        "The complexity needs two classes, and a whole l2 or linf ball without domain or scale.",
    )
    assert ball
    limit = one.job.setup.head.norm_limit or 1.0
    return {"weight_radius": limit, "radius": float(ball.radii.max()), "order": ball.norm}


def _complexity(one: Replicate) -> float:
    train, signs = one.job.tasks.train, stream(one.job.config.seed, "study", "signs")
    rows: dict[str, Any] = {"x": train.inputs(), "y": train.y}
    return margin_complexity(**rows, **_margin_class(one), generator=signs, draws=_SIGN_PAIRS).value


def _complexity_bound(one: Replicate) -> float:
    x = one.job.tasks.train.inputs().flatten(1)
    length = float(x.norm()) / len(x) ** 0.5
    sizes: dict[str, Any] = {"samples": len(x), "dimension": x.shape[1], "input_rms_norm": length}
    return robust_linear_complexity(**sizes, **_margin_class(one)).total


@dataclass(frozen=True)
class Measure:
    of: Callable[[Replicate], float]
    title: str
    fits: int = 1
    """How many times it needs the algorithm to adapt."""


MEASURES = {
    "risk": Measure(lambda one: one.risk(one.model), "robust risk"),
    "excess_risk": Measure(_excess_risk, "excess robust risk"),
    "gap": Measure(_gap, "robust generalisation gap"),
    "absolute_gap": Measure(lambda one: abs(_gap(one)), "size of the robust generalisation gap"),
    "stability": Measure(_stability, "weights' move when one row is replaced", fits=2),
    "auxiliary_risk": Measure(
        lambda one: one.risk(_auxiliary(one, "auxiliary_risk")), "auxiliary model's robust risk"
    ),
    "diversity": Measure(_diversity, "task diversity ν", fits=0),
    "complexity": Measure(_complexity, "adversarial Rademacher complexity", fits=0),
    "complexity_bound": Measure(_complexity_bound, "bound on that complexity", fits=0),
}
