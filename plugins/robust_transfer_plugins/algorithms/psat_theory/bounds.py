"""The bounds on PSAT: sections 4 and B of Adversarially Robust Hypothesis Transfer Learning."""

from dataclasses import dataclass
from typing import Any, ClassVar

from robust_transfer.contracts import Condition, RunOutline
from robust_transfer.theory.formulas import Validity
from robust_transfer.theory.psat import require_step_constant
from robust_transfer_plugins.algorithms.arerm_theory.bounds import OnHypothesis, class_is_fixed
from robust_transfer_plugins.bounds.theorem import Quantities, checked, loss_family

_ATTACK = {
    "smoothness": "psat/smoothness",
    "input_smoothness": "psat/input_smoothness",
    "radius": "threat/radius",
}
_RUN = {
    **_ATTACK,
    "initial_objective": "auxiliary/risk",
    "gradient_variance": "psat/gradient_variance",
    "steps": "psat/steps",
}
_PENALTY = {"regularization": "psat/lam", "samples": "train/rows"}
_LIPSCHITZ = {"lipschitz": "psat/lipschitz"}


@dataclass(frozen=True)
class _OnPSAT(OnHypothesis):
    tolerated: ClassVar[tuple[str, ...]] = ()
    """The departures from the paper's algorithm that the result survives."""

    ceiling: ClassVar[tuple[float, str] | None] = (1.0, "psat/loss_bound")
    example_config: ClassVar = {
        "algorithm": {"name": "psat", "lam": 10},
        "representation": "identity",
    }

    def setting(self, run: RunOutline) -> dict[str, Condition]:
        smooth = loss_family(run).smoothness is not None
        return {**super().setting(run), "a smooth loss": checked(smooth)}

    def conditions(self, run: RunOutline) -> dict[str, Condition]:
        departures = [
            name for name in run.facts.get("departures", ()) if name not in self.tolerated
        ]
        fixed = run.facts.get("step_constant_chosen_by") == "fixed"
        return {
            **super().conditions(run),
            **class_is_fixed(run),
            f"the paper's {' and '.join(departures) or 'algorithm'}": checked(not departures),
            "a step constant that other rows would give too": "met" if fixed else "assumed",
        }


@dataclass(frozen=True)
class _Section4(_OnPSAT):
    @property
    def needs(self) -> tuple[str, ...]:
        return (*super().needs, "psat/step_constant")

    def conditions(self, run: RunOutline) -> dict[str, Condition]:
        return {**super().conditions(run), "the attack finds the worst case": "assumed"}

    def validity(self, run: RunOutline) -> Validity:
        """The proofs draw each row afresh, although the algorithm makes one shuffled pass."""
        own = super().validity(run)
        return "as_published" if own == "proved" and not run.facts.get("with_replacement") else own

    def arguments(self, quantities: Quantities, run: RunOutline) -> dict[str, Any]:
        require_step_constant(
            step_constant=quantities["psat/step_constant"].value,
            smoothness=quantities["psat/smoothness"].value,
        )
        return super().arguments(quantities, run)


@dataclass(frozen=True)
class LemmaB4(_Section4):
    """The expected norm of one row's robust gradient."""

    formula = "htl_lemma_b4"
    inputs: ClassVar = _RUN
    measured = "psat/gradient_norm"
    ceiling = (1.0, "psat/lipschitz")


@dataclass(frozen=True)
class Lemma41(_Section4):
    """The expected distance between the weights from two samples that differ in one row."""

    formula = "htl_lemma_4_1"
    inputs: ClassVar = {**_RUN, **_PENALTY}
    measured = "stability/distance"
    ceiling = (2.0, "psat/radius")


@dataclass(frozen=True)
class Lemma41Squared(_Section4):
    """That distance's second moment, as printed. It has a counterexample."""

    formula = "htl_lemma_4_1_squared"
    inputs: ClassVar = {**_RUN, **_PENALTY}
    measured = "stability/squared_distance"
    ceiling = (4.0, "psat/squared_radius")


@dataclass(frozen=True)
class Theorem42(_Section4):
    """The robust generalisation gap under a strong penalty, as printed. It has a counterexample."""

    formula = "htl_theorem_4_2"
    inputs: ClassVar = {**_RUN, **_PENALTY, **_LIPSCHITZ, "loss_bound": "psat/loss_bound"}


@dataclass(frozen=True)
class Theorem43(_Section4):
    """The expected robust generalisation gap under a weak penalty, as published."""

    printed: bool = False
    """Take the proof's last line, in place of the one before it."""

    formula = "htl_theorem_4_3"
    example_config: ClassVar = {"algorithm": "psat", "representation": "identity"}
    inputs: ClassVar = {**_RUN, **_PENALTY, **_LIPSCHITZ, "empirical_risk": "train/attacked_loss"}


@dataclass(frozen=True)
class PSATStability(_OnPSAT):
    """The expected robust generalisation gap, for any schedule: the valid form of Theorem 4.2."""

    formula = "psat_stability"
    tolerated = ("epochs", "schedule")
    inputs: ClassVar = {**_ATTACK, **_PENALTY, **_LIPSCHITZ}


_ALL = (LemmaB4, Lemma41, Lemma41Squared, Theorem42, Theorem43, PSATStability)
BOUNDS = {cls.formula: cls for cls in _ALL}
