import pytest
import torch
from torch import nn

from attacks.toys import L2, LINF, inputs, network, predictions
from robust_transfer import InputError, evaluate

pyautoattack = pytest.importorskip("pyautoattack")
X = inputs(24)


@pytest.fixture(autouse=True)
def short_searches(monkeypatch):
    set_version = pyautoattack.AutoAttack._set_version

    def shortened(self, version):
        assert version == "standard"
        set_version(self, version)
        self.apgd.n_iter = self.apgd_targeted.n_iter = self.fab.n_iter = self.square.n_queries = 10

    monkeypatch.setattr(pyautoattack.AutoAttack, "_set_version", shortened)


def broken(model, x, threat, attack):
    y = predictions(model, x)
    return evaluate(model, x, y, threat=threat, attacks=[attack], certifiers=[]).broken


@pytest.mark.parametrize("outputs", [1, 3, 10])
def test_it_breaks_the_rows_that_a_linear_model_loses(outputs):
    model, threat = network(outputs, linear=True), {**LINF, "eps": 0.03}
    exact = broken(model, X, threat, "exact_linear")
    assert torch.equal(broken(model, X, threat, "autoattack"), exact) and 0 < exact.sum() < len(X)


def test_rows_of_a_table_are_attacked_in_their_own_units():
    model, x = network(3, linear=True), 200 * X.flatten(1) - 100
    scale = nn.Linear(16, 16)
    scale.weight.data, scale.bias.data = torch.eye(16) / 200, torch.full((16,), 0.5)
    model, threat = nn.Sequential(scale, model), {"name": "linf", "eps": 6, "domain": [-100, 100]}
    exact = broken(model, x, threat, "exact_linear")
    assert torch.equal(broken(model, x, threat, "autoattack"), exact) and 0 < exact.sum() < len(X)


@pytest.mark.parametrize(
    ("threat", "x", "message"),
    [
        ({**LINF, "domain": None}, X, "threat.domain"),
        ({**LINF, "scale": [1, 2] * 8}, X, "same share"),
        (L2, X.flatten(1), "only images"),
    ],
)
def test_what_the_standard_attack_cannot_search_is_refused(threat, x, message):
    with pytest.raises(InputError, match=message):
        broken(network(), x, threat, "autoattack")
