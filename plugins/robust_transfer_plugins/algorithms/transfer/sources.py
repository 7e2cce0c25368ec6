"""Getting a run's auxiliary models ready, which includes training those made from source tasks."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from robust_transfer.contracts import Auxiliary, Fit, Setup, Task, Training
from robust_transfer.errors import InputError
from robust_transfer.nn import Frozen
from robust_transfer.nn.affine import linear_layer
from robust_transfer.randomness import isolated
from robust_transfer.solvers.heads import Penalty, Predictor, as_convex, train_heads

SOURCE_TRAINING = Training(ramp=0.5, lam=1e-3)


@dataclass(frozen=True, eq=False)
class Transferred:
    models: tuple[Auxiliary, ...]
    """The auxiliary models, all of them trained."""
    source_body: nn.Module | None = None
    """h's inputs, normalised as on the sources. A network is left out: it shaped the models."""

    @property
    def functions(self) -> tuple[nn.Module, ...]:
        """Frozen copies of the f_j: from raw inputs to the target's outputs."""
        return tuple(
            Frozen(nn.Sequential(features_of(model), copy.deepcopy(head_of(model))))
            for model in self.models
        )


def features_of(model: Auxiliary) -> nn.Module:
    assert model.body is not None
    return Frozen(copy.deepcopy(nn.Sequential(model.inputs, model.body)))


def head_of(model: Auxiliary) -> nn.Linear:
    if model.head is None:
        raise InputError(
            f"{model.mismatch} To use only its features, choose algorithm=finetune, or "
            "algorithm=mtrl with representation=pretrained."
        )
    return model.head


def trains(setup: Setup, shape: tuple[int, ...]) -> bool:
    """Whether the representation has weights of its own to learn."""
    with isolated(0):
        return any(p.requires_grad for p in setup.representation.build(shape).parameters())


def default_settings(models: Sequence[Auxiliary]) -> dict[str, Any]:
    """A network is the right representation only where models are to be trained on sources."""
    return {} if any(model.source for model in models) else {"representation": "identity"}


def transfer(sources: Sequence[Task], training: Training, fit: Fit) -> Transferred:
    waiting = [model for model in fit.setup.auxiliary if model.body is None]
    models = []
    for model in fit.setup.auxiliary:
        if model.body is None:
            name = "source" if len(waiting) == 1 else f"source-{waiting.index(model)}"
            task = next(task for task in sources if task.name == model.source)
            model = _trained(model, name, task, training, fit)
        parts = copy.deepcopy((model.inputs, model.body, model.head))
        for part in parts:
            if part is not None:
                part.to(torch.get_default_dtype()).eval().requires_grad_(False)
        models.append(replace(model, inputs=parts[0], body=parts[1], head=parts[2]))
    if not waiting:
        return Transferred(tuple(models))
    body = fit.body(sources)
    if trains(fit.setup, sources[0].shape):
        body[-1] = nn.Flatten()
    return Transferred(tuple(models), body)


def _trained(model: Auxiliary, name: str, task: Task, training: Training, fit: Fit) -> Auxiliary:
    body, convex = fit.body([task]), None
    if not trains(fit.setup, task.shape):
        convex = as_convex(Predictor(task.shape, task.outputs, body), task, training, fit.setup)
    if convex is None:
        last = train_heads(name, body, [task], training, fit).task_model(0)[-1]
        weight, bias = last.get_parameter("weight").data, last.get_parameter("bias").data
    else:
        weights = convex.fit(name, Penalty(training.lam), fit).weights
        weight, bias = weights[:, :-1], weights[:, -1]
    if model.head is None:
        return replace(model, body=body)
    pairing = model.head.weight.to(weight)
    return replace(model, body=body, head=linear_layer(pairing @ weight, pairing @ bias))
