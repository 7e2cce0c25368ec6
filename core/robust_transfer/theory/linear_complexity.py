"""Rademacher complexity of robust linear margins, and the binary margin bound that it gives.

The class is ``||w - w0||_2 <= W``, with W = `weight_radius` and the centre w0 chosen without the
n = `samples` rows. The attack has radius alpha in the l_p norm (p = `order`), and q is dual to p.
"""

import math

import numpy as np
import scipy  # it loads `special`, which is slow to import, on first use
from numpy.typing import ArrayLike

from robust_transfer.theory.arrays import Floats, finite_array, sign_array
from robust_transfer.theory.conditions import (
    log_confidence,
    require,
    require_count,
    require_fraction,
    require_non_negative,
    require_positive,
)
from robust_transfer.theory.norms import norm_ratio
from robust_transfer.theory.terms import Terms


def robust_linear_complexity(
    *,
    weight_radius: float,
    input_rms_norm: float,
    samples: float,
    dimension: int,
    radius: float,
    order: float,
    centre_dual_norm: float = 0.0,
) -> Terms:
    """Bound the empirical Rademacher complexity of the margins ``y w.x - alpha ||w||_q``.

    ``(W X + alpha (W D + min(W D, ||w0||_q)) / 2) / sqrt(n)``, with ``D = d^max(0, 1/2 - 1/p)``
    and X the root mean square of the clean inputs' Euclidean norms. For the expected complexity,
    X has to bound that of the population.

    Proof: the linear part gives ``W X / sqrt(n)``. The norm is multiplied by the sum S of the
    signs, so it adds its range over the class times ``alpha E|S| / (2 n)``, where
    ``E|S| <= sqrt(n)``.
    """
    require_non_negative(
        weight_radius=weight_radius,
        input_rms_norm=input_rms_norm,
        radius=radius,
        centre_dual_norm=centre_dual_norm,
    )
    require_count(samples=samples)
    reach = weight_radius * norm_ratio(dimension=dimension, order=2, relative_to=order)
    norm_range = reach + min(reach, centre_dual_norm)
    return Terms(
        {
            "clean": weight_radius * input_rms_norm / math.sqrt(samples),
            "attack": radius * norm_range / (2 * math.sqrt(samples)),
        }
    )


def robust_linear_supremum(
    *,
    signs: ArrayLike,
    inputs: ArrayLike,
    labels: ArrayLike,
    weight_radius: float,
    radius: float,
    order: float,
) -> Floats:
    """Return the best correlation of the robust margins with given signs, exactly, for w0 = 0.

    With ``u = sum_i sigma_i y_i x_i`` and ``S = sum_i sigma_i``, it is ``W / n`` times
    ``||(|u| - alpha S)_+||_2`` for p = inf, or ``(||u||_2 - alpha S)_+`` for p = 2. Its mean over
    uniform signs is the complexity.

    Shapes: signs (..., n), inputs (n, d), labels (n,), result (...).
    """
    require_non_negative(weight_radius=weight_radius, radius=radius)
    require(order in (2, math.inf), "order 2 or inf", order=order)
    sigma, y = sign_array(signs, "signs"), sign_array(labels, "labels")
    x = finite_array(inputs, "inputs")
    require(
        x.ndim == 2 and sigma.shape[-1:] == y.shape == x.shape[:1],
        "signs (..., n), inputs (n, d) and labels (n,)",
    )
    require_count(samples=len(x))
    u = (sigma * y) @ x
    lengths = np.linalg.norm(u, axis=-1, keepdims=True) if order == 2 else np.abs(u)
    gains = np.maximum(lengths - radius * sigma.sum(axis=-1, keepdims=True), 0)
    return np.asarray(weight_radius * np.linalg.norm(gains, axis=-1) / len(x), dtype=np.float64)


def mean_absolute_sign_sum(*, samples: int) -> float:
    """Return ``E|sigma_1 + ... + sigma_n|`` for uniform signs; about ``sqrt(2 n / pi)``.

    Exactly ``2 Gamma(k + 1/2) / (sqrt(pi) Gamma(k))``, with ``k = ceil(n / 2)``.
    """
    require_count(samples=samples)
    return 2 * float(scipy.special.poch(float((samples + 1) // 2), 0.5)) / math.sqrt(math.pi)


def ramp_loss(*, margins: ArrayLike, margin_scale: float) -> Floats:
    """Return ``clip(1 - margin / gamma, 0, 1)`` for each margin, with gamma = `margin_scale`."""
    require_positive(margin_scale=margin_scale)
    return np.clip(1 - finite_array(margins, "margins") / margin_scale, 0.0, 1.0)


def margin_bound(
    *,
    ramp_risk: float,
    complexity: float,
    margin_scale: float,
    samples: float,
    delta: float,
    choices: int = 1,
) -> Terms:
    """Bound the robust error of a binary classifier, with probability ``1 - delta``.

    ``ramp + 2 R / gamma + 3 sqrt(log(2 K / delta) / (2 n))``: the usual margin bound, applied to
    robust margins. `ramp_risk` is the mean `ramp_loss` of exact or certified margins, never of
    attacked ones, and R is their class's empirical `complexity`. K = `choices` is the size of a
    grid of (W, gamma) fixed in advance; round ``||w - w0||`` up to it.
    """
    require_fraction(ramp_risk=ramp_risk)
    require_non_negative(complexity=complexity)
    require_positive(margin_scale=margin_scale)
    require_count(samples=samples, choices=choices)
    confidence = math.log(2 * choices) + log_confidence(delta)
    return Terms(
        {
            "ramp_risk": ramp_risk,
            "complexity": 2 * complexity / margin_scale,
            "confidence": 3 * math.sqrt(confidence / (2 * samples)),
        }
    )
