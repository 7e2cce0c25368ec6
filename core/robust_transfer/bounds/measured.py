"""The quantities that any run has: its sizes, and the errors and losses of its model."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import get_args

from torch import Tensor

from robust_transfer.contracts import Quantity, RunView, Unavailable
from robust_transfer.contracts.quantity import Split
from robust_transfer.contracts.row_mean import RowMean
from robust_transfer.evaluation import Report
from robust_transfer.theory.estimate import mean_of


def attacked_losses(report: Report) -> Tensor:
    if "attacked" not in report.losses:
        raise Unavailable("no attack ran, so the robust loss was not measured")
    return report.losses["attacked"].double().cpu()


def _rows(split: Split, run: RunView) -> Quantity:
    return Quantity(len(run.train if split == "train" else run.heldout), "exact")


def _mean(split: Split, level: str, measure: str, run: RunView) -> Quantity:
    value = getattr(run.report(split), f"{level}_{measure}")
    if value is None:
        raise Unavailable(f"the {level} {measure} was not computed")
    if level == "attacked":  # an attack can miss the worst case, and so flatters an upper bound
        return Quantity(value, "lower_bound", optimistic=True)
    return Quantity(value, "exact" if level == "clean" else "upper_bound")


def _row_losses(level: str, run: RunView) -> Quantity:
    """The held-out rows' losses, row by row, for bounds that clip them."""
    each = run.report("heldout").losses.get(level)
    if each is None or each.isnan().any():
        raise Unavailable(f"the {level} loss was not computed")
    mean = float(each.double().mean())
    if level == "attacked":
        return RowMean(mean, "lower_bound", optimistic=True, each=each)
    return RowMean(mean, "upper_bound", each=each)


def _gap(run: RunView) -> Quantity:
    heldout = attacked_losses(run.report("heldout"))
    gap = mean_of(heldout - attacked_losses(run.report("train")).mean())
    note = "attacked loss on the held-out rows, less that in training"
    return Quantity(gap.value, "estimate", gap.interval, errs=gap.errs, note=note)


def _absolute_gap(run: RunView) -> Quantity:
    """Noise in the held-out mean raises the size of a gap that is near 0, so it errs up."""
    gap = run.get("target/gap")
    low, high = gap.interval or (gap.value, gap.value)
    interval = (max(low, -high, 0.0), max(high, -low))
    return Quantity(abs(gap.value), "estimate", interval, errs="up", note=f"|{gap.note}|")


MEASURED: dict[str, Callable[[RunView], Quantity]] = {
    "input/dimension": lambda run: Quantity(prod(run.outline.shape), "exact"),
    "source/tasks": lambda run: Quantity(run.outline.sources, "exact"),
    "target/gap": _gap,
    "target/absolute_gap": _absolute_gap,
    **{f"{split}/rows": partial(_rows, split) for split in get_args(Split)},
    **{
        f"{split}/{level}_{measure}": partial(_mean, split, level, measure)
        for split in get_args(Split)
        for level in ("clean", "attacked", "certified")
        for measure in ("error", "loss")
    },
    **{
        f"heldout/{level}_row_losses": partial(_row_losses, level)
        for level in ("attacked", "certified")
    },
}
