"""Training on every row of a table, with no store, no test rows and no baselines."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import torch

from robust_transfer.auxiliary.overlap import SeenRows
from robust_transfer.config.convert import Converter
from robust_transfer.config.layers import Layer
from robust_transfer.contracts import Dataset, Tasks
from robust_transfer.errors import InputError, require
from robust_transfer.experiment.prepare.building import prepare_tasks
from robust_transfer.experiment.prepare.checks import check_tasks
from robust_transfer.experiment.reuse.predictor import Predictor
from robust_transfer.experiment.running.decision import decide
from robust_transfer.experiment.running.learning import Learner
from robust_transfer.experiment.running.ranks import world_of
from robust_transfer.randomness import isolated, stream
from robust_transfer.registry import discover
from robust_transfer.training.fitter import Ledger


@runtime_checkable
class TrainsOnAllRows(Protocol):
    """A dataset that can give every row of the target to training."""

    def load_for_training(self, generator: torch.Generator) -> Tasks:
        """Like `load`, with nothing held out: `test` is `train` again."""


def train_untracked(
    configs: Sequence[Mapping[str, Any]], plugins: Sequence[str | Path] = ()
) -> tuple[Predictor, list[str]]:
    """The model and the warnings. Each config overrides those before it."""
    layers = (Layer.of(each) for each in [*configs, {"baselines": {}, "bounds": []}] if each)
    layer = reduce(Layer.under, layers)
    registry, values = discover(plugins), layer.resolved()
    convert = Converter(registry).convert
    seed, dataset = convert(values["seed"], int, "seed"), convert(values["data"], Dataset, "data")
    if not isinstance(dataset, TrainsOnAllRows):
        raise InputError("An estimator's data must be a table.")
    with isolated(seed, "data"):
        tasks = _with_all_classes(dataset.load_for_training(stream(seed, "data")))
    check_tasks(tasks, registry.name_of(dataset))
    job = prepare_tasks(layer, registry, tasks)
    require(job.config.trainer.ranks == 1, "An estimator trains on one device.")
    learner = Learner(job, world_of(job), Ledger())
    model, decision = decide(learner, learner.learn())
    warnings = list(dict.fromkeys([*job.warnings, *learner.ledger.warnings]))
    predictor = Predictor.of(job, model.cpu(), decision)
    (SeenRows.of(job.tasks) + job.library.seen).attach(predictor.model)
    return predictor, warnings


def _with_all_classes(tasks: Tasks) -> Tasks:
    """A few labels can miss a class. If the sources share the target's, it gets all of theirs."""
    own = tasks.train.classes or ()
    theirs = dict.fromkeys(name for task in tasks.sources for name in task.classes or ())
    if 2 * len(theirs.keys() & own) <= len(own):
        return tasks
    train = replace(tasks.train, classes=tuple(dict.fromkeys([*own, *theirs])))
    return replace(tasks, train=train, test=train)
