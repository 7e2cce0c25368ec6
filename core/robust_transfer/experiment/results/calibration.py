"""A run's test rows as the calibration rows of its model's conformal sets."""

from pathlib import Path

import torch
from torch import nn

from robust_transfer.evaluation import Report
from robust_transfer.experiment.prepare.job import Job
from robust_transfer.experiment.reuse.conformal import FILE, Calibration
from robust_transfer.experiment.reuse.predictor import Predictor

_ROWS_AT_ONCE = 1024
_SHOTS = "The test rows are what `shots` left of each class, so it holds at their mix of classes."


def store_calibration(folder: Path, job: Job, model: nn.Module, report: Report) -> None:
    """Keep the scores in the model's folder, in place of any earlier evaluation's."""
    (folder / FILE).unlink(missing_ok=True)
    if report.certified_margins is None or not folder.is_dir():
        return
    tasks, evaluation = job.tasks, job.config.evaluation
    scores = (evaluation.tolerance or 0.0) - report.certified_margins.double()
    if evaluation.tight_calibration:
        predictor = Predictor.of(job, model)
        for rows in (~(scores <= 0)).nonzero()[:, 0].split(_ROWS_AT_ONCE):  # 0 is as good as less
            if len(rows):
                tighter = predictor.scores(tasks.test.inputs(rows), tasks.test.y[rows])
                scores[rows] = torch.minimum(scores[rows], tighter)
    caveats = (*tasks.caveats, *[_SHOTS] * (tasks.sampling == "shots"))
    Calibration(scores, tasks.doubtful_share, caveats).save(folder)
