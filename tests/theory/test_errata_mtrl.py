"""Notes on the use of MTRL's formulas, and a tempting shortcut in PAC-Bayes that errs low."""

import math

import numpy as np
import pytest
from scipy import special

from robust_transfer.theory import covering, fixed_point, mtrl_attack, mtrl_lipschitz, pacbayes
from robust_transfer.theory.conditions import ConditionViolated
from robust_transfer.theory.solve import smallest_sample_size


@pytest.mark.parametrize("slope", [0.01, 30.0])
def test_theorem_8_needs_its_square_root_to_give_theorem_5(slope):
    def local_complexity(level):
        return mtrl_attack.theorem_8_local_complexity(risk_level=level, slope=slope)

    theorem_5 = mtrl_attack.theorem_5_fixed_point(slope=slope, loss_bound=1)
    assert fixed_point.sub_root_fixed_point(function=local_complexity) == pytest.approx(theorem_5)
    as_printed = fixed_point.sub_root_fixed_point(function=lambda _: slope)
    assert as_printed == pytest.approx(theorem_5 / slope)


def test_the_informal_inflated_size_needs_a_radius_above_the_cover_s_scale():
    sample = {"samples": 100, "lipschitz": 1, "loss_bound": 1}
    ball = {"dimension": 20, "radius": 0.001}
    assert covering.log_inflated_size_printed(checked=False, **sample, **ball) < 0
    with pytest.raises(ConditionViolated, match="cover scale <= radius"):
        covering.log_inflated_size_printed(**sample, **ball)
    repaired = covering.log_inflated_size(log_covering=covering.ball_covering(**ball), **sample)
    assert repaired >= math.log(100)


def test_the_attack_factor_is_in_the_thousands_with_no_attack():
    log_size = covering.log_inflated_size(
        samples=1000,
        lipschitz=1,
        loss_bound=1,
        log_covering=covering.ball_covering(dimension=20, radius=0),
    )
    assert log_size == math.log(1000)
    assert mtrl_attack.attack_factor(resolution=0.5, samples=1000, log_size=log_size) > 1000


def test_theorem_1_is_vacuous_up_to_280_target_rows_whatever_the_class():
    def bound(target_samples):
        return mtrl_lipschitz.theorem_1_excess_risk(
            source_complexity=0,
            target_complexity=0,
            loss_bound=1,
            source_samples=1e30,
            source_tasks=1,
            target_samples=target_samples,
            diversity=1,
            diversity_slack=0,
            delta=0.05,
        )

    assert smallest_sample_size(bound=bound, target=1) == 281


def test_attacking_the_averaged_loss_underestimates_the_gibbs_risk():
    dimension, scale, radius = 20, 0.2, 0.25
    weights = centre = np.eye(dimension)[0]
    generators = radius * np.eye(dimension)[1:]
    heads = weights + scale * np.random.default_rng(0).normal(size=(500, dimension))
    margins = [
        pacbayes.zonotope_margin(weights=head, centres=centre, generators=generators, labels=1)
        for head in heads
    ]
    # The mean margin is 1 all over the box, so the averaged loss peaks at the longest point.
    longest = np.linalg.norm(centre + generators.sum(axis=0))
    swapped = special.ndtr(-1 / (scale * longest))
    assert np.mean(np.less_equal(margins, 0)) > 100 * swapped
