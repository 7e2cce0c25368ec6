"""What the host makes of a bound's verdict."""

import json
from dataclasses import dataclass, field, replace

import pytest
from rich.console import Console

from robust_transfer.bounds.measured import MEASURED
from robust_transfer.bounds.records import bound_metrics, evaluate_bounds
from robust_transfer.cli.verdicts import print_bounds
from robust_transfer.contracts import BoundValue, Quantity
from robust_transfer.experiment.results.theory import _evidence
from robust_transfer.theory.conditions import require
from small import learn, small

SOUND = BoundValue(
    "error", 0.3001, 0.2, "proved", "high_probability", 1.0, {"independent rows": "assumed"}
)


@dataclass(frozen=True)
class Reads:
    needs: tuple[str, ...] = ("train/rows",)
    changes: dict = field(default_factory=dict)

    def evaluate(self, known, run):
        for name in self.needs:
            require(known[name].value < 1000, "few rows")
        return replace(SOUND, **self.changes)


@pytest.fixture(scope="module")
def evidence():
    learner, model = learn(small())
    return _evidence(learner, model, learner.job.tasks.test, {})


def record_of(bound, evidence):
    (record,), warnings = evaluate_bounds({"mine": bound}, evidence)
    json.dumps(record, allow_nan=False)
    return record, warnings


@pytest.mark.parametrize(
    ("bound", "guaranteed"),
    [
        (Reads(), True),
        (Reads(("train/certified_error",)), True),
        (Reads(("train/attacked_error",)), False),
        (Reads(("train/attacked_error",), {"side": "lower"}), True),
        (Reads(("train/certified_error",), {"side": "lower"}), False),
        (Reads(("target/loss_bound",)), False),
        (Reads(changes={"mode": "expectation"}), False),
        (Reads(changes={"validity": "as_published"}), False),
        (Reads(changes={"conditions": {"diverse tasks": "assumed"}}), False),
        (Reads(changes={"settings": {"constant": 1.0}}), False),
    ],
)
def test_a_guarantee_needs_a_proof_and_inputs_that_cannot_flatter_it(evidence, bound, guaranteed):
    record, _ = record_of(bound, evidence)
    assert (record["theoretical"], record["guaranteed"]) == (0.3001, guaranteed)


def test_shots_violate_independence_only_for_bounds_on_the_training_rows(evidence):
    shots = replace(evidence, outline=replace(evidence.outline, sampling="shots"))
    record, _ = record_of(Reads(), shots)
    assert record["conditions"] == {"independent rows": "violated"}
    assert record["theoretical"] is None and not bound_metrics([record])
    assert record_of(Reads(("heldout/rows",)), shots)[0]["guaranteed"]


def test_a_formula_outside_its_domain_is_a_violated_condition(evidence, monkeypatch):
    monkeypatch.setitem(MEASURED, "many", lambda _: Quantity(1e6, "exact"))
    record, warnings = record_of(Reads(("many",)), evidence)
    assert (record["conditions"], record["theoretical"]) == ({"few rows": "violated"}, None)
    assert not warnings
    assert record.keys() == record_of(Reads(), evidence)[0].keys()


def test_a_quantity_that_fails_is_tried_once_and_stops_nothing(evidence, monkeypatch):
    calls = []
    monkeypatch.setitem(MEASURED, "odd", lambda _: calls.append(1) or 1 / 0)
    bounds = {"a": Reads(("odd",)), "b": Reads(("odd",)), "c": Reads()}
    records, warnings = evaluate_bounds(bounds, evidence)
    assert [record["theoretical"] for record in records] == [None, None, 0.3001]
    assert len(calls) == len(warnings) == 1 and "'odd'" in warnings[0]


def test_the_terminal_gives_guarantees_first_and_rounds_them_outwards(evidence):
    bounds = {
        f"paper_{i}": Reads(changes={"validity": "refuted", "quantity": f"q{i}"}) for i in range(9)
    }
    bounds |= {"broken": Reads(changes={"conditions": {"convex": "violated"}}), "sound": Reads()}
    console = Console(record=True, width=100)
    print_bounds(console, evaluate_bounds(bounds, evidence)[0])
    lines = console.export_text().strip().splitlines()
    assert lines[0].startswith("Guaranteed") and "error ≤ 0.301 (sound)" in lines[1]
    assert "  broken: violated condition: convex" in lines and len(lines) <= 10
