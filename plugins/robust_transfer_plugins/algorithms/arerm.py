"""Adversarial regularised empirical risk minimisation (A-RERM; Wang and Arora, section 2.1).

It minimises the mean robust loss of h + Σ β_j f_j, plus lam · Ω(h).
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import product
from typing import Any, Literal

import torch
from torch import nn

from robust_transfer.contracts import (
    Auxiliary,
    Fit,
    ModelParts,
    Ranked,
    Setup,
    Situation,
    SourceParts,
    Task,
    Threat,
    Training,
    is_frozen,
    normalizes,
)
from robust_transfer.errors import require
from robust_transfer.solvers import deal_folds
from robust_transfer.solvers.declarations import confirmed_convexity
from robust_transfer.solvers.heads import (
    GradientSolver,
    Penalty,
    Predictor,
    PredictorSolver,
    Solution,
    counted,
    predictor_solver,
)
from robust_transfer.theory.rerm import theorem_3_2_regularization
from robust_transfer.theory.rerm_complexity import lemma_a3_output_bound
from robust_transfer_plugins.algorithms.heads.ranking import rank_models
from robust_transfer_plugins.algorithms.transfer.classes import (
    HypothesisTransfer,
    check_auxiliary,
    fixed_beta,
    squared_feature_reach,
)
from robust_transfer_plugins.algorithms.transfer.parts import auxiliary_parts, hypothesis_parts
from robust_transfer_plugins.algorithms.transfer.sources import (
    SOURCE_TRAINING,
    Transferred,
    default_settings,
    transfer,
)

Beta = tuple[float, ...] | Literal["cv", "learned"] | None
_TRAINING = Training(min_steps=150, min_epochs=5, learning_rate=0.05)
_SMALLEST_LAM = 1e-8
CONVEX_RESULTS = (
    *(f"htl_theorem_{number}" for number in ("2_1", "3_1", "3_2", "3_2_printed", "a1", "a5")),
    *("htl_lemma_a3", "rerm_stability", "average_stability", "linear_complexity"),
)
"""The results about a linear or kernel hypothesis."""


@dataclass(frozen=True, kw_only=True)
class Mixing:
    """How the weights β of the auxiliary models are chosen."""

    beta: Beta = None
    """A list with one weight for each auxiliary model; `cv` to choose from `beta_grid`; or
    `learned` to fit them jointly with h. With null, the weights are equal and sum to 1."""
    beta_penalty: float = 0.01
    """A learned β adds beta_penalty · ‖β‖² / 2 to the objective. It is the paper's ν."""
    beta_grid: tuple[tuple[float, ...], ...] | None = None
    """The lists of weights that `cv` tries. With null, it tries multiples of the equal weights, and
    each model alone."""
    folds: int = 5
    """The number of folds for `cv`, which compares the held-out robust loss."""
    target: Training = _TRAINING
    """How the target stage trains. A convex problem ignores the keys about gradient steps."""

    def check_settings(self) -> None:
        require(0 <= self.beta_penalty < math.inf, "beta_penalty cannot be negative.")
        require(self.folds > 1, "folds must be at least 2.")
        require(self.beta_grid != (), "beta_grid is empty.")
        given = [*(self.beta_grid or ()), self.beta if isinstance(self.beta, tuple) else ()]
        require(all(math.isfinite(b) for beta in given for b in beta), "beta must be finite.")
        require(not self.target.lam, "Set lam beside the algorithm's name, not under target.")

    def check_grid(self, target: Task, setup: Setup, cross_validates: bool) -> None:
        require(
            all(len(beta) == len(setup.auxiliary) for beta in self.beta_grid or ()),
            f"Each entry of algorithm.beta_grid needs {len(setup.auxiliary)} weight(s).",
        )
        require(len(target) > 1 or not cross_validates, "Cross-validation needs at least 2 rows.")

    def rank(
        self, transferred: Transferred, sources: Sequence[Task], target_train: Task, fit: Fit
    ) -> list[Ranked]:
        return rank_models(transferred.models, target_train, self.target, fit)

    def choose(self, solver: PredictorSolver, lams: Sequence[float], fit: Fit) -> Penalty:
        """The only candidate, or the one with the least held-out robust loss."""
        count = len(solver.predictor.auxiliary)
        betas = [fixed_beta(self.beta, count)]
        if self.beta == "cv":
            alone = [tuple(row) for row in torch.eye(count).tolist()]
            scaled = [tuple(s * b for b in betas[0]) for s in (1, 0.5, 0.25, 2, 0)]
            betas = list(dict.fromkeys(self.beta_grid or [*scaled, *alone]))
        nu = self.beta_penalty if self.beta == "learned" else None
        candidates = [Penalty(lam, beta, nu) for lam, beta in product(lams, betas)]
        how = self.beta if isinstance(self.beta, str) else "fixed"
        fit.record({"beta_chosen_by": how, **({"beta_penalty": nu} if nu is not None else {})})
        if len(candidates) == 1:
            return candidates[0]
        folds = deal_folds(solver.task, self.folds, fit.generator("folds"))
        losses = solver.held_out_losses(candidates, folds, fit)
        tried = zip(candidates, losses, strict=True)
        table = [{"lam": c.lam, "beta": list(c.beta), "loss": loss} for c, loss in tried]
        fit.record({"cross_validation": table})
        return candidates[int(torch.tensor(losses).nan_to_num(math.inf).argmin())]


@dataclass(frozen=True, kw_only=True)
class ARERM(HypothesisTransfer, Mixing):
    """Learn a regularised correction to frozen auxiliary models, under attack (A-RERM)."""

    lam: float | Literal["cv", "theorem"] | None = None
    """The weight of the penalty on the correction: a number; `cv` to choose from `lam_grid`; or
    `theorem` for Theorem 3.2's λ*, which is estimated on the training rows and needs
    `head.norm_limit`. With null it is 0.01, or 0.001 / width for two layers."""
    lam_grid: tuple[float, ...] | None = None
    """The values that `cv` tries. With null, they are the default lam times 100, 10, 1, 0.1 and
    0.01."""
    delta: float = 0.05
    """The failure probability for which `lam: theorem` computes λ*."""

    @property
    def claims(self) -> tuple[str, ...]:
        if self.hypothesis == "two_layer":
            return ("htl_lemma_a3", "htl_theorem_a6", "htl_theorem_a7")
        return CONVEX_RESULTS

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_settings()
        lams = [*(self.lam_grid or ()), self.lam if isinstance(self.lam, float) else 0]
        require(all(0 <= lam < math.inf for lam in lams), "lam must be finite and not negative.")
        require(self.lam_grid != (), "lam_grid is empty.")
        require(0 < self.delta < 1, "delta must lie between 0 and 1.")
        require(
            self.lam != "theorem" or not isinstance(self.beta, str),
            "lam: theorem needs a fixed beta, as Theorem 3.2 does.",
        )

    @classmethod
    def default_priority(cls, situation: Situation) -> float | None:
        return 30 if situation.auxiliary else None

    def defaults(self, target: Task, threat: Threat, models: Sequence[Auxiliary]) -> dict[str, Any]:
        return default_settings(models)

    def check(self, sources: Sequence[Task], target_train: Task, setup: Setup) -> None:
        self.check_parts(target_train, setup, self.beta, self.target.objective)
        self.check_grid(target_train, setup, "cv" in (self.lam, self.beta))
        if self.lam == "theorem":
            require(
                setup.head.norm_limit,
                "lam: theorem needs head.norm_limit, whose square is the theorem's τ.",
            )
            constants = setup.loss.constants(1.0, target_train.kind, target_train.outputs)
            require(constants.smoothness, "lam: theorem needs a smooth loss, such as logistic.")

    def baselines(self, sources: Sequence[Task], setup: Setup) -> dict[str, Any]:
        if not setup.auxiliary:
            return {}
        mixing = {name: value for name, value in asdict(self).items() if name in _MIXING}
        untouched = {"name": "auxiliary", **mixing, "source": asdict(self.source)}
        return {"auxiliary": {"algorithm": untouched}, "scratch": from_scratch(self, setup)}

    def adapt(self, transferred: Transferred, target_train: Task, fit: Fit) -> nn.Module:
        predictor, facts = self.predictor(transferred, target_train, fit)
        solver = predictor_solver(predictor, target_train, self.target, fit.setup)
        usual = 0.001 / self.width if self.hypothesis == "two_layer" else 0.01
        if self.lam == "cv":
            lams = self.lam_grid or tuple(usual * 10**power for power in (2, 1, 0, -1, -2))
        elif self.lam == "theorem":
            lams = (self._theorem_lam(solver, facts.get("kernel_bound"), fit),)
        else:
            lams = (usual if self.lam is None else self.lam,)
        penalty = self.choose(solver, lams, fit)
        how = self.lam if isinstance(self.lam, str) else "fixed"
        fit.record({**facts, "lam": penalty.lam, "lam_chosen_by": how, "beta": list(penalty.beta)})
        solution = solver.fit("target", penalty, fit)
        fit.record(
            {
                "beta": list(solution.beta),
                "objective": self.target.objective,
                "solver": solver.name,
                "suboptimality": solution.suboptimality,
                **_lemma_a3(solver, penalty.lam, solution, fit),
            }
        )
        return solution.model

    def model_parts(
        self, transferred: Transferred, model: nn.Module, facts: Mapping[str, Any]
    ) -> ModelParts:
        parts = hypothesis_parts(transferred, model, facts)
        return replace(parts, training=self.target, suboptimality=facts.get("suboptimality"))

    def _theorem_lam(self, solver: PredictorSolver, kappa: float | None, fit: Fit) -> float:
        """λ*, with estimates from the training rows in place of the population's quantities."""
        predictor, task, setup = solver.predictor, solver.task, solver.setup
        beta, limit = fixed_beta(self.beta, len(predictor.auxiliary)), setup.head.norm_limit or 0.0
        kappa = kappa or squared_feature_reach(predictor, task, setup)
        largest = 0.0
        with torch.no_grad():
            for rows, function in product(torch.arange(len(task)).split(256), predictor.auxiliary):
                x = task.inputs(rows)
                outputs = function(x if predictor.trunk is None else predictor.trunk(x))
                largest = max(largest, float(outputs.abs().max()))
        reach = largest * sum(map(abs, beta)) + limit * kappa**0.5
        reach *= 2 if task.kind == "multiclass" else 1
        reach += float(task.y.abs().max()) if task.classes is None else 0
        constants = setup.loss.constants(reach, task.kind, task.outputs)
        inputs = {
            "auxiliary_risk": solver.auxiliary_loss(beta),
            "hypothesis_penalty": limit**2,
            "mixing_penalty": sum(b * b for b in beta) / 2,
            "smoothness": constants.smoothness or 0.0,
            "kernel_bound": kappa,
            "auxiliary_bound": largest,
            "loss_bound": constants.bound or math.inf,
            "samples": len(task),
            "delta": self.delta,
        }
        fit.record({"lam_inputs": inputs})
        return max(float(theorem_3_2_regularization(**inputs)), _SMALLEST_LAM)


_MIXING = tuple(Mixing.__dataclass_fields__)


def _lemma_a3(solver: PredictorSolver, lam: float, solution: Solution, fit: Fit) -> dict[str, Any]:
    """Check Lemma A.3: a minimiser has lam · Ω(h) ≤ the robust loss at h = 0."""
    weights = counted(solution.weights, fit.setup).flatten().double()
    risk = solver.auxiliary_loss(solution.beta)
    paid = lam * float(fit.setup.regularizer.value(weights))
    holds = paid <= risk + 1e-6
    if not holds:
        fit.warn(
            f"The solution breaks Lemma A.3: its penalty {paid:.4g} exceeds the robust loss "
            f"{risk:.4g} of h = 0, so it is not the minimiser. Raise algorithm.target.min_steps."
        )
    facts = {"hypothesis_norm": float(weights.norm()), "auxiliary_loss": risk}
    if modulus := lam * confirmed_convexity(fit.setup.regularizer) / 2:
        facts["norm_bound"] = lemma_a3_output_bound(
            empirical_auxiliary_risk=risk, regularization=modulus, kernel_bound=1.0
        )
    return {**facts, "norm_bound_holds": holds}


def from_scratch(algorithm: HypothesisTransfer, setup: Setup) -> dict[str, Any]:
    """The same class of h with no auxiliary model.

    A lam that keeps h near a good model would cripple h alone, so lam is chosen afresh: by
    cross-validation where that is cheap, and else as the default.
    """
    settings: dict[str, Any] = {"name": "arerm", "beta": None, "beta_grid": None, "biased": False}
    settings |= {"hypothesis": algorithm.hypothesis, "width": algorithm.width}
    settings |= {"kernel": asdict(algorithm.kernel), "lam_grid": None}
    settings["lam"] = "cv" if algorithm.hypothesis == "linear" else None
    changes: dict[str, Any] = {"auxiliary": [], "algorithm": settings}
    transfers = any(model.source for model in setup.auxiliary)
    if transfers or is_frozen(setup.representation):
        normalize = normalizes(setup.representation)
        changes["representation"] = {"name": "identity", "normalize": normalize}
    return changes


@dataclass(frozen=True, kw_only=True)
class AuxiliaryAlone(Mixing):
    """The weighted auxiliary models, untouched: Σ β_j f_j."""

    source: Training = SOURCE_TRAINING
    """How auxiliary models are trained on source tasks."""

    uses_auxiliary = True
    example_config = {"auxiliary": "sources"}  # noqa: RUF012 (never changed)

    def __post_init__(self) -> None:
        self.check_settings()

    @classmethod
    def as_baselines(cls, situation: Situation, setup: Setup) -> dict[str, Any]:
        usable = setup.auxiliary and all(model.head is not None for model in setup.auxiliary)
        return {"auxiliary": {}} if usable else {}

    def defaults(self, target: Task, threat: Threat, models: Sequence[Auxiliary]) -> dict[str, Any]:
        return default_settings(models)

    def check(self, sources: Sequence[Task], target_train: Task, setup: Setup) -> None:
        require(setup.auxiliary, "The algorithm auxiliary needs a model under `auxiliary`.")
        check_auxiliary(setup, self.beta, self.target.objective)
        self.check_grid(target_train, setup, self.beta == "cv")

    def pretrain(self, sources: Sequence[Task], fit: Fit) -> Transferred:
        return transfer(sources, self.source, fit)

    def source_parts(self, transferred: Transferred) -> SourceParts:
        return auxiliary_parts(transferred)

    def adapt(self, transferred: Transferred, target_train: Task, fit: Fit) -> nn.Module:
        task, functions = target_train, transferred.functions
        predictor = Predictor(task.shape, task.outputs, None, functions)
        beta = fixed_beta(self.beta, len(functions))
        fit.record({"beta_chosen_by": "fixed", "auxiliary": [m.name for m in transferred.models]})
        if self.beta == "cv":  # nothing is fitted, so every row is as good as held out
            solver: PredictorSolver = GradientSolver(predictor, task, fit.setup, self.target)
            beta = self.choose(solver, [0.0], fit).beta
        elif self.beta == "learned":
            solver = predictor_solver(predictor, task, self.target, fit.setup)
            beta = solver.fit("target", self.choose(solver, [0.0], fit), fit).beta
        fit.record({"beta": list(beta)})
        return predictor.combined(None, beta)[0]


OFFERS = {"arerm": ARERM, "auxiliary": AuxiliaryAlone}
