"""Faults that users of other attack libraries report, tried on every built-in attack."""

import copy
import gc
import random

import numpy as np
import pytest
import torch
from torch import nn

from attacks.toys import (
    ATTACKS,
    L2,
    LINF,
    REGISTRY,
    Apply,
    attacked,
    build,
    every_attack,
    hosted,
    inputs,
    network,
    network_for,
    predictions,
    spec,
)
from robust_transfer import InputError, evaluate
from robust_transfer.contracts import Scoring

X = inputs(12)
WITHOUT_EPS = ("enumerate", "patch", "union")


def test_the_table_holds_every_built_in_attack():
    built_in = {e.name for e in REGISTRY.entries if e.kind == "attack" and is_built_in(e.cls)}
    assert {spec(key)["name"] for key in ATTACKS} == built_in - {"autoattack"}  # tested apart


def is_built_in(cls):
    return cls.__module__.startswith("robust_transfer_plugins.")


def test_data_outside_the_domain_is_refused_by_its_range():
    x = X.clone()
    x[0, 0, 0, :2] = torch.tensor([-1.7, 2.5])
    with pytest.raises(InputError, match=r"\[-1\.7, 2\.5\]"):
        evaluate(network(), x, predictions(network(), x), threat=LINF)


@every_attack()
def test_rounding_outside_the_domain_is_accepted(key):
    model, x = network_for(key), X.clone()
    x[:, 0, 0, 0] = -3e-8
    assert attacked(key, model, x, predictions(model, x)).adversarial.min() >= -3e-8


@every_attack(but=WITHOUT_EPS)
def test_eps_zero_returns_the_input(key):
    model, y = network_for(key), torch.arange(12) % 3
    threat = {**ATTACKS[key][1], "eps": 0}
    assert torch.equal(hosted(spec(key), model, X, y, threat), X)
    report = attacked(key, model, X, y, threat=threat)
    assert 0 < report.attacked_error == report.clean_error < 1


@pytest.mark.parametrize(("norm", "dual"), [("linf", 1), ("l2", 2), ("l1", torch.inf)])
@pytest.mark.parametrize("attack", ["fgsm", "pgd", "exact_linear", "annealed", "halving", "auto"])
def test_unbounded_features_reach_the_closed_form(attack, norm, dual):
    model, x = nn.Linear(5, 1), 10 * torch.randn(9, 5, generator=torch.Generator().manual_seed(0))
    model.weight.data = torch.tensor([[2.0, -1, 0.5, -0.2, 1.2]])
    y, threat = predictions(model, x), {"name": norm, "eps": 3}
    found = hosted(attack, model, x, y, threat, Scoring("binary", build("loss", "logistic")))
    fall = (model(x) - model(found))[:, 0] * (2 * y - 1)
    assert torch.allclose(fall, 3 * model.weight.norm(p=dual), rtol=2e-3)


@pytest.mark.parametrize(("eps", "value"), [("8/255", 8 / 255), ("1e-5", 1e-5)])
def test_eps_may_be_a_fraction_or_have_an_exponent(eps, value):
    model = network()
    report = attacked("fgsm", model, X, predictions(model, X), threat={**LINF, "eps": eps})
    assert float((report.adversarial - X).abs().max()) == pytest.approx(value, abs=1e-7)


@pytest.mark.parametrize(
    ("eps", "message"),
    [("8/0", "eps"), ("nan", "eps"), (-1, "eps"), ("2**-3", "eps"), (8, "8/255")],
)
def test_a_senseless_eps_is_refused(eps, message):
    with pytest.raises(InputError, match=message):
        evaluate(network(), X, torch.zeros(12), threat={**LINF, "eps": eps})


@pytest.mark.parametrize(
    ("step_size", "warning"), [(0.001, "cannot reach"), (0.3, "more than twice"), (0.03, None)]
)
def test_steps_that_do_not_suit_eps_are_warned_of(step_size, warning):
    model, attack = network(), {"name": "pgd", "step_size": step_size}
    report = attacked("pgd", model, X, predictions(model, X), attacks=[attack])
    about_steps = [line for line in report.warnings if "step_size" in line]
    assert [warning in line for line in about_steps] == [True] * bool(warning)


@every_attack()
@pytest.mark.parametrize("fails", [False, True])
def test_modes_buffers_and_gradients_survive(key, fails):
    model = nn.Sequential(
        nn.BatchNorm2d(1), nn.Dropout(0.5), network_for(key), nn.BatchNorm1d(3).eval()
    )
    model(X).sum().backward()
    model[2][1].bias.requires_grad = False

    def state():
        flags = [m.training for m in model.modules()] + [
            p.requires_grad for p in model.parameters()
        ]
        tensors = [*model.state_dict().values(), *(p.grad for p in model.parameters())]
        return flags, [tensor.tolist() for tensor in tensors]

    before, y = state(), predictions(copy.deepcopy(model).eval(), X)
    if fails and key != "none":
        model.register_forward_hook(lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            hosted(spec(key), model, X, y, ATTACKS[key][1])
    else:
        assert attacked(key, model, X, y).clean_error == 0
    assert state() == before


@every_attack()
def test_the_global_random_state_is_left_alone_and_plays_no_part(key):
    def state():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    model, before = network_for(key), state()
    y = predictions(model, X)
    first = attacked(key, model, X, y)
    assert state() == before
    torch.rand(3), np.random.rand(3), random.random()
    assert torch.equal(attacked(key, model, X, y).adversarial, first.adversarial)


@every_attack()
@pytest.mark.parametrize("outputs", ["(N,)", "(N, 1)", 2, 3, 4])
def test_few_classes_and_single_logits(key, outputs):
    model, x = network_for(key, outputs if isinstance(outputs, int) else 1), inputs(40)
    if outputs == "(N,)":
        model.append(nn.Flatten(0))
    y = predictions(model, x)
    report = attacked(key, model, x, y)
    assert report.clean_error == 0
    assert torch.equal(report.broken, predictions(model, report.adversarial) != y)
    assert report.broken.any() == (key != "none")


@every_attack(but=["foolbox"])
def test_regression(key):
    model = network_for(key, 1).append(nn.Flatten(0))
    y = model(X).detach()  # a perfect fit, where the squared loss has no gradient
    report = attacked(key, model, X, y, tolerance=0.005)
    misses = (model(report.adversarial) - y).abs()
    assert torch.equal(report.broken, misses > 0.005)
    assert (report.attacked_error > 0.5) == (report.attacked_loss > 1e-6) == (key != "none")


@every_attack(but=["exact_linear"])
@pytest.mark.parametrize("mask", ["zero", "absent", "nan"])
def test_no_gradient_gives_a_finite_result_and_a_warning(key, mask):
    layer = {
        "zero": lambda x: (x * 8).round() / 8,
        "absent": lambda x: x.detach(),
        "nan": lambda x: x + (x - x).sqrt(),
    }[mask]
    model, x = nn.Sequential(Apply(layer), network()), X[:2]
    report = attacked(key, model, x, predictions(model, x))
    assert report.adversarial.isfinite().all()
    assert "zero_gradients" in report.diagnostics
    assert any("gradient is zero" in line for line in report.warnings)


@pytest.mark.parametrize("attack", ["fgsm", "pgd", "exact_linear", "apgd", "annealed", "auto"])
@pytest.mark.parametrize("size", [1e-20, 1e20])
def test_an_l2_step_has_full_length_for_any_size_of_gradient(attack, size):
    model, x = nn.Linear(4, 1, bias=False), torch.ones(3, 4)
    model.weight.data.fill_(size / 2)
    scoring, threat = Scoring("binary"), {"name": "l2", "eps": 0.5}
    found = hosted(attack, model, x, torch.ones(3).long(), threat, scoring)
    assert torch.allclose(found, x - 0.25, atol=2e-3)


@every_attack()
@pytest.mark.parametrize("batch_size", [pytest.param(1, marks=pytest.mark.slow), 7, 64])
def test_count_and_order_are_kept_at_any_batch_size(key, batch_size):
    rows = 65 if batch_size > 1 or key == "pgd" else 11
    model, x = network_for(key), inputs(rows)
    y, largest = predictions(model, x), []
    y[::5] = (y[::5] + 1) % 3
    if key != "exact_linear":  # a hook makes a model count as nonlinear
        model.register_forward_pre_hook(lambda _, given: largest.append(len(given[0])))
    report = attacked(key, model, x, y, batch_size=batch_size)
    # Checking that a row does not depend on its batch takes up to four rows.
    assert max(largest, default=0) <= max(batch_size, 4)
    assert build("threat", ATTACKS[key][1]).contains(x, report.adversarial).all()
    assert torch.equal(report.wrong, torch.arange(rows) % 5 == 0)
    assert torch.equal(report.broken, predictions(model, report.adversarial) != y)
    assert report.broken[report.wrong].all()
    assert report.attacked_error == int(report.broken.sum()) / rows


@every_attack()
@pytest.mark.parametrize("survivors", [0, 1])
def test_all_rows_wrong_or_all_but_one(key, survivors):
    model = network_for(key)
    model[-1].bias.data[0] += 100
    y = torch.ones(12).long()
    y[5 : 5 + survivors] = 0
    report = attacked(key, model, X, y)
    assert torch.equal(report.broken, y == 1)
    assert report.attacked_error == report.clean_error == (12 - survivors) / 12


@every_attack()
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_gradients_are_switched_back_on(key, mode):
    model = network_for(key)
    y = predictions(model, X)
    usual = attacked(key, model, X, y), hosted(spec(key), model, X, y, ATTACKS[key][1])
    with mode():
        report = attacked(key, model, X.clone(), y.clone())
        found = hosted(spec(key), model, X.clone(), y.clone(), ATTACKS[key][1])
    assert torch.equal(report.adversarial, usual[0].adversarial)
    assert torch.equal(found, usual[1])


@every_attack()
def test_bfloat16_autocast(key):
    model = network_for(key)
    y = predictions(model, X)
    with torch.autocast("cpu", torch.bfloat16):
        found = hosted(spec(key), model, X, y, ATTACKS[key][1])
        nn.functional.cross_entropy(model(found), y).backward()
    assert found.dtype == torch.float32
    assert build("threat", ATTACKS[key][1]).contains(X, found).all()
    assert all(p.grad is not None and p.grad.any() for p in model.parameters())


@every_attack(but=["foolbox"])  # its PGD follows a cross-entropy that rounds to zero
def test_larger_logits_or_a_softmax_do_not_help_the_model(key):
    model, x = network_for(key, 2), inputs(40)
    y = predictions(model, x)
    plain = attacked(key, model, x, y)
    scaled = copy.deepcopy(model)
    scaled[-1].weight.data *= 1000
    scaled[-1].bias.data *= 1000
    assert attacked(key, scaled, x, y).attacked_error == plain.attacked_error
    if key != "exact_linear":
        soft = attacked(key, nn.Sequential(model, nn.Softmax(1)), x, y)
        assert soft.attacked_error == plain.attacked_error
        assert "probability_outputs" in soft.diagnostics


@pytest.mark.parametrize("threat", [LINF, L2])
def test_auto_sees_through_scaled_and_saturated_outputs_of_many_classes(threat):
    model, x = network(5), inputs(60)
    y, threat = predictions(model, x), {**threat, "eps": threat["eps"] / 3}
    scaled = nn.Sequential(model, Apply(lambda z: 1000 * z))
    saturated = nn.Sequential(model, Apply(lambda z: (300 * z).softmax(1)))
    errors = {
        attacked("auto", each, x, y, threat=threat).attacked_error
        for each in (model, scaled, saturated)
    }
    assert len(errors) == 1 and 0.2 < errors.pop() < 0.9


@pytest.mark.slow
@every_attack()
def test_memory_stays_flat_over_many_batches(key):
    def live_tensors():
        gc.collect()
        return sum(type(thing) is torch.Tensor for thing in gc.get_objects())

    model, x = network_for(key), X[:2].clone().requires_grad_()
    y, counts = predictions(model, x), []
    batches = 200 if key in ("fgsm", "pgd") else 10  # the others take hundreds of steps in ten
    for batch in range(batches):
        found = hosted(spec(key), model, x, y, ATTACKS[key][1])
        assert not found.requires_grad and x.grad is None
        if batch in (1, batches - 1):
            counts.append(live_tensors())
    assert counts[1] <= counts[0] + 2


@every_attack()
def test_results_are_detached(key):
    model = network_for(key)
    report = attacked(key, model, X.clone().requires_grad_(), predictions(model, X), loss="hinge")
    tensors = [report.adversarial, report.outputs, *report.losses.values()]
    assert not any(tensor.requires_grad for tensor in tensors)
    assert (report.losses["attacked"] >= report.losses["clean"]).all()
