"""The bounds on A-RERM: sections 3 and A of Adversarially Robust Hypothesis Transfer Learning."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from robust_transfer.contracts import Condition, InBall, RunOutline
from robust_transfer.contracts.threat import has_domain
from robust_transfer.solvers.declarations import confirmed_convexity
from robust_transfer.theory.formulas import FORMULAS
from robust_transfer_plugins.bounds.theorem import FROZEN, Theorem, checked, from_host, loss_family

MINIMISER = "h minimises the robust loss plus the penalty"
_LINEAR = ("linear", "kernel")
_COMMON = {
    "auxiliary_risk": "auxiliary/risk",
    "mixing_penalty": "auxiliary/mixing_penalty",
    "auxiliary_bound": "auxiliary/largest",
    "smoothness": "hypothesis/loss_smoothness",
    "kernel_bound": "hypothesis/kernel_bound",
    "samples": "train/rows",
}
_LAM = {"regularization": "hypothesis/lam"}
_RANGE = {"loss_bound": "hypothesis/loss_bound"}
_TAU = {"hypothesis_penalty": "hypothesis/comparator_penalty"}
_TWO_LAYERS = {
    "algorithm": {"name": "arerm", "hypothesis": "two_layer", "width": 4},
    "representation": "identity",
}
_INPUT_NORM = {"kernel_bound": "hypothesis/feature_norm"}


def class_is_fixed(run: RunOutline, allowed: tuple[str, ...] = ()) -> dict[str, Condition]:
    """Everything but h must be settled before the rows are seen."""
    fitted = [part for part in run.facts.get("class_depends_on_rows", ()) if part not in allowed]
    # The host cannot see that random features owe nothing to the rows. It confirms any others.
    random = run.facts.get("kernel", {}).get("approximation") == "random"
    features: Condition = "met" if random or run.checks.get(FROZEN) == "met" else "assumed"
    return {
        **from_host(run, "no training row among the auxiliary models' sources"),
        **from_host(run, "a threat fixed in advance"),
        "beta fixed in advance": _fixed(run, "beta"),
        f"{' and '.join(fitted) or 'features'} fixed in advance": (
            "violated" if fitted else features
        ),
        "a penalised bias": checked(not run.setup.head.free_bias),
    }


def lam_is_fixed(run: RunOutline) -> dict[str, Condition]:
    return {"lam fixed in advance": _fixed(run, "lam")}


def _fixed(run: RunOutline, setting: str) -> Condition:
    how = run.facts.get(f"{setting}_chosen_by")
    return "assumed" if how is None else checked(how == "fixed")


@dataclass(frozen=True)
class OnHypothesis(Theorem):
    hypotheses: ClassVar[tuple[str, ...]] = _LINEAR

    measured = "target/gap"
    ceiling: ClassVar[tuple[float, str] | None] = (1.0, "hypothesis/loss_bound")

    def applies(self, run: RunOutline) -> bool:
        return "violated" not in self.setting(run).values()

    def setting(self, run: RunOutline) -> dict[str, Condition]:
        """The algorithm, model and loss that the result is about."""
        fits = run.facts.get("hypothesis", self.hypotheses[0]) in self.hypotheses
        return {
            "one real output": checked(run.kind != "multiclass"),
            "an algorithm that claims this result": checked(self.formula in run.claims),
            f"a {' or '.join(self.hypotheses)} hypothesis": checked(fits),
        }

    def conditions(self, run: RunOutline) -> dict[str, Condition]:
        return {**super().conditions(run), **self.setting(run)}


@dataclass(frozen=True)
class _Section3(OnHypothesis):
    def setting(self, run: RunOutline) -> dict[str, Condition]:
        loss = loss_family(run)
        family = run.kind == "binary" and loss.decreasing and loss.smoothness is not None
        return {**super().setting(run), "a smooth, decreasing loss of the margin": checked(family)}

    def conditions(self, run: RunOutline) -> dict[str, Condition]:
        lam = lam_is_fixed(run)
        if run.facts.get("lam_chosen_by") == "theorem":
            lam = {"the estimated lam* is the population's": "assumed"}
        return {
            **super().conditions(run),
            # The centres only approximate the minimiser over the kernel's fixed space.
            **class_is_fixed(run, allowed=("centres",)),
            **from_host(run, MINIMISER),
            **lam,
            "the penalty ‖h‖²": checked(confirmed_convexity(run.setup.regularizer) == 2),
        }


@dataclass(frozen=True)
class Theorem31(_Section3):
    """The absolute robust generalisation gap of a linear or kernel hypothesis, as published."""

    formula = "htl_theorem_3_1"
    measured = "target/absolute_gap"
    inputs: ClassVar = {**_COMMON, **_LAM, **_RANGE}


@dataclass(frozen=True)
class Theorem32(_Section3):
    """Excess robust risk over the h with ‖h‖² ≤ τ, at the run's lam and with constants kept."""

    formula = "htl_theorem_3_2"
    inputs: ClassVar = {**_COMMON, **_LAM, **_RANGE, **_TAU}
    measured = "hypothesis/excess_risk"

    def further_terms(self, arguments: Mapping[str, Any]) -> dict[str, float]:
        formula = FORMULAS["htl_lambda_star"]
        own = {key: value for key, value in arguments.items() if key in formula.parameters}
        return {"lambda_star": float(formula(**own))}


@dataclass(frozen=True)
class Theorem32Printed(_Section3):
    """Excess robust risk at λ*, by the last line of the proof, which is meant up to constants."""

    formula = "htl_theorem_3_2_printed"
    inputs: ClassVar = {**_COMMON, **_RANGE, **_TAU}
    measured = "hypothesis/excess_risk"

    example_config: ClassVar = {
        "algorithm": {"name": "arerm", "lam": "theorem"},
        "representation": "identity",
        "head": {"norm_limit": 1},
    }

    def setting(self, run: RunOutline) -> dict[str, Condition]:
        at_star = run.facts.get("lam_chosen_by") == "theorem"
        return {**super().setting(run), "algorithm.lam=theorem": checked(at_star)}


@dataclass(frozen=True)
class TheoremA5(_Section3):
    """The complexity of a kernel class's robust losses, as printed. It has counterexamples."""

    formula = "htl_theorem_a5"
    inputs: ClassVar = {**_COMMON, **_LAM}
    measured = "hypothesis/robust_complexity"
    ceiling = (0.5, "hypothesis/loss_bound")


@dataclass(frozen=True)
class TheoremA6(_Section3):
    """The complexity of a two-layer network's robust losses, as published."""

    formula = "htl_theorem_a6"
    hypotheses = ("two_layer",)
    example_config = _TWO_LAYERS
    inputs: ClassVar = {**_COMMON, **_LAM, **_INPUT_NORM}
    measured = "hypothesis/robust_complexity"
    ceiling = (0.5, "hypothesis/loss_bound")


@dataclass(frozen=True)
class TheoremA7(_Section3):
    """The robust generalisation gap of a two-layer network, as published."""

    formula = "htl_theorem_a7"
    hypotheses = ("two_layer",)
    example_config = _TWO_LAYERS
    inputs: ClassVar = {**_COMMON, **_LAM, **_RANGE, **_INPUT_NORM}


@dataclass(frozen=True)
class TheoremA1(OnHypothesis):
    """The robust generalisation gap of every h in a ball that is fixed in advance."""

    formula = "htl_theorem_a1"
    inputs: ClassVar = {
        **_RANGE,
        "complexity": "hypothesis/class_complexity",
        "risk_level": "hypothesis/loss_bound",
        "samples": "train/rows",
    }

    def conditions(self, run: RunOutline) -> dict[str, Condition]:
        lam = lam_is_fixed(run) if run.setup.head.norm_limit is None else {}
        return {**super().conditions(run), **class_is_fixed(run), **lam}


@dataclass(frozen=True)
class LemmaA3(OnHypothesis):
    """The norm of h. It is a fact about this sample, so it needs no independent rows."""

    formula = "htl_lemma_a3"
    hypotheses = (*_LINEAR, "two_layer")
    inputs: ClassVar = {**_LAM, "empirical_auxiliary_risk": "hypothesis/objective_at_zero"}
    measured = "hypothesis/norm"
    ceiling = None

    def conditions(self, run: RunOutline) -> dict[str, Condition]:
        solved = run.facts.get("suboptimality") is not None
        return {
            **self.setting(run),
            "a penalised bias": checked(not run.setup.head.free_bias),
            "an objective no worse than at h = 0": "met" if solved else "assumed",
        }


@dataclass(frozen=True)
class LinearComplexity(OnHypothesis):
    """The complexity of robust linear margins, beside its exact value."""

    formula = "linear_complexity"
    hypotheses = ("linear",)
    inputs: ClassVar = {
        **{key: f"linear/{key}" for key in ("weight_radius", "input_rms_norm", "radius", "order")},
        "samples": "linear/rows",
        "dimension": "input/dimension",
    }
    measured = "linear/robust_complexity"
    ceiling = None

    def applies(self, run: RunOutline) -> bool:
        threat = run.setup.threat
        whole = isinstance(threat, InBall) and not has_domain(threat)
        return super().applies(run) and run.kind == "binary" and whole

    def conditions(self, run: RunOutline) -> dict[str, Condition]:
        return {"two classes": checked(run.kind == "binary")}


_ALL = (
    *(Theorem31, Theorem32, Theorem32Printed, TheoremA1, LemmaA3),
    *(TheoremA5, TheoremA6, TheoremA7, LinearComplexity),
)
BOUNDS = {cls.formula: cls for cls in _ALL}
