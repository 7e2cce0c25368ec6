"""From stability to a generalisation gap: HTL Theorem 2.1, and the bounds that do hold.

HTL is "Adversarially Robust Hypothesis Transfer Learning" (Wang and Arora). The gap is population
minus empirical robust risk on n = `samples` independent rows, for a loss in [0, M = `loss_bound`].
Below, ``l = log(1 / delta)``, and w and w' are trained on samples that differ in one row.
"""

import math

from robust_transfer.theory.conditions import (
    log_confidence,
    require,
    require_count,
    require_non_negative,
    require_positive,
    require_probability,
)
from robust_transfer.theory.terms import Terms


def theorem_2_1_gap_printed(
    *, first_moment: float, second_moment: float, loss_bound: float, samples: float, delta: float
) -> Terms:
    """Evaluate Theorem 2.1 as printed: ``mu1 + sqrt(4 l mu2) + 1.5 M l / n``. Not a valid bound.

    HTL quotes it from Kuzborskij (2018). Counterexample: a learner that ignores its data has
    ``mu1 = mu2 = 0``, yet its gap is of order ``1 / sqrt(n)``. Use `on_average_gap`.
    """
    require_non_negative(first_moment=first_moment, second_moment=second_moment)
    require_positive(loss_bound=loss_bound)
    require_count(samples=samples)
    confidence = log_confidence(delta)
    return Terms(
        {
            "stability": first_moment,
            "deviation": math.sqrt(4 * confidence * second_moment),
            "confidence": 1.5 * loss_bound * confidence / samples,
        }
    )


def on_average_gap(
    *, first_moment: float, second_moment: float, loss_bound: float, samples: float, delta: float
) -> Terms:
    """Bound a deterministic learner's gap with probability ``1 - delta``; replaces Theorem 2.1.

    ``mu1 + sqrt((1 - delta) / delta) sqrt(n / 2) (2 sqrt(mu2) + M / n)``, for a loss that is
    L-Lipschitz in the weights, ``mu1 >= L E||w - w'||`` and ``mu2 >= L^2 E||w - w'||^2``.

    Proof: the mean gap is at most mu1. Changing a row changes the gap by no more than
    ``2 L ||w - w'|| + M / n``, so Efron-Stein bounds its variance and Cantelli its tail.
    """
    require_non_negative(first_moment=first_moment, second_moment=second_moment)
    require_positive(loss_bound=loss_bound)
    require_count(samples=samples)
    require_probability(delta=delta)
    spread = math.sqrt((1 - delta) * samples / 2) / math.sqrt(delta)
    return Terms(
        {
            "stability": first_moment,
            "deviation": spread * 2 * math.sqrt(second_moment),
            "confidence": spread * loss_bound / samples,
        }
    )


def convex_rerm_gap(
    *,
    lipschitz: float,
    regularization: float,
    loss_bound: float,
    samples: float,
    delta: float,
    suboptimality: float = 0.0,
) -> Terms:
    """Bound the gap of A-RERM with a convex loss, with probability ``1 - delta``.

    ``s + (2 n s + M) sqrt(l / (2 n)) + 2 L sqrt(eta / lam)``, with ``s = L^2 / (lam n)``.

    The model is linear or a kernel expansion, and the objective is the exact robust loss plus
    ``lam ||h||^2`` over every trained parameter, the bias included, with lam = `regularization`
    fixed in advance. L = `lipschitz` is ``sup|phi'| sqrt(kappa)``. The objective reached is within
    eta = `suboptimality` of its minimum, and M has to hold at the minimiser on any sample.

    Proof: the objective is ``2 lam``-strongly convex, so a changed row moves the minimiser by at
    most ``L / (lam n)`` and McDiarmid applies (the argument of Bousquet and Elisseeff). The weights
    reached lie within ``sqrt(eta / lam)`` of the minimiser, which shifts each risk by L times that.
    """
    require_non_negative(lipschitz=lipschitz, suboptimality=suboptimality)
    require_positive(regularization=regularization, loss_bound=loss_bound)
    require_count(samples=samples)
    stability = lipschitz * lipschitz / (regularization * samples)
    spread = math.sqrt(log_confidence(delta) / (2 * samples))
    return Terms(
        {
            "stability": stability,
            "deviation": 2 * samples * stability * spread,
            "confidence": loss_bound * spread,
            "optimization": 2 * lipschitz * math.sqrt(suboptimality / regularization),
        }
    )


def psat_expected_gap(
    *,
    lipschitz: float,
    smoothness: float,
    input_smoothness: float,
    radius: float,
    regularization: float,
    samples: float,
) -> Terms:
    """Bound the EXPECTED gap of PSAT; a single run may exceed it. Symbols are as in `psat`.

    ``L (2 a + 2 L / n) / (lam - H)``, for ``lam > H``. Any number of epochs and any attack inside
    the ball will do, if the step sizes, the order of rows and the stopping time ignore the data.

    Proof: a step of size g takes the distance D between two runs to at most
    ``((1 + g H) D + g u) / (1 + g lam)``, where u is 2a, plus 2L on the changed row. That is a
    weighted average of D and ``u / (lam - H)``, and u has mean at most ``2 a + 2 L / n``.
    """
    require_non_negative(
        lipschitz=lipschitz, smoothness=smoothness, input_smoothness=input_smoothness, radius=radius
    )
    require_positive(regularization=regularization)
    require_count(samples=samples)
    require(
        regularization > smoothness,
        "regularization > smoothness",
        regularization=regularization,
        smoothness=smoothness,
    )
    gain = 2 * lipschitz / (regularization - smoothness)
    return Terms(
        {"attack": gain * input_smoothness * radius, "sampling": gain * lipschitz / samples}
    )
