import pytest
import torch
from torch.nn import functional as F

from robust_transfer.contracts import Scoring
from robust_transfer.registry import discover

REGISTRY = discover()
GENERATOR = torch.Generator().manual_seed(0)
F1 = 3 * torch.randn(200, 1, generator=GENERATOR, dtype=torch.float64)
F4 = 3 * torch.randn(200, 4, generator=GENERATOR, dtype=torch.float64)
BITS, CLASSES = (torch.randint(k, (200,), generator=GENERATOR) for k in (2, 4))
REAL = torch.randn(200, generator=GENERATOR, dtype=torch.float64)
SIGN, F0 = 2.0 * BITS.double() - 1, F1[:, 0]
HINGE = F.margin_ranking_loss(F0, 0 * F0, SIGN, margin=1.0, reduction="none")
NONE = {"reduction": "none"}


def scoring(name, kind):
    return Scoring(kind, REGISTRY.find("loss", name)())


@pytest.mark.parametrize(
    ("name", "kind", "expected"),
    [
        ("logistic", "binary", F.binary_cross_entropy_with_logits(F0, BITS.double(), **NONE)),
        ("cross_entropy", "multiclass", F.cross_entropy(F4, CLASSES, **NONE)),
        ("hinge", "binary", HINGE),
        ("squared_hinge", "binary", HINGE**2),
        ("ramp", "binary", HINGE.clamp(max=1)),
        ("sigmoid", "binary", (F0.sigmoid() - BITS).abs()),
        ("squared", "binary", F.mse_loss(F0, SIGN, **NONE)),
        ("squared", "regression", F.mse_loss(F0, REAL, **NONE)),
        ("absolute", "regression", F.l1_loss(F0, REAL, **NONE)),
        ("huber", "regression", F.huber_loss(F0, REAL, **NONE)),
    ],
)
def test_a_loss_matches_torch(name, kind, expected):
    outputs, y = {"binary": (F1, BITS), "multiclass": (F4, CLASSES), "regression": (F1, REAL)}[kind]
    torch.testing.assert_close(scoring(name, kind).losses(outputs, y), expected)


@pytest.mark.parametrize("name", REGISTRY.names("loss"))
def test_declared_constants_are_tight_for_one_output(name):
    judge = scoring(name, "binary")
    margin = torch.linspace(-12, 12, 48001, dtype=torch.float64)
    values = judge.losses(margin[:, None], torch.ones(len(margin), dtype=torch.long))
    slopes = values.diff() / margin.diff()
    claims = judge.loss.constants(12.0, "binary")
    assert claims.lipschitz == pytest.approx(float(slopes.abs().max()), rel=1e-3)
    assert claims.bound == pytest.approx(float(values.max()), rel=1e-3)
    curvature = float((slopes.diff() / margin.diff()[1:]).abs().max())
    if claims.smoothness is None:
        assert curvature > 100  # a corner
    else:
        assert claims.smoothness == pytest.approx(curvature, rel=1e-3)


@pytest.mark.parametrize("name", REGISTRY.names("loss"))
def test_the_worst_loss_over_an_interval_matches_a_grid(name):
    judge = scoring(name, "binary")
    matrix, offset = judge.specification(BITS, 1, torch.float64)
    lower = matrix[..., 0] * F1 - 0.7 + offset
    grid = torch.stack([judge.losses(F1 + step, BITS) for step in torch.linspace(-0.7, 0.7, 15)])
    torch.testing.assert_close(judge.worst_losses(lower), grid.amax(dim=0), atol=1e-6, rtol=1e-6)


def test_ties_and_nan_are_errors():
    judge = Scoring("multiclass")
    outputs = torch.tensor([[1.0, 1.0, 0.0], [torch.nan, 0.0, 0.0], [2.0, 1.0, 0.0]])
    margin = judge.margins(outputs, torch.zeros(3, dtype=torch.long)).amin(dim=1)
    assert judge.wrong(margin).tolist() == [True, True, False]
