import itertools

import numpy as np
import pytest
from scipy import stats

from robust_transfer.reports.paired import paired_difference


def one_pair(worse, better, rows):
    differences = np.repeat([1.0, -1.0, 0.0], [worse, better, rows - worse - better])
    return paired_difference([[differences]], 0.05, binary=True)


def test_exact_coverage_for_two_models_is_near_the_stated_level():
    rows = 60
    counts = [(a, b, rows - a - b) for a in range(rows + 1) for b in range(rows + 1 - a)]
    gaps = [one_pair(a, b, rows) for a, b, _ in counts]
    coverages = []
    for worse, better in itertools.product((0.001, 0.02, 0.1, 0.25, 0.45), repeat=2):
        chances = stats.multinomial.pmf(counts, rows, [worse, better, 1 - worse - better])
        coverages.append(chances @ [gap.lower <= worse - better <= gap.upper for gap in gaps])
    assert min(coverages) > 0.93 and 0.95 < np.mean(coverages) < 0.98


def test_models_that_never_disagree_still_get_an_interval():
    gap = one_pair(0, 0, 100)
    assert gap.mean == 0 and gap.lower == -gap.upper and 0.02 < gap.upper < 0.04


def test_losses_of_two_models_get_students_paired_interval():
    one, other = np.random.default_rng(0).exponential(size=(2, 30))
    gap = paired_difference([[one - other]], 0.1, binary=False)
    assert (gap.lower, gap.upper) == pytest.approx(
        tuple(stats.ttest_rel(one, other).confidence_interval(0.9))
    )


@pytest.mark.parametrize("luck_of_seed", [0.0, 0.04])
@pytest.mark.parametrize("one_test_set", [True, False])
def test_coverage_over_seeds_counts_the_rows_as_well(luck_of_seed, one_test_set):
    """Every seed meets the same hard rows, as when test sets are cut from one pool."""
    random, covered, naive = np.random.default_rng(1), 0, 0
    for _ in range(300):
        hardness = random.random(200)
        pairs = [
            (hardness[random.random(200) < (1 if one_test_set else 0.9)] < 0.15 + luck) * 1.0
            for luck in luck_of_seed * random.standard_normal(5)
        ]
        gap = paired_difference(
            [pairs] if one_test_set else [[p] for p in pairs], 0.05, binary=True
        )
        covered += gap.lower <= 0.15 <= gap.upper
        means = [pair.mean() for pair in pairs]
        naive += abs(np.mean(means) - 0.15) <= stats.t.ppf(0.975, 4) * stats.sem(means)
    assert covered / 300 > 0.93 > naive / 300


@pytest.mark.parametrize("test_sets", [[], [[np.ones(1)]], [[np.array([1.0, np.inf])]]])
def test_too_little_gives_no_interval(test_sets):
    assert paired_difference(test_sets, 0.05, binary=False) is None
