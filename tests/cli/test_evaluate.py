import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch

import robust_transfer
from robust_transfer.experiment.prepare import prepare
from robust_transfer.tracking.store import Store
from small import command, plugin_file, small
from transfer import GOOD, linear, on_rows

CONFIG = small(
    representation="identity",
    algorithm={"name": "scratch", "target": {"epochs": 30, "learning_rate": 0.1, "ramp": 0}},
    evaluation={"curve": [0, 0.05]},
)
SIGN_STEP = """
def perturb(self, problem):
    x = problem.x.clone().requires_grad_()
    return problem.x + problem.threat.eps * torch.autograd.grad(problem.loss(x).sum(), x)[0].sign()
"""


@pytest.fixture(scope="module")
def uri(store):
    return store.removeprefix("tracking.uri=")


@pytest.fixture(scope="module")
def trained(store):
    return robust_transfer.run(CONFIG, [store])


@pytest.fixture
def again(capsys, uri):
    def call(run_id, *arguments):
        code, out, err = command(
            capsys, "evaluate", run_id, *arguments, "--json", "--tracking-uri", uri
        )
        assert code == 0, err
        return json.loads(out)

    return call


@pytest.fixture
def refusal(capsys, uri):
    def call(run_id, *arguments):
        before = len(Store(uri).tagged({}))
        code, out, err = command(capsys, "evaluate", run_id, *arguments, "--tracking-uri", uri)
        assert (code, out, len(Store(uri).tagged({}))) == (2, "", before)
        return err

    return call


def linear_error(model, task, eps, dual):
    """The closed form, from the model's slope."""
    x = task.inputs().requires_grad_()
    score = model(x)[:, 0]
    (slope,) = torch.autograd.grad(score.sum(), x)
    return float((score * (2 * task.y - 1) <= eps * slope.norm(dual, dim=1)).double().mean())


def write_table(path="rows.csv", last=0.5):
    x = np.random.default_rng(0).normal(size=(80, 2)) * [1, 30]
    x[-1, 0] = last
    rows = [[a, b, "yes" if a + b / 30 > 0 else "no"] for a, b in x]
    with Path(path).open("w", newline="") as file:
        csv.writer(file).writerows([["a", "b", "label"], *rows])


def table_run(store, **threat):
    write_table()
    config = {
        "data": {"name": "table", "path": "rows.csv", "label_column": "label"},
        "threat": {"name": "linf", "eps": 0.2, **threat},
        "representation": "identity",
        "algorithm": {"name": "scratch", "target": {"epochs": 30, "objective": "standard"}},
        "bounds": [],
    }
    return robust_transfer.run(config, [store])


def test_a_run_stores_its_curve_and_what_each_attack_cost(trained, uri):
    model, test = robust_transfer.load(trained.run_id, tracking_uri=uri), prepare(CONFIG).tasks.test
    curve, client = trained.details["curve"], Store(uri).client
    exact = [linear_error(model, test, eps, 1) for eps in (0, 0.02, 0.05)]
    assert curve == [
        {"eps": eps, "attacked_error": error, "certified_error": error}
        for eps, error in zip((0, 0.02, 0.05), exact, strict=True)
    ]
    history = client.get_metric_history(trained.run_id, "eps_curve/attacked_error")
    assert sorted((point.step, point.value) for point in history) == list(enumerate(exact))
    logged = client.get_run(trained.run_id).data.metrics
    assert logged["attacks/exact_linear/successes"] == round(100 * (exact[1] - exact[0])) > 0
    assert logged["loss_attacks/exact_linear/gradient_passes"] == 100


def test_with_no_change_every_figure_is_the_same(trained, again):
    result = again(trained.run_id)
    figures = {key: value for key, value in result["metrics"].items() if key != "time/evaluation"}
    assert len(figures) >= 16 and figures.items() <= trained.metrics.items()
    assert result["details"]["curve"] == trained.details["curve"]


def test_another_threat_gives_a_linked_run_that_loads_and_predicts(trained, again, uri, capsys):
    result, test = again(trained.run_id, "threat=l2", "threat.eps=0.3"), prepare(CONFIG).tasks.test
    run_id = result["run_id"]
    error = linear_error(robust_transfer.load(run_id, tracking_uri=uri), test, 0.3, 2)
    assert result["metrics"]["target/test/attacked_error"] == error
    assert error != trained.metrics["target/test/attacked_error"]
    stored = Store(uri).get(run_id)
    assert (stored.info.status, stored.data.params["threat.name"]) == ("FINISHED", "l2")
    assert stored.data.tags["evaluation_of"] == trained.run_id
    np.save("rows.npy", test.x.numpy())
    code, out, _ = command(capsys, "predict", run_id, "rows.npy", "--json", "--tracking-uri", uri)
    assert (code, json.loads(out)["threat"]) == (0, result["details"]["threat"])
    second = again(run_id, "evaluation.delta=0.5")
    assert second["metrics"]["target/test/attacked_error"] == error
    assert second["details"]["evaluation_of"] == trained.run_id


@pytest.mark.slow
def test_the_training_attack_need_not_suit_the_new_threat(trained, capsys, uri):
    union = "threat={name: union, threats: [{name: l2, eps: 0.1}, {name: l1, eps: 0.1}]}"
    code, out, _ = command(
        capsys, "evaluate", trained.run_id, union, "evaluation.curve=false", "--tracking-uri", uri
    )
    assert code == 0 and f"that of run {trained.run_id}" in out


def test_a_new_plugin_is_ranked_beside_a_built_in_and_then_remembered(trained, again):
    attacks = "evaluation.attacks=[mine, {name: random, draws: 1}, exact_linear]"
    result = again(
        trained.run_id, attacks, "evaluation.curve=[]", "--plugin", plugin_file(SIGN_STEP)
    )
    mine, random, exact = result["details"]["attacks"]
    assert (mine["name"], mine["gradient_passes"]) == ("mine", 100)
    assert mine["successes"] == exact["successes"] > random["successes"]
    assert again(result["run_id"])["details"]["attacks"][0]["name"] == "mine"


@pytest.mark.slow
def test_a_changed_plugin_file_is_not_run(trained, again, refusal):
    result = again(trained.run_id, "evaluation.attacks=mine", "--plugin", plugin_file(SIGN_STEP))
    Path("mine.py").write_text("raise SystemExit('ran')")
    assert "has changed or moved" in refusal(result["run_id"])


def test_diagnostics_become_warnings_and_tags(store, uri):
    flat = "def build(self, shape):\n    return torch.nn.Threshold(1e9, 1.0)"
    plugin = plugin_file(flat, "register_representations")
    config = small(representation="mine", evaluation={"attacks": ["fgsm"]})
    result = robust_transfer.run(config, [store], plugins=[plugin])
    tags = Store(uri).get(result.run_id).data.tags
    assert result.details["diagnostics"] == ["constant_predictor", "zero_gradients"]
    assert tags["diagnostic.constant_predictor"] == tags["diagnostic.zero_gradients"] == "true"
    assert any("gradient is zero" in warning for warning in result.warnings)


@pytest.mark.slow
def test_overrides_change_the_threat_as_it_was_written(store, again):
    """Standard deviations are applied once, and a fixed feature can be freed."""
    fixed, free = table_run(store, units="std", fixed=["b"]), table_run(store, units="std")
    result = again(fixed.run_id, "threat.fixed=[]", "threat.units=std")
    key = "target/test/attacked_loss"
    assert result["metrics"][key] == free.metrics[key] > fixed.metrics[key]


def test_data_may_move_but_not_change(store, again, refusal):
    run_id = table_run(store).run_id
    Path("rows.csv").rename("moved.csv")
    assert "rows.csv" in refusal(run_id)
    assert again(run_id, "data.path=moved.csv")["metrics"]
    write_table(last=0.6)
    assert "The data is not that of the run" in refusal(run_id)


@pytest.mark.slow
def test_arrays_and_auxiliary_models_from_python(store, again, refusal):
    config = on_rows("binary", auxiliary=linear(GOOD), baselines={}, bounds=[])
    first, key = robust_transfer.run(config, [store]), "target/test/attacked_loss"
    assert "data.path=FILE.npz" in refusal(first.run_id)
    np.savez("rows.npz", **{name: config["data"][name] for name in ("x", "y", "split")})
    assert again(first.run_id, "data.path=rows.npz")["metrics"][key] == first.metrics[key]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("algorithm.target.epochs=1", "cannot change algorithm.target.epochs"),
        ("seed=1", "cannot change seed"),
        ("attack=apgd", "evaluation.attacks"),
        ("evaluation.stability_refits=2", "cannot change"),
        ("data.test_size=50", "The data is not that"),
        ("threat.epss=1", "Did you mean 'eps'"),
        ("threat.domain=[0, 1]", "domain"),
        ("evaluation.attacks=enumerate", "not a finite set"),
        ("evaluation.curve=[-1]", "curve: -1"),
        ("threat", "key=value"),
    ],
)
def test_mistakes_are_refused_before_a_run_exists(trained, refusal, override, message):
    assert message in refusal(trained.run_id, override)


def test_an_unknown_run_is_named(trained, refusal):
    assert "There is no run 'nothing'" in refusal("nothing")
