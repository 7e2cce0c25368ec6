"""The Rademacher tools behind A-RERM's bounds: HTL Theorems A.1, A.5 and A.6, and Lemma A.3.

A-RERM fits h in the model ``h + f_aux``, by minimising empirical robust loss plus ``lam ||h||^2``.
The loss is ``phi(y * prediction)`` with phi decreasing, and the weights beta that mix f_aux are
fixed beforehand. Here and in `rerm`, ``l = log(1 / delta)`` and:

======  =====================  ==========================================================
n       samples                independent rows
lam     regularization
La      auxiliary_risk         population robust loss of f_aux
rho     mixing_penalty         bound on the penalty Psi(beta)
H       smoothness             of phi
M       loss_bound             known in advance; the largest loss observed will not do
kappa   kernel_bound           bound on k(x, x) over the domain, perturbed inputs included
C       auxiliary_bound        bound on each auxiliary model's output over the same inputs
sigma   strong_convexity       of the penalty on h; 2 for ``||h||^2``
======  =====================  ==========================================================
"""

import math

from robust_transfer.theory.conditions import (
    log_confidence,
    require,
    require_count,
    require_non_negative,
    require_positive,
)
from robust_transfer.theory.terms import Terms


def theorem_a1_gap(
    *, complexity: float, risk_level: float, loss_bound: float, samples: float, delta: float
) -> Terms:
    """Bound the gap over a class fixed in advance, with probability ``1 - delta`` (Theorem A.1).

    ``2 R + 3 sqrt((4 R + r) M l / (2 n)) + 1.5 M l / n``. R = `complexity` is the EXPECTED
    Rademacher complexity of the robust loss class; no member's risk exceeds r = `risk_level`.
    """
    level, noise = _level_and_noise(complexity, risk_level, loss_bound, samples, delta)
    return Terms(
        {
            "complexity": 2 * complexity,
            "deviation": 3 * math.sqrt(level * noise / 2),
            "confidence": 1.5 * noise,
        }
    )


def theorem_a1_gap_bennett(
    *, complexity: float, risk_level: float, loss_bound: float, samples: float, delta: float
) -> Terms:
    """Return the first and sharper line of Theorem A.1; see `theorem_a1_gap`.

    ``2 R + 3 M l / (n log(1 + sqrt(2 M l / ((4 R + r) n))))``, for ``4 R + r > 0``.
    """
    level, noise = _level_and_noise(complexity, risk_level, loss_bound, samples, delta)
    require(level > 0, "4 complexity + risk_level > 0", complexity=complexity, level=risk_level)
    deviation = 3 * noise / math.log1p(math.sqrt(2 * noise) / math.sqrt(level))
    return Terms({"complexity": 2 * complexity, "deviation": deviation})


def lemma_a3_output_bound(
    *, empirical_auxiliary_risk: float, regularization: float, kernel_bound: float
) -> float:
    """Bound ``sup|h|`` by ``sqrt(kappa Lhat_aux / lam)`` (Lemma A.3).

    It holds for every h whose objective is at most that of ``h = 0``, minimiser or not. With
    ``kernel_bound=1`` the result bounds ``||h||``.
    """
    require_non_negative(
        empirical_auxiliary_risk=empirical_auxiliary_risk, kernel_bound=kernel_bound
    )
    require_positive(regularization=regularization)
    return math.sqrt(kernel_bound * empirical_auxiliary_risk / regularization)


def theorem_a5_complexity(
    *,
    auxiliary_risk: float,
    regularization: float,
    mixing_penalty: float,
    smoothness: float,
    kernel_bound: float,
    auxiliary_bound: float,
    samples: float,
    strong_convexity: float = 2.0,
) -> float:
    """Evaluate Theorem A.5, on the robust loss class of a kernel model. Not a valid bound.

    ::

        4 sqrt(3 H) (kappa + sigma C) (1 + sqrt(H kappa / lam))
        * (La / sqrt(lam) + sqrt(La rho)) / sqrt(n sigma)

    The class has no limit on its risk. Counterexamples: under attack, a narrow Gaussian kernel has
    a complexity that does not fall with n, if the dimension grows with n. The bound also fails for
    small kappa, where the true value goes as ``sqrt(kappa)``.
    """
    require_non_negative(auxiliary_risk=auxiliary_risk, mixing_penalty=mixing_penalty)
    require_positive(regularization=regularization)
    scale = _scale(smoothness, kernel_bound, auxiliary_bound, samples, strong_convexity)
    growth = 1 + math.sqrt(smoothness * kernel_bound / regularization)
    size = auxiliary_risk / math.sqrt(regularization) + math.sqrt(auxiliary_risk * mixing_penalty)
    return scale * growth * size


def theorem_a6_complexity(
    *,
    auxiliary_risk: float,
    regularization: float,
    mixing_penalty: float,
    smoothness: float,
    kernel_bound: float,
    auxiliary_bound: float,
    samples: float,
    strong_convexity: float = 2.0,
) -> float:
    """Evaluate Theorem A.6, the analogue of A.5 for a two-layer ReLU network, as published.

    ::

        4 sqrt(6 H) (kappa + sigma C) (1 + sqrt(2 H kappa / (sigma lam)))
        * sqrt(La (La / lam + rho / 2) / (n sigma))

    The top weights are frozen at ``+-1 / width``, and `kernel_bound` bounds the input's norm. The
    proof follows that of Theorem A.5, so the result is no guarantee.
    """
    require_non_negative(auxiliary_risk=auxiliary_risk, mixing_penalty=mixing_penalty)
    require_positive(regularization=regularization)
    scale = _scale(smoothness, kernel_bound, auxiliary_bound, samples, strong_convexity)
    growth = 1 + math.sqrt(2 * smoothness * kernel_bound / (strong_convexity * regularization))
    size = math.sqrt(auxiliary_risk * (auxiliary_risk / regularization + mixing_penalty / 2))
    return math.sqrt(2) * scale * growth * size


def _level_and_noise(
    complexity: float, risk_level: float, loss_bound: float, samples: float, delta: float
) -> tuple[float, float]:
    """Return ``4 R + r`` and ``M l / n``."""
    require_non_negative(complexity=complexity, risk_level=risk_level)
    require_positive(loss_bound=loss_bound)
    require_count(samples=samples)
    return 4 * complexity + risk_level, loss_bound * log_confidence(delta) / samples


def _scale(
    smoothness: float,
    kernel_bound: float,
    auxiliary_bound: float,
    samples: float,
    strong_convexity: float,
) -> float:
    """Return ``4 sqrt(3 H) (kappa + sigma C) / sqrt(n sigma)``."""
    require_non_negative(
        smoothness=smoothness, kernel_bound=kernel_bound, auxiliary_bound=auxiliary_bound
    )
    require_positive(strong_convexity=strong_convexity)
    require_count(samples=samples)
    outputs = kernel_bound + strong_convexity * auxiliary_bound
    return 4 * outputs * math.sqrt(3 * smoothness / (samples * strong_convexity))
