"""The model that a run stores, with what is needed to use it again."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import nn

from robust_transfer.auxiliary.overlap import digests
from robust_transfer.config.convert import dump
from robust_transfer.experiment.prepare.job import Job
from robust_transfer.experiment.prepare.provenance import code_versions
from robust_transfer.nn.storage import save_digests, save_model


def store_model(folder: Path, job: Job, model: nn.Module) -> None:
    from robust_transfer.tracking.pyfunc import describe_as_mlflow_model  # slow to import

    description = {
        "classes": job.tasks.train.classes,
        "dataset": job.registry.name_of(job.config.data),
        "inputs": asdict(job.tasks.described_inputs),
        **describe_evaluation(job),
    }
    save_model(folder, model, description)
    seen = digests([*job.tasks.sources, job.tasks.train])
    save_digests(folder, torch.cat([seen, job.library.seen]))
    describe_as_mlflow_model(folder)


def describe_evaluation(job: Job) -> dict[str, Any]:
    """What `predict` needs in order to certify as the run did."""
    return {
        "threat": dump(job.config.threat, job.registry),
        "certifiers": dump(job.config.evaluation.certifiers, job.registry),
        "plugin_files": code_versions(job.registry)["plugin_files"],
    }
