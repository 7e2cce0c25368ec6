"""The contract check for algorithms."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from robust_transfer.bounds.parts import model_parts, source_parts
from robust_transfer.conformance.examples import FLAT, IMAGES, example_config, example_learner
from robust_transfer.conformance.verdicts import NotTried, expect
from robust_transfer.contracts import Algorithm, HasModelParts, HasSourceParts
from robust_transfer.errors import InputError, PluginError, choices
from robust_transfer.experiment.results.theory import evidence_of
from robust_transfer.experiment.running.learning import Learner
from robust_transfer.experiment.running.saving import storable_model
from robust_transfer.registry import Registry


def check_algorithm(algorithm: Algorithm, registry: Registry) -> str:
    """On flat inputs, or on images if the algorithm cannot train on those."""
    failures: list[Exception] = []
    for inputs, config in (("flat inputs", FLAT), ("images", IMAGES)):
        try:
            learner, model = _trained(algorithm, registry, config)
        except Exception as error:
            failures.append(error)
            continue
        _check_model(learner, model)
        _check_claims(learner, model)
        return f"adapts repeatably on {inputs}, to a model that can be stored"
    for failure in failures:
        if isinstance(failure, PluginError) or not isinstance(failure, InputError):
            raise failure
    raise NotTried(
        f"it refuses the example runs ({failures[0]}); "
        "a class attribute `example_config` can change their settings"
    )


def _trained(
    algorithm: Algorithm, registry: Registry, config: Mapping[str, Any]
) -> tuple[Learner, nn.Module]:
    settings = {**config, "algorithm": algorithm, **example_config(algorithm)}
    learner = example_learner(registry, settings)
    return learner, learner.learn()


def _check_model(learner: Learner, model: nn.Module) -> None:
    tasks, transferred = learner.job.tasks, learner.transferred
    transferred = transferred if isinstance(transferred, nn.Module) else nn.Identity()
    before, x = copy.deepcopy(transferred.state_dict()), tasks.test.inputs()
    with torch.no_grad():
        outputs = model(x)
    expect(
        outputs.numel() == len(x) * tasks.test.outputs and outputs.isfinite().all(),
        f"the model must give {tasks.test.outputs} finite output(s) for each row",
    )
    again = learner.refit(tasks.train, "adapt")
    expect(
        all(torch.equal(v, before[k]) for k, v in transferred.state_dict().items()),
        "adapt changed what was transferred",
    )
    expect(torch.equal(again(x), outputs), "adapt must give the same model for the same seed")
    storable_model(learner.job, model)


def _check_claims(learner: Learner, model: nn.Module) -> None:
    evidence, bounds = evidence_of(learner, model), learner.job.registry.names("bound")
    for name in sorted(evidence.outline.claims):
        expect(name in bounds, f"it claims {name!r}, which is no bound. {choices(name, bounds)}")
    if isinstance(evidence.algorithm, HasSourceParts):
        source_parts(evidence)
    if isinstance(evidence.algorithm, HasModelParts):
        model_parts(evidence, model)
