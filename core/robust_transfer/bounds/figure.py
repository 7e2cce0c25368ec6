"""A figure of each bound beside the measurement of the quantity that it bounds."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

from robust_transfer.theory.rounding import outwards

Record = Mapping[str, Any]
# Okabe and Ito's colours, with a shape for each so that none depends on colour alone.
_STYLES = {
    "guaranteed": ("guarantee", "#009E73", "s"),
    "proved": ("proved, but no guarantee here", "#0072B2", "D"),
    "unknown_constants": ("unknown constants", "#E69F00", "^"),
    "as_published": ("proof not confirmed", "#CC79A7", "v"),
    "refuted": ("has a counterexample", "#D55E00", "X"),
}


def draw_bounds(path: Path, records: Sequence[Record]) -> None:
    """One row for each bound that has a number, on a logarithmic axis. With none, no file."""
    rows = [record for record in records if record["theoretical"] is not None]
    if not rows:
        return
    rows.sort(key=lambda r: (not r["guaranteed"], r["quantity"], r["theoretical"]))
    sizes = [r[key] for r in rows for key in ("theoretical", "empirical", "trivial")]
    positive = [size for size in sizes if size is not None and size > 0] or [1.0]
    left, right = min(positive) / 3, max(positive) * 3
    height = 0.42 * len(rows) + 1.5
    figure = Figure(figsize=(10, height))
    axes = figure.add_axes((0.29, 0.6 / height, 0.48, 1 - 1.4 / height))
    axes.set(xscale="log", xlim=(left, right), ylim=(len(rows) - 0.5, -0.5), yticks=[])
    axes.set_xlabel("value (a measurement of 0 or less sits on the left edge)", fontsize=9)
    axes.xaxis.set_major_formatter("{x:g}")  # the default loads a slow typesetter for powers
    axes.xaxis.set_major_locator(LogLocator(numticks=6))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.grid(axis="x", color="0.92")
    for index, record in enumerate(rows):
        _draw_row(axes, index, record, left)
    handles = dict(zip(*reversed(axes.get_legend_handles_labels()), strict=True))
    figure.legend(handles.values(), handles, loc="upper center", ncols=4, frameon=False, fontsize=9)
    figure.savefig(path, dpi=90)


def _draw_row(axes: Axes, row: int, record: Record, left: float) -> None:
    label, colour, marker = _STYLES["guaranteed" if record["guaranteed"] else record["validity"]]
    bound, measured = max(record["theoretical"], left), record["empirical"]
    if record["trivial"]:
        axes.plot(record["trivial"], row, "|", color="0.5", ms=14, label="holds without a theorem")
    if measured is not None:
        axes.plot([max(measured, left), bound], [row, row], color="0.8", zorder=1)
        interval = (record["measurement"] or {}).get("interval")
        if interval and None not in interval:
            axes.plot([max(end, left) for end in interval], [row, row], color="black")
        axes.plot(max(measured, left), row, "ko", ms=5, label="measured", clip_on=False, zorder=4)
    axes.plot(bound, row, marker, color=colour, ms=8, label=label, clip_on=False)
    text: dict[str, Any] = {"transform": axes.get_yaxis_transform(), "parse_math": False}
    axes.text(-0.02, row, record["name"], ha="right", va="bottom", fontsize=9, **text)
    quantity = record["quantity"][:52]
    axes.text(-0.02, row + 0.05, quantity, ha="right", va="top", fontsize=8, color="0.35", **text)
    beside = "not measured" if measured is None else f"measured {measured:.3g}"
    claim = outwards(record["theoretical"], record["side"])
    axes.text(1.02, row, f"{claim}, {beside}", va="center", fontsize=9, **text)
