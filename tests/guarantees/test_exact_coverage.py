"""Each guarantee against the learners that come closest to breaking it.

In these settings a guarantee's chance of failing is a sum of binomial terms, so it is computed and
not sampled. Each mutation drops one term from the product's own source, and must then fail.
"""

import inspect
import math
import textwrap
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from scipy import special, stats

from robust_transfer import evaluate
from robust_transfer.evaluation import Report
from robust_transfer.theory import (
    formulas,
    holdout,
    linear_complexity,
    pacbayes,
    rerm_complexity,
    stability,
)
from robust_transfer.theory.formulas import FORMULAS

DELTA, ROWS = 0.05, 200
COUNTS = np.arange(ROWS + 1)
FAIR = stats.binom.pmf(COUNTS, ROWS, 0.5)


def bound(name, samples=ROWS, **arguments):
    return float(FORMULAS[name](samples=samples, delta=DELTA, **arguments))


def at_each_error(claim):
    return np.array([claim(count / ROWS) for count in COUNTS])


def worst_rate(name, key, upper=True, **arguments):
    """One fixed model, at its worst true error. An end has half of delta, so it counts twice."""
    ends = at_each_error(lambda mean: bound(name, **{key: mean}, **arguments))
    rates = np.clip(ends + (1e-9 if upper else -1e-9), 0, 1)[:, None]
    fails = ends < rates if upper else ends > rates
    return 2 * (stats.binom.pmf(COUNTS, ROWS, rates) * fails).sum(axis=1).max()


def worst_bracket():
    """Either end of a report's bracket, for one model whose attack and certificates agree."""
    x, y = torch.zeros(ROWS, 1), torch.zeros(ROWS, dtype=torch.long)
    threat = {"name": "linf", "eps": 0.1}
    report = evaluate(torch.nn.Linear(1, 1), x, y, threat=threat, attacks=[])
    wrong = [torch.arange(ROWS) < count for count in COUNTS]
    low, high = np.array([replace(report, broken=w, certified=~w).bracket(DELTA) for w in wrong]).T
    rates = np.linspace(0, 1, 1001)[:, None]
    fails = (rates < low) | (high < rates)
    return (stats.binom.pmf(COUNTS, ROWS, rates) * fails).sum(axis=1).max()


def luckiest(claim, choices):
    """The learner keeps the best of so many unrelated models, each with a true error of 1/2."""
    one = FAIR[at_each_error(partial(claim, choices=choices)) < 0.5].sum()
    return -math.expm1(choices * math.log1p(-one))


def mean_head(error, choices=1, **changes):
    exact = {"draws": 10**12, "distance": 0, "prior_scale": 1, "threshold": 9}
    arguments = {**exact, "sampling_delta": DELTA / 10, **changes}
    return bound("pacbayes", sampled_risk=error, choices=choices, **arguments)


def drawn_head(error, choices=1, prior_distance=0, posterior_distance=0):
    distances = {"prior_distance": prior_distance, "posterior_distance": posterior_distance}
    return bound(
        "pacbayes_single", empirical_error=error, prior_scale=1, choices=choices, **distances
    )


def margin(error, choices=1, complexity=0, scale=1):
    return bound(
        "margin", ramp_risk=error, complexity=complexity, margin_scale=scale, choices=choices
    )


# A memorising learner: the labels are fair coins and each row is a new unit vector of a huge space.
# It moves each row's weight towards that row's label. Its true error is 1/2 whatever it does.


def memorising_mean_head():
    """Each weight moves by three deviations, and a drawn head has to clear one."""
    draws, move = 10**12, 3.0
    error = special.ndtr(1 - move)  # so many draws give the mean exactly
    return float(mean_head(error, draws=draws, distance=move * ROWS**0.5, threshold=1) < 0.5)


def memorising_drawn_head():
    """The draw is Gaussian, so this one case is sampled."""
    noise, move = np.random.default_rng(0).normal(size=(200, ROWS)), 1.0
    claims = [
        drawn_head((move + own <= 0).mean(), 1, np.linalg.norm(move + own), np.linalg.norm(own))
        for own in noise
    ]
    return np.less(claims, 0.5).mean()


def memorising_margin():
    """Weights of length 1 give every row the margin 1/√n."""
    complexity = linear_complexity.robust_linear_complexity(
        weight_radius=1, input_rms_norm=1, samples=ROWS, dimension=10**9, radius=0, order=2
    )
    return float(margin(0, complexity=complexity.total, scale=ROWS**-0.5) < 0.5)


def borderline_mean_head(draws):
    """The head barely errs on half of all inputs, which coincide, and is far from it on the rest.

    A drawn head loses on that half with chance Φ(τ). The rows are so many that they are exact.
    """
    losing = np.arange(draws + 1)
    claim = partial(mean_head, draws=draws, threshold=1, samples=10**12)
    fails = np.array([claim(0.5 * count / draws) for count in losing]) < 0.5
    return stats.binom.pmf(losing, draws, special.ndtr(1))[fails].sum()


def fixed_model_gap(name, **arguments):
    """The learner ignores its rows, and its loss is a fair coin."""
    return FAIR[bound(name, loss_bound=1, **arguments) < 0.5 - COUNTS / ROWS].sum()


def memorising_gap(name, **arguments):
    """Under the loss 1/2 − y w·x and the penalty ‖w‖² / n, each weight is y / 2. The gap is 1/2."""
    return float(bound(name, loss_bound=1, **arguments) < 0.5)


# A changed row moves two weights of the memorising learner by 1/2 each.
MOVED = {"lipschitz": 1, "distance": 0.5**0.5, "squared_distance": 0.5}
STILL = {"lipschitz": 1, "distance": 0, "squared_distance": 0}
# Under a huge penalty the minimiser is 0. A solver that returns the memorising weights is this far.
HUGE, FAR = 1e9, ROWS**0.5 / 2
SETTINGS = {
    "bracket": worst_bracket,
    "holdout": partial(worst_rate, "holdout", "error"),
    "holdout_loss": partial(worst_rate, "holdout_loss", "mean", clip=1),
    "holdout_loss_lower": partial(worst_rate, "holdout_loss_lower", "mean", False, clip=1),
    "pacbayes, luckiest": partial(luckiest, mean_head, 10**4),
    "pacbayes, memorising": memorising_mean_head,
    "pacbayes, few draws": partial(borderline_mean_head, 10),
    "pacbayes, many draws": partial(borderline_mean_head, 400),
    "pacbayes_single, luckiest": partial(luckiest, drawn_head, 10**4),
    "pacbayes_single, memorising": memorising_drawn_head,
    "margin, fixed": partial(luckiest, margin, 1),
    # The bound's factor 3 hides a missing union over any smaller list.
    "margin, luckiest": partial(luckiest, margin, 10**17),
    "margin, memorising": memorising_margin,
    "htl_theorem_a1, fixed": partial(
        fixed_model_gap, "htl_theorem_a1", complexity=0, risk_level=0.5
    ),
    "htl_theorem_a1, memorising": partial(
        memorising_gap, "htl_theorem_a1", complexity=0.5, risk_level=0.5
    ),
    "rerm_stability, fixed": partial(
        fixed_model_gap, "rerm_stability", lipschitz=1, regularization=HUGE
    ),
    "rerm_stability, memorising": partial(
        memorising_gap, "rerm_stability", lipschitz=1, regularization=1 / ROWS
    ),
    "rerm_stability, unsolved": partial(
        memorising_gap,
        "rerm_stability",
        lipschitz=1,
        regularization=HUGE,
        suboptimality=HUGE * FAR**2,
    ),
    "average_stability, fixed": partial(fixed_model_gap, "average_stability", **STILL),
    "average_stability, memorising": partial(memorising_gap, "average_stability", **MOVED),
    "average_stability, unsolved": partial(
        memorising_gap, "average_stability", **STILL, optimization=FAR
    ),
}

_MEAN, _DRAWN = pacbayes.deterministic_error_bound, pacbayes.single_draw_error_bound
_MARGIN, _A1 = linear_complexity.margin_bound, rerm_complexity.theorem_a1_gap
_RERM, _AVERAGE = stability.convex_rerm_gap, formulas._on_average_gap
MUTATIONS = [
    ("bracket", Report.bracket, "delta / 2", "delta"),
    ("holdout", formulas._holdout_error, "delta=delta / 2", "delta=delta"),
    ("holdout", holdout.clopper_pearson_upper, "float(errors + 1)", "errors + 0.9"),
    ("holdout_loss", formulas._holdout_loss, "delta=delta / 2", "delta=delta"),
    ("holdout_loss_lower", formulas._holdout_loss, "delta=delta / 2", "delta=delta"),
    ("pacbayes, luckiest", pacbayes.kl_budget, "2 * choices", "2"),
    ("pacbayes, luckiest", _MEAN, "choices=choices", "choices=1"),
    ("pacbayes, memorising", pacbayes.kl_budget, "divergence / samples", "0"),
    ("pacbayes, few draws", _MEAN, "log_confidence(sampling_delta) / draws", "0"),
    ("pacbayes, many draws", _MEAN, "/ float(scipy.special.ndtr(threshold))", ""),
    ("pacbayes_single, luckiest", _DRAWN, "choices=choices", "choices=1"),
    ("pacbayes_single, memorising", pacbayes.gaussian_divergence, "ratio / 2", "ratio / 4"),
    ("margin, fixed", _MARGIN, "3 * math.sqrt", "0 * math.sqrt"),
    ("margin, luckiest", _MARGIN, "2 * choices", "2"),
    ("margin, memorising", _MARGIN, "2 * complexity / margin_scale", "2 * complexity"),
    ("htl_theorem_a1, fixed", _A1, "3 * math.sqrt", "0 * math.sqrt"),
    ("htl_theorem_a1, memorising", _A1, "2 * complexity", "0"),
    ("rerm_stability, fixed", _RERM, "loss_bound * spread", "0"),
    ("rerm_stability, memorising", _RERM, "(regularization * samples)", "math.inf"),
    ("rerm_stability, unsolved", _RERM, "suboptimality / regularization", "0"),
    ("average_stability, fixed", stability.on_average_gap, "spread * loss_bound", "loss_bound"),
    ("average_stability, memorising", _AVERAGE, "=lipschitz", "=0 * lipschitz"),
    ("average_stability, unsolved", _AVERAGE, "2 * lipschitz * optimization", "0"),
]


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_guarantee_fails_no_more_often_than_delta(setting):
    assert SETTINGS[setting]() <= DELTA


@pytest.mark.parametrize(
    ("setting", "function", "term", "weaker"), MUTATIONS, ids=lambda v: getattr(v, "__name__", v)
)
def test_it_fails_more_often_once_a_term_is_dropped(setting, function, term, weaker, monkeypatch):
    source, scope = textwrap.dedent(inspect.getsource(function)), dict(function.__globals__)
    assert term in source
    exec(source.replace(term, weaker), scope)
    monkeypatch.setattr(function, "__code__", scope[function.__name__].__code__)
    assert SETTINGS[setting]() > 1.1 * DELTA
