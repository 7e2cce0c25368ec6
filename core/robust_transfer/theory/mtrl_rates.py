"""The two asymptotic rates of MTRL section 3. Without constants or logarithms, only slopes count.

Both are written in terms of a source and a target load::

    u = d C_head / n + d C_representation / (n t)        v = k C_target_head / m

where d and k are the input and feature dimensions, each C is the capacity of a class (such as its
number of parameters), and n, t, m, nu and eps are as in `mtrl_lipschitz`.
"""

import math

from robust_transfer.theory.conditions import require_count, require_non_negative, require_positive
from robust_transfer.theory.terms import Terms


def source_load(
    *,
    input_dimension: int,
    head_capacity: float,
    representation_capacity: float,
    source_samples: float,
    source_tasks: int,
) -> float:
    """Return ``u = d C_head / n + d C_representation / (n t)``."""
    require_count(
        input_dimension=input_dimension, source_samples=source_samples, source_tasks=source_tasks
    )
    require_non_negative(
        head_capacity=head_capacity, representation_capacity=representation_capacity
    )
    capacity_per_task = head_capacity + representation_capacity / source_tasks
    return input_dimension * capacity_per_task / source_samples


def target_load(*, feature_dimension: int, head_capacity: float, target_samples: float) -> float:
    """Return ``v = k C_target_head / m``."""
    require_count(feature_dimension=feature_dimension, target_samples=target_samples)
    require_non_negative(head_capacity=head_capacity)
    return feature_dimension * head_capacity / target_samples


def lipschitz_rate(
    *, source_load: float, target_load: float, diversity: float, diversity_slack: float
) -> Terms:
    """Return the rate under a Lipschitz loss: ``sqrt(u) / nu + sqrt(v) + eps``."""
    require_non_negative(
        source_load=source_load, target_load=target_load, diversity_slack=diversity_slack
    )
    require_positive(diversity=diversity)
    return Terms(
        {
            "source": math.sqrt(source_load) / diversity,
            "target": math.sqrt(target_load),
            "diversity_slack": diversity_slack,
        }
    )


def smooth_rate(
    *,
    source_load: float,
    target_load: float,
    source_risk: float,
    target_risk: float,
    diversity: float,
    diversity_slack: float,
) -> Terms:
    """Return the rate under a smooth loss, which speeds up as the best risks R approach 0.

    ``(sqrt(R_source u) + u) / nu + sqrt(R_target v) + v + eps``.
    """
    require_non_negative(
        source_load=source_load,
        target_load=target_load,
        source_risk=source_risk,
        target_risk=target_risk,
        diversity_slack=diversity_slack,
    )
    require_positive(diversity=diversity)
    return Terms(
        {
            "source_slow": math.sqrt(source_risk * source_load) / diversity,
            "source_fast": source_load / diversity,
            "target_slow": math.sqrt(target_risk * target_load),
            "target_fast": target_load,
            "diversity_slack": diversity_slack,
        }
    )
