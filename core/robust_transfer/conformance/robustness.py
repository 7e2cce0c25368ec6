"""Contract checks for threats, attacks and certifiers, on small random models."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from robust_transfer.attacking import perturb, refusal
from robust_transfer.config.convert import Converter
from robust_transfer.conformance.verdicts import NotTried, expect
from robust_transfer.contracts import (
    Attack,
    AttackSetting,
    Certifier,
    Covered,
    Enclosed,
    Projectable,
    Scalable,
    Scoring,
    SmoothingCertifier,
    Supported,
    Task,
    Threat,
)
from robust_transfer.contracts.threat import WholeBall
from robust_transfer.errors import InputError
from robust_transfer.evaluation import Plan, assess
from robust_transfer.nn import is_affine
from robust_transfer.nn.kernels import GaussianKernel
from robust_transfer.randomness import stream
from robust_transfer.registry import Registry

SHAPE = (1, 6, 6)
ROWS = 7
_WIDTH = 5


def check_threat(threat: Threat, registry: Registry) -> str:
    x = torch.rand(ROWS, *SHAPE)
    before = x.clone()
    expect(threat.contains(x, x).shape == (ROWS,), "contains must return one boolean a row")
    expect(threat.contains(x, x).all(), "the set must hold the input itself")
    points = [threat.sample(x, stream(seed)) for seed in range(20)]
    expect(
        torch.equal(points[0], threat.sample(x, stream(0))),
        "sample must draw from the generator alone",
    )
    expect(all(threat.contains(x, point).all() for point in points), "sample left the set")
    expect(not threat.contains(x, x + 1e6).any(), "the set must be bounded")
    if isinstance(threat, Projectable):
        points.append(threat.project(x, x + torch.randn_like(x)))
        expect(threat.contains(x, points[-1]).all(), "project left the set")
        expect(
            torch.allclose(threat.project(x, points[0]), points[0], atol=1e-5),
            "project moved an allowed point",
        )
        expect(
            threat.ascent(x, torch.zeros_like(x)).isfinite().all(),
            "ascent must survive a zero gradient",
        )
    if isinstance(threat, Supported):
        direction = torch.randn_like(x)
        points.append(threat.extreme(x, direction))
        reach = threat.support(x, direction.flatten(1)[:, None])[:, 0]
        gains = torch.stack([((point - x) * direction).flatten(1).sum(dim=1) for point in points])
        expect(threat.contains(x, points[-1]).all(), "extreme left the set")
        expect((gains <= reach + 1e-4).all(), "an allowed point goes further than support says")
        expect(torch.allclose(gains[-1], reach, atol=1e-4), "extreme does not reach the support")
    if isinstance(threat, Enclosed):
        lower, upper = threat.enclosure(x)
        inside = (((p >= lower - 1e-6) & (p <= upper + 1e-6)).all() for p in [x, *points])
        expect(all(inside), "an allowed point lies outside the enclosure")
    if isinstance(threat, Covered):
        fine, coarse = (threat.log_covering_number(x[0].numel(), scale) for scale in (0.01, 1.0))
        expect(fine >= coarse >= 0, "a finer cover cannot be smaller")
    expect(torch.equal(x, before), "the threat changed its input")
    return "its samples and every optional method agree with contains"


def _cases(registry: Registry, *middles: nn.Module) -> Iterator[tuple[nn.Module, Task, Threat]]:
    """A model around each middle layer, for each kind of task and each threat with an example."""
    convert = Converter(registry).component
    examples: dict[str, Any] = {
        name: {"eps": 0.1, "domain": [0, 1]} for name in ("linf", "l2", "l1")
    }
    examples |= {
        e.name: e.cls.example
        for e in registry.entries
        if e.kind == "threat" and hasattr(e.cls, "example")
    }
    for (name, settings), classes, middle in product(
        examples.items(), (None, "ab", "abc"), middles
    ):
        x = torch.rand(ROWS, *SHAPE)
        outputs = 3 if classes == "abc" else 1
        layers = [nn.Linear(x[0].numel(), _WIDTH), middle, nn.Linear(_WIDTH, outputs)]
        model = nn.Sequential(nn.Flatten(), *layers).requires_grad_(False)
        y = model(x)[:, 0] + 0.01
        if classes:
            y = model(x).argmax(dim=1) if outputs > 1 else (y > 0.01).long()
        task = Task("case", x, y, tuple(classes) if classes else None)
        yield model, task, convert({"name": name, **settings}, "threat", "threat")


def check_attack(attack: Attack, registry: Registry) -> str:
    name, tried = registry.name_of(attack), 0
    squared = Converter(registry).component("squared", "loss", "loss")
    for index, (model, task, threat) in enumerate(_cases(registry, nn.Identity(), nn.ReLU())):
        loss = None if index % 4 in (0, 3) else squared  # both goals, on both kinds of model
        if refusal(attack, AttackSetting(threat, task.kind, is_affine(model), loss is None)):
            continue
        scoring = Scoring(task.kind, loss, None if task.classes else 0.02)
        try:
            found = _attack(attack, name, model, task, threat, scoring)
        except InputError as error:
            if isinstance(error.__cause__, ImportError):
                raise NotTried(str(error)) from error
            raise
        if tried < 2:
            again = _attack(attack, name, model, task, threat, scoring)
            expect(torch.equal(found, again), "the same generator must give the same result")
            _attack(attack, name, model, task.select(slice(1)), threat, scoring)
            if isinstance(threat, Scalable):
                _attack(attack, name, model, task, threat.scaled(0.0), scoring)
        tried += 1
    if not tried:
        raise NotTried("it supports none of the example threats")
    return f"finite, inside the set and harmless to the model in {tried} settings"


def _attack(
    attack: Attack, name: str, model: nn.Module, task: Task, threat: Threat, scoring: Scoring
) -> Tensor:
    return perturb(
        attack,
        name,
        model=model,
        forward=lambda x, _: model(x),
        x=task.x,
        y=task.y,
        threat=threat,
        scoring=scoring,
        generator=stream(0),
    )


def check_certifier(certifier: Certifier, registry: Registry) -> str:
    """An evaluation stops by itself when an attack beats a bound."""
    convert, tried = Converter(registry).component, 0
    kernel = GaussianKernel(_WIDTH, _WIDTH, 1.0)
    kernel.centres.normal_(std=0.5)
    for model, task, threat in _cases(registry, nn.Identity(), nn.ReLU(), kernel):
        votes = task.classes and isinstance(threat, WholeBall)
        if isinstance(certifier, SmoothingCertifier) and not votes:
            continue
        attack = convert("pgd" if isinstance(threat, Projectable) else "random", "attack", "attack")
        loss = convert("hinge" if task.classes else "squared", "loss", "loss")
        report = assess(model, task, Plan(threat, [attack], [certifier], registry, loss, 0.02))
        tried += bool(report.certifiers)
    if not tried:
        raise NotTried("it supports none of the example models")
    return f"no attack beat its bounds in {tried} settings"
