"""Fixed points and sample sizes against closed forms and linear search."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from robust_transfer.theory import fixed_point, holdout, stability
from robust_transfer.theory.conditions import ConditionViolated, require
from robust_transfer.theory.solve import smallest_sample_size

MAGNITUDE = st.just(0.0) | st.floats(1e-30, 1e30)
examples = settings(max_examples=40, deadline=None, derandomize=True, database=None)


@examples
@given(slope=MAGNITUDE, offset=MAGNITUDE)
def test_bisection_agrees_with_the_quadratic_formula(slope, offset):
    found = fixed_point.sub_root_fixed_point(function=lambda r: slope * math.sqrt(r) + offset)
    expected = fixed_point.square_root_fixed_point(slope=slope, offset=offset)
    assert found == pytest.approx(expected, rel=1e-12, abs=0)


@examples
@given(points=st.lists(st.tuples(st.floats(1e-6, 10), st.floats(1e-6, 10)), min_size=1, max_size=5))
def test_envelope_fixed_point_agrees_with_bisection(points):
    def envelope(r):
        return max(value * min(1, math.sqrt(r / level)) for level, value in points)

    levels, values = zip(*points, strict=True)
    assert fixed_point.envelope_fixed_point(levels=levels, values=values) == pytest.approx(
        fixed_point.sub_root_fixed_point(function=envelope), rel=1e-9, abs=0
    )


@pytest.mark.parametrize("function", [lambda r: 2 * r, lambda r: -r, lambda _: math.nan])
def test_a_function_without_a_fixed_point_is_refused(function):
    with pytest.raises(ConditionViolated):
        fixed_point.sub_root_fixed_point(function=function)


@examples
@given(answer=st.integers(1, 10**30))
def test_a_step_is_located_exactly(answer):
    assert smallest_sample_size(bound=lambda n: float(n < answer), target=0.5) == answer


def test_fifty_nine_clean_rows_certify_five_percent():
    def bound(rows):
        return holdout.clopper_pearson_upper(errors=0, rows=rows, delta=0.05)

    expected = math.ceil(math.log(0.05) / math.log(0.95))
    assert smallest_sample_size(bound=bound, target=0.05) == expected == 59
    assert smallest_sample_size(bound=bound, target=0.05, minimum=70) == 70
    assert smallest_sample_size(bound=bound, target=0.05, maximum=58) is None


def psat_bound(regularization):
    return lambda samples: stability.psat_expected_gap(
        lipschitz=1,
        smoothness=1,
        input_smoothness=1,
        radius=0.125,
        regularization=regularization,
        samples=samples,
    )


def test_a_floor_is_never_crossed():
    assert smallest_sample_size(bound=psat_bound(2), target=0.5) == 8
    assert smallest_sample_size(bound=psat_bound(2), target=0.24) is None


def test_sizes_too_small_for_a_formula_are_skipped():
    def bound(samples):
        require(samples >= 33, "samples >= 33")
        return 1 / samples

    assert smallest_sample_size(bound=bound, target=0.5) == 33
    assert smallest_sample_size(bound=bound, target=0) is None


def test_a_condition_that_no_size_meets_is_reported():
    with pytest.raises(ConditionViolated, match="regularization > smoothness"):
        smallest_sample_size(bound=psat_bound(0.5), target=0.5)
