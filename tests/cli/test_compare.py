"""`compare` and the stored pages, on real runs."""

import base64
import json
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest

import robust_transfer
from robust_transfer.experiment.reuse.reevaluation import reevaluate
from robust_transfer.reports import store_page
from robust_transfer.studies.sweeps.sweep import sweep
from robust_transfer.tracking.store import Store
from small import command, small

ATTACKED = "target/test/attacked_error"


@pytest.fixture(scope="module")
def uri(store):
    return store.partition("=")[2]


@pytest.fixture(scope="module")
def swept(store):
    """Two seeds, each with a baseline. The threat's raw size depends on the seed's data."""
    config = small(
        experiment="compared",
        threat={"units": "std"},
        baselines={"longer": {"algorithm": {"source": {"epochs": 40}}}},
    )
    return sweep(config, [store, "seed=70,71"])


@pytest.fixture
def table(capsys, uri):
    def call(*arguments):
        code, out, err = command(capsys, "compare", *arguments, "--json", "--tracking-uri", uri)
        assert code == 0, err
        return json.loads(out)

    return call


def stored(uri, run_id, name):
    with Store(uri).artifact(run_id, name) as file:
        return file.read_bytes()


def test_a_sweep_and_its_experiment_give_the_runs_own_figures(swept, table, uri):
    document = table(swept.run_id)
    assert document == table("--experiment", "compared")
    assert document["candidates"] == 4 and not document["warnings"]
    means = {}
    for row in document["rows"]:
        assert row["seeds"] == [70, 71] and list(row["settings"]) == ["algorithm.source.epochs"]
        results = [json.loads(stored(uri, run_id, "result.json")) for run_id in row["run_ids"]]
        means[row["row"]] = {
            level: fmean(r["metrics"][f"target/test/{level}_error"] for r in results)
            for level in ("clean", "attacked", "certified")
        }
        assert row["metrics"][ATTACKED]["mean"] == pytest.approx(means[row["row"]]["attacked"])
    assert means[1] != means[2]
    for level, gap in document["rows"][1]["behind"].items():  # from rows.csv, not the metrics
        assert gap["mean"] == pytest.approx(means[2][level] - means[1][level]) and gap["pairs"] == 2


def test_a_run_brings_its_baselines_unless_told_not_to(swept, table):
    ids = [run["run_id"] for run in swept.runs]
    assert {row["method"] for row in table(ids[0], ids[0])["rows"]} == {"mtrl", "longer"}
    for arguments in (ids, ["--experiment", "compared"]):
        document = table(*arguments, "--no-baselines")
        assert [row["run_ids"] for row in document["rows"]] == [ids]
        assert "1 run outside this comparison" in document["warnings"][0]


def test_files_are_written_in_the_format_of_their_name(swept, capsys, uri):
    for name, start in {
        "t.csv": "row,",
        "t.md": "| # |",
        "t.TEX": "\\begin",
        "t.json": "{",
    }.items():
        arguments = (swept.run_id, "-o", name, "--html", "page.html", "--tracking-uri", uri)
        assert command(capsys, "compare", *arguments)[:2] == (0, "")
        assert Path(name).read_text().startswith(start)
    assert Path("page.html").read_bytes() == stored(uri, swept.run_id, "report.html")


def test_a_runs_page_holds_its_figures_its_baseline_and_its_examples(swept, uri):
    run = swept.runs[0]
    page = stored(uri, run["run_id"], "report.html").decode()
    assert "<b>mtrl</b> (this run)" in page and "<b>longer</b>" in page
    assert f"<span>{100 * run['metrics'][ATTACKED]:.1f}</span>" in page
    assert base64.b64encode(stored(uri, run["run_id"], "examples.png")).decode() in page


def test_an_evaluation_does_not_pass_for_a_model_trained_under_its_threat(swept, store, table, uri):
    origin = swept.runs[0]["run_id"]
    changes = [store, "experiment=later", "threat.eps=0.3", "evaluation.curve=[0]"]
    linked = reevaluate(origin, changes).run_id
    trained, evaluated = table(origin, linked, "--no-baselines")["rows"]
    assert evaluated["settings"].keys() - trained["settings"].keys() == {"trained_under"}
    assert "eps=0.02" in evaluated["settings"]["trained_under"] and not evaluated["behind"]
    assert set(trained["settings"]) == {"threat.eps", "evaluation.curve"}
    assert b"Error against eps" in stored(uri, linked, "report.html")
    Store(uri).client.delete_run(linked)


def test_a_model_does_not_beat_itself_under_a_weaker_attack(swept, store, table):
    origin = swept.runs[0]
    weak = reevaluate(origin["run_id"], [store, "experiment=weak", "evaluation.attacks=none"])
    assert weak.metrics[ATTACKED] < origin["metrics"][ATTACKED]
    compared = table(weak.run_id, origin["run_id"], "--no-baselines", "--by", "attacked")
    (row,) = compared["rows"]
    assert row["metrics"][ATTACKED]["mean"] == origin["metrics"][ATTACKED]
    assert set(row["evaluations"]) == {weak.run_id, origin["run_id"]} and not compared["winners"]
    Store(store.partition("=")[2]).client.delete_run(weak.run_id)


def test_regression_without_a_tolerance_is_compared_by_its_loss(store, capsys, uri):
    x = np.random.default_rng(0).normal(size=(120, 3))
    np.savez("rows.npz", x=x, y=x @ [1.0, -2.0, 0.5])
    config = {
        **small(algorithm={"name": "scratch", "target": {"epochs": 3}}),
        "data": {"name": "arrays", "path": "rows.npz"},
        "baselines": {"longer": {"algorithm": {"target": {"epochs": 30}}}},
    }
    result = robust_transfer.run(config, [store])
    code, out, _ = command(capsys, "compare", result.run_id, "--tracking-uri", uri)
    assert code == 0 and f"{result.metrics['target/test/attacked_loss']:.4g}" in out
    assert "needs evaluation.tolerance" in " ".join(out.split())
    page = stored(uri, result.run_id, "report.html").decode()
    assert "Test loss" in page and "true robust error" not in page


def finished(uri, experiment, files, status="FINISHED"):
    run = Store(uri).start(experiment, "made up", {})
    for name, content in files.items():
        (run.artifacts / name).write_bytes(content)
    run.end(status)
    return run.id


def test_a_study_gets_its_page_even_after_it_has_ended(uri, capsys):
    study = json.dumps({"verdict": "matches", "summary": "The slope is -0.5."}).encode()
    run_id = finished(uri, "studied", {"study.json": study, "rate.png": b"picture"})
    store_page(Store(uri), run_id)
    page = stored(uri, run_id, "report.html").decode()
    assert "Verdict: matches" in page and "The slope is -0.5." in page
    assert base64.b64encode(b"picture").decode() in page
    code, out, _ = command(capsys, "compare", run_id, "--tracking-uri", uri)
    assert code == 0 and "matches" in out


def test_unreadable_runs_are_named_and_the_rest_compared(swept, table, uri, capsys):
    troubles = {
        "is FAILED and has no result": finished(uri, "broken", {}, "FAILED"),
        "result.json is damaged": finished(uri, "broken", {"result.json": b'{"format": 1, "met'}),
        "format 99": finished(uri, "broken", {"result.json": b'{"format": 99}'}),
    }
    document = table(swept.run_id, *troubles.values())
    assert document["candidates"] == 4
    for (reason, run_id), warning in zip(troubles.items(), document["warnings"], strict=True):
        assert reason in warning and run_id in warning
    code, out, err = command(capsys, "compare", "--experiment", "broken", "--tracking-uri", uri)
    assert (code, out) == (2, "") and "No run has a result" in err and "format 99" in err


def test_a_page_that_fails_does_not_fail_the_run(store, uri, monkeypatch, caplog):
    monkeypatch.setattr("robust_transfer.reports.page.render", lambda *_, **__: 1 / 0)
    result = robust_transfer.run(small(), [store])
    assert Store(uri).get(result.run_id).info.status == "FINISHED"
    assert "has no report.html (ZeroDivisionError" in caplog.text
    assert json.loads(stored(uri, result.run_id, "result.json"))["metrics"] == result.metrics


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Give run ids or --experiment NAME"),
        (["--experiment", "comapred"], "Did you mean 'compared'"),
        (["--experiment", "compared", "abc"], "not both"),
        (["0" * 32], "There is no run"),
        (["it's no id"], "There is no run"),
        (["--experiment", "compared", "-o", "table.xlsx"], "Cannot tell the format"),
        (["--experiment", "compared", "--html", "no/page.html"], "there is no folder"),
        (["--experiment", "compared", "--html", "."], "it is a folder"),
        (["--experiment", "compared", "--html", "a.md", "-o", "a.md"], "are one file"),
        (["--experiment", "compared", "--json", "--format", "csv"], "contradicts"),
    ],
)
def test_mistakes(swept, capsys, uri, arguments, message):
    code, out, err = command(capsys, "compare", *arguments, "--tracking-uri", uri)
    assert (code, out) == (2, "") and message in err and not list(Path().iterdir())


def test_no_store_is_made_by_looking(capsys):
    code, _, err = command(capsys, "compare", "--experiment", "any")
    assert code == 2 and "There is no store" in err and not list(Path().iterdir())
