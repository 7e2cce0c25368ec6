"""Contract checks for the plugins that a model is trained from, and for bounds."""

import copy
from dataclasses import fields, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn

from robust_transfer.config.layers import Layer
from robust_transfer.conformance.verdicts import NotTried, expect
from robust_transfer.contracts import (
    Algorithm,
    Bound,
    Dataset,
    Loss,
    Regularizer,
    Representation,
    Scoring,
    TaskKind,
    Training,
)
from robust_transfer.errors import InputError, PluginError
from robust_transfer.evaluation import assess
from robust_transfer.experiment.prepare import prepare_layer
from robust_transfer.experiment.prepare.checks import check_tasks, every_task
from robust_transfer.experiment.prepare.provenance import fingerprint
from robust_transfer.experiment.results.measure import plan_of
from robust_transfer.experiment.results.theory import final_bounds
from robust_transfer.experiment.running.learning import Learner
from robust_transfer.nn.graph import to_graph
from robust_transfer.randomness import stream
from robust_transfer.registry import Registry
from robust_transfer.training.devices import World
from robust_transfer.training.fitter import Ledger

_SLACK = 1 + 1e-6


def check_representation(representation: Representation, registry: Registry) -> str:
    accepted = []
    for shape in ((12,), (1, 8, 8)):
        try:
            module = representation.build(shape).eval()
        except InputError:
            continue
        with torch.no_grad():
            if hasattr(representation, "constrain"):
                representation.constrain(module)
            x, other = torch.rand(2, 50, *shape)
            features = module(x)
            expect(features.ndim == 2 and len(features) == 50, "features must be (rows, k)")
            expect(features.isfinite().all(), "features must be finite")
            expect(
                torch.allclose(module(x[:1]), features[:1], atol=1e-5),
                "a row's features depend on other rows",
            )
            limit = (
                representation.lipschitz(module) if hasattr(representation, "lipschitz") else None
            )
            stretch = (features - module(other)).norm(dim=1) / (x - other).flatten(1).norm(dim=1)
            expect(
                limit is None or stretch.max() <= limit * 1.001,
                "it stretches more than lipschitz says",
            )
        accepted.append(shape)
    if not accepted:
        raise NotTried("it accepts neither flat inputs nor 8×8 images")
    return f"gives features for inputs {' and '.join(map(str, accepted))}"


def check_loss(loss: Loss, registry: Registry) -> str:
    kinds: tuple[TaskKind, ...] = getattr(loss, "kinds", ("binary", "multiclass", "regression"))
    for kind in kinds:
        width, scoring = 4 if kind == "multiclass" else 1, Scoring(kind, loss)
        y = (
            torch.zeros(2000, dtype=torch.float64)
            if kind == "regression"
            else torch.randint(max(width, 2), (2000,))
        )
        outputs = 4 * torch.rand(2000, width, dtype=torch.float64) - 2
        nearby = outputs + 0.01 * torch.randn_like(outputs)
        pair = torch.stack([outputs, nearby]).requires_grad_()
        values = torch.stack([scoring.losses(point, y) for point in pair])
        expect(values.shape == (2, 2000), "value must return one number a row")
        expect(
            values.isfinite().all() and (values >= 0).all(),
            "values must be finite and not negative",
        )
        (slopes,) = torch.autograd.grad(values.sum(), pair)
        scores = torch.stack([scoring.scores(point, y) for point in (outputs, nearby)])
        claims = loss.constants(float(scores.abs().max()), kind, width)
        distance = (outputs - nearby).norm(dim=1)
        measured = {
            "lipschitz": ((values[0] - values[1]).abs() / distance).max(),
            "smoothness": ((slopes[0] - slopes[1]).norm(dim=1) / distance).max(),
            "bound": values.max(),
        }
        for name, seen in measured.items():
            claim = getattr(claims, name)
            expect(
                claim is None or seen <= claim * _SLACK,
                f"its {name} for {kind} tasks is {claim}, but {seen:.4g} was seen",
            )
        far = outputs.flip(0)
        chord = (scoring.losses(outputs, y) + scoring.losses(far, y)) / 2
        expect(
            not claims.convex or (scoring.losses((outputs + far) / 2, y) <= chord + 1e-9).all(),
            "it is not convex",
        )
        raised = loss.value(scores[0] + torch.rand_like(scores[0]), kind)
        expect(not claims.decreasing or (raised <= values[0] + 1e-9).all(), "it is not decreasing")
        if hasattr(loss, "worst"):
            worst = loss.worst(scores[0] - 0.5, scores[0] + 1, kind)
            expect((raised <= worst + 1e-9).all(), "a point of the box costs more than worst says")
    return f"its constants hold for {', '.join(kinds)}"


def check_regularizer(regularizer: Regularizer, registry: Registry) -> str:
    w, v = torch.randn(2, 500, 4, dtype=torch.float64)
    expect(regularizer.value(w).shape == (500,), "value must sum over the last axis alone")
    gap = (regularizer.value(w) + regularizer.value(v)) / 2 - regularizer.value((w + v) / 2)
    least = regularizer.strong_convexity / 8 * (w - v).square().sum(dim=1)
    expect((gap >= least - 1e-9).all(), "it is less convex than strong_convexity says")
    best = regularizer.proximal(w, 0.3)
    cost = [
        0.3 * regularizer.value(p) + (p - w).square().sum(dim=1) / 2
        for p in (best, best + 1e-3 * v)
    ]
    expect((cost[0] <= cost[1] + 1e-12).all(), "proximal does not return the minimiser")
    return "its proximal map is optimal and its convexity holds"


def check_dataset(dataset: Dataset, registry: Registry) -> str:
    try:
        first = dataset.load(stream(0))
    except InputError as error:
        raise NotTried(f"its default settings give no data ({error})") from error
    check_tasks(first, registry.name_of(dataset))
    same = fingerprint(every_task(first)) == fingerprint(every_task(dataset.load(stream(0))))
    expect(same, "the same generator must give the same tasks")
    return f"{len(first.sources)} sources and a {first.train.kind} target, the same for one seed"


def _learner(registry: Registry, **settings: Any) -> Learner:
    config = {
        "data": {
            "name": "synthetic",
            "dimension": 6,
            "sources": 2,
            "source_size": 30,
            "test_size": 100,
        },
        "threat": {"name": "linf", "eps": 0.01},
        "representation": {"name": "linear", "features": 3},
        "baselines": {},
        **settings,
    }
    return Learner(prepare_layer(Layer(config), registry), World(), Ledger())


def _shortened(algorithm: Any) -> Any:
    stages = {f.name: getattr(algorithm, f.name) for f in fields(algorithm)}
    return replace(
        algorithm, **{k: replace(v, epochs=2) for k, v in stages.items() if isinstance(v, Training)}
    )


def check_algorithm(algorithm: Algorithm, registry: Registry) -> str:
    try:
        learner = _learner(
            registry, algorithm=_shortened(algorithm), **getattr(algorithm, "example_config", {})
        )
    except PluginError:
        raise
    except InputError as error:
        raise NotTried(f"it refuses the example run ({error})") from error
    model, test = learner.learn(), learner.job.tasks.test
    transferred = (
        learner.transferred if isinstance(learner.transferred, nn.Module) else nn.Identity()
    )
    before = copy.deepcopy(transferred.state_dict())
    with torch.no_grad():
        outputs = model(test.x)
    expect(
        outputs.numel() == len(test) and outputs.isfinite().all(),
        "the model must give one finite logit a row",
    )
    again = learner.refit(learner.job.tasks.train, "adapt")
    expect(
        all(torch.equal(v, before[k]) for k, v in transferred.state_dict().items()),
        "adapt changed what was transferred",
    )
    expect(torch.equal(again(test.x), outputs), "adapt must give the same model for the same seed")
    to_graph(model)
    return "adapts repeatably to a model that can be stored"


def check_bound(bound: Bound, registry: Registry) -> str:
    brief = {"source": {"epochs": 2}, "target": {"epochs": 2}}
    learner = _learner(registry, bounds=[bound], algorithm=brief)
    job = learner.job
    if hasattr(bound, "applies") and not bound.applies(job.outline()):
        raise NotTried("it does not apply to the example run")
    model = learner.learn()
    reports = {
        name: assess(model, getattr(job.tasks, name), plan_of(job)) for name in ("train", "test")
    }
    with TemporaryDirectory() as folder:
        (record,), failures = final_bounds(learner, model, reports, Path(folder))
    expect(not failures, " ".join(failures))
    expect("there is no quantity" not in (record["reason"] or ""), str(record["reason"]))
    return (
        f"gives {record['theoretical']:.4g}"
        if record["theoretical"] is not None
        else f"withholds its number ({record['reason']})"
    )
