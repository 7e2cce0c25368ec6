"""From stability to a generalisation gap: Theorem 2.1 as printed, and the bounds that do hold."""

from dataclasses import dataclass
from typing import ClassVar

from robust_transfer.contracts import BoundValue, Condition, RunOutline
from robust_transfer.solvers.declarations import confirmed_convexity
from robust_transfer_plugins.algorithms.arerm_theory.bounds import (
    MINIMISER,
    OnHypothesis,
    class_is_fixed,
    lam_is_fixed,
)
from robust_transfer_plugins.bounds.theorem import Quantities, checked, from_host, loss_family

_CONSTANTS = {
    "lipschitz": "hypothesis/weight_lipschitz",
    "loss_bound": "hypothesis/loss_bound",
    "samples": "train/rows",
}


def _is_psat(run: RunOutline) -> bool:
    """Whether the algorithm claims to be as stable as proximal stochastic steps are."""
    return "psat_stability" in run.claims


@dataclass(frozen=True)
class _Convex(OnHypothesis):
    def setting(self, run: RunOutline) -> dict[str, Condition]:
        return {**super().setting(run), "a convex loss": checked(loss_family(run).convex)}

    def conditions(self, run: RunOutline) -> dict[str, Condition]:
        return {
            **super().conditions(run),
            **class_is_fixed(run),
            **lam_is_fixed(run),
            **from_host(run, MINIMISER),
            "a strongly convex penalty": checked(confirmed_convexity(run.setup.regularizer)),
            "training has ended": checked(not run.facts.get("unfinished")),
        }


@dataclass(frozen=True)
class RERMStability(_Convex):
    """The robust generalisation gap of convex A-RERM: the valid form of Theorem 3.1."""

    formula = "rerm_stability"
    inputs: ClassVar = {
        **_CONSTANTS,
        "regularization": "hypothesis/lam",
        "suboptimality": "hypothesis/suboptimality",
    }


@dataclass(frozen=True)
class AverageStability(_Convex):
    """The gap from on-average stability: the valid form of Theorem 2.1.

    Convex A-RERM's stability is known in advance. PSAT's is measured, which guarantees nothing.
    """

    formula = "average_stability"
    inputs: ClassVar = {
        **_CONSTANTS,
        "distance": "stability/convex_distance",
        "squared_distance": "stability/convex_squared_distance",
        "optimization": "stability/optimization",
    }

    @property
    def needs(self) -> tuple[str, ...]:
        return (*super().needs, *self._of_psat().needs)

    @property
    def measures(self) -> tuple[str, ...]:
        return (*super().measures, *self._of_psat().measures)

    def applies(self, run: RunOutline) -> bool:
        if _is_psat(run):
            return run.stability_refits > 0 and self._of_psat().applies(run)
        return super().applies(run)

    def evaluate(self, quantities: Quantities, run: RunOutline) -> BoundValue:
        if _is_psat(run):
            return self._of_psat().evaluate(quantities, run)
        return super().evaluate(quantities, run)

    def _of_psat(self) -> OnHypothesis:
        return _Measured() if self.formula == _Measured.formula else _MeasuredPrinted()


@dataclass(frozen=True)
class Theorem21(AverageStability):
    """The gap from on-average stability, as quoted from Kuzborskij. It has a counterexample."""

    formula = "htl_theorem_2_1"


@dataclass(frozen=True)
class _Measured(OnHypothesis):
    formula = "average_stability"
    inputs: ClassVar = {
        "distance": "stability/distance",
        "squared_distance": "stability/squared_distance",
        "lipschitz": "psat/lipschitz",
        "loss_bound": "psat/loss_bound",
        "samples": "train/rows",
    }
    ceiling = (1.0, "psat/loss_bound")

    def conditions(self, run: RunOutline) -> dict[str, Condition]:
        return {**super().conditions(run), **class_is_fixed(run)}


@dataclass(frozen=True)
class _MeasuredPrinted(_Measured):
    formula = "htl_theorem_2_1"


BOUNDS = {cls.formula: cls for cls in (RERMStability, AverageStability, Theorem21)}
