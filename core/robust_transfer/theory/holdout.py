"""Confidence bounds for one fixed model, from independent rows that it has never seen.

Each bound is one-sided and fails with probability at most `delta`. A bracket spends ``delta / 2``
on each side, and picking the best of K models on the same rows spends ``delta / K`` on each.
"""

import math

import scipy  # it loads `special`, which is slow to import, on first use

from robust_transfer.theory.conditions import (
    log_confidence,
    require,
    require_count,
    require_fraction,
    require_positive,
    require_probability,
)

# A floating-point average of losses that all sit at the bound can land just above it.
_AVERAGING_SLACK = 1e-6


def clopper_pearson_upper(*, errors: int, rows: int, delta: float) -> float:
    """Bound an error rate from above, exactly (Clopper and Pearson, 1934).

    The ``1 - delta`` quantile of ``Beta(errors + 1, rows - errors)``; 1 when every row is an error.

    >>> round(clopper_pearson_upper(errors=0, rows=100, delta=0.05), 4)
    0.0295
    """
    _require_binomial(errors, rows, delta)
    if errors == rows:
        return 1.0
    return float(scipy.special.betainccinv(float(errors + 1), float(rows - errors), delta))


def clopper_pearson_lower(*, errors: int, rows: int, delta: float) -> float:
    """Bound an error rate from below, exactly (Clopper and Pearson, 1934).

    The `delta` quantile of ``Beta(errors, rows - errors + 1)``; 0 when no row is an error.

    >>> round(clopper_pearson_lower(errors=5, rows=100, delta=0.05), 4)
    0.0199
    """
    _require_binomial(errors, rows, delta)
    if errors == 0:
        return 0.0
    return float(scipy.special.betaincinv(float(errors), float(rows - errors + 1), delta))


def binary_kl(*, mean: float, reference: float) -> float:
    """Return the divergence of Bernoulli(q = `mean`) from Bernoulli(p = `reference`).

    ``kl(q, p) = q log(q / p) + (1 - q) log((1 - q) / (1 - p))``, infinite where p rules out an
    outcome that q allows.
    """
    require_fraction(mean=mean, reference=reference)
    return _binary_kl(mean, reference)


def kl_inverse(*, mean: float, budget: float) -> float:
    """Return the largest p in [mean, 1] with ``kl(mean, p) <= budget``, rounded up.

    >>> round(kl_inverse(mean=0.1, budget=0.02), 4)
    0.1704
    """
    return _invert_kl(mean, budget, outside=1.0)


def kl_inverse_lower(*, mean: float, budget: float) -> float:
    """Return the smallest p in [0, mean] with ``kl(mean, p) <= budget``, rounded down."""
    return _invert_kl(mean, budget, outside=0.0)


def bounded_mean_upper(*, mean: float, rows: int, loss_bound: float, delta: float) -> float:
    """Bound from above the expectation of a loss in [0, M] (Hoeffding, 1963, Theorem 1).

    ``M kl_inverse(mean / M, log(1 / delta) / rows)``. M = `loss_bound` has to be known before the
    rows are seen: the largest loss among them is not a substitute.
    """
    fraction, budget = _rescale(mean, rows, loss_bound, delta)
    return loss_bound * kl_inverse(mean=fraction, budget=budget)


def bounded_mean_lower(*, mean: float, rows: int, loss_bound: float, delta: float) -> float:
    """Bound from below the expectation of a loss in [0, M] (Hoeffding, 1963, Theorem 1).

    ``M kl_inverse_lower(mean / M, log(1 / delta) / rows)``, with M = `loss_bound`.
    """
    fraction, budget = _rescale(mean, rows, loss_bound, delta)
    return loss_bound * kl_inverse_lower(mean=fraction, budget=budget)


def _require_binomial(errors: int, rows: int, delta: float) -> None:
    require_count(rows=rows)
    require(0 <= errors <= rows, "0 <= errors <= rows", errors=errors, rows=rows)
    require_probability(delta=delta)


def _rescale(mean: float, rows: int, loss_bound: float, delta: float) -> tuple[float, float]:
    require_count(rows=rows)
    require_positive(loss_bound=loss_bound)
    require(
        0 <= mean <= loss_bound * (1 + _AVERAGING_SLACK),
        "0 <= mean <= loss_bound",
        mean=mean,
        loss_bound=loss_bound,
    )
    return min(1.0, mean / loss_bound), log_confidence(delta) / rows


def _binary_kl(q: float, p: float) -> float:
    return max(0.0, _entropy_term(q, p, q - p) + _entropy_term(1 - q, 1 - p, p - q))


def _entropy_term(q: float, p: float, difference: float) -> float:
    """Return ``q log(q / p)``; `difference` is q - p, taken before either was rounded."""
    if q == 0:
        return 0.0
    if p == 0:
        return math.inf
    if abs(difference) < p / 2:
        return q * math.log1p(difference / p)
    return q * (math.log(q) - math.log(p))


def _invert_kl(mean: float, budget: float, *, outside: float) -> float:
    """Bisect down to adjacent floats, and return the one on the cautious side."""
    require_fraction(mean=mean)
    require(budget >= 0, "budget >= 0", budget=budget)
    inside = float(mean)
    if budget == 0:
        return inside
    while (middle := (inside + outside) / 2) not in (inside, outside):
        if _binary_kl(mean, middle) <= budget:
            inside = middle
        else:
            outside = middle
    return outside
