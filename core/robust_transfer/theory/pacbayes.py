"""PAC-Bayes-kl guarantees for a linear head on frozen features, through certified enclosures.

The prior is ``N(w0, s^2 I)`` and the posterior ``N(w, s^2 I)``, with s = `prior_scale`. The prior,
the features and their enclosures must owe nothing to the m = `samples` independent rows, except
for a pick among K = `choices` candidates listed in advance (of s, tau, w0 and so on). Everything
rests on Maurer's inequality ``E exp(m kl(empirical risk, risk)) <= 2 sqrt(m)``, and holds with
probability ``1 - delta``.
"""

import math

import numpy as np
import scipy  # it loads `special`, which is slow to import, on first use
from numpy.typing import ArrayLike

from robust_transfer.theory.arrays import Floats, finite_array, sign_array
from robust_transfer.theory.conditions import (
    log_confidence,
    require,
    require_count,
    require_finite,
    require_fraction,
    require_non_negative,
    require_positive,
    require_probability,
)
from robust_transfer.theory.holdout import kl_inverse
from robust_transfer.theory.terms import Terms


def zonotope_margin(
    *, weights: ArrayLike, centres: ArrayLike, generators: ArrayLike, labels: ArrayLike
) -> Floats:
    """Return the least margin over ``{c + sum_j e_j g_j : |e_j| <= 1}``.

    ``y v.c - sum_j |v.g_j|``. Shapes: weights (k,), centres (..., k), generators (..., j, k),
    labels of -1 or +1 and result (...). With several classes, take the least over rivals of the
    margin of ``v_label - v_rival``.
    """
    v = finite_array(weights, "weights")
    c, g = finite_array(centres, "centres"), finite_array(generators, "generators")
    require(
        v.ndim == 1 and g.ndim >= 2 and c.shape[-1:] == g.shape[-1:] == v.shape,
        "weights (k,), centres (..., k) and generators (..., j, k)",
    )
    margins = sign_array(labels, "labels") * (c @ v) - np.abs(g @ v).sum(axis=-1)
    return np.asarray(margins, dtype=np.float64)


def gaussian_divergence(*, distance: float, prior_scale: float) -> float:
    """Return ``KL(posterior, prior) = distance^2 / (2 s^2)``, for ``distance = ||w - w0||``."""
    require_non_negative(distance=distance)
    require_positive(prior_scale=prior_scale)
    ratio = distance / prior_scale
    return ratio * ratio / 2


def kl_budget(*, divergence: float, samples: float, delta: float, choices: int = 1) -> Terms:
    """Return ``(divergence + log(2 K sqrt(m) / delta)) / m``, the budget for `kl_inverse`."""
    require_finite(divergence=divergence)
    require_count(samples=samples, choices=choices)
    confidence = math.log(2 * choices) + math.log(samples) / 2 + log_confidence(delta)
    return Terms({"divergence": divergence / samples, "confidence": confidence / samples})


def gibbs_risk_bound(
    *, empirical_risk: float, divergence: float, samples: float, delta: float, choices: int = 1
) -> float:
    """Bound the posterior's mean loss in [0, 1]: ``kl_inverse(empirical_risk, kl_budget)``.

    `empirical_risk` is the posterior mean of the training loss, with the worst case taken afresh
    for each head. Attacking the averaged loss instead gives a value that is too low.
    """
    require_fraction(empirical_risk=empirical_risk)
    require_non_negative(divergence=divergence)
    budget = kl_budget(divergence=divergence, samples=samples, delta=delta, choices=choices)
    return kl_inverse(mean=empirical_risk, budget=budget.total)


def deterministic_error_bound(
    *,
    sampled_risk: float,
    draws: int,
    distance: float,
    prior_scale: float,
    threshold: float,
    samples: float,
    delta: float,
    sampling_delta: float,
    choices: int = 1,
) -> float:
    """Bound the certified error of the posterior's mean w, the head that training returns.

    ::

        q = kl_inverse(sampled_risk, log(1 / sampling_delta) / draws)
        min(1, gibbs_risk_bound(q, at delta - sampling_delta) / Phi(tau))

    A head v loses on a row if its certified margin is at most ``tau s B``, with tau = `threshold`
    and B a bound on the feature norm over that row's enclosure (a bias counts as a feature; use
    ``sqrt(2) B`` for several classes). `sampled_risk` averages this loss over the rows and over
    `draws` independent heads, drawn after w, s and tau are settled. `sampling_delta` is the share
    of `delta` spent on that average.

    Proof: where w errs at a point z of the enclosure, a drawn head's margin at z is Gaussian with
    mean at most 0 and deviation at most ``s B``, so it loses with probability at least Phi(tau).
    """
    require_fraction(sampled_risk=sampled_risk)
    require_count(draws=draws)
    require_non_negative(threshold=threshold)
    require_probability(delta=delta)
    require(
        0 < sampling_delta < delta,
        "0 < sampling_delta < delta",
        sampling_delta=sampling_delta,
        delta=delta,
    )
    gibbs_risk = gibbs_risk_bound(
        empirical_risk=kl_inverse(mean=sampled_risk, budget=log_confidence(sampling_delta) / draws),
        divergence=gaussian_divergence(distance=distance, prior_scale=prior_scale),
        samples=samples,
        delta=delta - sampling_delta,
        choices=choices,
    )
    return min(1.0, gibbs_risk / float(scipy.special.ndtr(threshold)))


def single_draw_error_bound(
    *,
    empirical_error: float,
    prior_distance: float,
    posterior_distance: float,
    prior_scale: float,
    samples: float,
    delta: float,
    choices: int = 1,
) -> float:
    """Bound the certified error of ONE head v drawn from the posterior.

    ``kl_inverse(empirical_error, max(0, kl_budget))``, with the log density ratio
    ``(||v - w0||^2 - ||v - w||^2) / (2 s^2)`` for divergence. The two norms are `prior_distance`
    and `posterior_distance`. The draw is part of the probability, so every draw that was looked at
    counts in `choices`.

    Proof: changing measure from posterior to prior turns the mean of
    ``exp(m kl - log density ratio)`` into Maurer's; Markov's inequality finishes.
    """
    require_fraction(empirical_error=empirical_error)
    require_non_negative(prior_distance=prior_distance, posterior_distance=posterior_distance)
    from_prior = gaussian_divergence(distance=prior_distance, prior_scale=prior_scale)
    from_posterior = gaussian_divergence(distance=posterior_distance, prior_scale=prior_scale)
    budget = kl_budget(
        divergence=from_prior - from_posterior, samples=samples, delta=delta, choices=choices
    )
    return kl_inverse(mean=empirical_error, budget=max(0.0, budget.total))
