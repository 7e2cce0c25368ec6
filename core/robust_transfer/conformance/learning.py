"""Contract checks for the plugins that a model is trained from."""

import torch
from torch import Tensor, nn

from robust_transfer.conformance.verdicts import NotTried, expect
from robust_transfer.contracts import (
    Constrained,
    Dataset,
    ElasticNetPenalty,
    HasFormula,
    LipschitzBounded,
    Loss,
    Regularizer,
    Representation,
    Scoring,
    WithWorstCase,
    kinds_of,
)
from robust_transfer.errors import InputError
from robust_transfer.experiment.prepare.checks import check_tasks, every_task
from robust_transfer.experiment.prepare.provenance import fingerprint
from robust_transfer.randomness import stream
from robust_transfer.registry import Registry
from robust_transfer.solvers import Problem
from robust_transfer.solvers.declarations import confirmed_formula, confirmed_l1_ratio

_SLACK = 1 + 1e-6
_SHAPES = ((12,), (1, 8, 8), (1, 28, 28), (3, 32, 32))
_LARGE_SHAPES = ((3, 64, 64), (3, 224, 224))


def check_representation(representation: Representation, registry: Registry) -> str:
    """On each usual shape of input that it can process. Large images are a last resort."""
    accepted: list[tuple[int, ...]] = []
    crashes: list[Exception] = []
    own = getattr(representation, "example_shape", None)
    for shape in [tuple(own)] if own else (*_SHAPES, *_LARGE_SHAPES):
        if accepted and shape in _LARGE_SHAPES:
            break
        x, other = torch.rand(2, 4 if shape in _LARGE_SHAPES else 50, *shape)
        try:
            module = representation.build(shape).eval()
            with torch.no_grad():
                module(x)
        except InputError:
            continue
        except Exception as error:  # a network for images need not say that it is one
            crashes.append(error)
            continue
        _check_features(representation, module, x, other)
        accepted.append(shape)
    if not accepted and crashes:
        raise crashes[-1]
    if not accepted:
        raise NotTried(
            "it refuses every usual shape; a class attribute `example_shape` can name one"
        )
    return f"gives features for inputs {', '.join(map(str, accepted))}"


@torch.no_grad()
def _check_features(
    representation: Representation, module: nn.Module, x: Tensor, other: Tensor
) -> None:
    if isinstance(representation, Constrained):
        representation.constrain(module)
    features = module(x)
    expect(features.ndim == 2 and len(features) == len(x), "features must be (rows, k)")
    expect(features.isfinite().all(), "features must be finite")
    alone = torch.allclose(module(x[:1]), features[:1], atol=1e-5 * max(1, features.abs().max()))
    expect(alone, "a row's features depend on other rows")
    if isinstance(representation, LipschitzBounded):
        limit = representation.lipschitz(module)
        stretch = (features - module(other)).norm(dim=1) / (x - other).flatten(1).norm(dim=1)
        expect(
            limit is None or stretch.max() <= limit * 1.001, "it stretches more than lipschitz says"
        )


def check_loss(loss: Loss, registry: Registry) -> str:
    kinds = kinds_of(loss)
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
        if isinstance(loss, WithWorstCase):
            worst = loss.worst(scores[0] - 0.5, scores[0] + 1, kind)
            expect((raised <= worst + 1e-9).all(), "a point of the box costs more than worst says")
        formula = loss.formula(kind) if isinstance(loss, HasFormula) else None
        if formula and Problem.supports(formula.name, kind):
            expect(
                confirmed_formula(loss, kind, width),
                f"value differs from its formula {formula.name!r}",
            )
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
    if isinstance(regularizer, ElasticNetPenalty):
        expect(
            confirmed_l1_ratio(regularizer, 4) is not None, "value differs from what l1_ratio says"
        )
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
