"""Every bound by name, as a function of plain numbers. Runs and the calculator both use these."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, SupportsFloat

from robust_transfer.theory import (
    formulas_mtrl,
    holdout,
    linear_complexity,
    mtrl_lipschitz,
    mtrl_smooth,
    new_task,
    pacbayes,
    psat,
    psat_gap,
    rerm,
    rerm_complexity,
    stability,
)
from robust_transfer.theory.conditions import (
    require,
    require_count,
    require_fraction,
    require_probability,
)
from robust_transfer.theory.terms import Terms

Validity = Literal["proved", "unknown_constants", "as_published", "refuted"]
Mode = Literal["high_probability", "expectation"]


@dataclass(frozen=True)
class Formula:
    function: Callable[..., SupportsFloat]
    quantity: str
    """In words, what it bounds."""
    validity: Validity
    mode: Mode = "high_probability"
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """Arguments that belong to this name, and are not the caller's to give."""

    @property
    def parameters(self) -> dict[str, inspect.Parameter]:
        every = inspect.signature(self.function).parameters
        return {name: parameter for name, parameter in every.items() if name not in self.fixed}

    def __call__(self, **arguments: Any) -> SupportsFloat:
        return self.function(**arguments, **self.fixed)


def _holdout_error(*, error: float, samples: float, delta: float) -> float:
    """The bracket's upper end, at delta / 2, from the share of rows that were not certified."""
    require_fraction(error=error)
    require_count(samples=samples)
    require_probability(delta=delta)
    errors: Any = error * samples  # a fraction of a row keeps the bound falling as samples grow
    return holdout.clopper_pearson_upper(errors=errors, rows=int(samples), delta=delta / 2)


def _holdout_loss(*, mean: float, samples: float, clip: float, delta: float, side: str) -> float:
    """One end of the loss bracket, at delta / 2, from the mean clipped loss on held-out rows.

    The upper end takes the certified loss, and the lower end the attacked loss.
    """
    require_probability(delta=delta)
    end = holdout.bounded_mean_upper if side == "upper" else holdout.bounded_mean_lower
    return end(mean=mean, rows=int(samples), loss_bound=clip, delta=delta / 2)


def _on_average_gap(
    *,
    lipschitz: float,
    distance: float,
    squared_distance: float,
    loss_bound: float,
    samples: float,
    delta: float,
    optimization: float = 0.0,
    printed: bool,
) -> Terms:
    """The gap from E||w - w'|| and E||w - w'||^2, for a loss that is Lipschitz in the weights.

    `optimization` bounds the distance from the returned weights to the w that these describe.
    """
    require(optimization >= 0, "optimization >= 0", optimization=optimization)
    gap = (stability.theorem_2_1_gap_printed if printed else stability.on_average_gap)(
        first_moment=lipschitz * distance,
        second_moment=lipschitz**2 * squared_distance,
        loss_bound=loss_bound,
        samples=samples,
        delta=delta,
    )
    return Terms({**gap.parts, "optimization": 2 * lipschitz * optimization})


def _norm_bound(*, empirical_auxiliary_risk: float, regularization: float) -> float:
    """||h|| <= sqrt(Lhat_aux / lam), for any h whose objective is at most that of h = 0."""
    return rerm_complexity.lemma_a3_output_bound(
        empirical_auxiliary_risk=empirical_auxiliary_risk,
        regularization=regularization,
        kernel_bound=1.0,
    )


_EXCESS, _GAP = "excess robust risk", "robust generalisation gap"
_RATE = f"{_EXCESS}, as a rate without constants"
_COMPLEXITY = "robust complexity"
_LOCAL = f"local {_COMPLEXITY}"
_UNKNOWN: Validity = "unknown_constants"
_MEAN: Mode = "expectation"

FORMULAS: dict[str, Formula] = {
    "holdout": Formula(_holdout_error, "robust error", "proved"),
    "holdout_loss": Formula(
        _holdout_loss, "robust clipped loss", "proved", fixed={"side": "upper"}
    ),
    "holdout_loss_lower": Formula(
        _holdout_loss, "lower end of the robust clipped loss", "proved", fixed={"side": "lower"}
    ),
    "new_task": Formula(new_task.error_bound, "robust error on a new task", "proved"),
    "pacbayes": Formula(pacbayes.deterministic_error_bound, "robust error", "proved"),
    "pacbayes_single": Formula(pacbayes.single_draw_error_bound, "robust error", "proved"),
    "pacbayes_gibbs": Formula(pacbayes.gibbs_risk_bound, "posterior's robust risk", "proved"),
    "margin": Formula(linear_complexity.margin_bound, "robust error", "proved"),
    "linear_complexity": Formula(
        linear_complexity.robust_linear_complexity,
        "robust margin complexity",
        "proved",
        _MEAN,
    ),
    "mtrl_theorem_1": Formula(mtrl_lipschitz.theorem_1_excess_risk, _EXCESS, "proved"),
    "mtrl_theorem_2": Formula(formulas_mtrl.theorem_2, _EXCESS, _UNKNOWN),
    "mtrl_theorem_3": Formula(
        formulas_mtrl.robust_complexity, f"source {_COMPLEXITY}", _UNKNOWN, _MEAN
    ),
    "mtrl_theorem_4": Formula(mtrl_smooth.theorem_4_excess_risk, _EXCESS, "as_published"),
    "mtrl_theorem_5": Formula(formulas_mtrl.theorem_5, _EXCESS, _UNKNOWN),
    "mtrl_theorem_6": Formula(formulas_mtrl.local_complexity, f"source {_LOCAL}", _UNKNOWN, _MEAN),
    "mtrl_theorem_7": Formula(
        formulas_mtrl.robust_complexity, f"target {_COMPLEXITY}", _UNKNOWN, _MEAN
    ),
    "mtrl_theorem_8": Formula(formulas_mtrl.local_complexity, f"target {_LOCAL}", _UNKNOWN, _MEAN),
    "mtrl_lipschitz_rate": Formula(
        formulas_mtrl.rate, _RATE, _UNKNOWN, fixed={"source_risk": None, "target_risk": None}
    ),
    "mtrl_smooth_rate": Formula(formulas_mtrl.rate, _RATE, _UNKNOWN),
    "mtrl_attack_factor": Formula(formulas_mtrl.attack_factor, "attack factor", _UNKNOWN),
    "mtrl_inflated_size": Formula(
        formulas_mtrl.inflated_size, "log size of the inflated sample", _UNKNOWN
    ),
    "htl_theorem_2_1": Formula(_on_average_gap, _GAP, "refuted", fixed={"printed": True}),
    "htl_theorem_3_1": Formula(rerm.theorem_3_1_gap, f"absolute {_GAP}", "as_published"),
    "htl_theorem_3_2": Formula(rerm.theorem_3_2_excess_risk, _EXCESS, "as_published"),
    "htl_theorem_3_2_printed": Formula(
        rerm.theorem_3_2_excess_risk_printed, _EXCESS, "as_published"
    ),
    "htl_lambda_star": Formula(rerm.theorem_3_2_regularization, "lam*", "as_published"),
    "htl_theorem_a1": Formula(rerm_complexity.theorem_a1_gap, _GAP, "proved"),
    "htl_lemma_a3": Formula(_norm_bound, "norm of the hypothesis", "proved"),
    "htl_theorem_a5": Formula(rerm_complexity.theorem_a5_complexity, _COMPLEXITY, "refuted", _MEAN),
    "htl_theorem_a6": Formula(
        rerm_complexity.theorem_a6_complexity, _COMPLEXITY, "as_published", _MEAN
    ),
    "htl_theorem_a7": Formula(rerm.theorem_a7_gap, _GAP, "as_published"),
    "htl_lemma_b4": Formula(psat.lemma_b4_gradient_norm, "robust gradient norm", "proved", _MEAN),
    "htl_lemma_4_1": Formula(psat.lemma_4_1_distance, "parameter distance", "proved", _MEAN),
    "htl_lemma_4_1_squared": Formula(
        psat.lemma_4_1_squared_distance_printed, "squared parameter distance", "refuted", _MEAN
    ),
    "htl_theorem_4_2": Formula(psat_gap.theorem_4_2_gap_printed, _GAP, "refuted"),
    "htl_theorem_4_3": Formula(psat_gap.theorem_4_3_expected_gap, _GAP, "as_published", _MEAN),
    "average_stability": Formula(_on_average_gap, _GAP, "proved", fixed={"printed": False}),
    "rerm_stability": Formula(stability.convex_rerm_gap, _GAP, "proved"),
    "psat_stability": Formula(stability.psat_expected_gap, _GAP, "proved", _MEAN),
}

SIZES = ("samples", "source_samples", "target_samples")
_POWERS = {"complexity": -0.5, "slope": -0.5, "distance": -1.0, "squared_distance": -2.0}


def resized(arguments: Mapping[str, Any], sizes: Mapping[str, float]) -> dict[str, Any]:
    """The arguments at other sample sizes, with those that depend on a size moved along with it.

    A complexity or a slope falls as ``1 / sqrt(n)`` and a stability distance as ``1 / n``, from the
    size among the arguments, or else from ``n = 1``. Steps keep their ratio to the samples.

    >>> resized({"complexity": 0.2, "samples": 100}, {"samples": 400})
    {'complexity': 0.1, 'samples': 400}
    """
    moved = {**arguments, **sizes}
    for size, samples in sizes.items():
        prefix, growth = size.removesuffix("samples"), samples / arguments.get(size, 1)
        for name, value in arguments.items():
            ending = name.rpartition("_")[2]
            if name.startswith(prefix) and ending in ("complexity", "slope"):
                moved[name] = value * math.pow(growth, _POWERS[ending])
            elif name in _POWERS and "squared_distance" in arguments:
                moved[name] = value * math.pow(growth, _POWERS[name])
        if size == "samples" and "steps" in arguments and size in arguments:
            moved["steps"] = max(1.0, samples * (arguments["steps"] / arguments[size]))
    return moved
