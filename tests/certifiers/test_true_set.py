"""The set that is certified must hold every input that the model can really be given."""

import pytest
import torch
from torch import nn

from awkward import Wrap, grid
from robust_transfer import evaluate, run
from robust_transfer.nn import Normalize


def centred(offset, *layers):
    shift = Normalize(())
    shift.mean.fill_(offset)
    return nn.Sequential(shift, *layers).requires_grad_(False)


@pytest.mark.parametrize("certifier", ["auto", "interval", "crown", "lipschitz"])
@pytest.mark.parametrize("norm", ["linf", "l2", "l1"])
def test_no_timestamp_is_certified_that_has_another_label_within_eps(norm, certifier):
    """Near 1.7e9, float32 has steps of 128 seconds, and eps is 30."""
    start, step = 1_700_000_000, 49 if certifier == "auto" else 7  # it searches each open row
    seconds = start + torch.arange(-700, 700, step, dtype=torch.float64)[:, None]
    first, last = nn.Linear(1, 1), nn.Linear(1, 1)
    model = centred(start, first, nn.ReLU(), last)
    first.weight.fill_(1), first.bias.fill_(-60), last.weight.fill_(1), last.bias.fill_(-10)
    y = (model(seconds.float())[:, 0] > 0).long()
    robust = torch.stack([(model(p.float())[:, 0] > 0) == y for p in grid(seconds, 30)]).all(0)
    options = {"threat": {"name": norm, "eps": 30}, "certifiers": [certifier], "attacks": []}
    certified = evaluate(model, seconds.float(), y, **options).certified
    assert not robust.all() and not (certified & ~robust).any()
    assert certified[seconds[:, 0] > start + 400].all()


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_large_offset(norm, dtype):
    torch.manual_seed(0)
    model, x = Wrap(nn.Linear(2, 2), lambda m, x: m(x - 1e6)), (2 * torch.randn(600, 2) + 1e6)
    y, eps = model(x).argmax(1), 0.1 if norm == "linf" else 0.1415
    robust = torch.stack([model(p.float()).argmax(1) == y for p in grid(x, 0.0999)]).all(0)
    report = evaluate(model, x.to(dtype), y, threat={"name": norm, "eps": eps}, attacks=[])
    assert not (report.certified & ~robust).any() and report.certified.sum() > 0.8 * robust.sum()


def test_a_large_feature_that_cannot_change_costs_nothing():
    layer = nn.Linear(2, 1)
    model = centred(0, layer)
    layer.weight.copy_(torch.tensor([[0.0, 1.0]])), layer.bias.zero_()
    x = torch.stack([torch.full((20,), 1.7e9), torch.linspace(0.01, 0.2, 20) + 0.005], dim=1)
    threat = {"name": "l2", "eps": 0.1, "scale": [0, 1]}
    report = evaluate(model, x, torch.ones(20).long(), threat=threat, attacks=[])
    assert report.certified.tolist() == (x[:, 1] > 0.1).tolist()


def test_rounding_inside_the_model_that_whole_numbers_escape():
    """Adding 2²² leaves steps of a half, so 1 − 0.8 comes out as 0."""
    model = Wrap(None, lambda _, x: (x + 2**22) - 2**22)
    x = torch.arange(1.0, 9.0)[:, None]
    report = evaluate(
        model, x, torch.ones(8).long(), threat={"name": "linf", "eps": 0.8}, attacks=[]
    )
    assert model(x - 0.8)[0] == 0 and not report.certified[0] and report.certified[3:].all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("how", ["weights", "autocast"])
def test_half_precision(how, dtype):
    torch.manual_seed(0)
    inner = nn.Sequential(nn.Linear(2, 8), nn.ReLU(), nn.Linear(8, 1)).requires_grad_(False)
    x = 2 + torch.randn(400, 2)
    inner[2].bias -= inner(x).mean()
    model = (
        inner.to(dtype)
        if how == "weights"
        else Wrap(inner, torch.autocast("cpu", dtype)(nn.Module.__call__))
    )
    entry = dtype if how == "weights" else torch.float32
    y = model(x.to(entry))[:, 0] > 0
    robust = torch.stack([(model(p.to(entry))[:, 0] > 0) == y for p in grid(x, 0.05, 7)]).all(0)
    report = evaluate(model, x, y.long(), threat={"name": "linf", "eps": 0.05}, attacks=[])
    assert not (report.certified & ~robust).any() and report.certified.sum() > 0.7 * robust.sum()


def test_an_enclosing_autocast_changes_no_certificate():
    torch.manual_seed(0)
    model, x = Wrap(nn.Linear(4, 3), lambda m, x: m(x.relu())), torch.randn(200, 4)
    options = {"y": model(x).argmax(1), "threat": {"name": "linf", "eps": 0.05}, "attacks": []}
    plain = evaluate(model, x, **options).certified
    with torch.autocast("cpu", torch.bfloat16):
        assert plain.any() and torch.equal(evaluate(model, x, **options).certified, plain)


@pytest.mark.slow
@pytest.mark.parametrize("offset", [0, 1e6])
def test_a_theorem_about_real_numbers_is_withheld_when_inputs_are_coarse(offset, store):
    x = torch.randn(200, 2, generator=torch.Generator().manual_seed(0))
    config = {
        "data": {"name": "arrays", "x": x + offset, "y": (x[:, 0] > 0).long()},
        "threat": {"name": "linf", "eps": 0.1},
        "representation": {"name": "identity", "normalize": True},
        "algorithm": {"name": "scratch", "target": {"lam": 0.01}},
        "evaluation": {"attacks": ["fgsm"]},
        "baselines": {},
        "bounds": ["margin"],
    }
    (bound,) = run(config, [store]).bounds
    assert ("widens the threat" in str(bound)) == bool(offset), bound


class ReadsEps:
    """Exact for a linear model, as a plugin's author would write it."""

    def __init__(self, dual):
        self.dual = dual

    def lower_bounds(self, problem):
        shift, layer = problem.model
        slopes = problem.specification @ layer.weight
        clean = (problem.specification @ layer(shift(problem.x))[..., None])[..., 0]
        return clean - problem.threat.eps * slopes.norm(self.dual, dim=2)


@pytest.mark.parametrize(("norm", "dual"), [("linf", 1), ("l2", 2)])
def test_a_certifier_that_reads_only_eps_covers_the_rounded_set(norm, dual):
    start = 1_700_000_000
    seconds = start + torch.arange(-700, 700, 7, dtype=torch.float64)[:, None]
    model = centred(start, nn.Linear(1, 1))
    model[1].weight.fill_(1), model[1].bias.fill_(-60)
    y = (model(seconds.float())[:, 0] > 0).long()
    robust = torch.stack([(model(p.float())[:, 0] > 0) == y for p in grid(seconds, 30)]).all(0)
    options = {"threat": {"name": norm, "eps": 30}, "certifiers": [ReadsEps(dual)], "attacks": []}
    certified = evaluate(model, seconds.float(), y, **options).certified
    assert not robust.all() and not (certified & ~robust).any()
    assert certified[seconds[:, 0] > start + 400].all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize("gain", [0.01, 10])
def test_half_precision_probabilities_are_certified_only_clear_of_a_tie(gain, outputs, dtype):
    torch.manual_seed(0)
    layer, x = nn.Linear(2, outputs, bias=False).requires_grad_(False), torch.randn(300, 2)
    layer.weight *= gain
    model = nn.Sequential(layer, nn.Softmax(1) if outputs > 1 else nn.Sigmoid()).to(dtype)

    def shares(rows):
        found = model(rows.to(dtype)).float()
        return found if outputs > 1 else torch.cat([1 - found, found], dim=1)

    y = shares(x).argmax(1)
    ahead = [(found := shares(p)) < found.gather(1, y[:, None]) for p in grid(x, 0.05, 7)]
    robust = (torch.stack(ahead).sum(2) == max(outputs, 2) - 1).all(0)
    report = evaluate(model, x, y, threat={"name": "linf", "eps": 0.05}, attacks=[])
    assert report.certified_error is not None and not (report.certified & ~robust).any()
    assert gain < 1 or report.certified.sum() > 0.7 * robust.sum()
