import json
import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import binomtest

import robust_transfer
from robust_transfer import InputError
from robust_transfer.experiment.prepare import prepare
from robust_transfer.experiment.running.flow import stored_result
from robust_transfer.tracking.store import Store
from small import plugin_file, small

FULL = small(
    representation="mlp",
    evaluation={"source_rows": 60},
    baselines={"scratch": {"algorithm": {"target": {"epochs": 3}}}},
)


def uri_of(store):
    return store.removeprefix("tracking.uri=")


def figures(result):
    return {key: value for key, value in result.metrics.items() if not key.startswith("time/")}


@pytest.fixture(scope="module")
def result(store):
    return robust_transfer.run(FULL, [store])


def test_the_metrics_of_the_contract_are_there_and_ordered(result):
    for split in ("target/train", "target/test", "source/train", "source/test"):
        for measure in ("error", "loss"):
            levels = [f"{split}/{level}_{measure}" for level in ("clean", "attacked", "certified")]
            values = [result.metrics[name] for name in levels]
            assert values == sorted(values)
    assert {"target/train/objective", "time/source", "time/target", "time/evaluation"} <= set(
        result.metrics
    )
    theirs = result.baselines["scratch"]["metrics"]
    for measure in ("error", "loss"):
        key = f"target/test/attacked_{measure}"
        assert result.metrics[f"transfer/{measure}_gain"] == theirs[key] - result.metrics[key]


def test_the_bracket_is_scipys_exact_interval(result):
    def interval(level):
        errors = round(100 * result.metrics[f"target/test/{level}_error"])
        return binomtest(errors, 100).proportion_ci(0.95)

    assert result.metrics["guarantee/robust_error_lower"] == pytest.approx(interval("attacked").low)
    assert result.metrics["guarantee/robust_error_upper"] == pytest.approx(
        interval("certified").high
    )
    (record,) = result.bounds
    assert record["guaranteed"] and not record["vacuous"]
    assert record["theoretical"] == result.metrics["guarantee/robust_error_upper"]


def test_the_loaded_model_gives_the_reported_error(result, store):
    model, test = (
        robust_transfer.load(result.run_id, tracking_uri=uri_of(store)),
        prepare(FULL).tasks.test,
    )
    error = ((model(test.x)[:, 0] > 0) != test.y).double().mean().item()
    assert error == pytest.approx(result.metrics["target/test/clean_error"])
    assert not model.training


def test_the_store_holds_the_whole_run(result, store):
    opened = Store(uri_of(store))
    run = opened.get(result.run_id)
    assert run.info.status == "FINISHED"
    assert {key: run.data.metrics[key] for key in result.metrics} == result.metrics
    assert (run.data.params["seed"], run.data.params["threat.eps"]) == ("0", "0.02")
    assert run.data.params["loss.name"] == "logistic"  # what the default resolved to
    assert {"fingerprint.data", "version.torch", "plugin.robust-transfer"} <= set(run.data.tags)
    source, target = (
        opened.client.get_metric_history(result.run_id, f"curves/{stage}/objective")
        for stage in ("source", "target")
    )
    assert [point.step for point in source] == [1, 2, 3]
    assert target[-1].value == pytest.approx(result.metrics["target/train/objective"])
    files = {file.path for file in opened.client.list_artifacts(result.run_id)}
    assert {"config.yaml", "examples.png", "model", "provenance.json", "result.json"} <= files
    with opened.artifact(result.run_id, "result.json") as path:
        assert json.loads(path.read_text()) == json.loads(result.to_json())
    child = opened.get(result.baselines["scratch"]["run_id"])
    assert child.data.tags["mlflow.parentRunId"] == result.run_id
    assert child.data.tags["fingerprint.test"] == run.data.tags["fingerprint.test"]


def test_the_stored_config_repeats_the_run_and_global_randomness_is_untouched(result, store):
    torch.manual_seed(123), np.random.seed(123), random.seed(123)
    before = (torch.get_rng_state(), np.random.get_state()[1].tolist(), random.getstate())
    with Store(uri_of(store)).artifact(result.run_id, "config.yaml") as path:
        assert figures(robust_transfer.run(path)) == figures(result)
    assert torch.equal(torch.get_rng_state(), before[0])
    assert (np.random.get_state()[1].tolist(), random.getstate()) == before[1:]


def test_test_rows_do_not_steer_training(result, store):
    other = robust_transfer.run(FULL, [store, "data.test_size=120", "baselines={}"])
    ours, theirs = (
        robust_transfer.load(r.run_id, tracking_uri=uri_of(store)) for r in (result, other)
    )
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


def test_regression_has_errors_only_with_a_tolerance(store):
    config = small(data={"kind": "regression"})
    plain = robust_transfer.run(config, [store]).metrics
    assert not [key for key in plain if "error" in key]
    assert plain["target/test/clean_rmse"] ** 2 == pytest.approx(
        plain["target/test/clean_loss"], rel=1e-5
    )
    assert plain["target/test/attacked_rmse"] ** 2 == pytest.approx(
        plain["target/test/certified_loss"], rel=1e-4
    )
    tolerant = robust_transfer.run(config, [store, "evaluation.tolerance=1"]).metrics
    assert 0 < tolerant["target/test/attacked_error"] == tolerant["target/test/certified_error"] < 1


def test_without_a_certifier_nothing_is_promised(store):
    config = small(data={"kind": "multiclass"}, evaluation={"certifiers": []})
    metrics = robust_transfer.run(config, [store]).metrics
    assert metrics["guarantee/robust_error_upper"] == 1
    assert not [key for key in metrics if "certified" in key]


def test_collapse_and_a_winning_rival_are_warned_about(store):
    stages = {stage: {"objective": "certified", "epochs": 60} for stage in ("source", "target")}
    config = small(
        threat={"eps": 5},
        algorithm=stages,
        representation={"name": "mlp", "hidden": [8], "features": 4},
    )
    warnings = " ".join(robust_transfer.run(config, [store]).warnings)
    assert "same prediction for every row" in warnings
    assert "A constant predictor does at least as well" in warnings

    rival = {
        "algorithm": {"source": {"epochs": 60, "learning_rate": 0.05}, "target": {"epochs": 60}}
    }
    result = robust_transfer.run(small(baselines={"longer": rival}), [store])
    assert any("The baseline 'longer' beats this run" in warning for warning in result.warnings)


def test_a_baseline_that_is_no_better_than_a_constant_raises_no_warning_in_its_parent(store):
    numb = {"algorithm": {"target": {"lam": 1e9}}, "head": {"free_bias": True}}
    result = robust_transfer.run(small(baselines={"numb": numb}), [store])
    own = stored_result(Store(uri_of(store)), result.baselines["numb"]["run_id"])
    assert sum("constant predictor" in warning for warning in own.warnings) == 2
    assert not [warning for warning in result.warnings if "'numb'" in warning]


def test_bounds_become_curves_that_never_read_test_rows(store):
    spy = """
    needs = ("heldout/rows",)
    def evaluate(self, quantities, run):
        rows = quantities["heldout/rows"].value
        return BoundValue("rows", rows, rows, "proved", "expectation", 1.0)
    """
    file = plugin_file(spy, "register_bounds")
    config = small(bounds=["mine"], data={"validation_size": 11}, evaluation={"bounds_every": 2})
    result = robust_transfer.run(config, [store, "algorithm.solver=gradient"], plugins=[file])
    history = Store(uri_of(store)).client.get_metric_history(
        result.run_id, "bound/mine/theoretical"
    )
    assert [(p.step, p.value) for p in sorted(history, key=lambda p: p.step)] == [
        (2, 11),
        (4, 11),
        (5, 100),
    ]
    assert not result.bounds[0]["guaranteed"]


def test_an_unknown_layer_is_announced_and_loads_through_its_plugin(store):
    body = """
    def build(self, shape):
        return torch.nn.Sequential(torch.nn.Linear(shape[0], 4), torch.nn.Mish())
    """
    file = plugin_file(body, "register_representations")
    config = small(representation="mine")
    assert "Mish" in prepare(config, plugins=[file]).warnings[0]
    result = robust_transfer.run(config, [store], plugins=[file])
    assert "target/test/certified_error" not in result.metrics
    model = robust_transfer.load(result.run_id, tracking_uri=uri_of(store))
    test = prepare(small()).tasks.test
    error = ((model(test.x)[:, 0] > 0) != test.y).double().mean().item()
    assert error == pytest.approx(result.metrics["target/test/clean_error"])

    Path(file).write_text(Path(file).read_text().replace("Mish", "GELU"))
    with pytest.raises(InputError, match=r"mine\.py has changed"):
        robust_transfer.load(result.run_id, tracking_uri=uri_of(store))


def test_the_default_store_is_under_mlruns_whatever_the_folder_is_called(tmp_path):
    folder = tmp_path / "50% done? é"
    folder.mkdir()
    os.chdir(folder)
    first = robust_transfer.run(small())
    assert [path.name for path in tmp_path.iterdir()] == [folder.name]
    assert (folder / "mlruns" / "mlflow.db").is_file()
    assert robust_transfer.load(first.run_id)(torch.zeros(2, 6)).shape == (2, 1)

    opened = Store()
    opened.client.delete_experiment(opened.get(first.run_id).info.experiment_id)
    assert opened.get(robust_transfer.run(small()).run_id).info.lifecycle_stage == "active"
    with pytest.raises(InputError, match="no run"):
        robust_transfer.load("0" * 32)


def test_a_baselines_own_warning_reaches_the_run(store):
    weak = {"attack": {"name": "pgd", "steps": 1, "step_size": 1e-4}}
    warnings = robust_transfer.run(small(baselines={"weak": weak}), [store]).warnings
    assert any(text.startswith("The baseline 'weak'") and "step_size" in text for text in warnings)
