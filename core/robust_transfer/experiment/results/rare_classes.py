"""Figures that a rare class cannot hide in: balanced error, and the area under the ROC curve."""

import torch
from torch import Tensor, nn

from robust_transfer.contracts import Task
from robust_transfer.evaluation import Report
from robust_transfer.evaluation.chunks import attacked_outputs


def rare_class_metrics(report: Report, task: Task, model: nn.Module) -> dict[str, float]:
    """For the test rows. Without rows of two classes there are none."""
    if task.classes is None or len(present := task.y.unique()) < 2:
        return {}
    metrics = {"constant/test/balanced_error": 1 - 1 / len(present)}
    errors = {"clean": report.wrong, "attacked": report.broken, "certified": ~report.certified}
    for level, wrong in errors.items():
        if getattr(report, f"{level}_error") is not None:
            shares = task.y.bincount(wrong.double())[present] / task.y.bincount()[present]
            metrics[f"target/test/{level}_balanced_error"] = float(shares.mean())
    if task.kind == "binary" and not report.votes:  # a vote stops too early to rank rows
        for level, margins in _margins(report, task, model).items():
            metrics[f"target/test/{level}_auc"] = auc(margins[task.y == 1], -margins[task.y == 0])
    return metrics


def _margins(report: Report, task: Task, model: nn.Module) -> dict[str, Tensor]:
    """Each row's logit times its label's sign: clean, at the worst input found, and as proved.

    The AUC only falls when a margin does, and every row may be changed at once. So lower bounds
    on the margins give a lower bound on the AUC under any attack.
    """
    sign = 2 * task.y - 1
    margins = {"clean": sign * report.outputs[:, 0].double()}
    if report.attacked_error is not None:
        margins["attacked"] = margins["clean"].minimum(sign * attacked_outputs(report, model)[:, 0])
    if report.certified_margins is not None:
        margins["certified"] = report.certified_margins
    return {level: m.nan_to_num(-torch.inf, neginf=-torch.inf) for level, m in margins.items()}


def auc(positives: Tensor, negatives: Tensor) -> float:
    """The share of pairs in which the positive row scores higher. A tie counts half."""
    ordered = negatives.sort().values
    below = sum(torch.searchsorted(ordered, positives, right=side).sum() for side in (False, True))
    return int(below) / (2 * len(positives) * len(negatives))
