"""Objectives from a config and from a plugin file."""

from dataclasses import asdict

import pytest
import torch

import robust_transfer
from robust_transfer import InputError
from robust_transfer.conformance.suite import check_plugins
from robust_transfer.contracts import Training
from robust_transfer.experiment.prepare import prepare
from robust_transfer.tracking.store import Store
from robust_transfer_plugins.objectives.mart import MART
from small import ROOT, learn, plugin_file, small
from trouble import uri_of

PAIRING = ROOT / "examples" / "logit_pairing.py"


def both_stages(objective):
    stage = {"objective": objective, "clean_weight": 0.2}
    return small(algorithm={"source": stage, "target": {**stage, "lam": 0.01}}, bounds=["auto"])


def test_the_example_trains_is_stored_and_reaches_the_baseline(store, no_pictures, monkeypatch):
    assert [outcome.status for outcome in check_plugins(PAIRING)] == ["ok"]
    monkeypatch.setenv("WEIGHT", "3")  # so the settings pass through OmegaConf too
    config = both_stages({"name": "pairing", "weight": 3}) | {
        "bounds": [],
        "seed": "${oc.env:WEIGHT}",
    }
    config["baselines"] = {"scratch": {"algorithm": {"target": {"min_steps": 3, "min_epochs": 1}}}}
    result = robust_transfer.run(config, [store], plugins=[PAIRING])
    for run_id in (result.run_id, result.baselines["scratch"]["run_id"]):
        params = Store(uri_of(store)).get(run_id).data.params
        assert params["algorithm.target.objective.weight"] == "3.0"
    learner, model = learn(config, plugins=[PAIRING])
    loaded, x = robust_transfer.load(result.run_id, tracking_uri=uri_of(store)), torch.randn(4, 6)
    torch.testing.assert_close(loaded(x), model(x))
    assert learner.ledger.facts["solver"] == "gradient"
    _, unpaired = learn(config, "algorithm.target.objective.weight=0", plugins=[PAIRING])
    assert not torch.equal(unpaired(x), model(x))


def test_an_objective_reads_back_as_its_name():
    source = prepare(small(), ["algorithm.source.objective=Certified"]).config.algorithm.source
    assert source.objective == "certified" == Training(**asdict(source)).objective
    given = Training(**asdict(Training(MART(weight=2))))
    assert prepare(small()).setup.objective(given.objective) == MART(weight=2)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("objective=marts", "no objective named 'marts'. Did you mean 'mart'"),
        ("objective={name: awp, gama: 1}", "Unknown key algorithm.source.objective.gama"),
        ("objective={name: awp, base: {name: mtl_ibp, alpha: 2}}", "base: alpha must lie between"),
    ],
)
def test_a_mistake_names_the_key(setting, message):
    with pytest.raises(InputError, match=message):
        prepare(small(), [f"algorithm.source.{setting}"])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("def value(self, b): return b.loss().detach()", "no gradient"),
        ("def value(self, b): return b.loss() * torch.nan", "its value is nan"),
        (
            "traits = ObjectiveTraits(plain_loss='attacked')\ndef value(self, b): return b.loss()",
            "declares the plain attacked loss",
        ),
    ],
)
def test_the_contract_check_catches(body, message):
    (outcome,) = check_plugins(plugin_file(body, "register_objectives"))
    assert outcome.status == "FAILED" and message in outcome.detail
