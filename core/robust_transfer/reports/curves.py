"""Error against eps: of one model under growing threats, and across rows that differ in eps."""

import io
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from robust_transfer.reports import wording
from robust_transfer.reports.comparison import Comparison
from robust_transfer.reports.settings import TRAINED_UNDER, identity, threat_name

MOST_LINES = 7
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MARKERS = "osD^vPX"
_LEVELS = {"attacked": "-", "certified": "--"}


@dataclass(frozen=True)
class Line:
    label: str
    points: dict[str, list[tuple[float, float]]]
    """For each level, (eps, mean over seeds), where every seed has the figure."""


def model_lines(comparison: Comparison) -> list[Line]:
    """From `evaluation.curve`. Each block's best row comes first."""
    lines = []
    for entry in sorted(comparison.entries, key=lambda entry: entry.number - entry.best):
        curves = [{p["eps"]: p for p in run.details.get("curve") or ()} for run in entry.row.runs]
        points: dict[str, list[tuple[float, float]]] = {level: [] for level in _LEVELS}
        for eps in sorted(curves[0]):
            for level, found in points.items():
                errors = [curve.get(eps, {}).get(f"{level}_error") for curve in curves]
                if None not in errors:
                    found.append((eps, fmean(errors)))
        if any(points.values()):
            lines.append(Line(f"row {entry.number}: {wording.method(entry)}", points))
    return lines


def row_lines(comparison: Comparison) -> list[Line]:
    """One for each set of rows that differ only in `threat.eps`.

    A run belongs both with its own evaluations and with runs trained for other values.
    """
    families = defaultdict(list)
    for entry in comparison.entries:
        others = dict(entry.row.settings)
        if isinstance(eps := others.pop("threat.eps", None), int | float):
            trained = others.pop(TRAINED_UNDER, None)
            for model in [trained] if trained else [threat_name(entry.row.settings), None]:
                family = identity([entry.row.method, entry.row.repeat, model, others])
                families[family].append((eps, entry))
    lines = []
    for members in (members for members in families.values() if len(members) > 1):
        members.sort(key=lambda member: member[0])
        points = {
            level: [
                (float(eps), figure.mean)
                for eps, entry in members
                if (figure := entry.row.figure(level, comparison.measure))
            ]
            for level in _LEVELS
        }
        rows = wording.listed("row", (entry.number for _, entry in members))
        lines.append(Line(f"{rows}: {wording.method(members[0][1])}", points))
    return lines


def draw(lines: Sequence[Line], measure: str) -> bytes:
    """An SVG. Its text is left to the browser, which has more fonts."""
    from matplotlib import rc_context  # most pages have no curve
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    with rc_context({"svg.fonttype": "none", "text.parse_math": False, "text.usetex": False}):
        figure = Figure(figsize=(8.4, 3.6))
        axes, scale = figure.add_axes((0.08, 0.14, 0.58, 0.82)), 100 if measure == "error" else 1
        handles = []
        for line, colour, marker in zip(lines, _COLOURS, _MARKERS, strict=False):
            for level, style in _LEVELS.items():
                if points := line.points[level]:
                    sizes, values = [p[0] for p in points], [scale * p[1] for p in points]
                    face = colour if level == "attacked" else "none"
                    axes.plot(sizes, values, ls=style, color=colour, marker=marker, mfc=face)
            label = line.label if len(line.label) <= 36 else f"{line.label[:33]}..."
            handles.append(Line2D([], [], color=colour, marker=marker, ls="", label=label))
        for level, style in _LEVELS.items():
            if any(line.points[level] for line in lines):
                handles.append(Line2D([], [], color="0.3", ls=style, label=level))
        axes.set(xlabel="eps", ylabel=f"test {measure}{' (%)' * (measure == 'error')}")
        axes.update_datalim([(axes.dataLim.x0, 0)])
        axes.autoscale_view()
        axes.grid(color="0.92")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(handles=handles, loc="upper left", bbox_to_anchor=(1.02, 1), frameon=False)
        image = io.BytesIO()
        figure.savefig(image, format="svg", metadata={"Date": None})
    return image.getvalue()
