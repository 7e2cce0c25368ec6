"""Noticing auxiliary models that have no gradient, and naming the algorithms that take them."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from robust_transfer.contracts import Auxiliary, FromAuxiliary, Projectable, Task, Threat
from robust_transfer.contracts.algorithm_abilities import (
    uses_auxiliary,
    uses_teachers,
    uses_unlabelled,
)
from robust_transfer.errors import InputError
from robust_transfer.experiment.prepare.defaults import algorithms
from robust_transfer.experiment.prepare.job import Job
from robust_transfer.randomness import isolated, stream
from robust_transfer.registry import Registry

_ROWS, _ATTACKED_ROWS, _STEPS = 8, 4, (1.0, 0.5, 0.5)
_FRAGILE = 0.5
"""Public robust networks stay under 0.35, and ordinary pretrained ones reach 0.8."""


def builds_on_auxiliary(algorithm: object, representation: object) -> bool:
    """Whether the auxiliary models become part of the run's model."""
    own = uses_auxiliary(algorithm) and not uses_teachers(algorithm)
    return own or isinstance(representation, FromAuxiliary)


def require_gradients(models: Sequence[Auxiliary], registry: Registry) -> None:
    for model in models:
        if model.no_gradient:
            raise InputError(f"{model.no_gradient} {_as_teacher(registry)}".strip())


def advice_on_teachers(job: Job) -> Iterator[str]:
    """Warnings about auxiliary models that are far from robust, and about unused rows."""
    algorithm, registry = job.config.algorithm, job.registry
    if job.tasks.unlabelled and not uses_unlabelled(algorithm):
        users = _named(registry, "uses_unlabelled")
        yield f"The algorithm {registry.name_of(algorithm)!r} does not use the unlabelled rows." + (
            f" Use {users}." if users else ""
        )
    if builds_on_auxiliary(algorithm, job.config.representation):
        for model in job.setup.auxiliary:
            if (ratio := fragility(model, job.tasks.train, job.config.threat)) > _FRAGILE:
                yield (
                    f"The auxiliary model ({model.name}) is not robust to this threat: a brief "
                    f"attack moves its features {ratio:.1f} times as far as two rows lie apart. A "
                    f"model that is built on it may do worse than scratch. {_as_teacher(registry)}"
                ).strip()


def fragility(model: Auxiliary, task: Task, threat: Threat) -> float:
    """How far an attack moves the features, divided by their mean distance between rows.

    It is 0 for a model whose features are unknown.
    """
    if model.body is None:
        return 0.0
    network = nn.Sequential(model.inputs, model.body)
    x = task.inputs(slice(None, None, -(-len(task) // _ROWS)))

    def features(rows: Tensor) -> Tensor:
        return torch.as_tensor(network(rows.clone())).flatten(1)

    with isolated(0), torch.inference_mode(False), torch.enable_grad():
        clean = features(x).detach()
        apart, x, clean = torch.pdist(clean).mean(), x[:_ATTACKED_ROWS], clean[:_ATTACKED_ROWS]
        point = threat.sample(x, stream(0, "fragility"))
        if isinstance(threat, Projectable):
            for length in _STEPS:
                moved = (features(point.requires_grad_()) - clean).square().sum()
                slope, point = torch.autograd.grad(moved, point)[0].nan_to_num(), point.detach()
                point = threat.project(x, point + length * threat.ascent(point, slope))
        distance = (features(point).detach() - clean).norm(dim=1).mean()
    return float(distance / apart) if apart > 0 else 0.0


def _as_teacher(registry: Registry) -> str:
    names = _named(registry, "uses_teachers")
    advice = f"It can teach a robust model instead: use {names}, with rows in data.unlabelled."
    return advice if names else ""


def _named(registry: Registry, ability: str) -> str:
    able = (entry for entry in algorithms(registry) if getattr(entry.cls, ability, False))
    return " or ".join(f"algorithm={entry.name}" for entry in able)
