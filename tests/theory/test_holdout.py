"""Held-out bounds against SciPy, closed forms and exact coverage."""

import math

import numpy as np
import pytest
from scipy import optimize, stats

from robust_transfer.theory import holdout
from robust_transfer.theory.conditions import ConditionViolated


@pytest.mark.parametrize(("errors", "rows"), [(0, 1), (1, 1), (3, 17), (40, 40), (900, 10_000)])
def test_clopper_pearson_is_scipys_exact_interval(errors, rows):
    interval = stats.binomtest(errors, rows).proportion_ci(0.9, method="exact")
    case = {"errors": errors, "rows": rows, "delta": 0.05}
    assert holdout.clopper_pearson_lower(**case) == pytest.approx(interval.low)
    assert holdout.clopper_pearson_upper(**case) == pytest.approx(interval.high)


@pytest.mark.parametrize("rows", [1, 500, 10**12])
@pytest.mark.parametrize("delta", [0.05, 1e-30])
def test_no_errors_has_a_closed_form(rows, delta):
    expected = pytest.approx(-math.expm1(math.log(delta) / rows), rel=1e-9, abs=0)
    assert holdout.clopper_pearson_upper(errors=0, rows=rows, delta=delta) == expected
    assert holdout.bounded_mean_upper(mean=0, rows=rows, loss_bound=1, delta=delta) == expected


@pytest.mark.parametrize("rows", [1, 7, 60])
def test_every_bound_covers_at_every_error_rate(rows):
    counts, rates, delta = np.arange(rows + 1), np.linspace(0, 1, 401)[:, None], 0.05
    chances = stats.binom.pmf(counts, rows, rates)

    def exact(bound):
        return np.array([bound(errors=k, rows=rows, delta=delta) for k in counts])

    def scaled(bound):
        ends = [bound(mean=3 * k / rows, rows=rows, loss_bound=3, delta=delta) for k in counts]
        return np.array(ends) / 3

    for upper in exact(holdout.clopper_pearson_upper), scaled(holdout.bounded_mean_upper):
        assert (chances * (upper < rates)).sum(axis=1).max() <= delta + 1e-12
    for lower in exact(holdout.clopper_pearson_lower), scaled(holdout.bounded_mean_lower):
        assert (chances * (lower > rates)).sum(axis=1).max() <= delta + 1e-12


@pytest.mark.parametrize("mean", [0.02, 0.5, 0.9])
@pytest.mark.parametrize("budget", [1e-4, 0.1])
def test_kl_inverses_agree_with_a_root_finder(mean, budget):
    def overshoot(p):
        return stats.entropy([mean, 1 - mean], [p, 1 - p]) - budget

    upper = holdout.kl_inverse(mean=mean, budget=budget)
    lower = holdout.kl_inverse_lower(mean=mean, budget=budget)
    assert upper == pytest.approx(optimize.brentq(overshoot, mean, 1 - 1e-15))
    assert lower == pytest.approx(optimize.brentq(overshoot, 1e-15, mean))
    assert holdout.binary_kl(mean=mean, reference=upper) >= budget
    assert holdout.binary_kl(mean=mean, reference=lower) >= budget


def test_kl_inverse_at_its_ends():
    assert holdout.kl_inverse(mean=0.3, budget=0) == 0.3
    assert holdout.kl_inverse(mean=0.3, budget=math.inf) == 1
    assert holdout.kl_inverse(mean=1, budget=0.1) == 1
    assert holdout.kl_inverse_lower(mean=0, budget=0.1) == 0
    assert holdout.binary_kl(mean=0.5, reference=1) == math.inf


def test_a_mean_rounded_just_past_the_loss_bound_is_accepted():
    mean = float(np.float32(0.1))
    assert holdout.bounded_mean_upper(mean=mean, rows=5, loss_bound=0.1, delta=0.05) == 0.1


@pytest.mark.parametrize(
    ("errors", "rows", "delta"), [(0, 0, 0.05), (6, 5, 0.05), (-1, 5, 0.05), (1, 5, 0), (1, 5, 1)]
)
@pytest.mark.parametrize("bound", [holdout.clopper_pearson_upper, holdout.clopper_pearson_lower])
def test_impossible_counts_are_refused(bound, errors, rows, delta):
    with pytest.raises(ConditionViolated):
        bound(errors=errors, rows=rows, delta=delta)
