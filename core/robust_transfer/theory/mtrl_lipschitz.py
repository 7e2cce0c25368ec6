"""Excess robust target risk under a bounded Lipschitz loss: MTRL Theorems 1 and 2.

The tasks share their inputs' law and one true representation, both stages minimise the exact robust
loss, and the sources are assumed (nu, eps)-diverse, with nu = `diversity` and eps =
`diversity_slack`. There are t = `source_tasks` tasks of n = `source_samples` rows each, and
m = `target_samples` target rows. The quantity bounded is excess risk, not a train-test gap.
"""

import math

from robust_transfer.theory.conditions import (
    log_confidence,
    require_count,
    require_non_negative,
    require_positive,
)
from robust_transfer.theory.covering import LogCovering
from robust_transfer.theory.mtrl_attack import UNIT_CONSTANTS, Constants, theorem_7_complexity
from robust_transfer.theory.terms import Terms


def theorem_1_excess_risk(
    *,
    source_complexity: float,
    target_complexity: float,
    loss_bound: float,
    source_samples: float,
    source_tasks: int,
    target_samples: float,
    diversity: float,
    diversity_slack: float,
    delta: float,
) -> Terms:
    """Bound the excess risk by the complexities of the two ROBUST loss classes (Theorem 1).

    With probability ``1 - delta``, for ``x = log(4 / delta)``::

        (8 R_source + 8 b sqrt(x / (n t))) / nu + 8 R_target + 8 b sqrt(x / m) + eps

    The paper's delta is half of this one, as it states the result at ``1 - 2 delta``. R_target is
    the largest over representations. At 95% the bound exceeds b whenever ``m <= 280``.
    """
    require_non_negative(
        source_complexity=source_complexity,
        target_complexity=target_complexity,
        diversity_slack=diversity_slack,
    )
    require_positive(loss_bound=loss_bound, diversity=diversity)
    require_count(
        source_samples=source_samples, source_tasks=source_tasks, target_samples=target_samples
    )
    deviation = 8 * loss_bound * math.sqrt(math.log(4) + log_confidence(delta))
    return Terms(
        {
            "source_complexity": 8 * source_complexity / diversity,
            "source_confidence": deviation / math.sqrt(source_samples * source_tasks) / diversity,
            "target_complexity": 8 * target_complexity,
            "target_confidence": deviation / math.sqrt(target_samples),
            "diversity_slack": diversity_slack,
        }
    )


def theorem_2_excess_risk(
    *,
    source_loss_complexity: float,
    target_loss_complexity: float,
    loss_bound: float,
    loss_lipschitz: float,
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
) -> Terms:
    """Bound the excess risk by the complexities of the two CLEAN loss classes (Theorem 2).

    This is Theorem 1, with R_source from Theorem 3 and R_target from Theorem 7. The target is
    attacked in feature space: for a threat of radius Delta, `feature_covering` is that of a ball of
    radius ``representation_lipschitz * Delta`` in the feature dimension.
    """
    require_positive(
        loss_lipschitz=loss_lipschitz,
        head_lipschitz=head_lipschitz,
        representation_lipschitz=representation_lipschitz,
    )
    source_complexity = theorem_7_complexity(
        loss_complexity=source_loss_complexity,
        samples=source_samples * source_tasks,
        lipschitz=loss_lipschitz * head_lipschitz * representation_lipschitz,
        loss_bound=loss_bound,
        log_covering=input_covering,
        constants=constants,
    )
    target_complexity = theorem_7_complexity(
        loss_complexity=target_loss_complexity,
        samples=target_samples,
        lipschitz=loss_lipschitz * head_lipschitz,
        loss_bound=loss_bound,
        log_covering=feature_covering,
        constants=constants,
    )
    return theorem_1_excess_risk(
        source_complexity=source_complexity,
        target_complexity=target_complexity,
        loss_bound=loss_bound,
        source_samples=source_samples,
        source_tasks=source_tasks,
        target_samples=target_samples,
        diversity=diversity,
        diversity_slack=diversity_slack,
        delta=delta,
    )
