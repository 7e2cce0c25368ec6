"""From a config to a checked job, before anything is trained or tracked."""

from robust_transfer.experiment.prepare.building import load_tasks, prepare, prepare_layer
from robust_transfer.experiment.prepare.job import Job

__all__ = ["Job", "load_tasks", "prepare", "prepare_layer"]
