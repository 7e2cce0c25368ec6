import numpy as np
import pytest

from robust_transfer.studies.rates.slopes import (
    as_control,
    fit_slope,
    judge,
    overall,
    ratio_replicates,
)
from robust_transfer.theory.estimate import mean_of

X = np.array([[16.0], [32], [64], [128], [256], [512]])


def simulated(means, replicates, seed=0, shared=0.0, shape=2.0):
    """Skewed noise, as excess risks have. `shared` is common to a replicate's points."""
    random = np.random.default_rng(seed)
    noise = random.gamma(shape, 1 / shape, (len(means), replicates))
    return means * noise * random.lognormal(-(shared**2) / 2, shared, replicates)


@pytest.mark.parametrize(("replicates", "shared"), [(10, 0.0), (50, 0.0), (50, 0.7)])
def test_the_interval_covers_a_known_slope_95_times_in_100(replicates, shared):
    samples = (simulated(X**-0.5, replicates, seed, shared) for seed in range(200))
    slopes = [fit_slope(X, y) for y in samples]
    covered = np.mean([s.interval[0] <= -0.5 <= s.interval[1] for s in slopes])
    assert 0.9 <= covered <= 0.99
    assert np.mean([s.value for s in slopes]) == pytest.approx(-0.5, abs=0.02)


def test_noise_that_a_replicates_points_share_costs_the_slope_nothing():
    slope = fit_slope(X, simulated(X**-1, 20, shared=0.5, shape=1e8))
    assert slope.interval == pytest.approx((-1, -1), abs=1e-3)


def test_noise_in_a_measured_axis_widens_the_interval():
    y = simulated(X**0.5, 30, shape=1e8)
    noisy, exact = fit_slope(simulated(X, 30, seed=1), y), fit_slope(X, y)
    assert np.ptp(noisy.interval) > 100 * np.ptp(exact.interval)
    assert noisy.interval[0] < 0.5 < noisy.interval[1]


@pytest.mark.parametrize(
    ("true", "predicted", "towards", "verdict"),
    [
        (-0.5, -0.5, "large", "matches"),
        (-1, -0.5, "large", "faster than the bound"),
        (-0.5, -1, "large", "contradicts"),
        (0, 0.5, "large", "faster than the bound"),
        (1, 0.5, "large", "contradicts"),
        (1, 0.5, "small", "faster than the bound"),
        (-2, -1, "small", "contradicts"),
        (-0.6, -0.5, "large", "within the bound"),
        (0.6, 0.5, "small", "within the bound"),
        (-0.4, -0.5, "large", "inconclusive"),
        (-0.5, None, "large", "inconclusive"),
    ],
)
def test_verdicts_on_known_rates(true, predicted, towards, verdict):
    found = [judge(X, simulated(X**true, 200, seed), predicted, towards, 0.1) for seed in range(10)]
    assert sum(each.verdict == verdict for each in found) >= 9
    assert all(f"{each.slope.value:.2f}" in each.reason for each in found)


def test_a_few_noisy_replicates_do_not_pass_a_slope_that_is_too_slow():
    found = {
        judge(X, simulated(X**-0.35, 5, seed), -0.5, "large", 0.1).verdict for seed in range(20)
    }
    assert found <= {"inconclusive", "contradicts"}


def test_a_bend_between_two_rates_that_the_bound_allows_is_within_it():
    found = judge(X, simulated(X**-2 + 1e-2 * X**-0.5, 400), -0.5, "large", 0.1)
    assert found.verdict == "within the bound" and "bends" in found.reason


@pytest.mark.parametrize(
    ("true", "verdict"), [(0, "misses, as a control should"), (-1, "inconclusive")]
)
def test_a_control_has_to_miss(true, verdict):
    assert as_control(judge(X, simulated(X**true, 50), -0.5, "large", 0.1)).verdict == verdict


def test_the_interval_of_a_ratio_of_means_covers_it_95_times_in_100():
    # The mean of the replicates' own ratios would be 6.
    below = simulated(np.ones((1000, 1)), 50, seed=1)
    above = 3 * simulated(np.ones((1000, 1)), 50, seed=2)
    intervals = [mean_of(row).interval for row in ratio_replicates(above, below)]
    assert 0.925 <= np.mean([low <= 3 <= high for low, high in intervals]) <= 0.97


def test_a_fall_onto_a_floor_does_not_pass_for_the_rate_of_its_average():
    y = simulated(X**-2 + 2.5e-4, 2000)
    assert fit_slope(X, y).value == pytest.approx(-0.78, abs=0.03)
    found = judge(X, y, -0.78, "large", 0.1)
    assert found.verdict == "inconclusive" and "bends" in found.reason


@pytest.mark.parametrize("y", [np.zeros((6, 9)), np.random.default_rng(0).normal(size=(6, 9))])
def test_means_that_may_be_zero_have_no_slope(y):
    found = judge(X, y, -1, "large", 0.1)
    assert found.slope is None and found.verdict == "inconclusive"


def test_a_study_is_only_as_good_as_its_worst_series():
    assert overall(["matches", "matches"]) == "matches"
    assert overall(["matches", "faster than the bound"]) == "within the bound"
    assert overall(["matches", "misses, as a control should"]) == "matches"
    assert overall(["faster than the bound", "inconclusive"]) == "inconclusive"
    assert overall(["inconclusive", "contradicts"]) == "contradicts"
