"""Proximal stochastic adversarial training (PSAT; Wang and Arora, section 4).

For t = 0, 1, ...:  w ← prox(w − γ_t ∇ robust loss of one row),  γ_t = step_constant / (t + 1).

The predictor is h_w + Σ β_j f_j and w starts at zero, so training starts at the auxiliary model and
the penalty lam · Ω(w) is centred there. The paper's Ω is 1-strongly convex: with ‖w‖², its λ is
2 · lam. The model has the same layout as A-RERM's.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from robust_transfer.contracts import (
    Auxiliary,
    Fit,
    ModelParts,
    Objective,
    Ranked,
    Setup,
    Stage,
    Supported,
    Task,
    Threat,
    Training,
    traits_of,
)
from robust_transfer.errors import require
from robust_transfer.nn import is_affine
from robust_transfer.solvers.declarations import confirmed_convexity, inherits_a_wrong_proximal
from robust_transfer.solvers.heads import Trainable, counted
from robust_transfer_plugins.algorithms.arerm import from_scratch
from robust_transfer_plugins.algorithms.heads.ranking import rank_models
from robust_transfer_plugins.algorithms.transfer.classes import (
    HypothesisTransfer,
    fixed_beta,
    squared_feature_reach,
)
from robust_transfer_plugins.algorithms.transfer.parts import hypothesis_parts
from robust_transfer_plugins.algorithms.transfer.sources import Transferred, default_settings


@dataclass(frozen=True, kw_only=True)
class PSAT(HypothesisTransfer):
    """One pass of proximal stochastic gradient steps, from the auxiliary model."""

    lam: float = 0.01
    """The weight of the penalty on the distance from the starting weights."""
    beta: tuple[float, ...] | None = None
    """One weight for each auxiliary model. With null, the weights are equal and sum to 1."""
    step_constant: float | None = None
    """The size of the first step. With null it is 0.9 / H, and at most 1, where H bounds the loss's
    smoothness on the training rows."""
    batch_size: int = 1
    """The rows in each step. The theorems need 1."""
    epochs: int = 1
    """The number of passes over the rows. The theorems need 1."""
    schedule: Literal["inverse", "inverse_sqrt", "constant", "cosine"] = "inverse"
    """How the step shrinks: `inverse`, which the theorems need, `inverse_sqrt`, `constant` or
    `cosine`."""
    with_replacement: bool = False
    """Draw the rows with replacement, as the paper's proofs do."""
    objective: str | Objective = "adversarial"
    """What each step minimises. The theorems need `adversarial`."""

    claims = (
        *("htl_lemma_b4", "htl_lemma_4_1", "htl_lemma_4_1_squared", "htl_theorem_4_2"),
        *("htl_theorem_4_3", "htl_theorem_2_1", "psat_stability", "average_stability"),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 <= self.lam < math.inf, "lam must be finite and not negative.")
        require(0 < (self.step_constant or 1) < math.inf, "step_constant must be positive.")
        require(self.step_constant != 0, "step_constant must be positive.")
        require(min(self.batch_size, self.epochs) > 0, "batch_size and epochs must be positive.")
        require(all(map(math.isfinite, self.beta or ())), "beta must be finite.")
        require(
            self.epochs == 1 or not self.with_replacement, "with_replacement needs epochs to be 1."
        )

    def defaults(self, target: Task, threat: Threat, models: Sequence[Auxiliary]) -> dict[str, Any]:
        """Use the exact attack on a linear model, since the paper assumes the worst case."""
        settings = default_settings(models)
        linear = all(model.body is not None and is_affine(model.body) for model in models)
        exact = self.hypothesis == "linear" and traits_of(self.objective).plain_loss == "attacked"
        if linear and exact and target.outputs == 1 and isinstance(threat, Supported):
            settings["attack"] = "exact_linear"
        return settings

    def check(self, sources: Sequence[Task], target_train: Task, setup: Setup) -> None:
        self.check_parts(target_train, setup, self.beta, self.objective)
        require(
            not inherits_a_wrong_proximal(setup.regularizer),
            "The algorithm psat takes proximal steps, but the regularizer overrides `value` and "
            "keeps its parent's `proximal`. Give it a `proximal` of its own.",
        )

    def baselines(self, sources: Sequence[Task], setup: Setup) -> dict[str, Any]:
        """The scratch baseline is A-RERM, because one pass from zero would be too easy to beat."""
        if not setup.auxiliary:
            return {}
        untouched = {"name": "auxiliary", "beta": self.beta, "source": asdict(self.source)}
        scratch = from_scratch(self, setup)
        scratch["algorithm"]["target"] = {"objective": self.objective}
        return {"auxiliary": {"algorithm": untouched}, "scratch": scratch}

    def rank(
        self, transferred: Transferred, sources: Sequence[Task], target_train: Task, fit: Fit
    ) -> list[Ranked]:
        return rank_models(transferred.models, target_train, Training("adversarial"), fit)

    def adapt(self, transferred: Transferred, target_train: Task, fit: Fit) -> nn.Module:
        task, setup = target_train, fit.setup
        predictor, facts = self.predictor(transferred, task, fit)
        beta = fixed_beta(self.beta, len(predictor.auxiliary))
        own = Trainable.of(predictor, task, beta, fit.generator("start"))
        start = own.weights().detach()
        constant = self.step_constant
        if constant is None:
            reach = facts.get("kernel_bound") or squared_feature_reach(predictor, task, setup)
            bend = setup.loss.constants(math.inf, task.kind, task.outputs).smoothness or 1.0
            constant = min(1.0, 0.9 / (bend * reach))

        def penalty() -> Tensor:
            moved = counted(own.weights() - start.to(own.layer.weight.device), setup)
            return self.lam * setup.regularizer.value(moved.flatten())

        def proximal(step_size: float) -> None:
            origin = start.to(own.layer.weight.device)
            moved = own.weights() - origin
            part = counted(moved, setup)
            part.copy_(
                setup.regularizer.proximal(part.flatten(), step_size * self.lam).view_as(part)
            )
            own.set_weights(origin + moved)
            own.keep_within(setup)

        generator, order = fit.generator("order"), None
        if self.with_replacement:
            order = torch.randint(len(task), (len(task),), generator=generator)
        elif self.epochs == 1:
            order = torch.randperm(len(task), generator=generator)
        training = Training(
            objective=self.objective,
            epochs=self.epochs,
            batch_size=self.batch_size,
            optimizer="sgd",
            learning_rate=constant,
            schedule=self.schedule,
        )
        stage = Stage("target", own.model, [task], training, None, proximal, penalty, order, True)
        departures = self._departures(task, setup)
        if departures:
            fit.warn(f"PSAT leaves the conditions of its theorems: {', '.join(departures)}.")
        fit.record(
            {
                **facts,
                "lam": self.lam,
                "lam_chosen_by": "fixed",
                "beta": list(beta),
                "beta_chosen_by": "fixed",
                "objective": self.objective,
                "suboptimality": None,
                "step_constant": constant,
                "step_constant_chosen_by": "fixed" if self.step_constant else "smoothness",
                "with_replacement": self.with_replacement,
                "departures": list(departures),
            }
        )
        steps, weights = fit(stage).steps, own.weights().detach()
        norm = float(counted(weights - start, setup).norm())
        fit.record({"steps": steps, "hypothesis_norm": norm})
        return predictor.model(weights, beta)

    def model_parts(
        self, transferred: Transferred, model: nn.Module, facts: Mapping[str, Any]
    ) -> ModelParts:
        return hypothesis_parts(transferred, model, facts)

    def _departures(self, task: Task, setup: Setup) -> list[str]:
        """The settings that the theorems do not cover."""
        departs = {
            "batch_size": self.batch_size > 1,
            "epochs": self.epochs > 1,
            "schedule": self.schedule != "inverse",
            "objective": traits_of(self.objective).plain_loss != "attacked",
            "regularizer": not confirmed_convexity(setup.regularizer),
            "free_bias": setup.head.free_bias,
            "augment": task.augment is not None or task.is_random,
        }
        return [name for name, departure in departs.items() if departure]


OFFERS = {"psat": PSAT}
