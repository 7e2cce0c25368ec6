"""What runs give the MLflow UI: names, descriptions and saved views. tests/cli/test_ui.py looks."""

import json

import pytest

import robust_transfer
from robust_transfer.tracking.headline import headline
from robust_transfer.tracking.store import Store
from small import small
from trouble import runs_of, uri_of

VIEW = "mlflow.sharedViewState."
ERRORS = {f"target/test/{level}_error": 0.25 for level in ("clean", "attacked", "certified")}


def finish(store, experiment, metrics):
    run = store.start(experiment, 'it\'s "mine"', {})
    run.log_metrics(metrics)
    run.end("FINISHED")
    return run, store.client.get_experiment_by_name(experiment)


@pytest.mark.usefixtures("no_pictures")
def test_names_start_with_what_differs_and_the_overview_is_filled_in(store, tmp_path):
    config = small(experiment=tmp_path.name, algorithm="linear", bounds=[])
    config["evaluation"] = {"attacks": ["fgsm"], "certifiers": []}
    for changes in (["seed=0"], ["seed=0"], ["threat.eps=1/100"], ["threat.eps=1/100", "seed=1"]):
        robust_transfer.run(config, [store, *changes])
    first, *others = sorted(runs_of(uri_of(store), tmp_path.name), key=lambda r: r.info.start_time)
    names = [f"{first.info.run_name} #2", "eps=1/100 linear", "seed=1 eps=1/100 linear"]
    assert [run.info.run_name for run in others] == names
    (data,) = Store(uri_of(store)).get(first.info.run_id).inputs.dataset_inputs
    tags = first.data.tags
    assert data.dataset.name.startswith("synthetic")
    assert tags["fingerprint.data"].startswith(data.dataset.digest)
    assert "100 test rows" in tags["mlflow.note.content"] and tags["mlflow.source.name"]
    assert json.loads(tags["mlflow.log-model.history"])[0]["artifact_path"] == "model"


def test_a_view_grows_with_its_runs_until_a_user_changes_it(store, tmp_path):
    store, name, key = Store(uri_of(store)), tmp_path.name, VIEW + "robust-transfer"
    finish(store, name, ERRORS | {"bound/old/theoretical": 1})
    run, experiment = finish(store, name, ERRORS | {"bound/new/theoretical": 1})
    assert run.name == 'it\'s "mine" #2'
    assert "bound/old" in experiment.tags[key] and "bound/new" in experiment.tags[key]
    assert "bound/old" not in experiment.tags[f"{VIEW}run-{run.id}"]
    for theirs in (experiment.tags[key].replace("Robust error", "Mine"), "deflate;eJw="):
        store.client.set_experiment_tag(experiment.experiment_id, key, theirs)
        assert finish(store, name, {"bound/third/theoretical": 1})[1].tags[key] == theirs


def test_useful_certificates_sort_an_experiment_since_a_weak_attack_flatters(store, tmp_path):
    for constant, level in ((0.2, "attacked"), (0.5, "certified")):
        metrics = ERRORS | {"constant/test/error": constant}
        _, experiment = finish(Store(uri_of(store)), tmp_path.name, metrics)
        state = json.loads(json.loads(experiment.tags[VIEW + "robust-transfer"])["state"])
        assert state["orderByKey"] == f"metrics.`target/test/{level}_error`"


def test_a_users_description_stays(store, tmp_path):
    store = Store(uri_of(store))
    ours, theirs = (store.start(tmp_path.name, name, {}) for name in "ab")
    store.client.set_tag(theirs.id, "mlflow.note.content", "my notes")
    for run in (ours, theirs):
        run.describe("![a](b) <i>")
        run.end("FINISHED")
    notes = [store.get(run.id).data.tags["mlflow.note.content"] for run in (ours, theirs)]
    assert notes == [r"!\[a\](b) \<i\>", "my notes"]


def test_a_view_of_very_many_metrics_fits_in_a_tag(store, tmp_path):
    keys = ["bound/{}/theoretical", "bound/{}/empirical", "attacks/{}/error"]
    metrics = {key.format(f"a_rather_long_name_{n}"): 1 for key in keys for n in range(100)}
    run, experiment = finish(Store(uri_of(store)), tmp_path.name, ERRORS | metrics)
    assert {f"{VIEW}run-{run.id}", VIEW + "robust-transfer"} <= experiment.tags.keys()


def test_the_rounded_bracket_still_holds():
    ends = {"guarantee/robust_error_lower": 0.1239, "guarantee/robust_error_upper": 0.2001}
    assert headline(ends | {"target/test/certified_error": 0.1}) == {
        "certified error": 0.1,
        "lower": 0.123,
        "upper": 0.201,
    }
    regression = {"target/test/clean_rmse": 0.000123449, "target/test/certified_loss": 12341.0}
    assert headline(regression) == {"clean RMSE": 0.0001234, "certified loss": 12340}
