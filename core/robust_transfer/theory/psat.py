"""Proximal stochastic adversarial training (PSAT): its step, and HTL Lemmas B.1, B.4 and 4.1.

The lemmas cover plain steps of size ``c / t`` on one row each, under lam times a 1-strongly convex
penalty. Their proofs draw each row afresh, with replacement: a shuffled pass has biased gradients.
Here and in `psat_gap`:

======  =====================  ==========================================================
n, T    samples, steps
lam     regularization
L, H    lipschitz, smoothness  of the loss in the WEIGHTS; a ReLU network has no finite H
a       input_smoothness       how fast the weight gradient changes with the input, times
        * radius               the attack's radius; both must be in the same norm
Phi0    initial_objective      robust risk plus penalty at the first iterate
nu2     gradient_variance      expected bound on the variance of one row's gradient
lT      `log_steps`
======  =====================  ==========================================================
"""

import math

import numpy as np
import scipy  # it loads `special`, which is slow to import, on first use
from numpy.typing import ArrayLike, NDArray

from robust_transfer.theory.conditions import (
    require,
    require_count,
    require_non_negative,
    require_positive,
)
from robust_transfer.theory.terms import Terms

_SECOND_MOMENT_MIN_SAMPLES = 33


def proximal_step(
    *,
    weights: ArrayLike,
    gradient: ArrayLike,
    centre: ArrayLike,
    step_size: float,
    regularization: float,
) -> NDArray[np.float64]:
    """Take one PSAT step under the penalty ``lam ||w - w0||^2 / 2``, with w0 = `centre`.

    ``(w - gamma g + gamma lam w0) / (1 + gamma lam)``. Centre it on the transferred weights: a
    penalty centred at 0 soon erases them. Started at w0, iterates stay within ``L / lam`` of it.
    """
    require_non_negative(step_size=step_size, regularization=regularization)
    w, g, w0 = (np.asarray(array, dtype=np.float64) for array in (weights, gradient, centre))
    pull = step_size * regularization
    return (w - step_size * g + pull * w0) / (1 + pull)


def require_step_constant(*, step_constant: float, smoothness: float) -> None:
    """Require ``0 < c < 1 / H`` and ``c <= 1`` of the schedule ``c / t``, as the proofs do."""
    require_positive(step_constant=step_constant)
    require_non_negative(smoothness=smoothness)
    require(
        step_constant * smoothness < 1,
        "step_constant < 1 / smoothness",
        step_constant=step_constant,
        smoothness=smoothness,
    )
    require(step_constant <= 1, "step_constant <= 1", step_constant=step_constant)


def log_steps(*, steps: float) -> float:
    """Return ``lT = max(log T, (1 + 1/2 + ... + 1/T) / 2)``, which is ``log T`` from T = 3 on.

    The paper bounds the harmonic sum by ``2 log T``, which is too small at T = 1 and 2.
    """
    require_count(steps=steps)
    harmonic = float(scipy.special.digamma(float(steps) + 1)) + np.euler_gamma
    return max(math.log(steps), harmonic / 2)


def lemma_b1_gradient_difference(
    *, distance: float, smoothness: float, input_smoothness: float, radius: float
) -> float:
    """Bound how far two robust gradients differ: ``H distance + 2 a`` (Lemma B.1)."""
    require_non_negative(
        distance=distance, smoothness=smoothness, input_smoothness=input_smoothness, radius=radius
    )
    return smoothness * distance + 2 * input_smoothness * radius


def gradient_scale(
    *,
    initial_objective: float,
    gradient_variance: float,
    smoothness: float,
    input_smoothness: float,
    radius: float,
    steps: float,
) -> float:
    """Return ``Q = sqrt(2 H Phi0 + 4 (nu2 + a^2) lT)``, which recurs in all of PSAT's bounds."""
    require_non_negative(
        initial_objective=initial_objective,
        gradient_variance=gradient_variance,
        smoothness=smoothness,
        input_smoothness=input_smoothness,
        radius=radius,
    )
    a = input_smoothness * radius
    drift = 4 * (gradient_variance + a * a) * log_steps(steps=steps)
    return math.sqrt(2 * smoothness * initial_objective + drift)


def lemma_b4_gradient_norm(
    *,
    initial_objective: float,
    gradient_variance: float,
    smoothness: float,
    input_smoothness: float,
    radius: float,
    steps: float,
) -> Terms:
    """Bound the EXPECTED norm of a robust gradient along the run: ``Q + 4 a`` (Lemma B.4).

    This is the form that the lemma's derivation reaches, with ``4 a`` outside the root.
    """
    q = gradient_scale(
        initial_objective=initial_objective,
        gradient_variance=gradient_variance,
        smoothness=smoothness,
        input_smoothness=input_smoothness,
        radius=radius,
        steps=steps,
    )
    return Terms({"gradient_scale": q, "attack": 4 * input_smoothness * radius})


def lemma_4_1_distance(
    *,
    initial_objective: float,
    gradient_variance: float,
    smoothness: float,
    input_smoothness: float,
    radius: float,
    steps: float,
    regularization: float,
    samples: float,
) -> Terms:
    """Bound ``E||w - w'||`` for runs on samples that differ in one row (Lemma 4.1, first part).

    ``(1 + lam) (4 a + 2 Q / n) / (lam - H)``, for ``lam > H``.
    """
    q = gradient_scale(
        initial_objective=initial_objective,
        gradient_variance=gradient_variance,
        smoothness=smoothness,
        input_smoothness=input_smoothness,
        radius=radius,
        steps=steps,
    )
    require_positive(regularization=regularization)
    require_count(samples=samples)
    require(
        regularization > smoothness,
        "regularization > smoothness",
        regularization=regularization,
        smoothness=smoothness,
    )
    gain = (1 + regularization) / (regularization - smoothness)
    return Terms(
        {"attack": gain * 4 * input_smoothness * radius, "sampling": gain * 2 * q / samples}
    )


def second_moment_scale(
    *, smoothness: float, regularization: float, steps: float, samples: float
) -> float:
    """Return ``V = (2 lam - 3 H - 2) H T``, where ``lam > 2 H + 1`` and ``n >= 33`` allow it."""
    require_positive(smoothness=smoothness, regularization=regularization)
    require_count(steps=steps, samples=samples)
    require(
        regularization > 2 * smoothness + 1,
        "regularization > 2 smoothness + 1",
        regularization=regularization,
        smoothness=smoothness,
    )
    require(
        samples >= _SECOND_MOMENT_MIN_SAMPLES,
        f"samples >= {_SECOND_MOMENT_MIN_SAMPLES}",
        samples=samples,
    )
    return (2 * regularization - 3 * smoothness - 2) * smoothness * steps


def lemma_4_1_squared_distance_printed(
    *,
    initial_objective: float,
    gradient_variance: float,
    smoothness: float,
    input_smoothness: float,
    radius: float,
    steps: float,
    regularization: float,
    samples: float,
) -> Terms:
    """Evaluate the claim about ``E||w - w'||^2`` (Lemma 4.1, second part). Not a valid bound.

    ``(1 + lam)^2 (8 (H + 2)^2 a^2 + (32 H Phi0 + (64 nu2 + 16 a^2) lT) / n) / V``, with V the
    `second_moment_scale`.

    Counterexample: with a small step constant, early rows are forgotten more slowly than ``1 / T``.
    """
    require_non_negative(
        initial_objective=initial_objective,
        gradient_variance=gradient_variance,
        input_smoothness=input_smoothness,
        radius=radius,
    )
    v = second_moment_scale(
        smoothness=smoothness, regularization=regularization, steps=steps, samples=samples
    )
    a = input_smoothness * radius
    gain = (1 + regularization) ** 2 / v
    drift = (64 * gradient_variance + 16 * a * a) * log_steps(steps=steps)
    return Terms(
        {
            "attack": gain * 8 * ((smoothness + 2) * a) ** 2,
            "sampling": gain * (32 * smoothness * initial_objective + drift) / samples,
        }
    )
