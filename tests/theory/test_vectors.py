"""Every formula against reference values, which are keyed by the papers' symbols."""

import json
import math
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from robust_transfer.theory import (
    covering,
    diversity,
    holdout,
    linear,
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
from robust_transfer.theory.terms import Terms

VECTORS = json.loads(Path(__file__).with_name("vectors.json").read_text())

WORDS = {
    "C": "auxiliary_bound",
    "Delta": "radius",
    "H": "smoothness",
    "Hz": "input_smoothness",
    "K": "choices",
    "K_src": "source_slope",
    "K_tar": "target_slope",
    "L": "lipschitz",
    "La": "auxiliary_risk",
    "Lhat": "empirical_risk",
    "Lhat_aux": "empirical_auxiliary_risk",
    "M": "loss_bound",
    "N": "samples",
    "Phi0": "initial_objective",
    "R": "complexity",
    "R_F": "predictor_complexity",
    "R_loss": "loss_complexity",
    "R_src": "source_complexity",
    "R_tar": "target_complexity",
    "Rs_src": "source_risk",
    "Rs_tar": "target_risk",
    "T": "steps",
    "alpha": "radius",
    "b": "loss_bound",
    "c": "scale_constant",
    "d": "dimension",
    "dist": "distance",
    "eps": "diversity_slack",
    "kappa": "kernel_bound",
    "lam": "regularization",
    "m": "samples",
    "mu1": "first_moment",
    "mu2": "second_moment",
    "n": "samples",
    "nu": "diversity",
    "nu2": "gradient_variance",
    "p": "order",
    "r": "risk_level",
    "rho": "mixing_penalty",
    "s": "prior_scale",
    "sigma": "strong_convexity",
    "t": "source_tasks",
    "tau": "hypothesis_penalty",
    "w": "weights",
    "x": "inputs",
    "y": "labels",
}
TWO_STAGES = {"n": "source_samples", "m": "target_samples"}


def in_words(function, **local_words):
    words = WORDS | local_words
    return lambda **case: function(**{words.get(key, key): value for key, value in case.items()})


def constants_of(case):
    return mtrl_attack.Constants(
        covering=case.pop("C"), scale=case.pop("c"), shattering=case.pop("beta")
    )


def ball_of(case):
    return covering.ball_covering(dimension=case.pop("d"), radius=case.pop("Delta"))


def inflated_size(**case):
    ball = ball_of(case)
    return in_words(covering.log_inflated_size)(log_covering=ball, **case)


def attack_factor(**case):
    constants = constants_of(case)
    function = in_words(mtrl_attack.attack_factor, rho="resolution", logS="log_size")
    return function(constants=constants, **case)


def under_attack(function, **case):
    ball, constants = ball_of(case), constants_of(case)
    return in_words(function)(log_covering=ball, constants=constants, apply_floor=False, **case)


def theorem_8(r, **case):
    slope = under_attack(mtrl_attack.local_slope, **case)
    return mtrl_attack.theorem_8_local_complexity(risk_level=r, slope=slope)


def theorem_1(delta, **case):
    return in_words(mtrl_lipschitz.theorem_1_excess_risk, **TWO_STAGES)(delta=2 * delta, **case)


def theorem_4(x, **case):
    function = in_words(mtrl_smooth.theorem_4_excess_risk, **TWO_STAGES)
    return function(delta=4 * math.exp(-x), **case)


def rate(function, **case):
    source = mtrl_rates.source_load(
        input_dimension=case.pop("d"),
        head_capacity=case.pop("CF"),
        representation_capacity=case.pop("CH"),
        source_samples=case.pop("n"),
        source_tasks=case.pop("t"),
    )
    target = mtrl_rates.target_load(
        feature_dimension=case.pop("k"), head_capacity=case.pop("CF0"), target_samples=case.pop("m")
    )
    return in_words(function)(source_load=source, target_load=target, **case)


def linear_diversity(**case):
    words = {"A": "source_heads", "a0": "target_head", "trSigma": "feature_energy"}
    result = in_words(diversity.linear_diversity, **words)(**case)
    return {"nu": result.diversity, "eps": result.slack}


def deterministic_head(delta, delta_mc, **case):
    words = {"q_mc": "sampled_risk", "N_mc": "draws", "tau": "threshold"}
    function = in_words(pacbayes.deterministic_error_bound, **words)
    return function(delta=delta + delta_mc, sampling_delta=delta_mc, **case)


FORMULAS = {
    "mtrl_thm1": theorem_1,
    "mtrl_logS_printed": in_words(partial(covering.log_inflated_size_printed, checked=False)),
    "mtrl_logS": inflated_size,
    "mtrl_Lambda": attack_factor,
    "mtrl_thm7": partial(under_attack, mtrl_attack.theorem_7_complexity),
    "mtrl_K": partial(under_attack, mtrl_attack.local_slope),
    "mtrl_thm8": theorem_8,
    "mtrl_thm4_printed": theorem_4,
    "mtrl_thm4_chain": partial(theorem_4, chained=True),
    "mtrl_rate_lip": partial(rate, mtrl_rates.lipschitz_rate),
    "mtrl_rate_smooth": partial(rate, mtrl_rates.smooth_rate),
    "diversity_linear": linear_diversity,
    "robust_margin": in_words(linear.robust_margin),
    "robust_squared": in_words(linear.robust_squared_error, y="targets"),
    "psat_step": in_words(psat.proximal_step, g="gradient", w0="centre", gamma="step_size"),
    "htl_thm21_printed": in_words(stability.theorem_2_1_gap_printed),
    "htl_thm21_safe": in_words(stability.on_average_gap),
    "htl_A1": in_words(rerm_complexity.theorem_a1_gap),
    "htl_A1_bennett": in_words(rerm_complexity.theorem_a1_gap_bennett),
    "htl_A3": in_words(rerm_complexity.lemma_a3_output_bound),
    "htl_A5": in_words(rerm_complexity.theorem_a5_complexity),
    "htl_A6": in_words(rerm_complexity.theorem_a6_complexity),
    "htl_thm31": in_words(rerm.theorem_3_1_gap),
    "htl_A7": in_words(rerm.theorem_a7_gap),
    "htl_lambda_star": in_words(rerm.theorem_3_2_regularization),
    "htl_thm32_printed": in_words(rerm.theorem_3_2_excess_risk_printed),
    "htl_thm32_full": in_words(rerm.theorem_3_2_excess_risk),
    "htl_B1": in_words(psat.lemma_b1_gradient_difference),
    "htl_Q": in_words(psat.gradient_scale),
    "htl_B4": in_words(psat.lemma_b4_gradient_norm),
    "htl_lem41_first": in_words(psat.lemma_4_1_distance),
    "htl_lem41_second": in_words(psat.lemma_4_1_squared_distance_printed),
    "htl_thm42": in_words(psat_gap.theorem_4_2_gap_printed),
    "htl_thm43_printed": in_words(partial(psat_gap.theorem_4_3_expected_gap, printed=True)),
    "htl_thm43": in_words(psat_gap.theorem_4_3_expected_gap),
    "psat_gap_safe": in_words(stability.psat_expected_gap),
    "rerm_gap_safe": in_words(stability.convex_rerm_gap),
    "kl_inv": in_words(holdout.kl_inverse, q="mean", B="budget"),
    "cp_upper": in_words(holdout.clopper_pearson_upper, k="errors", n="rows"),
    "cp_lower": in_words(holdout.clopper_pearson_lower, k="errors", n="rows"),
    "rad_linear": in_words(
        linear_complexity.robust_linear_complexity,
        W="weight_radius",
        X2="input_rms_norm",
        w0_q="centre_dual_norm",
    ),
    "margin_bound": in_words(
        linear_complexity.margin_bound, ramp="ramp_risk", gamma="margin_scale"
    ),
    "zonotope_margin": in_words(pacbayes.zonotope_margin, v="weights", c="centres", G="generators"),
    "pacbayes_det": deterministic_head,
    "pacbayes_single": in_words(
        pacbayes.single_draw_error_bound,
        q="empirical_error",
        dist_v_w0="prior_distance",
        dist_v_w="posterior_distance",
    ),
}


@pytest.mark.parametrize(
    ("name", "case"),
    [
        pytest.param(name, case, id=f"{name}-{index}")
        for name, cases in VECTORS.items()
        for index, case in enumerate(cases)
    ],
)
def test_formula_matches_its_reference_value(name, case):
    arguments = {key: math.inf if value == "inf" else value for key, value in case["in"].items()}
    result = FORMULAS[name](**arguments)
    if isinstance(result, Terms):
        result = result.total
    elif isinstance(result, np.ndarray):
        result = result.tolist()
    assert result == pytest.approx(case["out"], rel=1e-9, abs=1e-12)
