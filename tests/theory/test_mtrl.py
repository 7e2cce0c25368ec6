"""MTRL's covering lemmas by brute force, and the way its theorems fit together."""

import itertools
import math

import numpy as np
import pytest

from robust_transfer.theory import covering, mtrl_attack, mtrl_lipschitz, mtrl_smooth
from robust_transfer.theory.conditions import ConditionViolated

RADIUS = 0.5
FREQUENCY = 4.0
POINTS = np.array([-1.0, 0.2, 1.1])
LABELS = np.array([1.0, -1.0, 1.0])[:, None]
EVERY_SHIFT = np.linspace(-RADIUS, RADIUS, 2001)


def predictions(seed, shifts):
    """Ten waves of amplitude at most 1, alike on the clean points; shape (wave, point, shift)."""
    rng = np.random.default_rng(seed)
    amplitudes = rng.uniform(-1, 1, (10, len(POINTS), 1))
    return amplitudes * np.sin(FREQUENCY * shifts) + 0.1 * POINTS[:, None]


def shifts_covering(scale):
    cells = round(math.exp(covering.log_covering_cube(dimension=1, radius=RADIUS, scale=scale)))
    return RADIUS * ((2 * np.arange(cells) + 1) / cells - 1)


def covering_number(values, scale, *, mean_square=False):
    """The fewest rows that have every row within `scale`, by trying every subset."""
    rows = values.reshape(len(values), -1)
    gaps = np.abs(rows[:, None] - rows[None])
    near = (np.sqrt((gaps**2).mean(axis=2)) if mean_square else gaps.max(axis=2)) <= scale
    subsets = np.array(list(itertools.product([0, 1], repeat=len(rows))))
    return subsets[(subsets @ near).all(axis=1)].sum(axis=1).min()


@pytest.mark.parametrize("seed", range(4))
def test_lemma_1_holds_and_needs_the_inflated_sample(seed):
    def losses(shifts):
        return np.logaddexp(0, -LABELS * predictions(seed, shifts))

    robust, sizes = losses(EVERY_SHIFT).max(axis=2), set()
    for scale in (0.03, 0.1, 0.2, 0.4, 0.8, 1.6):
        inflated = losses(shifts_covering(scale / (2 * FREQUENCY)))
        sizes.add(size := covering_number(robust, scale))
        assert size <= covering_number(inflated, scale / 2)
    assert len(sizes) >= 3
    assert covering_number(robust, 0.1) > covering_number(losses(np.zeros(1)), 0.05)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kept", [6, 10])
def test_lemma_3_holds_and_needs_the_inflated_sample(seed, kept):
    smoothness = 0.25
    robust = np.logaddexp(0, -LABELS * predictions(seed, EVERY_SHIFT)).max(axis=2)
    local = np.argsort(robust.mean(axis=1))[:kept]
    risk_level = robust[local].mean(axis=1).max()
    sizes = set()
    for scale in (0.02, 0.1, 0.2, 0.5, 2.0, 5.0):
        inner = scale / (2 * math.sqrt(12 * smoothness * risk_level))
        inflated = predictions(seed, shifts_covering(inner / FREQUENCY))[local]
        sizes.add(size := covering_number(robust[local], scale, mean_square=True))
        assert size <= covering_number(inflated, inner)
    assert len(sizes) >= 3
    clean = predictions(seed, np.zeros(1))[local]
    assert covering_number(robust[local], 0.02, mean_square=True) > covering_number(clean, 0)


@pytest.mark.parametrize("scale", [0.01, 0.13, 0.5, 3.0])
def test_the_cube_grid_covers_and_beats_the_volume_bound(scale):
    distances = np.abs(EVERY_SHIFT[:, None] - shifts_covering(scale)).min(axis=1)
    assert distances.max() <= scale + 1e-12
    case = {"dimension": 3, "radius": RADIUS, "scale": scale}
    assert covering.log_covering_cube(**case) <= covering.log_covering_ball(**case)


@pytest.mark.parametrize("order", [1, 2, math.inf])
@pytest.mark.parametrize("scale", [0.2, 0.7, 2.5])
def test_a_greedy_cover_is_within_the_volume_bound(order, scale):
    points = np.random.default_rng(0).uniform(-1, 1, (3000, 2))
    points, centres = points[np.linalg.norm(points, order, axis=1) <= 1], 0
    while len(points):
        points = points[np.linalg.norm(points - points[0], order, axis=1) > scale]
        centres += 1
    assert math.log(centres) <= covering.log_covering_ball(dimension=2, radius=1, scale=scale)


@pytest.mark.parametrize("count", [covering.log_covering_ball, covering.log_covering_cube])
def test_covering_numbers_survive_a_ratio_beyond_floats(count):
    assert count(dimension=1, radius=1e200, scale=1e-200) == pytest.approx(
        400 * math.log(10), abs=1
    )


def test_inflation_takes_any_threats_covering_number():
    case = {"samples": 100, "lipschitz": 2, "loss_bound": 1}
    seven_moves = covering.log_inflated_size(log_covering=lambda _: math.log(7), **case)
    assert seven_moves == pytest.approx(math.log(700))
    scale = covering.log_inflated_size(log_covering=lambda scale: scale, **case) - math.log(100)
    assert scale == pytest.approx(math.e / 80)
    with pytest.raises(ConditionViolated, match="log_covering_number"):
        covering.log_inflated_size(log_covering=lambda _: math.inf, **case)


INPUTS = covering.ball_covering(dimension=784, radius=0.1)
FEATURES = covering.ball_covering(dimension=8, radius=0.5)
SOURCE = {"samples": 5000, "log_covering": INPUTS, "loss_bound": 2}
TARGET = {"samples": 200, "log_covering": FEATURES, "loss_bound": 2}
TASKS = {
    "loss_bound": 2,
    "source_samples": 500,
    "source_tasks": 10,
    "target_samples": 200,
    "diversity": 0.5,
    "diversity_slack": 0.01,
    "delta": 0.05,
}
MODEL = {
    "head_lipschitz": 3,
    "representation_lipschitz": 5,
    "input_covering": INPUTS,
    "feature_covering": FEATURES,
}


def test_theorem_2_attacks_the_source_at_its_inputs_and_the_target_at_its_features():
    source = mtrl_attack.theorem_7_complexity(loss_complexity=0.1, lipschitz=30, **SOURCE)
    target = mtrl_attack.theorem_7_complexity(loss_complexity=0.2, lipschitz=6, **TARGET)
    assert mtrl_lipschitz.theorem_2_excess_risk(
        source_loss_complexity=0.1, target_loss_complexity=0.2, loss_lipschitz=2, **MODEL, **TASKS
    ) == mtrl_lipschitz.theorem_1_excess_risk(
        source_complexity=source, target_complexity=target, **TASKS
    )


@pytest.mark.parametrize("chained", [False, True])
def test_theorem_5_pairs_each_slope_with_its_own_sample(chained):
    source = mtrl_attack.local_slope(predictor_complexity=0.1, lipschitz=15, smoothness=1, **SOURCE)
    target = mtrl_attack.local_slope(predictor_complexity=0.2, lipschitz=3, smoothness=1, **TARGET)
    shared = TASKS | {"source_risk": 0.1, "target_risk": 0.3, "chained": chained}
    assert mtrl_smooth.theorem_5_excess_risk(
        source_predictor_complexity=0.1,
        target_predictor_complexity=0.2,
        smoothness=1,
        **MODEL,
        **shared,
    ) == mtrl_smooth.theorem_4_excess_risk(source_slope=source, target_slope=target, **shared)


def test_a_complexity_below_the_floor_is_raised_to_it():
    floor = math.e * 2 / (4 * math.sqrt(200))
    assert mtrl_attack.theorem_7_complexity(
        loss_complexity=0, lipschitz=1, **TARGET
    ) == pytest.approx(
        mtrl_attack.theorem_7_complexity(
            loss_complexity=floor, lipschitz=1, apply_floor=False, **TARGET
        )
    )
