"""Exact worst cases of a linear model with one output, and the constants of its losses.

The attack moves an input by up to alpha = `radius` in the l_p norm (p = `order`), and q is dual to
p. If inputs are also clipped to a box, the worst cases are pessimistic rather than exact. Shapes:
weights (d,), inputs (..., d), labels, targets and results (...).
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from robust_transfer.theory.arrays import Floats, finite_array, sign_array
from robust_transfer.theory.conditions import require, require_non_negative
from robust_transfer.theory.norms import dual_order


@dataclass(frozen=True)
class LossConstants:
    """Upper bounds, in Euclidean norms, on the constants that PSAT's bounds need.

    Attributes:
        lipschitz: L, of the loss in the weights.
        smoothness: H, of the weight gradient in the weights.
        input_smoothness: Of the weight gradient in the input. Pair it with a Euclidean radius,
            which for an l-infinity attack is ``alpha sqrt(d)``.
    """

    lipschitz: float
    smoothness: float
    input_smoothness: float


def robust_margin(
    *, weights: ArrayLike, inputs: ArrayLike, labels: ArrayLike, radius: float, order: float
) -> Floats:
    """Return the least margin under attack, ``y w.x - alpha ||w||_q``, for labels of -1 or +1.

    Any decreasing loss of this margin is the exact robust loss.

    >>> float(robust_margin(weights=[3, 4], inputs=[1, 1], labels=1, radius=0.5, order=2))
    4.5
    """
    outputs, reach = _outputs_and_reach(weights, inputs, radius, order)
    return sign_array(labels, "labels") * outputs - reach


def robust_squared_error(
    *, weights: ArrayLike, inputs: ArrayLike, targets: ArrayLike, radius: float, order: float
) -> Floats:
    """Return the largest squared error under attack, ``(|w.x - y| + alpha ||w||_q)^2``.

    The worst perturbation follows the sign of the residual. HTL perturbs against the label, which
    is the same while ``y w.x <= 1``, the range that it assumes.
    """
    outputs, reach = _outputs_and_reach(weights, inputs, radius, order)
    return np.square(np.abs(outputs - finite_array(targets, "targets")) + reach)


def logistic_loss_bound(*, output_bound: float) -> float:
    """Return ``M = log(1 + exp(B))``, the largest logistic loss for outputs within [-B, B]."""
    require_non_negative(output_bound=output_bound)
    return output_bound + math.log1p(math.exp(-output_bound))


def logistic_constants(*, input_norm: float, weight_norm: float) -> LossConstants:
    """Return ``(X, X^2 / 4, 1 + X W / 4)`` for the logistic loss.

    X = `input_norm` bounds every perturbed input, and W = `weight_norm` every iterate.
    """
    require_non_negative(input_norm=input_norm, weight_norm=weight_norm)
    return LossConstants(input_norm, input_norm * input_norm / 4, 1 + input_norm * weight_norm / 4)


def softmax_constants(*, input_norm: float, weight_norm: float) -> LossConstants:
    """Return ``(sqrt(2) X, X^2 / 2, sqrt(2) + X W / 2)`` for a softmax head's cross-entropy.

    X = `input_norm` bounds every perturbed input, and W = `weight_norm` every iterate's operator
    norm.
    """
    require_non_negative(input_norm=input_norm, weight_norm=weight_norm)
    return LossConstants(
        math.sqrt(2) * input_norm,
        input_norm * input_norm / 2,
        math.sqrt(2) + input_norm * weight_norm / 2,
    )


def _outputs_and_reach(
    weights: ArrayLike, inputs: ArrayLike, radius: float, order: float
) -> tuple[Floats, float]:
    """Return ``w.x`` and ``alpha ||w||_q``, the furthest that the attack can move it."""
    require_non_negative(radius=radius)
    w, x = finite_array(weights, "weights"), finite_array(inputs, "inputs")
    require(w.ndim == 1 and x.shape[-1:] == w.shape, "weights (d,) and inputs (..., d)")
    dual = dual_order(order=order)
    # Dividing by the largest entry keeps |w|^q in range when p is close to 1.
    largest = float(np.abs(w).max(initial=0.0))
    norm = largest * float(np.linalg.norm(w / largest, ord=dual)) if largest else 0.0
    return x @ w, radius * norm
