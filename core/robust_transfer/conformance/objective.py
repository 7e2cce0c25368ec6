"""The contract of an objective."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from robust_transfer.config.layers import Layer
from robust_transfer.conformance.examples import FLAT, example_config
from robust_transfer.conformance.verdicts import expect
from robust_transfer.contracts import (
    Batch,
    Head,
    Objective,
    Setup,
    Stage,
    Task,
    TaskKind,
    Training,
    traits_of,
)
from robust_transfer.experiment.prepare import prepare_layer
from robust_transfer.nn import MultiTask
from robust_transfer.randomness import isolated, stream
from robust_transfer.registry import Registry
from robust_transfer.training.objectives import StageObjective
from robust_transfer.training.stage_work import StageWork

_CLASSES = {"binary": ("a", "b"), "multiclass": ("a", "b", "c"), "regression": None}


def check_objective(objective: Objective, registry: Registry) -> str:
    config = {**FLAT, "baselines": {}, **example_config(objective)}
    setup, traits = prepare_layer(Layer(config), registry).setup, traits_of(objective)
    for kind in traits.kinds:
        loss = registry.find("loss", "squared" if kind == "regression" else "logistic")()
        _check_on(kind, objective, replace(setup, loss=loss))
    claim = f"; it is the {traits.plain_loss} loss, as declared" if traits.plain_loss else ""
    return f"finite, repeatable and differentiable on {', '.join(traits.kinds)} tasks{claim}"


def _check_on(kind: TaskKind, objective: Objective, setup: Setup) -> None:
    classes, traits = _CLASSES[kind], traits_of(objective)
    y = torch.arange(12) % len(classes) if classes else torch.randn(12)
    tasks = [Task(name, torch.randn(12, 6), y, classes) for name in ("one", "other")]
    model = MultiTask(nn.Sequential(nn.Linear(6, 5), nn.ReLU()), tasks, Head())
    stage = Stage("example", model, tasks, Training(objective, clean_weight=0.25))
    work = StageWork(StageObjective(stage, setup, objective, traits, "pgd"), seed=0)
    before = [weight.detach().clone() for weight in model.parameters()]

    def declared(batch: Batch) -> Tensor:
        if traits.plain_loss == "clean":
            return batch.loss()
        attacked = traits.plain_loss == "attacked"
        worst = batch.loss(batch.attacked()) if attacked else batch.certified_loss()
        return worst.lerp(batch.loss(), batch.training.clean_weight)

    values = []
    for value in (objective.value, objective.value, *([declared] if traits.plain_loss else [])):
        with isolated(0):
            values.append(work.step(work.batches()[0], setup.threat, stream(0)).mean(value))
    expect(values[0].isfinite(), f"its value is {float(values[0].detach())} on a {kind} task")
    expect(values[0] == values[1], "its value changes under one seed: draw from batch.generator")
    expect(
        torch.allclose(values[0], values[-1]),
        f"it declares the plain {traits.plain_loss} loss, but its value differs from that",
    )
    expect(values[0].requires_grad, "its value has no gradient for the model's weights")
    values[0].backward()
    gradients = torch.cat([w.grad.flatten() for w in model.parameters() if w.grad is not None])
    expect(gradients.isfinite().all(), f"its gradient is not finite on a {kind} task")
    expect(gradients.any(), f"its gradient is zero on a {kind} task")
    expect(all(map(torch.equal, before, model.parameters())), "it changes the model's weights")
