"""The bounds of the paper Adversarially Robust Multi-task Representation Learning (MTRL)."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from robust_transfer.contracts import Condition, Covered, RunOutline, Unavailable, is_frozen
from robust_transfer.errors import require
from robust_transfer.theory.covering import inflation_scale, log_covering_ball
from robust_transfer.theory.formulas import FORMULAS
from robust_transfer_plugins.bounds.theorem import (
    FROZEN,
    Quantities,
    Theorem,
    checked,
    from_host,
    loss_family,
)

_APART = "source tasks that share no inputs"
_SIZES = {
    "source_samples": "source/rows",
    "source_tasks": "source/tasks",
    "target_samples": "train/rows",
    "diversity": "diversity/nu",
    "diversity_slack": "diversity/eps",
}
_THREAT = {"dimension": "input/dimension", "radius": "threat/radius"}
_FEATURE_THREAT = {"dimension": "representation/features", "radius": "representation/radius"}
_CLASSES = {
    **_THREAT,
    "feature_dimension": "representation/features",
    "loss_bound": "both/loss_bound",
    "head_lipschitz": "both/head_norm",
    "representation_lipschitz": "representation/lipschitz",
}
_RISKS = {"source_risk": "source/training_risk", "target_risk": "target/comparator_risk"}
_CAPACITIES = {
    "dimension": "input/dimension",
    "feature_dimension": "representation/features",
    "head_capacity": "target/head_parameters",
    "representation_capacity": "representation/parameters",
}


@dataclass(frozen=True)
class _FirstPaper(Theorem):
    smooth: ClassVar[bool] = False
    """Which of the paper's two families of losses the result is about."""
    uses_sources: ClassVar[bool] = True

    def __post_init__(self) -> None:
        for key, value in self._settings.items():
            allowed = value > 0 or (value == 0 and key in ("diversity_slack", "chained"))
            require(allowed and value < math.inf, f"{key} must be positive and finite.")

    def applies(self, run: RunOutline) -> bool:
        return self.formula in run.claims and "violated" not in self._setting(run).values()

    def conditions(self, run: RunOutline) -> dict[str, Condition]:
        conditions = self._setting(run)
        if self.uses_sources:
            conditions |= from_host(run, "sources of the target's kind", _APART)
            if conditions[_APART] == "violated":
                conditions["independent rows"] = "violated"
        return conditions

    def _setting(self, run: RunOutline) -> dict[str, Condition]:
        loss, conditions = loss_family(run), super().conditions(run)
        if self.smooth:
            conditions["a smooth loss"] = checked(loss.smoothness is not None)
        else:
            conditions["a Lipschitz loss"] = checked(loss.lipschitz is not None)
        if self.uses_sources:
            learnt = run.sources and not is_frozen(run.setup.representation)
            conditions["a representation learnt from source tasks"] = checked(learnt)
        return conditions


@dataclass(frozen=True)
class _ExcessRisk(_FirstPaper):
    """A result on the target's excess risk, which depends on how diverse the source tasks are."""

    diversity: float | None = None
    """The task diversity ν of the paper's Definition 1. With null, it is estimated."""
    diversity_slack: float | None = None
    """The additive term ε of that definition. With null, it is estimated."""

    measured = "target/excess_risk"
    ceiling = (1.0, "both/loss_bound")

    def conditions(self, run: RunOutline) -> dict[str, Condition]:
        return {
            **super().conditions(run),
            **from_host(run, "every stage minimises the robust loss", FROZEN),
            "the tasks share their inputs' law and one true representation": "assumed",
            "diverse source tasks": "assumed",
        }

    @property
    def measures(self) -> tuple[str, ...]:
        return (*super().measures, "diversity/eps")

    def arguments(self, quantities: Quantities, run: RunOutline) -> dict[str, Any]:
        """Any tasks at all are diverse with an ε as large as the loss, whatever ν is.

        So such an estimate says nothing, and nor does the ν that was found with it.
        """
        if self.diversity is None or self.diversity_slack is None:
            slack, span = (quantities[n].value for n in ("diversity/eps", "both/loss_bound"))
            if slack >= span:
                raise Unavailable(
                    f"the estimate of task diversity says nothing, as its ε ({slack:.3g}) "
                    f"exceeds the loss's range ({span:.3g})"
                )
        return super().arguments(quantities, run)


@dataclass(frozen=True)
class _Inflated(_FirstPaper):
    """A result that goes through the attack factor Λ."""

    leading_constant: float = 1.0
    """The constant C in Λ. The paper gives no value, so 1 is a placeholder."""
    scale_constant: float = 1.0
    """The constant c in Λ. The paper gives no value, so 1 is a placeholder."""
    shattering: float = 1.0
    """β: the class must fat-shatter a point at β times the loss's bound."""

    def conditions(self, run: RunOutline) -> dict[str, Condition]:
        return {**super().conditions(run), "the class fat-shatters a point": "assumed"}

    def arguments(self, quantities: Quantities, run: RunOutline) -> dict[str, Any]:
        """Inputs are covered as the threat says, and features as a Euclidean ball."""
        values, threat = super().arguments(quantities, run), run.setup.threat
        if self.uses_sources and isinstance(threat, Covered):
            sizes = {**_inflated(values), "scale_constant": self.scale_constant}
            scale, dimension = inflation_scale(**sizes), int(values["dimension"])
            own = threat.log_covering_number(dimension, scale)
            ball = log_covering_ball(dimension=dimension, radius=values["radius"], scale=scale)
            if math.isfinite(own) and not math.isclose(own, ball, rel_tol=1e-6):
                values["log_covering"] = own
        return values

    def further_terms(self, arguments: Mapping[str, Any]) -> dict[str, float]:
        values = {**arguments, **_inflated(arguments)}
        if self.smooth:
            values["resolution"] = (24 * values["smoothness"] * values["loss_bound"]) ** -0.5
        prefix, terms = "" if "samples" in arguments else "source_", {}
        for term in ("inflated_size", "attack_factor"):
            formula = FORMULAS[f"mtrl_{term}"]
            value = formula(**{key: values[key] for key in formula.parameters if key in values})
            terms[prefix + term.replace("inflated", "log_inflated")] = float(value)
        return terms


def _inflated(values: Mapping[str, Any]) -> dict[str, float]:
    """The sample that is inflated at the inputs: for an excess risk, the sources'."""
    if "samples" in values:
        return {key: values[key] for key in ("samples", "lipschitz", "loss_bound")}
    outputs = values["head_lipschitz"] * values["representation_lipschitz"]
    return {
        "samples": values["source_samples"] * values["source_tasks"],
        "lipschitz": values.get("loss_lipschitz", 1.0) * outputs,
        "loss_bound": values["loss_bound"],
    }


@dataclass(frozen=True)
class Theorem1(_ExcessRisk):
    """Excess robust risk under a Lipschitz loss, from the robust losses' complexities."""

    formula = "mtrl_theorem_1"
    inputs: ClassVar = {
        **_SIZES,
        "source_complexity": "source/class_complexity",
        "target_complexity": "target/class_complexity",
        "loss_bound": "both/loss_bound",
    }


@dataclass(frozen=True)
class Theorem2(_Inflated, _ExcessRisk):
    """Excess robust risk under a Lipschitz loss, from the clean losses' complexities."""

    formula = "mtrl_theorem_2"
    inputs: ClassVar = {
        **_SIZES,
        **_CLASSES,
        "source_loss_complexity": "source/loss_complexity",
        "target_loss_complexity": "target/loss_complexity",
        "loss_lipschitz": "both/loss_lipschitz",
    }


@dataclass(frozen=True)
class Theorem3(_Inflated):
    """The complexity of the sources' robust losses: at most 2 Λ times that of the clean ones."""

    formula = "mtrl_theorem_3"
    inputs: ClassVar = {
        **_THREAT,
        "samples": "source/all_rows",
        "loss_complexity": "source/loss_complexity",
        "lipschitz": "source/input_lipschitz",
        "loss_bound": "source/loss_bound",
    }
    measured = "source/measured_complexity"
    ceiling = (0.5, "source/loss_bound")


@dataclass(frozen=True)
class Theorem4(_ExcessRisk):
    """Excess robust risk under a smooth loss, from fixed points of measured local complexities."""

    chained: bool = False
    """Apply the one-stage bound twice, in place of the printed constants."""

    formula = "mtrl_theorem_4"
    smooth = True
    inputs: ClassVar = {
        **_SIZES,
        **_RISKS,
        "source_slope": "source/slope",
        "target_slope": "target/slope",
        "loss_bound": "both/loss_bound",
    }


@dataclass(frozen=True)
class Theorem5(_Inflated, _ExcessRisk):
    """Excess robust risk under a smooth loss, from the clean predictors' complexities."""

    chained: bool = False
    """Apply the one-stage bound twice, in place of the printed constants."""

    formula = "mtrl_theorem_5"
    smooth = True
    inputs: ClassVar = {
        **_SIZES,
        **_CLASSES,
        **_RISKS,
        "source_predictor_complexity": "source/predictor_complexity",
        "target_predictor_complexity": "target/predictor_complexity",
        "smoothness": "both/loss_smoothness",
    }


def _local(side: str) -> dict[str, str]:
    names = ("predictor_complexity", "risk_level", "loss_bound")
    return {**{name: f"{side}/{name}" for name in names}, "smoothness": f"{side}/loss_smoothness"}


@dataclass(frozen=True)
class Theorem6(_Inflated):
    """The local complexity of the sources' robust losses, at twice the trained model's risk."""

    formula = "mtrl_theorem_6"
    smooth = True
    inputs: ClassVar = {
        **_THREAT,
        **_local("source"),
        "samples": "source/all_rows",
        "lipschitz": "source/output_lipschitz",
    }
    measured = "source/measured_local_complexity"
    ceiling = (1.0, "source/risk_level")


@dataclass(frozen=True)
class Theorem7(_Inflated):
    """The complexity of the target's robust losses: at most 2 Λ times that of the clean ones."""

    formula = "mtrl_theorem_7"
    uses_sources = False
    inputs: ClassVar = {
        **_FEATURE_THREAT,
        "samples": "train/rows",
        "loss_complexity": "target/loss_complexity",
        "lipschitz": "target/feature_lipschitz",
        "loss_bound": "target/loss_bound",
    }
    measured = "target/measured_complexity"
    ceiling = (0.5, "target/loss_bound")


@dataclass(frozen=True)
class Theorem8(_Inflated):
    """The local complexity of the target's robust losses, at twice the trained model's risk."""

    formula = "mtrl_theorem_8"
    smooth = True
    uses_sources = False
    inputs: ClassVar = {
        **_FEATURE_THREAT,
        **_local("target"),
        "samples": "train/rows",
        "lipschitz": "target/head_norm",
    }
    measured = "target/measured_local_complexity"
    ceiling = (1.0, "target/risk_level")


@dataclass(frozen=True)
class LipschitzRate(_ExcessRisk):
    """The asymptotic rate under a Lipschitz loss. Only its slopes mean anything."""

    formula = "mtrl_lipschitz_rate"
    inputs: ClassVar = {**_SIZES, **_CAPACITIES}


@dataclass(frozen=True)
class SmoothRate(_ExcessRisk):
    """The asymptotic rate under a smooth loss. Only its slopes mean anything."""

    formula = "mtrl_smooth_rate"
    smooth = True
    inputs: ClassVar = {**_SIZES, **_CAPACITIES, **_RISKS}


_THEOREMS = (Theorem1, Theorem2, Theorem3, Theorem4, Theorem5, Theorem6, Theorem7, Theorem8)
BOUNDS = {cls.formula: cls for cls in (*_THEOREMS, LipschitzRate, SmoothRate)}
