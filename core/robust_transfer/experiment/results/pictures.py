"""A picture of test inputs before and after the attack."""

from pathlib import Path

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from robust_transfer.contracts import Task
from robust_transfer.evaluation import Report

SHOWN = 8


def draw_examples(path: Path, task: Task, report: Report, threat: str) -> None:
    """Rows that the attack broke, then rows that survived it."""
    broken, wrong = report.broken[report.kept_rows], report.wrong[report.kept_rows]
    flipped = (broken & ~wrong).nonzero()[: SHOWN // 2, 0]
    others = torch.cat([(~broken).nonzero()[:SHOWN, 0], wrong.nonzero()[:SHOWN, 0]])
    places = torch.cat([flipped, others])[:SHOWN]
    rows = report.kept_rows[places]
    clean, attacked = task.inputs(rows).float(), report.adversarial[places].float()
    is_image = clean.ndim == 3 or (clean.ndim == 4 and clean.shape[1] in (1, 3))
    width = 1.4 * max(len(rows), 5) + 1
    figure = Figure(figsize=(width, 5))
    figure.suptitle(f"Test inputs under {threat}", parse_math=False)
    # Fixed margins and no shared axes: an automatic layout costs more than a small evaluation.
    margins = {"left": 0.9 / width, "right": 0.99, "bottom": 0.02, "top": 0.84}
    spacing = {**margins, "wspace": 0.08, "hspace": 0.15}
    grid = figure.subplots(3, len(rows) if is_image else 1, squeeze=False, gridspec_kw=spacing)
    change = attacked - clean
    span, reach = (
        (float(min(clean.min(), attacked.min())), float(max(clean.max(), attacked.max()))),
        float(change.abs().max()) or 1.0,
    )
    parts = {
        "clean": (clean, span),
        "attacked": (attacked, span),
        "change": (change, (-reach, reach)),
    }
    for line, (name, (values, limits)) in zip(grid, parts.items(), strict=True):
        (_images if is_image else _bars)(list(line), values, limits, signed=values is change)
        line[0].set(xticks=[], frame_on=False, ylabel=name)
    for column, row in enumerate(rows.tolist()):
        label = task.classes[int(task.y[row])] if task.classes else f"{task.y[row]:.3g}"
        middle = margins["left"] + (margins["right"] - margins["left"]) * (column + 0.5) / len(rows)
        title = f"{label[:14]}\n{_outcome(report, row)}"
        figure.text(middle, 0.85, title, ha="center", va="bottom", fontsize=9, parse_math=False)
    figure.savefig(path, dpi=90)


def _outcome(report: Report, row: int) -> str:
    if report.clean_error is None:
        return f"predicted {report.outputs[row, 0]:.3g}"
    if report.broken[row]:
        return "wrong already" if report.wrong[row] else "broken"
    return "certified" if report.certified[row] else "not broken"


def _bars(line: list[Axes], values: Tensor, limits: tuple[float, float], signed: bool) -> None:
    """All rows side by side on one pair of axes, since axes are slow to make."""
    (axes,), flat = line, values.flatten(1)[:, :200]
    places = torch.arange(len(flat))[:, None] + torch.linspace(0.08, 0.92, flat.shape[1] + 2)[1:-1]
    colour = "tab:red" if signed else "tab:blue"
    axes.vlines(places.flatten().numpy(), 0, flat.flatten().numpy(), color=colour)
    axes.set(xlim=(0, len(flat)), ylim=(min(limits[0], 0), max(limits[1], 0) or 1))
    axes.locator_params(axis="y", nbins=3)


def _images(line: list[Axes], values: Tensor, limits: tuple[float, float], signed: bool) -> None:
    for axes, image in zip(line, values, strict=True):
        scaled = ((image - limits[0]) / (limits[1] - limits[0] or 1)).clamp(0, 1)
        pixels = scaled.permute(1, 2, 0).squeeze(2) if scaled.ndim == 3 else scaled
        axes.imshow(pixels.numpy(), cmap="coolwarm" if signed else "gray", vmin=0, vmax=1)
        if axes is not line[0]:
            axes.set_axis_off()
    line[0].set_yticks([])
