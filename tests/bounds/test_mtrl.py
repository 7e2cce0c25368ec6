"""The first paper's bounds on whole runs."""

import math
from pathlib import Path

import pytest
import torch

from robust_transfer import InputError
from robust_transfer.contracts import Stage, Training
from robust_transfer.experiment.prepare import prepare
from robust_transfer.experiment.results.theory import bounds_in_training
from small import learn, small
from with_bounds import assert_logged, bounds_of, stored_quantities

LIPSCHITZ = [*(f"mtrl_theorem_{number}" for number in (1, 2, 3, 7)), "mtrl_lipschitz_rate"]
SMOOTH = [*(f"mtrl_theorem_{number}" for number in (4, 5, 6, 8)), "mtrl_smooth_rate"]
DIGITS = {
    "name": "digits",
    "sources": 3,
    "source_size": 180,
    "train_size": 1560,
    "share_images": False,
}
DIVERSE = {"diversity": 1, "diversity_slack": 0}


def auto(**changes):
    return small(bounds=["auto"], **changes)


def papers(records):
    return {name for name in records if name.startswith("mtrl_")}


def test_the_shipped_config_logs_every_theorem_and_none_as_a_guarantee():
    records = bounds_of("theory-mtrl")
    assert_logged(records, LIPSCHITZ + SMOOTH)
    assert not any(records[name]["guaranteed"] for name in papers(records))
    assert 0 < records["mtrl_theorem_1"]["empirical"] < 0.1
    seventh, known = records["mtrl_theorem_7"], stored_quantities()
    clean = seventh["inputs"]["target/loss_complexity"]["value"]
    assert seventh["theoretical"] == pytest.approx(2 * seventh["terms"]["attack_factor"] * clean)
    assert seventh["inputs"]["leading_constant"]["origin"] == "assumed"
    for side in ("source", "target"):
        sizes = (
            known[f"{side}/{kind}_complexity"]["value"] for kind in ("local", "robust", "class")
        )
        assert next(sizes) < next(sizes) < next(sizes)
    assert Path("bounds.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"loss": "ramp"}, LIPSCHITZ),
        (
            {"data": {"kind": "regression", "train_size": 400}, "representation": "mlp"},
            LIPSCHITZ + SMOOTH,
        ),
        ({"data": {"kind": "multiclass"}}, []),
        ({"algorithm": {"name": "scratch", "target": {"epochs": 2}}}, []),
    ],
    ids=["ramp", "regression", "multiclass", "scratch"],
)
def test_auto_takes_the_theorems_that_fit(changes, expected):
    records = bounds_of(auto(**changes))
    assert papers(records) == set(expected)
    assert_logged(records, expected)


def test_a_violated_condition_is_named_and_withholds_the_number():
    names = ["mtrl_theorem_1", "mtrl_theorem_8"]
    records = bounds_of(small(bounds=names, loss="hinge"), "algorithm.source.objective=standard")
    assert [records[name]["theoretical"] for name in names] == [None, None]
    assert "every stage minimises the robust loss" in records[names[0]]["reason"]
    assert records[names[1]]["conditions"]["a smooth loss"] == "violated"


def test_settings_replace_estimates_and_are_checked():
    given = {
        "name": "mtrl_theorem_2",
        "diversity": 0.5,
        "diversity_slack": 0.25,
        "scale_constant": 2,
    }
    record = bounds_of(small(bounds=[given]))["mtrl_theorem_2"]
    assert record["terms"]["diversity_slack"] == 0.25 and record["arguments"]["scale_constant"] == 2
    assert "diversity/nu" not in stored_quantities()
    with pytest.raises(InputError, match="diversity must be positive"):
        prepare(small(bounds=[{**given, "diversity": 0}]))


def test_real_data_a_finite_threat_and_the_estimators_that_retrain():
    config = auto(data=DIGITS, threat="transformations", attack="auto", representation="mlp")
    config["algorithm"] = {"name": "mtrl", "source": {"epochs": 20}, "solver": "gradient"}
    config["algorithm"]["target"] = {"epochs": 1, "lam": 0.001}
    config["bounds"] = ["mtrl_theorem_3", {"name": "mtrl_theorem_4", **DIVERSE}]
    records = bounds_of(config)
    third = records["mtrl_theorem_3"]
    size = math.log(180) + third["arguments"]["log_covering"]
    assert third["terms"]["log_inflated_size"] == pytest.approx(size) and size < 12
    assert "a head on the same features" in records["mtrl_theorem_4"]["measurement"]["note"]
    assert records["mtrl_theorem_4"]["inputs"]["target/comparator_risk"]["rows"] == "heldout"

    records = bounds_of(config, "evaluation.best_in_class=true", "evaluation.stability_refits=2")
    assert_logged(records, ["mtrl_theorem_3", "mtrl_theorem_4"])
    assert "more data" in records["mtrl_theorem_4"]["measurement"]["note"]
    assert stored_quantities()["stability/distance"]["value"] > 0


def test_a_pool_of_representations_can_supply_the_diversity():
    short = ("algorithm.target.min_steps=40", "algorithm.source.min_steps=100", "data.sources=4")
    records = bounds_of(
        "theory-mtrl", *short, "bounds=[mtrl_theorem_1]", "evaluation.diversity_pool=3"
    )
    nu = records["mtrl_theorem_1"]["inputs"]["diversity/nu"]
    assert 0.1 < nu["value"] < 10 and (nu["errs"], nu["rows"]) == ("up", "heldout")


def test_hooks_in_training_read_no_test_row_and_leave_the_random_state_alone():
    learner, model = learn(auto(representation="mlp"), "evaluation.best_in_class=true")
    learner.job.tasks.test.x.fill_(math.nan)
    state = torch.get_rng_state()
    metrics = bounds_in_training(learner, Stage("target", model, [], Training()))
    assert torch.equal(state, torch.get_rng_state())
    sides = ("theoretical", "empirical")
    assert {
        f"bound/{name}/{side}" for name in LIPSCHITZ + SMOOTH for side in sides
    } <= metrics.keys()
    assert not any("holdout" in name for name in metrics)
