"""A plan's figure: the measurements, and the forecast with its interval."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, PercentFormatter

from robust_transfer.studies.planning.forecast import Forecast
from robust_transfer.theory.learning_curve import Array, LearningCurve

_FORECAST, _CHECK, _TARGET = "#0072B2", "#D55E00", "#009E73"


def draw_plan(path: Path, found: Forecast, curve: LearningCurve, errors: Array) -> None:
    figure = Figure(figsize=(7, 4.4), layout="constrained")
    axes = figure.subplots()
    ticks = [point.size for point in found.points]
    sizes, grid = ticks[: errors.shape[-1]], np.geomspace(ticks[0], ticks[-1], 100)
    lines = axes.plot(sizes, errors.mean(axis=1).T, color="0.82", lw=0.7, zorder=0)
    lines[0].set_label("each held-out task")
    axes.plot(sizes, errors.mean(axis=(0, 1)), "o", color="black", ms=5, label="their mean")
    axes.plot(grid, curve.at(grid), color=_FORECAST, label="forecast, with its 90% interval")
    axes.fill_between(grid, *curve.interval(grid), color=_FORECAST, alpha=0.18, lw=0)
    if found.check:
        label = "forecast from a quarter of that size"
        axes.plot(found.check.size, found.check.forecast, "x", color=_CHECK, ms=8, label=label)
    if found.target:
        at = (found.target.size, found.target.measured)
        axes.plot(*at, "D", color=_TARGET, ms=6, label="the target itself")
    if found.answer:
        axes.axhline(found.answer.wanted, color="0.3", ls=":", label="wanted")
    axes.set(xscale="log", ylim=(0, None), ylabel=found.measure.replace("_", " "))
    axes.set_xlabel("labels" if found.vary == "labels" else "source tasks")
    axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    if found.measure.endswith("error"):
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(fontsize=8, frameon=False, loc="outside lower center", ncols=3)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
