"""PSAT's robust generalisation gap: HTL Theorems 4.2 and 4.3. Symbols are as in `psat`.

`stability.psat_expected_gap` needs less of the schedule than either.
"""

import math

from robust_transfer.theory.conditions import (
    log_confidence,
    require,
    require_count,
    require_non_negative,
    require_positive,
)
from robust_transfer.theory.psat import (
    gradient_scale,
    lemma_4_1_distance,
    log_steps,
    second_moment_scale,
)
from robust_transfer.theory.terms import Terms


def theorem_4_2_gap_printed(
    *,
    initial_objective: float,
    gradient_variance: float,
    smoothness: float,
    input_smoothness: float,
    radius: float,
    steps: float,
    regularization: float,
    samples: float,
    lipschitz: float,
    loss_bound: float,
    delta: float,
) -> Terms:
    """Evaluate Theorem 4.2, for strong regularisation (``lam > 2 H + 1``). Not a valid bound.

    With ``l = log(1 / delta)``, M = `loss_bound` and V the `psat.second_moment_scale`::

        L (1 + lam) (4 a + 2 Q / n) / (lam - H)
        + 8 L (1 + lam) sqrt(2 (H Phi0 + (4 nu2 + a^2) lT) l / (n V))
        + L (1 + lam) (H + 2) sqrt(32 a^2 l / V) + 1.5 M l / n

    It is built on Theorem 2.1. Counterexample: where ``a = 0`` it falls faster than the true gap's
    ``1 / sqrt(n)``. Otherwise it has a floor that no sample size removes, as the authors state.
    """
    require_non_negative(lipschitz=lipschitz)
    require_positive(loss_bound=loss_bound)
    v = second_moment_scale(
        smoothness=smoothness, regularization=regularization, steps=steps, samples=samples
    )
    distance = lemma_4_1_distance(
        initial_objective=initial_objective,
        gradient_variance=gradient_variance,
        smoothness=smoothness,
        input_smoothness=input_smoothness,
        radius=radius,
        steps=steps,
        regularization=regularization,
        samples=samples,
    )
    confidence = log_confidence(delta)
    a = input_smoothness * radius
    gain = lipschitz * (1 + regularization) * math.sqrt(confidence / v)
    drift = (4 * gradient_variance + a * a) * log_steps(steps=steps)
    energy = smoothness * initial_objective + drift
    return Terms(
        {
            "attack": lipschitz * distance.parts["attack"],
            "sampling": lipschitz * distance.parts["sampling"],
            "sampling_deviation": gain * 8 * math.sqrt(2 * energy / samples),
            "attack_deviation": gain * (smoothness + 2) * math.sqrt(32) * a,
            "confidence": 1.5 * loss_bound * confidence / samples,
        }
    )


def theorem_4_3_expected_gap(
    *,
    initial_objective: float,
    gradient_variance: float,
    smoothness: float,
    input_smoothness: float,
    radius: float,
    steps: float,
    regularization: float,
    samples: float,
    lipschitz: float,
    empirical_risk: float,
    printed: bool = False,
) -> float:
    """Evaluate Theorem 4.3 on the EXPECTED gap, for ``0 < lam < H`` and ``T <= n``.

    With ``q = 1 - lam / H``, ``G = Q / n + 4 a``, ``U = 4 L G / H`` and Lhat the expected
    `empirical_risk`, the next-to-last line of the proof is::

        max((1 + 1/q)^(q + 1) (2 T / n)^q U,
            (1 + 1/q) (2 T Lhat / n)^(q / (q + 1)) U^(1 / (q + 1)))

    `printed` gives the last line instead: ``U = 4 L G / lam``, and 4 for both leading factors.
    Neither is a guarantee: the proof tunes a burn-in time as if it could be any positive number.

    The last line should relax the one before it, but has lam in place of ``H - lam``, and so can
    be the smaller once ``lam > H / 2``.
    """
    scale = gradient_scale(
        initial_objective=initial_objective,
        gradient_variance=gradient_variance,
        smoothness=smoothness,
        input_smoothness=input_smoothness,
        radius=radius,
        steps=steps,
    )
    require_non_negative(lipschitz=lipschitz, empirical_risk=empirical_risk)
    require_count(samples=samples)
    require(
        0 < regularization < smoothness,
        "0 < regularization < smoothness",
        regularization=regularization,
        smoothness=smoothness,
    )
    require(steps <= samples, "steps <= samples", steps=steps, samples=samples)
    q = (smoothness - regularization) / smoothness
    g = scale / samples + 4 * input_smoothness * radius
    u = 4 * lipschitz * g / (regularization if printed else smoothness)
    fast, slow = (4.0, 4.0) if printed else (math.pow(1 + 1 / q, q + 1), 1 + 1 / q)
    exposure = 2 * steps / samples
    return max(
        fast * math.pow(exposure, q) * u,
        slow * math.pow(exposure * empirical_risk, q / (q + 1)) * math.pow(u, 1 / (q + 1)),
    )
