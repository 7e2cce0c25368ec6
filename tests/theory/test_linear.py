"""Linear worst cases, constants and complexities against enumeration and search."""

import itertools
import math

import numpy as np
import pytest
from scipy import special, stats

from robust_transfer.theory import linear, linear_complexity, norms, pacbayes
from robust_transfer.theory.conditions import ConditionViolated

ANGLES = np.linspace(0, 2 * math.pi, 4000, endpoint=False)
CIRCLE = np.stack([np.cos(ANGLES), np.sin(ANGLES)], axis=1)
INPUTS = np.random.default_rng(0).normal(size=(6, 2))
LABELS = np.array([1, -1, 1, 1, -1, -1])
SIGNS = np.array(list(itertools.product([-1, 1], repeat=6)))


@pytest.mark.parametrize("order", [1, 1.001, 1.5, 2, 4, math.inf])
def test_worst_cases_match_a_search_of_the_sphere(order):
    weights = np.array([7.0, -13.0])
    shifts = 0.3 * CIRCLE / np.linalg.norm(CIRCLE, order, axis=1, keepdims=True)
    outputs = (INPUTS + shifts[:, None]) @ weights
    case = {"weights": weights, "inputs": INPUTS, "radius": 0.3, "order": order}
    margins = linear.robust_margin(labels=LABELS, **case)
    errors = linear.robust_squared_error(targets=2.5 * LABELS, **case)
    assert margins == pytest.approx((LABELS * outputs).min(axis=0), abs=1e-4)
    assert errors == pytest.approx(((outputs - 2.5 * LABELS) ** 2).max(axis=0), rel=1e-4)


@pytest.mark.parametrize(
    "change",
    [{"labels": [0, 1, 1, 1, 0, 0]}, {"weights": [1, math.nan]}, {"weights": [1]}, {"order": 0.5}],
)
def test_robust_margin_refuses_bad_input(change):
    case = {"weights": [1, 2], "inputs": INPUTS, "labels": LABELS, "radius": 0.1, "order": 2}
    with pytest.raises(ConditionViolated):
        linear.robust_margin(**case | change)


def test_zero_weights_have_zero_margin():
    margins = linear.robust_margin(weights=[0, 0], inputs=INPUTS, labels=LABELS, radius=1, order=2)
    assert not margins.any()


def test_zonotope_margin_is_the_least_over_the_vertices():
    generators, weights = np.random.default_rng(1).normal(size=(6, 6, 2)), np.array([0.4, -1.0])
    vertices = INPUTS[:, None] + SIGNS @ generators
    margins = pacbayes.zonotope_margin(
        weights=weights, centres=INPUTS, generators=generators, labels=LABELS
    )
    assert margins == pytest.approx((LABELS[:, None] * (vertices @ weights)).min(axis=1))


def searched_suprema(centre, radius, order):
    """For each sign pattern, the best correlation over the unit disc around `centre`."""
    weights = np.concatenate([centre + length * CIRCLE[::4] for length in (0, 0.5, 1)])
    dual_norms = np.linalg.norm(weights, norms.dual_order(order=order), axis=1)
    margins = LABELS[:, None] * (INPUTS @ weights.T) - radius * dual_norms
    return (SIGNS @ margins).max(axis=1) / len(INPUTS)


@pytest.mark.parametrize("order", [2, math.inf])
@pytest.mark.parametrize("radius", [0, 0.4, 3])
def test_exact_supremum_matches_a_search(order, radius):
    exact = linear_complexity.robust_linear_supremum(
        signs=SIGNS, inputs=INPUTS, labels=LABELS, weight_radius=1, radius=radius, order=order
    )
    assert exact == pytest.approx(searched_suprema(np.zeros(2), radius, order), abs=1e-4)


@pytest.mark.parametrize("order", [1, 2, 3, math.inf])
@pytest.mark.parametrize("radius", [0, 0.4, 20])
@pytest.mark.parametrize("centre", [(0, 0), (0.3, 0.4), (5, -5)])
def test_complexity_bound_holds_and_is_within_a_factor_of_two(order, radius, centre):
    bound = linear_complexity.robust_linear_complexity(
        weight_radius=1,
        input_rms_norm=math.sqrt((INPUTS**2).sum(axis=1).mean()),
        samples=6,
        dimension=2,
        radius=radius,
        order=order,
        centre_dual_norm=np.linalg.norm(centre, norms.dual_order(order=order)),
    ).total
    assert bound / 2 <= searched_suprema(np.array(centre), radius, order).mean() <= bound


@pytest.mark.parametrize("samples", [1, 2, 7, 1000])
def test_mean_absolute_sign_sum_matches_the_binomial(samples):
    heads = np.arange(samples + 1)
    expected = stats.binom.pmf(heads, samples, 0.5) @ np.abs(2 * heads - samples)
    assert linear_complexity.mean_absolute_sign_sum(samples=samples) == pytest.approx(expected)


def test_ramp_loss_falls_from_one_to_zero_across_the_margin():
    losses = linear_complexity.ramp_loss(margins=[-1, 0, 0.5, 2, 9], margin_scale=2)
    assert losses.tolist() == [1, 1, 0.75, 0, 0]


@pytest.mark.parametrize("output_bound", [0, 3, 1e4])
def test_logistic_loss_bound_does_not_overflow(output_bound):
    bound = linear.logistic_loss_bound(output_bound=output_bound)
    assert bound == pytest.approx(np.logaddexp(0, output_bound))


@pytest.mark.parametrize(
    ("constants_of", "outputs", "residual"),
    [
        (linear.logistic_constants, 1, lambda logits: special.expit(logits) - 1),
        (
            linear.softmax_constants,
            3,
            lambda logits: special.softmax(logits, axis=1) - np.eye(3, 1),
        ),
    ],
)
def test_loss_constants_bound_finite_differences(constants_of, outputs, residual):
    rng = np.random.default_rng(2)

    def sphere(length, *shape):
        points = rng.normal(size=(5000, *shape))
        return length * points / np.linalg.norm(points, axis=(1, 2), keepdims=True)

    def gradient(weights, inputs):
        return residual(weights @ inputs) * inputs.transpose(0, 2, 1)

    def largest(matrices):
        return np.linalg.norm(matrices, axis=(1, 2)).max()

    weights, inputs, step = sphere(2, outputs, 2), sphere(3, 2, 1), 1e-6
    base = gradient(weights, inputs)
    by_weights = largest(gradient(weights + sphere(step, outputs, 2), inputs) - base) / step
    by_inputs = largest(gradient(weights, inputs + sphere(step, 2, 1)) - base) / step
    constants = constants_of(input_norm=3 + step, weight_norm=2 + step)
    assert 0.4 < largest(base) / constants.lipschitz <= 1
    assert 0.4 < by_weights / constants.smoothness <= 1
    assert 0.4 < by_inputs / constants.input_smoothness <= 1
