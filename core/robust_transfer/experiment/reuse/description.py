"""What is kept with a model so that it can be used again. It holds only JSON values."""

from dataclasses import asdict, replace
from typing import Any

import torch

from robust_transfer.config.convert import dump
from robust_transfer.contracts import SmoothingCertifier
from robust_transfer.evaluation.voting import smoothing_for
from robust_transfer.experiment.prepare.job import Job
from robust_transfer.experiment.prepare.provenance import code_versions
from robust_transfer.experiment.reuse.threshold import Decision


def describe_model(job: Job, decision: Decision | None = None) -> dict[str, Any]:
    return {
        "classes": job.tasks.train.classes,
        "labels": job.tasks.labels,
        "dataset": job.registry.name_of(job.config.data),
        "inputs": asdict(job.tasks.described_inputs),
        "range": _training_range(job),
        **describe_evaluation(job, decision),
    }


def describe_evaluation(job: Job, decision: Decision | None) -> dict[str, Any]:
    """What `predict` needs in order to decide and certify as the run did."""
    smoothing = smoothing_of(job)
    certifiers = [smoothing] if smoothing else job.config.evaluation.certifiers
    return {
        "threat": dump(job.config.threat, job.registry),
        "certifiers": dump(certifiers, job.registry),
        "smoothed": bool(smoothing),
        "tolerance": job.config.evaluation.tolerance,
        "decision": decision and asdict(decision),
        "plugin_files": code_versions(job.registry)["plugin_files"],
    }


def smoothing_of(job: Job) -> SmoothingCertifier | None:
    return smoothing_for(job.config.evaluation.certifiers, job.config.threat, job.tasks.train)


def _training_range(job: Job) -> list[list[float]]:
    """The lowest and highest value of each feature. An image has one range for all its pixels."""
    ends = []
    for task in {id(task.x): task for task in (*job.tasks.sources, job.tasks.train)}.values():
        values = task.extremes() if task.x.ndim == 2 else task.extremes().reshape(-1, 1)
        ends.append(replace(task, x=torch.stack(values.aminmax(dim=0))).inputs())
    return [end.tolist() for end in torch.cat(ends).aminmax(dim=0)]
