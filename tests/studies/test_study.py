import json
import math
import re
from pathlib import Path

import pytest

from robust_transfer.config.convert import to_yaml
from robust_transfer.config.layers import merge, shipped
from robust_transfer.experiment.prepare import prepare_layer
from robust_transfer.studies.rates.design import read_design
from robust_transfer.studies.rates.study import study
from robust_transfer.tracking.store import PARENT, Store
from small import command

# Least squares with p weights and n rows has an excess risk of noise² p / (n − p − 1), or near it.
LEAST_SQUARES = {
    "data": {"name": "synthetic", "kind": "regression", "dimension": 7, "sources": 0, "noise": 0.5,
             "test_size": 100},
    "threat": {"name": "l2", "eps": 0},
    "algorithm": {"name": "arerm", "lam": 1e-8},
    "evaluation": {"attacks": ["exact_linear"], "certifiers": []},
    "study": {"vary": "data.train_size", "values": [100, 400, 1600], "replicates": 60,
              "measure": "excess_risk", "slope": -1, "tolerance": 0.15},
}  # fmt: skip
STUDIES = [name for name in shipped() if name.startswith("study-")]


@pytest.fixture
def config():
    Path("mine.yaml").write_text(to_yaml(LEAST_SQUARES))
    return "mine.yaml"


def test_a_known_rate_is_found_and_stored(capsys, config, store):
    series = "study.series={right: {}, wrong: {slope: -2}}"
    code, out, _ = command(capsys, "study", config, store, series, "--json")
    result = json.loads(out)
    right, wrong = result["series"]
    assert code == 0 and result["format"] == 1 and result["verdict"] == "contradicts"
    assert (right["verdict"], wrong["verdict"]) == ("matches", "contradicts")
    for point in right["points"]:
        assert point["mean"] == pytest.approx(0.25 * 8 / (point["x"] - 9), rel=0.2)

    opened, run_id = Store(store.partition("=")[2]), result["run_id"]
    run = opened.get(run_id)
    assert run.info.status == "FINISHED" and run.data.tags["verdict"] == "contradicts"
    assert run.data.metrics["study/right/slope"] == right["slope"]["value"]
    history = sorted(
        opened.client.get_metric_history(run_id, "study/right/mean"), key=lambda m: m.step
    )
    assert [metric.value for metric in history] == [point["mean"] for point in right["points"]]
    with opened.artifact(run_id, "") as folder:
        assert json.loads((folder / "study.json").read_text()) == result
        assert (folder / "rate.png").read_bytes().startswith(b"\x89PNG")
        page = (folder / "report.html").read_text()
        assert "is worse than the predicted" in page and "data:image/png" in page


def test_a_ratio_follows_the_settings_that_move_with_the_axis(config, store):
    # Least squares is linear in the noise, so on the same rows the ratio is that of the variances.
    series = "{scale: {data.noise: 1/2}, relative_to: {data: {noise: 0.25}}}"
    moving = f"study.series={{same power: {series}}}"
    small = [store, "study.replicates=10", "study.values=[40,80,160]", "study.slope=0"]
    (curve,) = study(config, [*small, moving]).series
    assert [point.mean for point in curve.points] == pytest.approx([4] * 3, rel=0.01)
    assert curve.verdict == "matches"
    for point in curve.points:  # and that noise, which grows as √n, holds the risk level
        assert sum(point.reference) / 10 == pytest.approx(0.25**2 * 8 / 35, rel=0.5)


def test_studies_of_one_config_are_told_apart(capsys, config, store):
    uri, same = store.partition("=")[2], [store, "experiment=names", "study.replicates=3"]
    changes = ([], [], ["data.noise=1"], *[["tracking.run_name=twin"]] * 2)
    quick = {"study": {"measure": "complexity", "values": [4, 8, 16]}, "data": {"kind": "binary"}}
    Path(config).write_text(to_yaml(merge(LEAST_SQUARES, quick)))
    ids = [study(config, [*same, *each]).run_id for each in changes]
    names = [Store(uri).get(run_id).info.run_name for run_id in ids]
    first = "study.replicates=3 mine"
    assert names == [first, f"{first} #2", "study.replicates=3 data.noise=1 mine", "twin", "twin"]
    _, out, _ = command(capsys, "compare", "--experiment", "names", "--tracking-uri", uri)
    assert [run_id in out for run_id in ids] == [False, False, False, True, True]


def test_the_table_shows_the_bound_and_the_verdict_with_its_reason(capsys, store):
    changes = ("study.values=[20,80,320]", "study.replicates=12", "study.series.good=null")
    changes += ("study.series={poor with weak penalty: null, good with a fixed risk: null}",)
    code, out, _ = command(capsys, "study", "study-arerm-samples", store, *changes)
    text = " ".join(out.split())
    assert code == 0 and "data.train_size mean 95% interval bound" in text
    assert "htl_theorem_3_1 (as published) has slope -0." in text
    assert "the predicted -0.50 ± 0.1" in text and "Verdict: " in text


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("study=null", "needs `study`"),
        ("study.replicate=5", "Did you mean 'replicates'"),
        ("study.replicates=2", "between 3 and"),
        ("study.values=[10,20]", "at least 3"),
        ("study.values=[0,10,20]", "logarithmic"),
        ("study.values=[a,b,c]", "must be a number"),
        ("study.values=[10,20,25.5]", "at data.train_size=25.5"),
        ("study.vary=data.train_sise", "Did you mean 'train_size'"),
        ("study.vary=seed", "vary must name a setting"),
        ("study.measure=exces_risk", "Did you mean 'excess_risk'"),
        ("study.bound=htl_theorem_31", "no bound 'htl_theorem_31'"),
        ("study.against=target/test/clean_loss", "not both"),
        ("study.series={a: {set: {seed: 1}}}", "cannot change seed"),
        ("study.series={a: {data: digits}}", "study.series.a.data"),
        ("study.measure=auxiliary_risk", "needs a model that adds `auxiliary`"),
        ("threat={name: l1, eps: 0.1}", "a whole l2 ball"),
        ("study.scale={data.nois: 1}", "Did you mean 'data.noise'"),
        ("study.scale={data.train_size: 1}", "cannot move data.train_size"),
        ("study.scale={data.noise: nan}", "study.scale.data.noise"),
        ("study.scale={data.dimension: 1/3}", "at data.train_size=400 data.dimension=11.1"),
        ("study.relative_to={data: {train_size: 5}}", "relative_to changes nothing"),
        ("study={relative_to: {data: {noise: 1}}, bound: linear_complexity}", "set bound to null"),
        ("data.train_size=5", "Give its grid as study.values"),
        ("--jobs=2", "for studies of a run's metric"),
    ],
)
def test_mistakes_are_explained_before_any_run_exists(capsys, config, store, override, message):
    opened = Store(store.partition("=")[2])
    before = len(opened.tagged({}))
    code, _, err = command(capsys, "study", config, store, "study.replicates=3", override)
    assert code == 2 and message in err and "Traceback" not in err
    assert len(opened.tagged({})) == before


def test_run_sends_a_study_to_its_own_command(capsys, config):
    code, _, err = command(capsys, "run", config)
    assert code == 2 and "robust-transfer study" in err


@pytest.mark.parametrize("name", STUDIES)
def test_shipped_studies_are_valid(name):
    design = read_design(name)
    assert not design.tracked
    for series in design.series:
        job = prepare_layer(series.layers[0], design.registry)
        assert series.claim.bound or series.claim.slope is not None
        assert job.config.experiment == "studies"


TRACKED = ["study.measure=target/train/clean_loss", "study.replicates=3", "bounds=[]"]
TRACKED += ["study.values=[20,40,80]", "study.slope=0"]


def test_a_misspelt_metric_costs_one_run(capsys, config, store):
    code, _, err = command(capsys, "study", config, store, *TRACKED, "study.measure=target/los")
    assert code == 2 and "has no metric target/los" in err and "[1/1]" in err and "/9]" not in err


@pytest.mark.slow
def test_a_study_of_a_metric_nests_its_runs_and_does_none_twice(config, store):
    changes = [store, *TRACKED, "study.bound=linear_complexity", "data.kind=binary"]
    result = study(config, changes)
    opened = Store(store.partition("=")[2])
    runs = opened.tagged({PARENT: result.run_id})
    found = {run.info.run_name.partition(" #")[0]: run.data.metrics for run in runs}
    name = opened.get(result.run_id).info.run_name.partition(" #")[0]
    assert len(runs) == 9
    for point in result.series[0].points:
        own = [found[f"data.train_size={point.value} seed={i} study={name}"] for i in range(3)]
        assert point.replicates == [metrics["target/train/clean_loss"] for metrics in own]
        bounds = [metrics["bound/linear_complexity/theoretical"] for metrics in own]
        assert point.bound == pytest.approx(sum(bounds) / 3)
    more = study(config, [*changes, "study.replicates=4"])
    assert more.run_id == result.run_id and len(opened.tagged({PARENT: more.run_id})) == 12
    judged = study(config, [*changes, "study.replicates=4", "study.slope=-3"])
    assert judged.run_id == result.run_id and len(opened.tagged({PARENT: more.run_id})) == 12
    assert (
        opened.get(judged.run_id).data.metrics["study/target train clean_loss/predicted_slope"]
        == -3
    )


@pytest.mark.slow
def test_the_seed_of_a_failed_run_is_left_out_at_every_point(capsys, config, store, monkeypatch):
    from robust_transfer.studies.sweeps import points

    def execute(job, *arguments, **keywords):
        if (job.config.seed, len(job.tasks.train)) == (1, 40):
            raise FloatingPointError("diverged")
        return original(job, *arguments, **keywords)

    original = points.execute
    monkeypatch.setattr(points, "execute", execute)
    code, out, err = command(
        capsys, "study", config, store, *TRACKED, "study.replicates=4", "--json"
    )
    assert code == 1 and re.search("data.train_size=40 seed=1 study=.*: diverged", err)
    assert [len(point["replicates"]) for point in json.loads(out)["series"][0]["points"]] == [3] * 3


def test_complexity_grows_as_the_root_of_the_dimension_under_linf_alone(store):
    linf, l2 = study("study-complexity", [store, "study.values=[256,1024,4096]"]).series
    assert (linf.verdict, l2.verdict) == ("matches", "faster than the bound")
    # Where the attack dominates, it is eps √d E|Σσ| / 2n.
    assert linf.points[-1].mean == pytest.approx(0.25 * 64 / math.sqrt(2 * math.pi * 50), rel=0.15)
    assert all(point.mean < point.bound for point in (*linf.points, *l2.points))
