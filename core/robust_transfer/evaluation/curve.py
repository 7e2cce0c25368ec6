"""Error against the size of the threat."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Literal

from torch import nn

from robust_transfer.contracts import Scalable, Task, Threat
from robust_transfer.errors import InputError, require
from robust_transfer.evaluation.assess import Plan, assess
from robust_transfer.evaluation.report import CurvePoint, Report

_USUAL_MULTIPLES = (0, 0.25, 0.5, 0.75, 1, 1.5, 2)


def assess_with_curve(
    model: nn.Module, task: Task, plan: Plan, sizes: Sequence[float] | Literal[True] = True
) -> Report:
    """`assess`, with `Report.curve` filled in at each of these values of eps and the plan's own.

    True means from 0 to twice the plan's eps. For a threat with no `eps`, sizes are multiples of
    its budget. Each size starts from the inputs found for the one before, so the attacked error
    of nested sets never falls.
    """
    require(
        task.kind != "regression" or plan.tolerance is not None,
        "A curve of regression errors needs a tolerance.",
    )
    own, threats = threats_by_size(plan.threat, sizes)
    points, known = [], None
    for size, threat in threats.items():
        # Only the headline needs the search for a high loss.
        sized = plan if size == own else replace(plan, threat=threat, loss=None, seek_errors=True)
        report = assess(model, task, sized, known)
        points.append(CurvePoint(size, report.attacked_error, report.certified_error))
        known = report.adversarial
        if size == own:
            headline = report
    return replace(headline, curve=tuple(points))


def threats_by_size(
    threat: Threat, sizes: Sequence[float] | Literal[True]
) -> tuple[float, dict[float, Threat]]:
    """The threat's own size, and the threat at each size in rising order. Checks the sizes."""
    if not isinstance(threat, Scalable):
        raise InputError("A curve needs a threat that can be scaled, such as a norm ball.")
    own = float(getattr(threat, "eps", 1.0))
    require(own > 0, "A curve needs a threat whose eps is above 0.")
    threats: dict[float, Threat] = {}
    if sizes is True:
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
