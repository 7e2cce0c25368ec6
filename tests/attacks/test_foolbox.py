import sys

import pytest
import torch

from attacks.toys import L1, L2, LINF, inputs, needs_foolbox, network, predictions
from robust_transfer import InputError, evaluate

X, MODEL = inputs(30), network()
Y = predictions(MODEL, X)


def run(threat=LINF, model=MODEL, y=Y, **settings):
    attacks = [{"name": "foolbox", **settings}]
    return evaluate(model, X, y, threat=threat, attacks=attacks, certifiers=[])


@needs_foolbox
def test_the_adapter_breaks_the_rows_that_foolbox_itself_does():
    import foolbox

    attack = foolbox.attacks.LinfBasicIterativeAttack(steps=5)
    model = foolbox.PyTorchModel(network().eval(), (0, 1), device="cpu")
    _, _, broken = attack(model, X, Y, epsilons=0.04)
    report = run({**LINF, "eps": 0.04}, attack=attack)
    assert torch.equal(report.broken, broken) and 0 < broken.sum() < 30
    assert report.attacks[0].gradient_passes == 5 * 30


@needs_foolbox
@pytest.mark.parametrize(
    ("attack", "settings", "threat"),
    [
        (None, {}, L2),
        ("LinfDeepFoolAttack", {"steps": 10}, {**LINF, "domain": None}),
        ("L2CarliniWagnerAttack", {"steps": 20, "binary_search_steps": 2, "initial_const": 9}, L2),
        ("L1FMNAttack", {"steps": 20}, L1),
        ("InversionAttack", {}, LINF),
        ("L2RepeatedAdditiveGaussianNoiseAttack", {"repeats": 10}, {**L2, "scale": [0, 2] * 8}),
    ],
)
def test_attacks_of_each_family_run_within_the_threat(attack, settings, threat):
    assert run(threat, attack=attack, settings=settings).attacked_error > 0


@needs_foolbox
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"attack": "LinfPDG"}, "LinfPGD"),
        ({"attack": "L2PGD"}, "l2 norm"),
        ({"attack": 3}, "must be a Foolbox attack"),
        ({"settings": {"stepz": 1}}, "stepz"),
    ],
)
def test_mistakes_are_named(settings, message):
    with pytest.raises(InputError, match=message):
        run(**settings)


def test_regression_is_refused():
    with pytest.raises(InputError, match="classifiers only"):
        run(model=network(1), y=torch.rand(30))


def test_without_foolbox_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "foolbox", None)
    with pytest.raises(InputError, match=r"robust-transfer\[foolbox\]"):
        run()
