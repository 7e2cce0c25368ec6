"""The steps that the guarantees rest on, and their coverage where the true risk is known."""

import math

import numpy as np
import pytest
from scipy import optimize, special, stats

from robust_transfer.theory import linear_complexity, pacbayes, psat, rerm_complexity, stability

DELTA = 0.05


@pytest.mark.parametrize("samples", [1, 2, 3, 7, 8, 200, 5000])
def test_budget_pays_for_maurers_moment_at_every_sample_size(samples):
    errors = np.arange(samples + 1)
    moment = stats.binom.pmf(errors, samples, errors / samples).sum()
    budget = pacbayes.kl_budget(divergence=0, samples=samples, delta=DELTA).total
    assert moment <= DELTA * math.exp(samples * budget) * (1 + 1e-12)


def test_gaussian_divergence_matches_integration():
    posterior, prior = stats.norm(1.2, 0.5), stats.norm(0, 0.5)
    grid, width = np.linspace(-5, 7, 2001, retstep=True)
    integral = special.rel_entr(posterior.pdf(grid), prior.pdf(grid)).sum() * width
    assert pacbayes.gaussian_divergence(distance=1.2, prior_scale=0.5) == pytest.approx(integral)


def test_error_bounds_cover_a_trained_linear_classifier():
    """With ``y x ~ N(mean, I)`` under an l2 attack, every head's robust error is a normal tail."""
    rng = np.random.default_rng(0)
    samples, radius, scale, threshold, trials = 400, 0.2, 0.3, 0.5, 150
    mean, centre = np.array([1.8, 0.0, 0.0]), np.array([1.5, 0.5, 0.0])

    def true_error(head):
        return special.ndtr(radius - head @ mean / np.linalg.norm(head))

    def margins(heads, rows):
        return heads @ rows.T - radius * np.linalg.norm(heads, axis=-1, keepdims=True)

    bounds, truths, naive_failures = [], [], 0
    for _ in range(trials):
        rows = mean + rng.normal(size=(samples, 3))
        move = rows.mean(axis=0) - centre
        head = centre + move / max(1, np.linalg.norm(move))
        drawn, *draws = head + scale * rng.normal(size=(201, 3))
        limits = threshold * scale * (np.linalg.norm(rows, axis=1) + radius)
        shared = {"samples": samples, "delta": DELTA}
        deterministic = pacbayes.deterministic_error_bound(
            sampled_risk=(margins(np.array(draws), rows) <= limits).mean(),
            draws=len(draws),
            distance=np.linalg.norm(head - centre),
            prior_scale=scale,
            threshold=threshold,
            sampling_delta=0.01,
            **shared,
        )
        single = pacbayes.single_draw_error_bound(
            empirical_error=(margins(drawn, rows) <= 0).mean(),
            prior_distance=np.linalg.norm(drawn - centre),
            posterior_distance=np.linalg.norm(drawn - head),
            prior_scale=scale,
            **shared,
        )
        complexity = linear_complexity.robust_linear_complexity(
            weight_radius=1,
            input_rms_norm=math.sqrt((rows**2).sum(axis=1).mean()),
            samples=samples,
            dimension=3,
            radius=radius,
            order=2,
            centre_dual_norm=np.linalg.norm(centre),
        )
        ramp = linear_complexity.ramp_loss(margins=margins(head, rows), margin_scale=2).mean()
        margin = linear_complexity.margin_bound(
            ramp_risk=ramp, complexity=complexity.total, margin_scale=2, **shared
        )
        bounds.append([deterministic, single, margin.total])
        truths.append([true_error(head), true_error(drawn), true_error(head)])
        naive_failures += (margins(head, rows) <= 0).mean() < true_error(head)
    assert (np.less(bounds, truths).mean(axis=0) <= DELTA).all()
    assert np.mean(bounds, axis=0).max() < 0.6
    assert naive_failures / trials > 4 * DELTA


def test_stability_bounds_cover_regularised_robust_logistic_regression():
    """At x = 1 the solution depends only on the count of positive labels, so all is exact."""
    samples, positive, radius, regularization = 400, 0.8, 0.1, 1.0
    lipschitz, counts = 1 + radius, np.arange(samples + 1)

    def risk(weight, share):
        attack = radius * np.abs(weight)
        losses = np.logaddexp(0, attack - weight), np.logaddexp(0, attack + weight)
        return share * losses[0] + (1 - share) * losses[1]

    def fit(share):
        return optimize.minimize_scalar(
            lambda weight: risk(weight, share) + regularization * weight**2,
            bounds=(-2, 2),
            options={"xatol": 1e-9},
        ).x

    weights = np.array([fit(count / samples) for count in counts])
    gaps = risk(weights, positive) - risk(weights, counts / samples)
    chances = stats.binom.pmf(counts, samples, positive)
    largest_weight = rerm_complexity.lemma_a3_output_bound(
        empirical_auxiliary_risk=math.log(2), regularization=regularization, kernel_bound=1
    )
    assert np.abs(weights).max() <= largest_weight
    shared = {"loss_bound": risk(-largest_weight, 1), "samples": samples, "delta": DELTA}

    uniform = stability.convex_rerm_gap(
        lipschitz=lipschitz, regularization=regularization, **shared
    )
    moves = lipschitz * np.abs(np.diff(weights))
    assert moves.max() <= uniform.parts["stability"]
    flips = 2 * positive * (1 - positive) * stats.binom.pmf(counts[:-1], samples - 1, positive)
    on_average = stability.on_average_gap(
        first_moment=flips @ moves, second_moment=flips @ moves**2, **shared
    )
    for bound in uniform, on_average:
        assert bound.total < math.log(2) / 2
        assert chances[gaps > bound.total].sum() <= DELTA
    assert chances[gaps > uniform.parts["stability"] / 2].sum() > DELTA

    inexact = stability.convex_rerm_gap(
        lipschitz=lipschitz, regularization=regularization, suboptimality=0.01, **shared
    )
    reached = weights + math.sqrt(0.01 / regularization)
    shifted_gaps = risk(reached, positive) - risk(reached, counts / samples)
    assert np.abs(shifted_gaps - gaps).max() <= inexact.parts["optimization"]


@pytest.mark.parametrize("samples", [10, 1000, 10**6])
@pytest.mark.parametrize("risk_level", [1e-4, 0.05, 0.5])
def test_theorem_a1_covers_one_bernoulli_loss_and_its_lines_are_ordered(samples, risk_level):
    case = {"risk_level": risk_level, "loss_bound": 1, "samples": samples, "delta": DELTA}
    sharp = rerm_complexity.theorem_a1_gap_bennett(complexity=0, **case).total
    assert sharp <= rerm_complexity.theorem_a1_gap(complexity=0, **case).total
    assert stats.binom.cdf(samples * (risk_level - sharp), samples, risk_level) <= DELTA


@pytest.mark.parametrize("radius", [0.0, 0.05])
def test_psat_stays_within_its_expected_distance_gradient_and_gap(radius):
    rng = np.random.default_rng(1)
    runs, samples, steps, regularization = 4000, 10, 30, 1.0
    lipschitz = 1 + radius
    labels = rng.choice([-1.0, 1.0], size=(runs, samples))
    neighbour = np.concatenate([rng.choice([-1.0, 1.0], size=(runs, 1)), labels[:, 1:]], axis=1)
    both, weights = np.stack([labels, neighbour]), np.zeros((2, runs))

    def gradients(label):
        worst = label - radius * np.sign(weights)
        return -worst * special.expit(-worst * weights)

    for step in range(1, steps + 1):
        weights = psat.proximal_step(
            weights=weights,
            gradient=gradients(both[:, np.arange(runs), rng.integers(samples, size=runs)]),
            centre=0,
            step_size=1 / step,
            regularization=regularization,
        )

    def loss(label):
        return np.logaddexp(0, radius * np.abs(weights[0, :, None]) - label * weights[0, :, None])

    gap = loss(np.array([-1, 1])).mean() - loss(labels).mean()
    distance = np.abs(weights[0] - weights[1]).mean()
    curvature = {
        "smoothness": lipschitz**2 / 4,
        "input_smoothness": 1 + lipschitz**2 / (4 * regularization),
        "radius": radius,
    }
    run = {"initial_objective": math.log(2), "gradient_variance": lipschitz**2, "steps": steps}
    sample = {"regularization": regularization, "samples": samples}
    expected_gap = stability.psat_expected_gap(lipschitz=lipschitz, **curvature, **sample)
    assert 0 < gap <= lipschitz * distance <= expected_gap.total < math.log(2)
    assert distance <= psat.lemma_4_1_distance(**run, **curvature, **sample).total
    gradient_norm = np.abs(gradients(both[:, :, 0])).mean()
    assert gradient_norm <= psat.lemma_b4_gradient_norm(**run, **curvature).total


def test_proximal_step_solves_its_subproblem():
    weights, gradient, centre = np.random.default_rng(2).normal(size=(3, 4))

    def objective(point):
        proximity = np.sum((point - weights) ** 2) / (2 * 0.3)
        return gradient @ point + proximity + 2.5 * np.sum((point - centre) ** 2) / 2

    step = psat.proximal_step(
        weights=weights, gradient=gradient, centre=centre, step_size=0.3, regularization=2.5
    )
    assert step == pytest.approx(optimize.minimize(objective, weights).x, abs=1e-5)
