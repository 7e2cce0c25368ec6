"""Dividing an evaluation among ranks. Rank r takes rows r, r + ranks, ..., so each counts once."""

from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import nn

from robust_transfer.contracts import Task
from robust_transfer.evaluation import Plan, Report, assess
from robust_transfer.evaluation.merging import merge_reports
from robust_transfer.training.distributed import World, pack, unpack

FEWEST_ROWS = 16  # a rank; below this the diagnostics would see too little


def assess_on_all(
    world: World, model: nn.Module | None, work: Sequence[tuple[Task, Plan]]
) -> list[Report]:
    """Attack and certify rank 0's model on each task. Only rank 0 gets the reports."""
    packed = None
    if world.size > 1 and not world.rank:
        with suppress(Exception):  # a model that cannot be pickled is evaluated on rank 0
            packed = pack(model)
    if (packed := world.share(packed)) and world.rank:
        model = unpack(packed)
    reports = []
    for task, plan in work:
        shared = packed and len(task) >= FEWEST_ROWS * world.size
        if shared or not world.rank:
            assert model is not None
            rows = task.select(torch.arange(world.rank, len(task), world.size)) if shared else task
            report = assess(model.to(world.device), rows, plan)
            if shards := (world if shared else world.alone()).gather(report):
                reports.append(merge_reports(shards) if shared else report)
    return reports
