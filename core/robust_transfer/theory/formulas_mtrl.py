"""MTRL's results as functions of plain numbers, for the calculator and the bound plugins.

A threat is a Euclidean ball of `radius` in `dimension` dimensions. For any other, `log_covering` is
its log covering number at the theorem's `covering.inflation_scale`. C = `leading_constant`,
c = `scale_constant` and beta = `shattering` are the constants that the paper leaves open.
"""

from robust_transfer.theory import mtrl_attack, mtrl_lipschitz, mtrl_rates, mtrl_smooth
from robust_transfer.theory.covering import LogCovering, ball_covering, log_inflated_size
from robust_transfer.theory.mtrl_attack import Constants
from robust_transfer.theory.terms import Terms


def _covering(dimension: int, radius: float, log_covering: float | None = None) -> LogCovering:
    if log_covering is None:
        return ball_covering(dimension=dimension, radius=radius)
    return lambda scale: log_covering


def _constants(leading_constant: float, scale_constant: float, shattering: float) -> Constants:
    return Constants(covering=leading_constant, scale=scale_constant, shattering=shattering)


def inflated_size(
    *,
    samples: float,
    lipschitz: float,
    loss_bound: float,
    dimension: int,
    radius: float,
    log_covering: float | None = None,
    scale_constant: float = 1.0,
) -> float:
    """The log size of the sample once each row is replaced by a cover of its threat."""
    return log_inflated_size(
        samples=samples,
        lipschitz=lipschitz,
        loss_bound=loss_bound,
        log_covering=_covering(dimension, radius, log_covering),
        scale_constant=scale_constant,
    )


def attack_factor(
    *,
    samples: float,
    lipschitz: float,
    loss_bound: float,
    dimension: int,
    radius: float,
    log_covering: float | None = None,
    resolution: float = 0.5,
    leading_constant: float = 1.0,
    scale_constant: float = 1.0,
    shattering: float = 1.0,
) -> float:
    """Lambda, by which an attack multiplies a clean complexity."""
    log_size = inflated_size(
        samples=samples,
        lipschitz=lipschitz,
        loss_bound=loss_bound,
        dimension=dimension,
        radius=radius,
        log_covering=log_covering,
        scale_constant=scale_constant,
    )
    constants = _constants(leading_constant, scale_constant, shattering)
    return mtrl_attack.attack_factor(
        resolution=resolution, samples=samples, log_size=log_size, constants=constants
    )


def robust_complexity(
    *,
    loss_complexity: float,
    samples: float,
    lipschitz: float,
    loss_bound: float,
    dimension: int,
    radius: float,
    log_covering: float | None = None,
    leading_constant: float = 1.0,
    scale_constant: float = 1.0,
    shattering: float = 1.0,
) -> float:
    """Complexity of the robust losses, from that of the clean ones. `samples` counts all tasks."""
    return mtrl_attack.theorem_7_complexity(
        loss_complexity=loss_complexity,
        samples=samples,
        lipschitz=lipschitz,
        loss_bound=loss_bound,
        log_covering=_covering(dimension, radius, log_covering),
        constants=_constants(leading_constant, scale_constant, shattering),
    )


def local_complexity(
    *,
    predictor_complexity: float,
    risk_level: float,
    samples: float,
    lipschitz: float,
    smoothness: float,
    loss_bound: float,
    dimension: int,
    radius: float,
    log_covering: float | None = None,
    leading_constant: float = 1.0,
    scale_constant: float = 1.0,
    shattering: float = 1.0,
) -> float:
    """Complexity of the robust losses up to a risk level. `samples` counts all tasks."""
    slope = mtrl_attack.local_slope(
        predictor_complexity=predictor_complexity,
        samples=samples,
        lipschitz=lipschitz,
        loss_bound=loss_bound,
        smoothness=smoothness,
        log_covering=_covering(dimension, radius, log_covering),
        constants=_constants(leading_constant, scale_constant, shattering),
    )
    return mtrl_attack.theorem_8_local_complexity(risk_level=risk_level, slope=slope)


def theorem_2(
    *,
    source_loss_complexity: float,
    target_loss_complexity: float,
    loss_bound: float,
    loss_lipschitz: float,
    head_lipschitz: float,
    representation_lipschitz: float,
    dimension: int,
    feature_dimension: int,
    radius: float,
    source_samples: float,
    source_tasks: int,
    target_samples: float,
    diversity: float,
    diversity_slack: float,
    delta: float,
    log_covering: float | None = None,
    leading_constant: float = 1.0,
    scale_constant: float = 1.0,
    shattering: float = 1.0,
) -> Terms:
    """Excess robust risk under a Lipschitz loss, from the complexities of the clean losses."""
    return mtrl_lipschitz.theorem_2_excess_risk(
        source_loss_complexity=source_loss_complexity,
        target_loss_complexity=target_loss_complexity,
        loss_bound=loss_bound,
        loss_lipschitz=loss_lipschitz,
        head_lipschitz=head_lipschitz,
        representation_lipschitz=representation_lipschitz,
        input_covering=_covering(dimension, radius, log_covering),
        feature_covering=_covering(feature_dimension, representation_lipschitz * radius),
        source_samples=source_samples,
        source_tasks=source_tasks,
        target_samples=target_samples,
        diversity=diversity,
        diversity_slack=diversity_slack,
        delta=delta,
        constants=_constants(leading_constant, scale_constant, shattering),
    )


def theorem_5(
    *,
    source_risk: float,
    target_risk: float,
    source_predictor_complexity: float,
    target_predictor_complexity: float,
    loss_bound: float,
    smoothness: float,
    head_lipschitz: float,
    representation_lipschitz: float,
    dimension: int,
    feature_dimension: int,
    radius: float,
    source_samples: float,
    source_tasks: int,
    target_samples: float,
    diversity: float,
    diversity_slack: float,
    delta: float,
    log_covering: float | None = None,
    leading_constant: float = 1.0,
    scale_constant: float = 1.0,
    shattering: float = 1.0,
    chained: bool = False,
) -> Terms:
    """Excess robust risk under a smooth loss, from the complexities of the clean predictors."""
    return mtrl_smooth.theorem_5_excess_risk(
        source_risk=source_risk,
        target_risk=target_risk,
        source_predictor_complexity=source_predictor_complexity,
        target_predictor_complexity=target_predictor_complexity,
        loss_bound=loss_bound,
        smoothness=smoothness,
        head_lipschitz=head_lipschitz,
        representation_lipschitz=representation_lipschitz,
        input_covering=_covering(dimension, radius, log_covering),
        feature_covering=_covering(feature_dimension, representation_lipschitz * radius),
        source_samples=source_samples,
        source_tasks=source_tasks,
        target_samples=target_samples,
        diversity=diversity,
        diversity_slack=diversity_slack,
        delta=delta,
        constants=_constants(leading_constant, scale_constant, shattering),
        chained=chained,
    )


def rate(
    *,
    dimension: int,
    feature_dimension: int,
    head_capacity: float,
    representation_capacity: float,
    source_samples: float,
    source_tasks: int,
    target_samples: float,
    diversity: float,
    diversity_slack: float,
    source_risk: float | None,
    target_risk: float | None,
) -> Terms:
    """The smooth rate if the risks are given, and otherwise the Lipschitz one."""
    loads = {
        "source_load": mtrl_rates.source_load(
            input_dimension=dimension,
            head_capacity=head_capacity,
            representation_capacity=representation_capacity,
            source_samples=source_samples,
            source_tasks=source_tasks,
        ),
        "target_load": mtrl_rates.target_load(
            feature_dimension=feature_dimension,
            head_capacity=head_capacity,
            target_samples=target_samples,
        ),
        "diversity": diversity,
        "diversity_slack": diversity_slack,
    }
    if source_risk is None or target_risk is None:
        return mtrl_rates.lipschitz_rate(**loads)
    return mtrl_rates.smooth_rate(source_risk=source_risk, target_risk=target_risk, **loads)
