"""A study's figure: the measurement, the predicted rate and the bound, a column for each series."""

import math
from pathlib import Path
from statistics import geometric_mean
from textwrap import fill
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, NullLocator

from robust_transfer.studies.rates.curves import Curve, Study, measured_title, title_of

_MEASURED, _PREDICTED, _BOUND = "#000000", "#0072B2", "#D55E00"
_PLAIN: dict[str, Any] = {"parse_math": False}


def draw_rates(path: Path, study: Study) -> None:
    """The bound may be orders of magnitude higher, so it gets a panel of its own.

    Both panels give a decade the same height, so their slopes compare.
    """
    count, bounded = len(study.series), any(p.bound for c in study.series for p in c.points)
    figure = Figure(figsize=(max(5.5, 4.2 * count), 6.6 if bounded else 4), layout="constrained")
    grid = figure.subplots(1 + bounded, count, squeeze=False, sharex="col")
    for curve, column in zip(study.series, grid.T, strict=True):
        _draw_measurement(column[-1], curve, study)
        if bounded:
            _draw_bound(column[0], curve)
        column[0].set_title(f"{curve.label}:\n{curve.verdict}", fontsize=10, **_PLAIN)
        _finish(list(column), curve)
    figure.savefig(path, dpi=100)


def _draw_measurement(axes: Axes, curve: Curve, study: Study) -> None:
    points = sorted(curve.points, key=lambda point: point.x)
    x, means = [p.x for p in points], [p.mean for p in points]
    logarithmic = "log" if curve.slope else "linear"
    axes.set(xscale="log" if x[0] > 0 else "linear", yscale=logarithmic)
    errors = [p.mean - p.interval[0] for p in points]
    label = f"mean of {study.replicates}" + (f", slope {curve.slope}" if curve.slope else "")
    axes.errorbar(x, means, errors, fmt="o-", color=_MEASURED, ms=4, lw=1, capsize=3, label=label)
    if curve.slope and (slope := curve.predicted_slope) is not None:
        line = [geometric_mean(means) * (at / geometric_mean(x)) ** slope for at in x]
        axes.plot(x, line, "--", color=_PREDICTED, label=f"predicted slope {slope:.2f}")
    against = curve.claim.against
    axes.set_xlabel(title_of(against) if against else study.vary, fontsize=9, **_PLAIN)
    axes.set_ylabel(fill(measured_title(curve.claim), 40), fontsize=9, **_PLAIN)
    axes.legend(fontsize=8, frameon=False)


def _draw_bound(axes: Axes, curve: Curve) -> None:
    pairs = sorted((p.x, p.bound) for p in curve.points if p.bound and p.bound > 0)
    if not pairs:
        axes.set_axis_off()
        return
    slope = "" if curve.bound_slope is None else f", slope {curve.bound_slope:.2f}"
    validity = f" ({curve.bound_validity.replace('_', ' ')})" if curve.bound_validity else ""
    label = f"{curve.claim.bound}{validity}{slope}"
    axes.plot(*zip(*pairs, strict=True), "s-", color=_BOUND, ms=4, lw=1, label=label)
    axes.set_yscale("log")
    axes.set_ylabel("bound", fontsize=9)
    axes.legend(fontsize=8, frameon=False)


def _finish(column: list[Axes], curve: Curve) -> None:
    logarithmic = [axes for axes in column if axes.get_yscale() == "log"]
    limits = [axes.get_ylim() for axes in logarithmic]
    span = 1.5 * max([3.0, *(high / low for low, high in limits)])
    for axes, (low, high) in zip(logarithmic, limits, strict=True):
        middle = math.sqrt(low * high)
        axes.set_ylim(middle / span**0.5, middle * span**0.5)
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if span < 300 else (1,)))
        axes.yaxis.set_major_formatter("{x:g}")  # the default loads a slow typesetter for powers
        axes.yaxis.set_minor_formatter(NullFormatter())
    for axes in column:
        if axes.get_xscale() == "log" and not curve.claim.against:
            axes.set_xticks([point.x for point in curve.points])
        elif axes.get_xscale() == "log":
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_locator(NullLocator())
        axes.tick_params(labelsize=8)
        axes.grid(color="0.92")
