"""`plan`: its fit on curves whose truth is known, and the command."""

import json

import numpy as np
import pytest

from robust_transfer.experiment.prepare import prepare
from robust_transfer.studies.planning.forecast import forecast
from robust_transfer.studies.planning.trials import Trials
from robust_transfer.theory.learning_curve import fit_curve
from robust_transfer.tracking.store import Store
from small import command, small, small_file

SIZES = np.array([10, 20, 40, 80, 160])
DATA = {"sources": 6, "source_size": 120, "train_size": 20}


def noisy(truth, seed):
    random = np.random.default_rng(seed)
    return truth + random.normal(0, 0.03, (12, 1, 1)) + random.normal(0, 0.02, (12, 2, len(truth)))


@pytest.mark.parametrize(("scale", "rate"), [(0.6, 0.5), (1.2, 0.75), (2.0, 1.0)])
def test_the_interval_holds_the_truth_at_four_times_the_largest_size(scale, rate):
    truth, hits, misses = 0.1 + scale * 160.0**-rate, 0, []
    for seed in range(10):
        curve = fit_curve(SIZES[:3], noisy(0.1 + scale * SIZES[:3] ** -rate, seed))
        low, high = curve.interval(160)[:, 0]
        hits += low <= truth <= high and high - low < 0.12
        misses.append(abs(curve.at(160)[0] - truth))
    assert hits >= 8 and np.mean(misses) < 0.03


def test_it_solves_for_an_error_and_says_when_that_is_too_far_or_out_of_reach():
    errors = noisy(0.2 + 2 / SIZES, 0)

    def answer(wanted):
        return forecast("labels", "certified_error", SIZES.tolist(), errors, wanted)[0].answer

    found = answer(0.25)
    assert found.status == "reached" and found.fewest <= 40 <= found.most < 100
    assert (answer(0.05).status, answer(0.05).size) == ("out_of_reach", None)
    curve = fit_curve(SIZES, errors)
    assert answer(float(curve.at(5000)[0])).status == "beyond_the_forecast"


def test_the_check_does_not_see_the_size_that_it_forecasts():
    errors = noisy(0.2 + 2 / SIZES, 0)
    changed = errors + 0.3 * (SIZES > 40)
    one, other = (forecast("labels", "x", SIZES.tolist(), e, None)[0] for e in (errors, changed))
    assert one.check.forecast == other.check.forecast
    assert other.check.measured == pytest.approx(one.check.measured + 0.3)


def test_the_command_logs_forecast_beside_measurement_and_test_rows_steer_nothing(capsys, store):
    options = ("--tasks", 2, "--repeats", 1, "--error", 0.4, "--sizes", "10,20,80")
    line = ("plan", small_file(data=DATA), store, "algorithm.target.lam=0.01", *options)
    code, out, _ = command(capsys, *line, "--json")
    found = json.loads(out)
    assert found["check"] is None and any("unchecked" in each for each in found["warnings"])
    assert code == 0 and found["details"]["sources"] == 4 and found["target"]["rows"] == 100
    client = Store(store.partition("=")[2]).client
    logged = {
        name: {m.step: m.value for m in client.get_metric_history(found["run_id"], f"plan/{name}")}
        for name in ("forecast", "measured")
    }
    assert logged["forecast"] == {point["size"]: point["forecast"] for point in found["points"]}
    assert sorted(logged["measured"]) == [10, 20, 80] and max(logged["forecast"]) == 320
    assert "plan.png" in {each.path for each in client.list_artifacts(found["run_id"])}

    code, out, _ = command(capsys, *line, "data.test_size=0")
    assert code == 0 and "not a guarantee" in " ".join(out.split()) and "cross-validation" in out
    assert all(f"{point['forecast']:.1%}" in out for point in found["points"])


def test_more_sources_are_nested_and_never_the_held_out_ones(monkeypatch):
    job, seen = prepare(small(data=DATA, bounds=["new_task"], evaluation={"delta": 0.5})), []
    pretrained = Trials.pretrained

    def watched(self, sources):
        seen.append({task.name for task in sources})
        return pretrained(self, sources)

    monkeypatch.setattr(Trials, "pretrained", watched)
    errors, _ = Trials(job, "clean_error", 1).over_sources([1, 4], 20)
    assert errors.shape == (2, 1, 2) and seen[0] < seen[1]
    assert not seen[1] & {task.name for task in job.tasks.held_out_tasks}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["data.sources=1"], "at least one more to pretrain on"),
        (["--sizes", "10,20"], "at least 3"),
        (["--sizes", "10,20,x"], "whole numbers"),
        (["--sizes", "10,20,500"], "100 labels at most"),
        (["--error", "10"], "0.1 for 10%"),
        (["--vary", "sources", "--sizes", "1,2,9"], "only 4 source tasks"),
    ],
)
def test_mistakes_are_refused_before_training(capsys, words, message):
    code, _, errors = command(capsys, "plan", small_file(data=DATA), *words)
    assert code == 2 and message in errors
