"""The sizes of a threat at which a curve of error against eps is measured."""

import math
from collections.abc import Sequence
from contextlib import suppress

from robust_transfer.contracts import HasEps, Scalable, Scoring, Threat
from robust_transfer.errors import InputError, require

_USUAL_MULTIPLES = (0, 0.25, 0.5, 0.75, 1, 1.5, 2)


def threats_by_size(
    threat: Threat, sizes: Sequence[float] | bool, scoring: Scoring
) -> tuple[float, dict[float, Threat]]:
    """The threat's own size, and the threat at each size in rising order. Checks the sizes.

    True means from 0 to twice its eps. Without an `eps`, sizes are multiples of the budget.
    """
    require(scoring.has_errors, "A curve of regression errors needs a tolerance.")
    if not isinstance(threat, Scalable):
        raise InputError("A curve needs a threat that can be scaled, such as a norm ball.")
    own = float(threat.eps) if isinstance(threat, HasEps) else 1.0
    require(own > 0, "A curve needs a threat whose eps is above 0.")
    threats: dict[float, Threat] = {}
    if isinstance(sizes, bool):
        for multiple in _USUAL_MULTIPLES:
            with suppress(InputError):  # twice eps may be more than the threat allows
                threats[multiple * own] = threat.scaled(multiple)
    else:
        for size in sizes:
            require(0 <= size < math.inf, f"curve: {size} is not a finite size of 0 or more.")
            try:
                # Rounding must not carry the largest allowed eps over its limit.
                threats[size] = threat.scaled(math.nextafter(size / own, 0))
            except InputError as error:
                raise InputError(f"curve: {error}") from error
    threats = {size: t for size, t in threats.items() if not math.isclose(size, own)}
    return own, dict(sorted({**threats, own: threat}.items()))
