"""Task diversity (MTRL Definition 1): a closed form, and the values that a pool allows.

Source tasks are (nu, eps)-diverse if ``E_target(h) <= E_source(h) / nu + eps`` for every
representation h, where E is the excess risk of the best heads on h. Data can only refute this.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from robust_transfer.theory.arrays import Floats, finite_array
from robust_transfer.theory.conditions import require, require_non_negative, require_positive

# The share of the target head's length that rounding may leave outside the sources' span.
_SPAN_TOLERANCE = 1e-9


@dataclass(frozen=True)
class Diversity:
    """A pair that satisfies Definition 1: nu = `diversity` and eps = `slack`."""

    diversity: float
    slack: float


def linear_diversity(
    *, source_heads: ArrayLike, target_head: ArrayLike, feature_energy: float, ridge: float = 0.0
) -> Diversity:
    """Return (nu, eps) for linear heads under the clean squared loss; elsewhere it is a proxy.

    The true source heads are the rows of A (t, k), the true target head is a (k,), and
    `feature_energy` is ``E||h*(x)||^2``::

        s = a' (A'A / t + ridge I)^-1 a        nu = 1 / s        eps = ridge * feature_energy * s

    With no ridge, a must lie in the span of the rows of A, and the inverse is taken there.

    Proof: a head a has excess risk ``a' P a``, for the second moment P of what h misses of h*.
    Cauchy-Schwarz gives ``a a' <= s (A'A / t + ridge I)``; take the trace against P.
    """
    require_non_negative(feature_energy=feature_energy, ridge=ridge)
    heads = finite_array(source_heads, "source_heads")
    target = finite_array(target_head, "target_head")
    require(
        heads.ndim == 2 and heads.size > 0 and heads.shape[1:] == target.shape,
        "source_heads (t, k) and target_head (k,)",
    )
    # A thin SVD never forms the k by k matrix, so wide features cost little.
    _, singular, directions = np.linalg.svd(heads, full_matrices=False)
    spanned = singular > singular[0] * max(heads.shape) * np.finfo(np.float64).eps
    inside = directions[spanned] @ target
    outside = float(np.linalg.norm(target - inside @ directions[spanned]))
    s = float(np.sum(inside**2 / (singular[spanned] ** 2 / len(heads) + ridge)))
    if outside > _SPAN_TOLERANCE * np.linalg.norm(target):
        require(ridge > 0, "ridge > 0, or target_head in the span of source_heads", outside=outside)
        s += outside * outside / ridge
    require(s > 0, "a non-zero target_head")
    return Diversity(diversity=1 / s, slack=ridge * feature_energy * s)


def pool_diversity(*, source_excess: ArrayLike, target_excess: ArrayLike, slack: float) -> float:
    """Return the largest nu that a pool of representations leaves standing, given eps.

    The least ``E_source / (E_target - eps)`` over members with ``E_target > eps``: infinite if
    there are none, and 0 if the pool refutes every nu. A larger pool can only lower it, so it errs
    on the optimistic side.
    """
    require_non_negative(slack=slack)
    source, target = _excess_risks(source_excess, target_excess)
    binding = target > slack
    return float(np.min(source[binding] / (target[binding] - slack), initial=math.inf))


def pool_slack(*, source_excess: ArrayLike, target_excess: ArrayLike, diversity: float) -> float:
    """Return the smallest eps that a pool of representations leaves standing, given nu.

    The largest ``E_target - E_source / nu``, and at least 0. It errs on the optimistic side.
    """
    require_positive(diversity=diversity)
    source, target = _excess_risks(source_excess, target_excess)
    return float(np.max(target - source / diversity, initial=0.0))


def _excess_risks(source_excess: ArrayLike, target_excess: ArrayLike) -> tuple[Floats, Floats]:
    """Check a pool. A measured source excess below 0 is noise, and counts as 0."""
    source = finite_array(source_excess, "source_excess")
    target = finite_array(target_excess, "target_excess")
    require(
        source.ndim == 1 and source.size > 0 and source.shape == target.shape,
        "one source and one target excess risk for each member of a non-empty pool",
    )
    return np.maximum(source, 0.0), target
