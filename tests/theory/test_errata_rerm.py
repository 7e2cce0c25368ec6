"""Counterexamples to HTL Theorem A.5, and notes on the use of the results on A-RERM.

In the counterexamples the loss is logistic and f_aux is 0, so La = log 2 and C = rho = 0.
"""

import math

import numpy as np
import pytest
from scipy import optimize, stats

from robust_transfer.theory import holdout, linear, linear_complexity, rerm, rerm_complexity

# Lemma A.3's bound on ||h|| at lam = 1.
NORM = math.sqrt(math.log(2))


def logistic(margin):
    return np.logaddexp(0, -margin)


def theorem_a5(samples, kernel_bound):
    return rerm_complexity.theorem_a5_complexity(
        auxiliary_risk=math.log(2),
        regularization=1,
        mixing_penalty=0,
        smoothness=0.25,
        kernel_bound=kernel_bound,
        auxiliary_bound=0,
        samples=samples,
    )


def two_model_complexity(high_loss, low_loss, samples):
    """The exact complexity of two models that each have one loss on all rows."""
    sign_sum = linear_complexity.mean_absolute_sign_sum(samples=samples)
    return (high_loss - low_loss) * sign_sum / (2 * samples)


def assert_hypotheses_of_a5(norm, kappa):
    """For an h of that norm, under a kernel that kappa bounds on a domain that holds every ball."""
    largest = norm * math.sqrt(kappa)
    assert norm**2 <= logistic(0) * (1 + 1e-12)  # the proof's class, which lies in the statement's
    assert largest <= 1  # the paper's hypotheses take values in [-1, 1]
    margins, step = np.linspace(-largest, largest, 201, retstep=True)
    slopes = np.diff(logistic(margins)) / step
    assert (slopes < 0).all() and np.abs(np.diff(slopes) / step).max() <= 0.25 + 1e-6


@pytest.mark.parametrize("samples", [200, 400])
def test_theorem_a5_fails_for_a_narrow_gaussian_kernel_in_a_dimension_that_grows(samples):
    """Inputs are uniform on the unit vectors of 100 n² dimensions, and the linf radius is 1.

    When the rows differ, one bump at signs / 2 is in reach of the +1 rows only. The coordinates
    that no row has are 0 throughout, and are left out.
    """
    rng, width, dimension = np.random.default_rng(0), 1 / 20, 100 * samples**2
    assert_hypotheses_of_a5(NORM, kappa=1)
    correlations = []
    for half in rng.choice([-1.0, 1.0], size=(5, samples)):
        # Pairing each pattern with its negative cancels the sampling error.
        for signs in half, -half:
            out_of_reach = np.maximum(np.abs(signs / 2 - np.eye(samples)) - 1, 0)
            kernel = np.exp(-(out_of_reach**2).sum(axis=1) / (2 * width**2))
            correlations.append(signs @ logistic(-NORM * kernel) / samples)
    assert np.mean(correlations) == pytest.approx(0.25, abs=1e-3)
    # The theorem is about the mean over samples. Those with a repeated row count at least 0.
    rows_differ = np.prod(1 - np.arange(samples) / dimension)
    assert rows_differ * np.mean(correlations) > theorem_a5(samples, kernel_bound=1)


def test_kappa_has_to_cover_the_perturbed_inputs_as_the_paper_s_does():
    samples, dimension, radius = 1000, 150_528, 8 / 255
    margin = linear.robust_margin(
        weights=np.full(dimension, NORM / math.sqrt(dimension)),
        inputs=np.eye(1, dimension)[0],
        labels=1,
        radius=radius,
        order=math.inf,
    )
    at_least = two_model_complexity(logistic(margin), logistic(0), samples)
    perturbed_kappa = (1 + radius * math.sqrt(dimension)) ** 2
    assert theorem_a5(samples, kernel_bound=1) < at_least < theorem_a5(samples, perturbed_kappa)


def test_theorem_a5_fails_when_kappa_is_small():
    """The kernel is linear on the domain [-0.01, 0.01], and every row is the same."""
    samples, edge, point, radius = 1000, 0.01, 0.009, 0.001
    assert point + radius <= edge + 1e-15
    assert_hypotheses_of_a5(NORM, kappa=edge**2)
    high, low = logistic(-NORM * (point + radius)), logistic(NORM * (point - radius))
    assert two_model_complexity(high, low, samples) > 15 * theorem_a5(samples, edge**2)


THEOREM_3_2 = {
    "auxiliary_risk": 0.05,
    "mixing_penalty": 0.5,
    "smoothness": 0.25,
    "kernel_bound": 1,
    "auxiliary_bound": 5,
    "loss_bound": 6,
    "hypothesis_penalty": 1,
    "samples": 1000,
    "delta": 0.05,
}


def full_bound(regularization):
    return rerm.theorem_3_2_excess_risk(regularization=regularization, **THEOREM_3_2).total


def best_full_bound():
    return optimize.minimize_scalar(lambda log: full_bound(math.exp(log)), bounds=(-12, 6)).fun


def test_theorem_3_2_last_line_is_meant_up_to_constants():
    assert 2 * rerm.theorem_3_2_excess_risk_printed(**THEOREM_3_2).total < best_full_bound()


def test_lambda_star_is_an_order_of_magnitude_and_not_a_minimiser():
    assert full_bound(rerm.theorem_3_2_regularization(**THEOREM_3_2)) > 1.05 * best_full_bound()
    assert rerm.theorem_3_2_regularization(**THEOREM_3_2 | {"auxiliary_risk": 0}) == 0


@pytest.mark.parametrize(("weight", "decreasing"), [(0.5, True), (2.0, False)])
def test_the_squared_loss_attack_is_exact_where_the_loss_decreases_as_assumed(weight, decreasing):
    point, label, radius = 1.0, 1.0, 0.1
    margins = label * weight * (point + np.linspace(-radius, radius, 21))
    assert (margins <= 1).all() == decreasing
    printed = (weight * (point - radius * label * np.sign(weight)) - label) ** 2
    worst = linear.robust_squared_error(
        weights=[weight], inputs=[point], targets=label, radius=radius, order=2
    )
    assert worst == pytest.approx(((1 - margins) ** 2).max())
    assert (printed == pytest.approx(worst)) == decreasing


def test_the_largest_loss_seen_is_not_a_loss_bound():
    rows, rare, usual_loss, rare_loss = 50, 0.01, logistic(3.0), logistic(-20.0)
    risk = (1 - rare) * usual_loss + rare * rare_loss

    def bound(loss_bound):
        return holdout.bounded_mean_upper(
            mean=usual_loss, rows=rows, loss_bound=loss_bound, delta=0.05
        )

    assert stats.binom.pmf(0, rows, rare) > 0.5
    assert bound(usual_loss) < risk < bound(linear.logistic_loss_bound(output_bound=20))
