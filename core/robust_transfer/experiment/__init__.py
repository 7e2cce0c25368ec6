"""One run, start to finish: config, tasks, pretrain, adapt, evaluation, bounds, result."""

from robust_transfer.experiment.results.result import Result
from robust_transfer.experiment.reuse.loading import load
from robust_transfer.experiment.running.runner import resume, run

__all__ = ["Result", "load", "resume", "run"]
