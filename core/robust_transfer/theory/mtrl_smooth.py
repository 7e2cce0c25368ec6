"""Excess robust target risk under a smooth non-negative loss: MTRL Theorems 4 and 5.

The setting and the symbols n, t, m, nu and eps are those of `mtrl_lipschitz`. On each side, R is
the robust risk of the true predictor (`source_risk`, `target_risk`) and ``K = sqrt(r* / b)`` comes
from the fixed point r* of that side's local complexity (`source_slope`, `target_slope`). Results
hold with probability ``1 - delta``, and ``x = log(4 / delta)``. One stage of learning costs::

    E(R, K, N) = sqrt(R) (6 sqrt(b x / N) + 146 K) + 102 b x / N + 217 K^2

The constants come from Watkins et al., "Optimistic Rates for Multi-Task Representation Learning".
"""

import math

from robust_transfer.theory.conditions import (
    log_confidence,
    require_count,
    require_non_negative,
    require_positive,
)
from robust_transfer.theory.covering import LogCovering
from robust_transfer.theory.mtrl_attack import UNIT_CONSTANTS, Constants, local_slope
from robust_transfer.theory.terms import Terms


def theorem_4_excess_risk(
    *,
    source_risk: float,
    target_risk: float,
    source_slope: float,
    target_slope: float,
    loss_bound: float,
    source_samples: float,
    source_tasks: int,
    target_samples: float,
    diversity: float,
    diversity_slack: float,
    delta: float,
    chained: bool = False,
) -> Terms:
    """Bound the excess risk by the fixed points of the two local complexities (Theorem 4).

    With ``D = E(R_source, K_source, n t) / nu + eps``, the printed constants give::

        D + sqrt(R_target) (9 sqrt(b x / m) + 219 K_target) + 171 b x / m + 10983.5 K_target^2

    `chained` instead applies the one-stage bound twice, and leaves the square root unexpanded::

        D + E(R_target + D, K_target, m)
    """
    require_non_negative(
        source_risk=source_risk,
        target_risk=target_risk,
        source_slope=source_slope,
        target_slope=target_slope,
        diversity_slack=diversity_slack,
    )
    require_positive(loss_bound=loss_bound, diversity=diversity)
    require_count(
        source_samples=source_samples, source_tasks=source_tasks, target_samples=target_samples
    )
    bx = loss_bound * (math.log(4) + log_confidence(delta))
    source_slow, source_fast = _stage(source_risk, source_slope, bx / source_samples / source_tasks)
    noise = bx / target_samples
    if chained:
        inherited = (source_slow + source_fast) / diversity + diversity_slack
        target_slow, target_fast = _stage(target_risk + inherited, target_slope, noise)
    else:
        target_slow = math.sqrt(target_risk) * (9 * math.sqrt(noise) + 219 * target_slope)
        target_fast = 171 * noise + 21967 / 2 * target_slope * target_slope
    return Terms(
        {
            "source_slow": source_slow / diversity,
            "source_fast": source_fast / diversity,
            "target_slow": target_slow,
            "target_fast": target_fast,
            "diversity_slack": diversity_slack,
        }
    )


def theorem_5_excess_risk(
    *,
    source_risk: float,
    target_risk: float,
    source_predictor_complexity: float,
    target_predictor_complexity: float,
    loss_bound: float,
    smoothness: float,
    head_lipschitz: float,
    representation_lipschitz: float,
    input_covering: LogCovering,
    feature_covering: LogCovering,
    source_samples: float,
    source_tasks: int,
    target_samples: float,
    diversity: float,
    diversity_slack: float,
    delta: float,
    constants: Constants = UNIT_CONSTANTS,
    chained: bool = False,
) -> Terms:
    """Bound the excess risk by the complexities of the two clean predictor classes (Theorem 5).

    This is Theorem 4, with K_source from Theorem 6 and K_target from Theorem 8. The coverings are
    as in `mtrl_lipschitz.theorem_2_excess_risk`.
    """
    require_positive(
        head_lipschitz=head_lipschitz, representation_lipschitz=representation_lipschitz
    )
    source_slope = local_slope(
        predictor_complexity=source_predictor_complexity,
        samples=source_samples * source_tasks,
        lipschitz=head_lipschitz * representation_lipschitz,
        loss_bound=loss_bound,
        smoothness=smoothness,
        log_covering=input_covering,
        constants=constants,
    )
    target_slope = local_slope(
        predictor_complexity=target_predictor_complexity,
        samples=target_samples,
        lipschitz=head_lipschitz,
        loss_bound=loss_bound,
        smoothness=smoothness,
        log_covering=feature_covering,
        constants=constants,
    )
    return theorem_4_excess_risk(
        source_risk=source_risk,
        target_risk=target_risk,
        source_slope=source_slope,
        target_slope=target_slope,
        loss_bound=loss_bound,
        source_samples=source_samples,
        source_tasks=source_tasks,
        target_samples=target_samples,
        diversity=diversity,
        diversity_slack=diversity_slack,
        delta=delta,
        chained=chained,
    )


def _stage(risk: float, slope: float, noise: float) -> tuple[float, float]:
    """Split E into the part that vanishes with the risk and the rest; `noise` is b x / N."""
    slow = math.sqrt(risk) * (6 * math.sqrt(noise) + 146 * slope)
    return slow, 102 * noise + 217 * slope * slope
