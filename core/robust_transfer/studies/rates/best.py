"""The least population risk of a linear model on a synthetic task, for the excess risk.

The inputs are alike in all directions but the true one. So a model's risk depends only on its
weight along that direction, its length, its bias and the attack's reach, and the search needs at
most three numbers. Weights are (d + 1,), with the bias last, and the risk is convex in them.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from scipy import optimize
from torch import Tensor
from torch.nn.functional import normalize, pad, softshrink

Risk = Callable[[Tensor], float]


def least_risk(risk: Risk, direction: Tensor, limit: float | None, sparse: bool) -> float:
    """Over all weights no longer than the limit. The best have no bias.

    Under an l2 attack they point along the true direction. An linf attack (`sparse`) charges for
    their l1 norm, so they point along that direction with its entries shrunk by one threshold.
    """
    longest = math.log(limit or 1e6)
    lengths = (longest - 30, longest)

    def at(log_length: float, threshold: float = 0.0) -> float:
        unit = normalize(softshrink(direction, threshold), dim=0)
        return risk(math.exp(log_length) * pad(unit, (0, 1)))

    if not sparse:
        return at(_valley(at, lengths))
    # Beyond the second largest entry only the largest is left, and nothing changes.
    thresholds = (0.0, 0.999999 * float(direction.abs().sort().values[-2:][0]))
    # Start where short weights gain most: a poor threshold may have no length that beats zero.
    threshold = _valley(lambda threshold: at(min(longest, -5), threshold), thresholds, 1e-2)
    start = [_valley(lambda log_length: at(log_length, threshold), lengths, 1e-2), threshold]
    return _minimum(lambda point: at(*point), start, bounds=[lengths, thresholds])


def least_risk_near(risk: Risk, direction: Tensor, centre: Tensor, limit: float) -> float:
    """Over the weights within the limit of `centre`, under an l2 attack."""
    bias = pad(torch.zeros_like(direction), (0, 1), value=1.0)
    axes = torch.linalg.qr(torch.stack([pad(direction, (0, 1)), centre, bias], dim=1)).Q
    return _minimum(
        lambda point: risk(centre + limit * axes @ torch.tensor(point)),
        [0.0] * axes.shape[1],
        constraints={"type": "ineq", "fun": lambda point: 1 - point @ point},
    )


def _valley(of: Callable[[float], float], ends: tuple[float, float], within: float = 1e-9) -> float:
    """Where a function with one valley is least."""
    found: Any = optimize.minimize_scalar(of, bounds=ends, options={"xatol": within})
    return float(found.x)


def _minimum(of: Callable[[Any], float], start: list[float], **limits: Any) -> float:
    found: Any = optimize.minimize(of, start, method="SLSQP", tol=1e-11, **limits)
    return float(found.fun)
