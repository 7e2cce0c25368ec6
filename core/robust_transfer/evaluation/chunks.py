"""Evaluating streamed rows a chunk at a time. Each row is read once, and few are kept."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from robust_transfer.attacking import at_rest
from robust_transfer.contracts import Task
from robust_transfer.evaluation.merging import merge_reports
from robust_transfer.evaluation.report import Report
from robust_transfer.evaluation.subject import outputs_of, placement

CHUNK_VALUES = 2**24
CHUNK_ROWS = (32, 2**16)
"""The fewest and the most rows in a chunk. The diagnostics need some, and proofs keep a few
numbers for each row and class."""
KEPT_ROWS = 32
_SHARE_OF_CHUNKS = {"non_finite_outputs": 0.0, "random_model": 0.0, "constant_predictor": 1.0}
_USUAL_SHARE = 0.25
"""A diagnostic must fire on this share of the chunks. Among many, some would fire by chance."""


def assess_in_chunks(
    assess: Callable[[Task], Report], model: nn.Module, task: Task, keep_all: bool
) -> Report:
    """Evaluate in chunks of every n-th row, so that rows sorted by class give fair chunks too."""
    assert task.lazy
    size = min(max(CHUNK_VALUES // math.prod(task.shape), CHUNK_ROWS[0]), CHUNK_ROWS[1])
    count = -(-len(task) // size)
    chunks = [torch.arange(start, len(task), count) for start in range(count)]
    reports: list[Report] = []
    for rows, x in zip(chunks, task.lazy.ahead(task.x.__getitem__, chunks), strict=True):
        report = assess(replace(task, x=x, y=task.y[rows]))
        if not keep_all:
            kept = torch.arange(0 if reports else min(KEPT_ROWS, len(rows)))
            single = report.outputs.shape[1] == 1
            report = replace(
                report,
                attacked_outputs=attacked_outputs(report, model) if single else None,
                adversarial=report.adversarial[kept],
                adversarial_rows=kept,
            )
        reports.append(report)
    return merge_reports(_without_rare_diagnostics(reports))


@torch.no_grad()
def attacked_outputs(report: Report, model: nn.Module) -> Tensor:
    """The outputs at each row's worst input, for a model that has one output."""
    if report.attacked_outputs is not None:
        return report.attacked_outputs
    place = placement(model, report.adversarial)
    with at_rest(model):
        return torch.cat(
            [outputs_of(model, x.to(*place)).cpu() for x in report.adversarial.split(256)]
        )


def _without_rare_diagnostics(reports: Sequence[Report]) -> list[Report]:
    counts = Counter(code for report in reports for code in report.diagnostics)
    rare = {
        code
        for code, count in counts.items()
        if count < _SHARE_OF_CHUNKS.get(code, _USUAL_SHARE) * len(reports)
    }

    def without(report: Report) -> Report:
        # A report's last warnings are those of its diagnostics, in order.
        pairs = zip(report.diagnostics[::-1], report.warnings[::-1], strict=False)
        dropped = {warning for code, warning in pairs if code in rare}
        return replace(
            report,
            diagnostics=tuple(code for code in report.diagnostics if code not in rare),
            warnings=tuple(warning for warning in report.warnings if warning not in dropped),
        )

    return list(map(without, reports))
