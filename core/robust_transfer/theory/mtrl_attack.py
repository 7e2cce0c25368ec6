"""What an attack costs in Rademacher complexity: MTRL's Lambda and Theorems 3, 6, 7 and 8.

MTRL is "Adversarially Robust Multi-task Representation Learning". Its constants C and c have no
known value, so these functions show how the bounds scale and guarantee nothing. The complexities
passed in are clean, absolute-valued, and the worst over all samples of the given size.
"""

import math
from dataclasses import dataclass

from robust_transfer.theory.conditions import (
    require,
    require_count,
    require_finite,
    require_non_negative,
    require_positive,
)
from robust_transfer.theory.covering import LogCovering, log_inflated_size


@dataclass(frozen=True, kw_only=True)
class Constants:
    """The numbers that the paper leaves open. The defaults are placeholders.

    Attributes:
        covering: C, the leading constant of the Rudelson-Vershynin inequality (Lemma 2).
        scale: c, by which that inequality shrinks the fat-shattering scale.
        shattering: beta. The class must fat-shatter a point at scale ``beta * loss_bound``.
    """

    covering: float = 1.0
    scale: float = 1.0
    shattering: float = 1.0

    def __post_init__(self) -> None:
        require_positive(covering=self.covering, scale=self.scale, shattering=self.shattering)


UNIT_CONSTANTS = Constants()


def attack_factor(
    *, resolution: float, samples: float, log_size: float, constants: Constants = UNIT_CONSTANTS
) -> float:
    """Return Lambda, by which an attack multiplies a clean complexity.

    With rho = `resolution`, N = `samples` and logS = `log_size` (`covering.log_inflated_size`)::

        (log(logS) + c rho / beta)
        * (8 + 40 sqrt(e C) sqrt(log(4 c sqrt(N) / e) + logS) log(16 c beta rho N / e^2)) / c

    The form is rebuilt from Lemmas 7 and 8, taking the larger constants where two readings are
    possible. It stays far above 1 when there is no attack.
    """
    require_positive(resolution=resolution)
    require_count(samples=samples)
    require_finite(log_size=log_size)
    require(log_size >= math.e, "log inflated size >= e", log_size=log_size)
    c, beta = constants.scale, constants.shattering
    log_points = math.log(4 * c * math.sqrt(samples) / math.e) + log_size
    require(log_points > 0, "log(4 c sqrt(N) / e) + logS > 0", logarithm=log_points)
    log_scales = math.log(16 * c * beta * resolution * samples) - 2
    require(log_scales > 0, "log(16 c beta rho N / e^2) > 0", logarithm=log_scales)
    chaining = 8 + 40 * math.sqrt(math.e * constants.covering * log_points) * log_scales
    return (math.log(log_size) + c * resolution / beta) * chaining / c


def complexity_floor(*, samples: float, loss_bound: float) -> float:
    """Return ``e b / (4 sqrt(N))``, which the proofs take the clean complexity to exceed."""
    require_count(samples=samples)
    require_positive(loss_bound=loss_bound)
    return math.e * loss_bound / (4 * math.sqrt(samples))


def theorem_7_complexity(
    *,
    loss_complexity: float,
    samples: float,
    lipschitz: float,
    loss_bound: float,
    log_covering: LogCovering,
    constants: Constants = UNIT_CONSTANTS,
    apply_floor: bool = True,
) -> float:
    """Bound the complexity of the robust loss class, for a Lipschitz loss (Theorems 7 and 3).

    ``2 R Lambda(1/2, N, beta)``, where R = `loss_complexity` belongs to the clean LOSS class and is
    first raised to `complexity_floor` if `apply_floor`. `lipschitz` runs from input to loss.
    Theorem 3 is the case ``N = n t`` and ``lipschitz = L_loss L_head L_representation``.
    """
    require_non_negative(loss_complexity=loss_complexity)
    floor = complexity_floor(samples=samples, loss_bound=loss_bound) if apply_floor else 0.0
    factor = _factor(0.5, samples, lipschitz, loss_bound, log_covering, constants)
    return 2 * max(loss_complexity, floor) * factor


def local_slope(
    *,
    predictor_complexity: float,
    samples: float,
    lipschitz: float,
    loss_bound: float,
    smoothness: float,
    log_covering: LogCovering,
    constants: Constants = UNIT_CONSTANTS,
    apply_floor: bool = True,
) -> float:
    """Return K, the coefficient of ``sqrt(r)`` in Theorems 5, 6 and 8, for an H-smooth loss.

    ``K = 2 sqrt(12 H) R Lambda((24 H b)^(-1/2), N, beta)``, where R = `predictor_complexity`
    belongs to the PREDICTOR class and is first raised to `complexity_floor` if `apply_floor`.
    `lipschitz` runs from input to prediction.
    """
    require_non_negative(predictor_complexity=predictor_complexity)
    require_positive(smoothness=smoothness, loss_bound=loss_bound)
    floor = complexity_floor(samples=samples, loss_bound=loss_bound) if apply_floor else 0.0
    resolution = 1 / math.sqrt(24 * smoothness * loss_bound)
    factor = _factor(resolution, samples, lipschitz, loss_bound, log_covering, constants)
    return 2 * math.sqrt(12 * smoothness) * max(predictor_complexity, floor) * factor


def theorem_8_local_complexity(*, risk_level: float, slope: float) -> float:
    """Bound the complexity of the robust losses with empirical risk up to r (Theorems 8 and 6).

    ``sqrt(r) K``, for r = `risk_level` and K = `slope` from `local_slope`. Theorem 6 is the case
    where K is taken at ``N = n t`` and ``lipschitz = L_head L_representation``.

    Our scan of the paper shows no ``sqrt(r)``, but its proof gives one and Theorem 5 needs it.
    """
    require_non_negative(risk_level=risk_level, slope=slope)
    return math.sqrt(risk_level) * slope


def theorem_5_fixed_point(*, slope: float, loss_bound: float) -> float:
    """Return the level ``r* = b K^2`` at which ``sqrt(r* / b) = K`` (Theorem 5)."""
    require_non_negative(slope=slope)
    require_positive(loss_bound=loss_bound)
    return loss_bound * slope * slope


def _factor(
    resolution: float,
    samples: float,
    lipschitz: float,
    loss_bound: float,
    log_covering: LogCovering,
    constants: Constants,
) -> float:
    log_size = log_inflated_size(
        samples=samples,
        lipschitz=lipschitz,
        loss_bound=loss_bound,
        log_covering=log_covering,
        scale_constant=constants.scale,
    )
    return attack_factor(
        resolution=resolution, samples=samples, log_size=log_size, constants=constants
    )
