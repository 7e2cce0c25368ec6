"""A grid of runs, and their summary over seeds."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from robust_transfer.config.layers import ConfigSource, read, walk
from robust_transfer.errors import require
from robust_transfer.files import write_atomically
from robust_transfer.studies.sweeps.grid import combinations, split_arguments, validate
from robust_transfer.studies.sweeps.nested import Placement, nested_runs
from robust_transfer.studies.sweeps.points import Outcome
from robust_transfer.text import csv_text
from robust_transfer.tracking.location import redact
from robust_transfer.training.digest import digest

FORMAT = 1
HEADLINE = ("target/test/", "target/cv/", "guarantee/", "transfer/")
"""The metrics whose means are also logged on the parent run."""


@dataclass(frozen=True)
class Group:
    """The points that differ only in their seed."""

    settings: dict[str, str]
    points: int
    finished: int
    metrics: dict[str, dict[str, Any]]
    """`mean`, `std` (of the sample, or None for one run) and `runs`, over the runs that have it."""


@dataclass(frozen=True)
class Sweep:
    run_id: str
    link: str
    runs: list[dict[str, Any]]
    summary: list[Group]
    store: str = ""

    @property
    def failures(self) -> list[dict[str, Any]]:
        return [run for run in self.runs if run["error"] is not None]

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, **asdict(self)}, indent=2)


def sweep(
    config: ConfigSource,
    arguments: Sequence[str],
    *,
    plugins: Sequence[str | Path] = (),
    placement: Placement | None = None,
    progress: bool = False,
) -> Sweep:
    """Run every combination of the `key=a,b,c` arguments that has not finished before."""
    fixed, axes = split_arguments(arguments)
    require(axes, "Give a key several values, such as seed=0,1,2. For one run, use `run`.")
    base = read(config)
    grid = validate(base, combinations(axes), plugins, fixed)
    # The values are left out, so that a sweep can grow under the same parent.
    unswept = walk(read(config, fixed).values)
    kept = [(k, str(v)) for k, v in unswept if not k.startswith(("trainer.", "tracking."))]
    identity = digest((grid.experiment, grid.run_name, sorted(kept), sorted(axes)))[:32]
    name, placement = f"sweep {' × '.join(axes)}", placement or Placement()
    with nested_runs(grid, name, identity, placement, progress=progress) as (parent, outcomes):
        rows = list(map(_row, outcomes))
        result = Sweep(parent.id, parent.link, rows, summarize(outcomes), parent.store)
        parent.describe(f"A sweep of {len(outcomes)} runs over {', '.join(axes)}.")
        parent.set_tags({f"sweep.{key}": ",".join(values) for key, values in axes.items()})
        for group in result.summary:
            label = " ".join(f"{k} {v}" for k, v in group.settings.items()).replace("/", " over ")
            means = {k: v["mean"] for k, v in group.metrics.items() if k.startswith(HEADLINE)}
            parent.log_metrics({f"mean/{k}/{label or 'all'}": v for k, v in means.items()})
        write_atomically(parent.artifacts / "sweep.json", result.to_json())
        write_atomically(parent.artifacts / "runs.csv", csv_text(map(_run_cells, result.runs)))
        write_atomically(parent.artifacts / "summary.csv", csv_text(map(_cells, result.summary)))
    return result


def _settings(outcome: Outcome) -> dict[str, str]:
    return {key: redact(value) for key, value in outcome.point.settings.items()}


def _metrics(outcome: Outcome) -> dict[str, float]:
    metrics = outcome.result.metrics if outcome.result else {}
    return {key: v for key, v in metrics.items() if v is not None and math.isfinite(v)}


def _row(outcome: Outcome) -> dict[str, Any]:
    result = outcome.result
    return {
        "name": outcome.point.name,
        "settings": _settings(outcome),
        "run_id": result and result.run_id,
        "error": outcome.error,
        "earlier": outcome.earlier,
        "reused": result.details.get("reused", {}) if result else {},
        "warnings": result.warnings if result else [],
        "metrics": _metrics(outcome),
    }


def summarize(outcomes: Sequence[Outcome]) -> list[Group]:
    groups: dict[tuple[tuple[str, str], ...], list[Outcome]] = {}
    for outcome in outcomes:
        settings = tuple(item for item in outcome.point.settings.items() if item[0] != "seed")
        groups.setdefault(settings, []).append(outcome)
    return [_group(members) for members in groups.values()]


def _group(members: Sequence[Outcome]) -> Group:
    columns: dict[str, list[float]] = {}
    for member in members:
        for key, value in _metrics(member).items():
            columns.setdefault(key, []).append(value)
    metrics = {
        key: {"mean": fmean(v), "std": stdev(v) if len(v) > 1 else None, "runs": len(v)}
        for key, v in columns.items()
    }
    settings = {key: value for key, value in _settings(members[0]).items() if key != "seed"}
    return Group(settings, len(members), sum(m.result is not None for m in members), metrics)


def _run_cells(run: Mapping[str, Any]) -> dict[str, Any]:
    return {**run["settings"], "run_id": run["run_id"], "error": run["error"], **run["metrics"]}


def _cells(group: Group) -> dict[str, Any]:
    figures = {
        f"{key} {name}": v for key, each in group.metrics.items() for name, v in each.items()
    }
    return {**group.settings, "points": group.points, "finished": group.finished, **figures}
