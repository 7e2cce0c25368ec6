"""What all scalar formulas share: sane extremes, the right monotonicity and named conditions."""

import inspect
import math
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from robust_transfer.theory import (
    covering,
    holdout,
    linear_complexity,
    mtrl_attack,
    mtrl_lipschitz,
    mtrl_rates,
    mtrl_smooth,
    pacbayes,
    psat,
    psat_gap,
    rerm,
    rerm_complexity,
    stability,
)
from robust_transfer.theory.conditions import ConditionViolated

IMAGE = 150_528


def numbers(low, high, *extremes):
    return st.sampled_from([low, high, *extremes]) | st.floats(low, high)


COUNT = st.sampled_from([1, 2, 33, IMAGE, 10**30]) | st.integers(1, 10**6)
SIZE = numbers(1e-6, 1e6, 0.0)
SCALE = numbers(1e-6, 1e6)
FRACTION = numbers(0.0, 1.0)
DIMENSION = st.sampled_from([1, 20, IMAGE])
BALL = st.builds(covering.ball_covering, dimension=DIMENSION, radius=SIZE)

# Arguments are drawn by name. Any other is a magnitude that may be zero.
COUNTS = {"samples", "rows", "source_samples", "target_samples", "source_tasks", "steps", "draws"}
SCALES = {"loss_bound", "regularization", "diversity", "hypothesis_penalty", "prior_scale", "scale"}
STRATEGIES = {
    **dict.fromkeys(COUNTS | {"choices"}, COUNT),
    **dict.fromkeys(SCALES | {"margin_scale", "strong_convexity", "scale_constant"}, SCALE),
    **dict.fromkeys(["mean", "ramp_risk", "sampled_risk", "empirical_error"], FRACTION),
    **dict.fromkeys(["dimension", "input_dimension", "feature_dimension"], DIMENSION),
    **dict.fromkeys(["log_covering", "input_covering", "feature_covering"], BALL),
    **dict.fromkeys(["chained", "printed", "apply_floor"], st.booleans()),
    "constants": st.builds(mtrl_attack.Constants, covering=SCALE, scale=SCALE, shattering=SCALE),
    "delta": numbers(1e-12, 0.49),
    "sampling_delta": numbers(1e-15, 1e-13),
    "order": numbers(1.0, 8.0, 2.0, math.inf),
}

RERM = "auxiliary_risk mixing_penalty smoothness kernel_bound auxiliary_bound"
PSAT = "initial_objective gradient_variance input_smoothness radius"
STAGES = "source_samples source_tasks target_samples diversity delta"

# Each formula, with the arguments that it rises in and those that it falls in.
SHAPES = {
    covering.log_covering_ball: ("dimension radius", "scale"),
    covering.log_covering_cube: ("dimension radius", "scale"),
    covering.log_inflated_size: ("samples lipschitz scale_constant", "loss_bound"),
    holdout.kl_inverse: ("mean budget", ""),
    holdout.kl_inverse_lower: ("mean", "budget"),
    holdout.bounded_mean_upper: ("mean loss_bound", "rows delta"),
    holdout.bounded_mean_lower: ("mean rows delta", ""),
    linear_complexity.robust_linear_complexity: (
        "weight_radius input_rms_norm dimension radius order centre_dual_norm",
        "samples",
    ),
    linear_complexity.margin_bound: ("ramp_risk complexity choices", "margin_scale samples delta"),
    mtrl_attack.attack_factor: ("resolution samples log_size", ""),
    mtrl_attack.theorem_7_complexity: ("loss_complexity lipschitz", ""),
    mtrl_attack.local_slope: ("predictor_complexity lipschitz", ""),
    mtrl_attack.theorem_8_local_complexity: ("risk_level slope", ""),
    mtrl_attack.theorem_5_fixed_point: ("slope loss_bound", ""),
    mtrl_lipschitz.theorem_1_excess_risk: (
        "source_complexity target_complexity loss_bound diversity_slack",
        STAGES,
    ),
    mtrl_lipschitz.theorem_2_excess_risk: (
        "source_loss_complexity head_lipschitz representation_lipschitz",
        "diversity delta",
    ),
    mtrl_smooth.theorem_4_excess_risk: (
        "source_risk target_risk source_slope target_slope loss_bound diversity_slack",
        STAGES,
    ),
    mtrl_smooth.theorem_5_excess_risk: (
        "source_risk target_predictor_complexity head_lipschitz",
        "diversity delta",
    ),
    mtrl_rates.source_load: ("input_dimension head_capacity", "source_samples source_tasks"),
    mtrl_rates.target_load: ("feature_dimension head_capacity", "target_samples"),
    mtrl_rates.lipschitz_rate: ("source_load target_load", "diversity"),
    mtrl_rates.smooth_rate: ("source_load target_load source_risk target_risk", "diversity"),
    pacbayes.deterministic_error_bound: (
        "sampled_risk distance choices",
        "draws prior_scale threshold samples delta",
    ),
    pacbayes.single_draw_error_bound: (
        "empirical_error prior_distance choices",
        "posterior_distance delta",
    ),
    psat.lemma_b1_gradient_difference: ("distance smoothness input_smoothness radius", ""),
    psat.lemma_b4_gradient_norm: (f"{PSAT} smoothness steps", ""),
    psat.lemma_4_1_distance: (f"{PSAT} smoothness steps", "samples regularization"),
    psat.lemma_4_1_squared_distance_printed: (PSAT, "samples"),
    psat_gap.theorem_4_2_gap_printed: (f"{PSAT} lipschitz loss_bound", "samples delta"),
    psat_gap.theorem_4_3_expected_gap: (f"{PSAT} lipschitz empirical_risk steps", "samples"),
    rerm.theorem_3_1_gap: (f"{RERM} loss_bound", "samples delta regularization"),
    rerm.theorem_a7_gap: (f"{RERM} loss_bound", "samples delta regularization"),
    rerm.theorem_3_2_regularization: (RERM, "samples hypothesis_penalty"),
    rerm.theorem_3_2_excess_risk: (f"{RERM} hypothesis_penalty", "samples delta"),
    rerm.theorem_3_2_excess_risk_printed: (f"{RERM} hypothesis_penalty", "samples delta"),
    rerm_complexity.theorem_a1_gap: ("complexity risk_level loss_bound", "samples delta"),
    rerm_complexity.theorem_a1_gap_bennett: ("complexity risk_level loss_bound", "samples delta"),
    rerm_complexity.lemma_a3_output_bound: ("empirical_auxiliary_risk", "regularization"),
    stability.theorem_2_1_gap_printed: ("first_moment second_moment", "samples delta"),
    stability.on_average_gap: ("first_moment second_moment loss_bound", "delta"),
    stability.convex_rerm_gap: ("lipschitz suboptimality", "regularization samples delta"),
    stability.psat_expected_gap: ("lipschitz smoothness radius", "regularization samples"),
}

each_formula = pytest.mark.parametrize("formula", SHAPES, ids=lambda formula: formula.__name__)
examples = settings(max_examples=20, deadline=None, derandomize=True, database=None)


def parameters(formula):
    return inspect.signature(formula).parameters


def value_or_none(formula, arguments):
    try:
        return float(formula(**arguments))
    except ConditionViolated:
        return None


def ordinary_arguments(formula):
    ball = covering.ball_covering(dimension=IMAGE, radius=8 / 255)
    weak = formula is psat_gap.theorem_4_3_expected_gap
    values = {
        **dict.fromkeys(COUNTS, 1000),
        **dict.fromkeys(["log_covering", "input_covering", "feature_covering"], ball),
        **dict.fromkeys(["dimension", "input_dimension", "feature_dimension"], IMAGE),
        **{"regularization": 0.1 if weak else 3.0, "order": 2.0, "log_size": 50.0},
        **{"loss_bound": 1.0, "delta": 0.05, "sampling_delta": 0.01, "steps": 100},
    }
    return {
        name: values.get(name, 0.25) if spec.default is spec.empty else spec.default
        for name, spec in parameters(formula).items()
    }


def assert_monotone(formula, arguments, value):
    rising, falling = (names.split() for names in SHAPES[formula])
    for name in rising + falling:
        moved = value_or_none(formula, arguments | {name: 2 * arguments[name]})
        if moved is not None:
            smaller, larger = (value, moved) if name in rising else (moved, value)
            assert smaller <= larger * (1 + 1e-9) + 1e-300, name


@each_formula
@examples
@given(data=st.data())
def test_is_finite_and_monotone_wherever_its_conditions_hold(formula, data):
    names = {name: STRATEGIES.get(name, SIZE) for name in parameters(formula)}
    arguments = data.draw(st.fixed_dictionaries(names))
    value = value_or_none(formula, arguments)
    if value is not None:
        assert 0 <= value < math.inf
        assert_monotone(formula, arguments, value)


@each_formula
def test_has_a_value_on_images_with_and_without_an_attack(formula):
    attacked = ordinary_arguments(formula)
    no_attack = covering.ball_covering(dimension=IMAGE, radius=0)
    removed = {"radius": 0, "log_covering": no_attack, "input_covering": no_attack}
    clean = {name: removed.get(name, value) for name, value in attacked.items()}
    value = float(formula(**attacked))
    assert 0 <= float(formula(**clean)) <= value < math.inf
    assert_monotone(formula, attacked, value)


@each_formula
@pytest.mark.parametrize("count", [1, 10**30])
def test_extreme_counts_give_a_number_or_a_condition(formula, count):
    ordinary = ordinary_arguments(formula)
    arguments = ordinary | dict.fromkeys(COUNTS & ordinary.keys(), count)
    value = value_or_none(formula, arguments)
    assert (value is None and count == 1) or 0 <= value < math.inf


@each_formula
@pytest.mark.parametrize("bad", [math.nan, -1.0])
def test_refuses_nan_and_negative_arguments(formula, bad):
    arguments = ordinary_arguments(formula)
    for name, value in arguments.items():
        if type(value) in (int, float):
            with pytest.raises(ConditionViolated):
                formula(**arguments | {name: bad})


@pytest.mark.parametrize(
    ("formula", "change", "condition"),
    [
        (psat.lemma_4_1_distance, {"regularization": 0.25}, "regularization > smoothness"),
        (stability.psat_expected_gap, {"regularization": 0.25}, "regularization > smoothness"),
        (psat.lemma_4_1_squared_distance_printed, {"samples": 32}, "samples >= 33"),
        (
            psat_gap.theorem_4_2_gap_printed,
            {"regularization": 1.5},
            "regularization > 2 smoothness + 1",
        ),
        (psat_gap.theorem_4_3_expected_gap, {"steps": 1001}, "steps <= samples"),
        (psat_gap.theorem_4_3_expected_gap, {"smoothness": 0.1}, "0 < regularization < smoothness"),
        (mtrl_attack.attack_factor, {"log_size": 2.7}, "log inflated size >= e"),
        (mtrl_attack.attack_factor, {"samples": 1}, "log(16 c beta rho N / e^2) > 0"),
        (rerm.theorem_3_2_excess_risk, {"delta": 1.5}, "0 < delta < 1"),
        (holdout.bounded_mean_upper, {"mean": 1.01}, "0 <= mean <= loss_bound"),
        (pacbayes.deterministic_error_bound, {"delta": 0.01}, "0 < sampling_delta < delta"),
        (
            rerm_complexity.theorem_a1_gap_bennett,
            {"complexity": 0, "risk_level": 0},
            "4 complexity + risk_level > 0",
        ),
    ],
)
def test_a_violation_names_its_condition(formula, change, condition):
    with pytest.raises(ConditionViolated) as caught:
        formula(**ordinary_arguments(formula) | change)
    assert caught.value.condition == condition
    assert condition in str(caught.value)


def test_a_violation_survives_the_trip_from_a_worker_process():
    copy = pickle.loads(pickle.dumps(ConditionViolated("samples >= 33", "samples = 5")))
    assert str(copy) == "needs samples >= 33 (got samples = 5)"


@pytest.mark.parametrize(("step_constant", "smoothness"), [(0.5, 2), (1.5, 0.25), (0, 1)])
def test_step_constant_is_refused_outside_the_proofs_range(step_constant, smoothness):
    psat.require_step_constant(step_constant=0.49, smoothness=smoothness)
    with pytest.raises(ConditionViolated, match="step_constant"):
        psat.require_step_constant(step_constant=step_constant, smoothness=smoothness)
