"""HTL Theorem 2.1 and the results on PSAT: counterexamples, slips in proofs and notes on use.

Several use one model. It outputs its weight w whatever the input, so H_z = 0 and the attack may
have any radius. Labels are +-1 and w0 = 0. The loss is ``(1 - y w)^2 / 2`` wherever training goes,
and `phi` continues it so that the paper's assumptions hold for every w.
"""

import itertools
import math

import numpy as np
import pytest
from scipy import special, stats

from robust_transfer.theory import linear, norms, psat, psat_gap, stability

DELTA = 0.05
REGULARIZATION = 3.5
QUADRATIC = {
    "initial_objective": 0.5,
    "gradient_variance": 1,
    "smoothness": 1,
    "input_smoothness": 0,
    "radius": 0.1,
    "regularization": REGULARIZATION,
}
LOSS = {"lipschitz": 2, "loss_bound": 4}


def phi(margin):
    return np.clip(1 - margin, 0, 2) ** 2 / 2 + 2 - np.clip(3 + margin, 0, 2) ** 2 / 2


def assert_assumption_1(loss, loss_bound, smoothness):
    """The loss is bounded, decreasing and smooth. Returns its slopes on a symmetric grid."""
    margins, step = np.linspace(-6, 6, 1201, retstep=True)
    values = loss(margins)
    slopes = np.diff(values) / step
    assert 0 <= values.min() <= values.max() <= loss_bound and slopes.max() <= 1e-12
    assert np.abs(np.diff(slopes) / step).max() <= smoothness + 1e-6
    return slopes


def assert_hypotheses_of_theorem_4_2(step_constant, samples):
    """Assumptions 1, 3 and 4, and the ranges of c, lam and n. Lemma 4.1 has the same ones."""
    smoothness = QUADRATIC["smoothness"]
    slopes = assert_assumption_1(phi, LOSS["loss_bound"], smoothness)
    assert np.abs(slopes).max() <= LOSS["lipschitz"]
    between_the_labels = np.abs(slopes + slopes[::-1])
    assert between_the_labels.max() ** 2 / 4 <= QUADRATIC["gradient_variance"] + 1e-9
    assert phi(0) == QUADRATIC["initial_objective"]
    assert 0 < step_constant < min(1, 1 / smoothness) and samples >= 33
    assert 2 * smoothness + 1 < REGULARIZATION
    # A step averages w, the label and 0, so w stays where phi is the quadratic.
    for weight, label in itertools.product([-1, 1], repeat=2):
        assert abs(train([label], step_constant, weight)) <= 1
    inside = np.linspace(-1, 1, 21)
    assert phi(inside) == pytest.approx((1 - inside) ** 2 / 2)


def train(labels, step_constant, weight=0.0):
    for step, label in enumerate(labels, start=1):
        weight = psat.proximal_step(
            weights=weight,
            gradient=weight - label,
            centre=0,
            step_size=step_constant / step,
            regularization=REGULARIZATION,
        )
    return weight


def retained(step, steps, c):
    """The share of the weight after `step` that is left at the end: prod (t - c) / (t + c lam)."""
    power = c * (1 + REGULARIZATION)
    return special.poch(step + 1 - c, power) / special.poch(steps + 1 - c, power)


def influence(step, steps, c):
    """The final weight is linear in the labels; this is the coefficient of the one at `step`."""
    return c / (step + c * REGULARIZATION) * retained(step, steps, c)


@pytest.mark.parametrize("step_constant", [0.02, 0.5])
def test_closed_form_of_the_counterexamples_is_what_psat_computes(step_constant):
    coefficients = influence(np.arange(1, 51), 50, step_constant)
    assert train(np.eye(50), step_constant) == pytest.approx(coefficients)
    total = (1 - retained(0, 50, step_constant)) / (1 + REGULARIZATION)
    assert coefficients.sum() == pytest.approx(total)


@pytest.mark.parametrize(("samples", "failure"), [(100, 0.18), (1000, 0.39), (10_000, 0.46)])
def test_theorem_2_1_fails_for_a_learner_that_ignores_its_data(samples, failure):
    """It always outputs 1, and the labels are fair coins."""

    def loss(margin):
        return (1 - np.sin(np.pi / 2 * np.clip(margin, -1, 1))) / 2

    assert_assumption_1(loss, loss_bound=1, smoothness=np.pi**2 / 8)
    assert (loss(1), loss(-1)) == (0, 1)

    def failure_probability(bound):
        gap = bound(first_moment=0, second_moment=0, loss_bound=1, samples=samples, delta=DELTA)
        return stats.binom.cdf(math.ceil(samples * (0.5 - gap.total)) - 1, samples, 0.5)

    printed = failure_probability(stability.theorem_2_1_gap_printed)
    assert printed == pytest.approx(failure, abs=0.01)
    assert failure_probability(stability.on_average_gap) <= DELTA


def test_printed_first_order_stability_is_zero_for_a_learner_that_overfits():
    differences, gaps = [], []
    for *labels, replacement in itertools.product([-1, 1], repeat=4):
        weight = np.mean(labels)
        gaps.append((1 + weight**2) / 2 - np.mean((weight - np.array(labels)) ** 2) / 2)
        other = np.mean([replacement, *labels[1:]])
        differences.append([((weight - y) ** 2 - (other - y) ** 2) / 2 for y in (-1, 1)])
    assert np.mean(differences, axis=0) == pytest.approx([0, 0])
    assert np.mean(gaps) == pytest.approx(1 / 3)


def test_theorem_4_2_fails_on_a_large_sample():
    samples, c, positive, low_weight = 10**9, 0.5, 0.8, 0.12
    assert_hypotheses_of_theorem_4_2(c, samples)
    bound = psat_gap.theorem_4_2_gap_printed(
        steps=samples, samples=samples, delta=DELTA, **LOSS, **QUADRATIC
    ).total
    # The gap is w (mean label - E y). Chebyshev shows that w is almost surely above `low_weight`;
    # influence rises with the step, so the last one bounds the variance.
    total_influence = (1 - retained(0, samples, c)) / (1 + REGULARIZATION)
    mean_weight = (2 * positive - 1) * total_influence
    variance = influence(samples, samples, c) * total_influence
    assert mean_weight > low_weight
    weight_is_low = variance / (mean_weight - low_weight) ** 2
    lucky_labels = stats.binom.sf(samples * (positive + bound / low_weight / 2), samples, positive)
    assert lucky_labels - weight_is_low > 6 * DELTA


def test_theorem_4_2_has_the_floor_under_attack_that_the_authors_state():
    bound = psat_gap.theorem_4_2_gap_printed(
        steps=1e30,
        samples=1e30,
        delta=DELTA,
        **LOSS,
        **QUADRATIC | {"input_smoothness": 1},
    )
    assert bound.total == pytest.approx(4 * 2 * 0.1 * 4.5 / 2.5)


def test_lemma_4_1_second_moment_fails_for_a_small_step_constant():
    samples = 10**9
    assert_hypotheses_of_theorem_4_2(0.02, samples)
    # Fair labels differ by 2 half of the time. The first rows alone exceed the claim.
    at_least = 2 * np.sum(influence(np.arange(1, 10_001), samples, 0.02) ** 2) / samples
    claim = psat.lemma_4_1_squared_distance_printed(steps=samples, samples=samples, **QUADRATIC)
    assert at_least > 2 * claim.total


@pytest.mark.parametrize("steps", [1, 2, 3, 4, 1000])
def test_twice_log_t_misses_the_harmonic_sum_for_one_or_two_steps(steps):
    harmonic = sum(1 / step for step in range(1, steps + 1))
    assert (harmonic > 2 * math.log(steps)) == (steps <= 2)
    assert psat.log_steps(steps=steps) == pytest.approx(max(harmonic / 2, math.log(steps)))


def test_a_shuffled_pass_has_biased_gradients():
    labels = (1, 1, -1, -1)
    after_a_positive = [order for order in itertools.permutations(labels) if order[0] == 1]
    weight = train([1], 0.5)
    second_gradient = np.mean([weight - order[1] for order in after_a_positive])
    assert second_gradient - (weight - np.mean(labels)) == pytest.approx(1 / 3)


def test_a_penalty_centred_at_zero_erases_the_transferred_weights():
    def run(centre, gradient):
        weight = 1.0
        for step in range(1, 101):
            weight = psat.proximal_step(
                weights=weight,
                gradient=gradient,
                centre=centre,
                step_size=0.5 / step,
                regularization=REGULARIZATION,
            )
        return weight

    assert run(centre=0, gradient=0) < 1e-3
    assert run(centre=1, gradient=0) == pytest.approx(1)
    assert 0.99 < (run(centre=1, gradient=-2) - 1) / (2 / REGULARIZATION) <= 1


@pytest.mark.parametrize(("regularization", "too_small"), [(0.1, False), (0.9, True), (0.99, True)])
def test_theorem_4_3_last_line_can_undercut_the_line_it_relaxes(regularization, too_small):
    case = QUADRATIC | {"regularization": regularization, "steps": 100, "samples": 10_000}
    case |= {"lipschitz": 1, "empirical_risk": 0.5}
    last_line = psat_gap.theorem_4_3_expected_gap(printed=True, **case)
    assert (last_line < psat_gap.theorem_4_3_expected_gap(**case)) == too_small


def test_lemma_b1_needs_the_radius_in_the_norm_of_its_constant():
    dimension, radius = 400, 0.05
    weights = np.full(dimension, 1e-6)
    constants = linear.logistic_constants(input_norm=1, weight_norm=np.linalg.norm(weights))

    def robust_gradient(point):
        worst = -radius * np.sign(point)
        return -worst * special.expit(-point @ worst)

    def bound(radius):
        return psat.lemma_b1_gradient_difference(
            distance=2 * np.linalg.norm(weights),
            smoothness=constants.smoothness,
            input_smoothness=constants.input_smoothness,
            radius=radius,
        )

    difference = np.linalg.norm(robust_gradient(weights) - robust_gradient(-weights))
    euclidean = radius * norms.norm_ratio(dimension=dimension, order=2, relative_to=math.inf)
    assert bound(radius) < difference <= bound(euclidean)


def test_a_relu_unit_has_no_finite_smoothness():
    def slope(weight):
        losses = np.logaddexp(0, -np.maximum([0.9 * weight, 1.1 * weight], 0))
        return (losses[1] - losses[0]) / (0.2 * weight)

    for width in (1e-2, 1e-4, 1e-6):
        assert abs(slope(width) - slope(-width)) / (2 * width) > 0.2 / width
