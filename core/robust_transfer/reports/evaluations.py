"""Evaluations of one model under one threat, joined into one record at their worst case."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from robust_transfer.reports.records import RunRecord
from robust_transfer.reports.settings import flatten, identity, part
from robust_transfer.theory.holdout import clopper_pearson_lower, clopper_pearson_upper
from robust_transfer.theory.negligible import widened

ATTACKS = "evaluation.attacks"


def join_evaluations(runs: Sequence[RunRecord]) -> list[RunRecord]:
    """A row is broken if any evaluation broke it, and certified if any proved it."""
    alike: dict[str, list[list[RunRecord]]] = defaultdict(list)
    for run in runs:
        searching = part(run.settings, "evaluation").keys() - {"evaluation.tolerance"}
        rest = {key: value for key, value in run.settings.items() if key not in searching}
        if "smoothing" in run.details:  # each samples anew, and its noise is part of its model
            rest["run"] = run.run_id
        models = alike[identity([run.method, run.seed, run.fingerprints, rest])]
        if same := next((each for each in models if _same_weights(each[0], run)), None):
            same.append(run)
        else:
            models.append([run])
    return [_joined(each) for models in alike.values() for each in models]


def bracket(run: RunRecord, delta: float) -> tuple[float | None, float | None]:
    """The ends of the run's true robust error. An end that was not measured is None."""
    rows, ends = run.details["test_rows"], []
    share = run.details.get("doubtful_share", 0.0)
    votes = run.details.get("smoothing", {})
    certified = run.metrics.get("target/test/certified_error")
    errors = {"attacked": run.known_error, "certified": certified}
    for level, bound, change in (
        ("attacked", clopper_pearson_lower, -share - votes.get("false_defeat", 0.0)),
        ("certified", clopper_pearson_upper, share + votes.get("false_proof", 0.0)),
    ):
        error = errors[level]
        count = {"errors": round((error or 0) * rows), "rows": rows}
        if votes and level == "attacked":  # an abstention does not show that a row can be broken
            count["errors"] = votes["outvoted"]
        ends.append(None if error is None else widened(bound(**count, delta=delta / 2), change))
    return ends[0], ends[1]


def _same_weights(one: RunRecord, other: RunRecord) -> bool:
    """Training twice with one seed gives the same weights too, and so the same loss on each row."""
    if one.trained_in == other.trained_in:
        return True
    ours, theirs = (run.outcomes.get("clean_loss") for run in (one, other))
    return ours is not None and theirs is not None and np.allclose(ours, theirs, 1e-5, 1e-7)


def _joined(runs: Sequence[RunRecord]) -> RunRecord:
    if len(runs) == 1:
        return runs[0]
    outcomes, metrics = {}, {}
    for name in {name: None for run in runs for name in run.outcomes}:
        columns = np.stack([run.outcomes[name] for run in runs if name in run.outcomes])
        outcomes[name] = columns.max(0) if name.startswith("attacked") else columns.min(0)
    for name in {name: None for run in runs for name in run.metrics}:
        values = [run.metrics[name] for run in runs if name in run.metrics]
        metrics[name] = _worst_case(name, values)
    for name, column in outcomes.items():
        if (key := f"target/test/{name}") in metrics:
            metrics[key] = _worst_case(key, [metrics[key], float(column.mean())])
    measure = "error" if "target/test/attacked_error" in metrics else "loss"
    attacked = f"target/test/attacked_{measure}"
    strongest = max(runs, key=lambda run: run.metrics.get(attacked, 0))
    settings = dict(strongest.settings)
    if not np.isclose(strongest.metrics.get(attacked, 0), metrics.get(attacked, 0), 1e-6, 0):
        faced = {identity(attack): attack for run in runs for attack in _attacks(run)}
        settings = {k: v for k, v in settings.items() if k not in part(settings, ATTACKS)}
        settings |= flatten({ATTACKS: [faced[key] for key in sorted(faced)]})
    joined = replace(strongest, settings=settings, metrics=metrics, joined=outcomes)
    lower, upper = bracket(joined, joined.details["delta"])
    if lower is not None:
        metrics["guarantee/robust_error_lower"] = lower
        metrics["guarantee/robust_error_upper"] = 1.0 if upper is None else upper
    caveats = [caveat for run in runs for caveat in run.details.get("caveats", ())]
    details = {**joined.details, "caveats": list(dict.fromkeys(caveats))}
    return replace(joined, details=details, evaluations=tuple(run.run_id for run in runs))


def _worst_case(name: str, values: Sequence[float]) -> float:
    """The strongest attack's figure, or the tightest certificate's. Other figures are the first."""
    level = name.rpartition("/")[2].partition("_")[0]
    if level not in ("attacked", "certified"):
        return values[0]
    lower_is_better = name.endswith(("_error", "_loss", "_rmse"))
    return max(values) if (level == "attacked") == lower_is_better else min(values)


def _attacks(run: RunRecord) -> list[dict[str, Any]]:
    attacks: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, value in part(run.settings, ATTACKS).items():
        place, _, field = key.removeprefix(f"{ATTACKS}.").partition(".")
        if key != ATTACKS:
            attacks[place][field] = value
    return list(attacks.values())
