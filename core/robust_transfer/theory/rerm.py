"""The main results on A-RERM: HTL Theorems 3.1, 3.2 and A.7. Symbols are as in `rerm_complexity`.

No counterexample to them is known. But they rest on Theorem A.5, which has some, or on its proof,
so they are evaluated as published. `stability.convex_rerm_gap` is the guarantee for this algorithm.

Theorem 3.2 compares with the best h that has ``||h||^2 <= tau`` (`hypothesis_penalty`), using::

    J = (kappa + sigma C) H sqrt(kappa)        Z = J sqrt(La / n) (sqrt(La) + sqrt(rho))
"""

import math

from robust_transfer.theory.conditions import (
    log_confidence,
    require_count,
    require_non_negative,
    require_positive,
    require_probability,
)
from robust_transfer.theory.rerm_complexity import (
    theorem_a1_gap,
    theorem_a5_complexity,
    theorem_a6_complexity,
)
from robust_transfer.theory.terms import Terms


def theorem_3_1_gap(
    *,
    auxiliary_risk: float,
    regularization: float,
    mixing_penalty: float,
    smoothness: float,
    kernel_bound: float,
    auxiliary_bound: float,
    loss_bound: float,
    samples: float,
    delta: float,
    strong_convexity: float = 2.0,
) -> Terms:
    """Evaluate the absolute robust generalisation gap of a kernel model (Theorem 3.1).

    Theorem A.1 with R from Theorem A.5 and ``r = La``: the proof's form, with its constants. The
    statement is two-sided, and these are the constants of the side that the proof shows.
    """
    complexity = theorem_a5_complexity(
        auxiliary_risk=auxiliary_risk,
        regularization=regularization,
        mixing_penalty=mixing_penalty,
        smoothness=smoothness,
        kernel_bound=kernel_bound,
        auxiliary_bound=auxiliary_bound,
        samples=samples,
        strong_convexity=strong_convexity,
    )
    return theorem_a1_gap(
        complexity=complexity,
        risk_level=auxiliary_risk,
        loss_bound=loss_bound,
        samples=samples,
        delta=delta,
    )


def theorem_a7_gap(
    *,
    auxiliary_risk: float,
    regularization: float,
    mixing_penalty: float,
    smoothness: float,
    kernel_bound: float,
    auxiliary_bound: float,
    loss_bound: float,
    samples: float,
    delta: float,
    strong_convexity: float = 2.0,
) -> Terms:
    """Evaluate the robust generalisation gap of a two-layer ReLU network (Theorem A.7).

    Theorem A.1 with R from Theorem A.6 and ``r = La``: the proof's form, with its constants.
    """
    complexity = theorem_a6_complexity(
        auxiliary_risk=auxiliary_risk,
        regularization=regularization,
        mixing_penalty=mixing_penalty,
        smoothness=smoothness,
        kernel_bound=kernel_bound,
        auxiliary_bound=auxiliary_bound,
        samples=samples,
        strong_convexity=strong_convexity,
    )
    return theorem_a1_gap(
        complexity=complexity,
        risk_level=auxiliary_risk,
        loss_bound=loss_bound,
        samples=samples,
        delta=delta,
    )


def theorem_3_2_regularization(
    *,
    auxiliary_risk: float,
    hypothesis_penalty: float,
    mixing_penalty: float,
    smoothness: float,
    kernel_bound: float,
    auxiliary_bound: float,
    loss_bound: float,
    samples: float,
    delta: float,
    strong_convexity: float = 2.0,
) -> float:
    """Return the proof's choice ``lam* = sqrt((Z + sqrt(Z M l / n)) / tau)`` (Theorem 3.2).

    The theorem gives lam only up to constants, so this need not minimise
    `theorem_3_2_excess_risk`. It is 0 when ``La = 0``.
    """
    require_non_negative(auxiliary_risk=auxiliary_risk, mixing_penalty=mixing_penalty)
    require_positive(hypothesis_penalty=hypothesis_penalty)
    j = _class_scale(smoothness, kernel_bound, auxiliary_bound, strong_convexity)
    noise = _noise(loss_bound, samples, delta)
    size = math.sqrt(auxiliary_risk) + math.sqrt(mixing_penalty)
    z = j * math.sqrt(auxiliary_risk / samples) * size
    return math.sqrt((z + math.sqrt(z * noise)) / hypothesis_penalty)


def theorem_3_2_excess_risk_printed(
    *,
    auxiliary_risk: float,
    hypothesis_penalty: float,
    mixing_penalty: float,
    smoothness: float,
    kernel_bound: float,
    auxiliary_bound: float,
    loss_bound: float,
    samples: float,
    delta: float,
    strong_convexity: float = 2.0,
) -> Terms:
    """Evaluate the excess robust risk at lam*, by the last line of Theorem 3.2's proof.

    ::

        (La^(1/2) + (La rho)^(1/4)) sqrt(tau J) / n^(1/4)
        + (La^(1/4) + (La rho)^(1/8)) (M l J tau^2)^(1/4) / n^(3/8)
        + 3 sqrt(La M l / n) + 2 M l / n

    The theorem is stated up to constants, and this line drops some. So it can fall below what
    `theorem_3_2_excess_risk` gives at any lam.
    """
    require_non_negative(auxiliary_risk=auxiliary_risk, mixing_penalty=mixing_penalty)
    require_positive(hypothesis_penalty=hypothesis_penalty)
    j = _class_scale(smoothness, kernel_bound, auxiliary_bound, strong_convexity)
    noise = _noise(loss_bound, samples, delta)
    root = math.sqrt(auxiliary_risk)
    mixed = math.pow(auxiliary_risk * mixing_penalty, 1 / 4)
    per_sample = j / math.sqrt(samples)
    cross = math.sqrt(hypothesis_penalty) * math.pow(noise * per_sample, 1 / 4)
    return Terms(
        {
            "complexity": (root + mixed) * math.sqrt(hypothesis_penalty * per_sample),
            "cross": (math.sqrt(root) + math.sqrt(mixed)) * cross,
            "deviation": 3 * math.sqrt(auxiliary_risk * noise),
            "confidence": 2 * noise,
        }
    )


def theorem_3_2_excess_risk(
    *,
    auxiliary_risk: float,
    regularization: float,
    hypothesis_penalty: float,
    mixing_penalty: float,
    smoothness: float,
    kernel_bound: float,
    auxiliary_bound: float,
    loss_bound: float,
    samples: float,
    delta: float,
    strong_convexity: float = 2.0,
) -> Terms:
    """Evaluate the excess robust risk at any lam, by Theorem 3.2's argument with constants kept.

    ``lam tau + (Theorem 3.1 at delta / 2) + 2 sqrt(La M l2 / n) + 2 M l2 / (3 n)``, with
    ``l2 = log(2 / delta)``. The last two terms are Bernstein's inequality for the comparator.
    """
    require_positive(hypothesis_penalty=hypothesis_penalty)
    require_probability(delta=delta)
    gap = theorem_3_1_gap(
        auxiliary_risk=auxiliary_risk,
        regularization=regularization,
        mixing_penalty=mixing_penalty,
        smoothness=smoothness,
        kernel_bound=kernel_bound,
        auxiliary_bound=auxiliary_bound,
        loss_bound=loss_bound,
        samples=samples,
        delta=delta / 2,
        strong_convexity=strong_convexity,
    )
    noise = _noise(loss_bound, samples, delta / 2)
    return Terms(
        {
            "regularization": regularization * hypothesis_penalty,
            **gap.parts,
            "comparator": 2 * math.sqrt(auxiliary_risk * noise) + 2 * noise / 3,
        }
    )


def _class_scale(
    smoothness: float, kernel_bound: float, auxiliary_bound: float, strong_convexity: float
) -> float:
    """Return J."""
    require_non_negative(
        smoothness=smoothness, kernel_bound=kernel_bound, auxiliary_bound=auxiliary_bound
    )
    require_positive(strong_convexity=strong_convexity)
    outputs = kernel_bound + strong_convexity * auxiliary_bound
    return outputs * smoothness * math.sqrt(kernel_bound)


def _noise(loss_bound: float, samples: float, delta: float) -> float:
    """Return ``M l / n``."""
    require_positive(loss_bound=loss_bound)
    require_count(samples=samples)
    return loss_bound * log_confidence(delta) / samples
