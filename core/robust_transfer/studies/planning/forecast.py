"""What a plan found: the measurements, the fitted curve, its check, and the size needed."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Literal

import numpy as np

from robust_transfer.theory.learning_curve import RATES, Array, LearningCurve, fit_curve

FORMAT = 1
REACH = 4
"""A curve is trusted up to this many times the largest size that it was fitted on."""
FEWEST_SIZES = 3


@dataclass(frozen=True)
class Point:
    size: int
    forecast: float
    interval: tuple[float, float]
    measured: float | None = None
    """The mean over the held-out tasks."""
    spread: float | None = None
    """The standard deviation between those tasks."""


@dataclass(frozen=True)
class Target:
    """How the target itself does, at the size that it has."""

    size: int
    forecast: float
    measured: float
    rows: int
    cross_validated: bool
    """Whether those are its training rows, since it has no test rows."""


@dataclass(frozen=True)
class Answer:
    wanted: float
    status: Literal["reached", "beyond_the_forecast", "out_of_reach"]
    """`beyond_the_forecast`: the curve gets there, but further out than it can be trusted.
    `out_of_reach`: it levels off above the wanted value."""
    size: int | None
    fewest: int | None
    """Where the lower end of the interval gets there. None: not within the forecast."""
    most: int | None


@dataclass(frozen=True)
class Forecast:
    vary: str
    measure: str
    points: list[Point]
    floor: float
    """Where the curve levels off."""
    rates: dict[str, float]
    """For each exponent, the share of the bootstrap samples that it fits best."""
    check: Point | None
    """The largest measured size, as forecast from the sizes up to a quarter of it alone."""
    answer: Answer | None
    target: Target | None = None
    details: dict[str, object] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    run_id: str = ""

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, **asdict(self)}, indent=2)


def forecast(
    vary: str,
    measure: str,
    sizes: Sequence[int],
    errors: Array,
    wanted: float | None,
) -> tuple[Forecast, LearningCurve]:
    """`errors` is (tasks, repeats, sizes), and the sizes increase."""
    curve, largest = fit_curve(sizes, errors), sizes[-1]
    points = [_point(curve, size, errors[..., index]) for index, size in enumerate(sizes)]
    points += [_point(curve, size, None) for size in (2 * largest, REACH * largest)]
    early = sum(REACH * size <= largest + REACH / 2 for size in sizes)  # sizes are rounded
    check = None
    if early >= FEWEST_SIZES:
        check = _point(fit_curve(sizes[:early], errors[..., :early]), largest, errors[..., -1])
    rates = {f"{rate:g}": float((curve.rates == rate).mean()) for rate in RATES}
    answer = None if wanted is None else _answer(curve, wanted, sizes[0], REACH * largest)
    return Forecast(vary, measure, points, float(curve.floors.mean()), rates, check, answer), curve


def _point(curve: LearningCurve, size: int, errors: Array | None) -> Point:
    low, high = curve.interval(size)[:, 0].tolist()
    measured = None if errors is None else float(errors.mean())
    spread = None if errors is None or len(errors) < 2 else float(errors.mean(1).std(ddof=1))
    return Point(size, float(curve.at(size)[0]), (low, high), measured, spread)


def _answer(curve: LearningCurve, wanted: float, smallest: int, largest: int) -> Answer:
    sizes = np.unique(np.geomspace(smallest, largest, 2000).round()).astype(int)
    size, fewest, most = (
        int(sizes[np.argmax(values <= wanted)]) if values[-1] <= wanted else None
        for values in (curve.at(sizes), *curve.interval(sizes))
    )
    if size is not None:
        return Answer(wanted, "reached", size, fewest, most)
    levels_off = curve.floors.mean() >= wanted
    return Answer(
        wanted, "out_of_reach" if levels_off else "beyond_the_forecast", None, fewest, most
    )
