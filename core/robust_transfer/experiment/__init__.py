"""One run, start to finish: config, tasks, pretrain, adapt, evaluation, bounds, result."""

from robust_transfer.experiment.loading import load
from robust_transfer.experiment.result import Result
from robust_transfer.experiment.runner import resume, run

__all__ = ["Result", "load", "resume", "run"]
