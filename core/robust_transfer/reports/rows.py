"""Runs grouped over seeds into rows, and rows into blocks that can be ranked."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, stdev
from typing import Any

from robust_transfer.reports.records import RunRecord
from robust_transfer.reports.settings import identity, part


@dataclass(frozen=True)
class Figure:
    mean: float
    std: float | None
    """Of the sample of seeds. None for one."""


@dataclass(frozen=True, eq=False)
class Row:
    """One method with one set of settings: one run for each seed."""

    runs: tuple[RunRecord, ...]
    repeat: int = 1
    """Above 1 when these settings and seeds gave other figures earlier."""

    @property
    def method(self) -> str:
        return self.runs[0].method

    @property
    def settings(self) -> Mapping[str, Any]:
        return self.runs[0].settings

    @property
    def seeds(self) -> list[int]:
        return [run.seed for run in self.runs]

    @property
    def split(self) -> str:
        return self.runs[0].split

    def figure(self, level: str, measure: str) -> Figure | None:
        return self.metrics.get(f"target/{self.split}/{level}_{measure}")

    def constant(self, measure: str) -> Figure | None:
        return self.metrics.get(f"constant/{self.split}/{measure}")

    @cached_property
    def metrics(self) -> dict[str, Figure]:
        """Those that every run has: a mean over the rest would hide the runs that went worst."""
        shared = (key for key in self.runs[0].metrics if all(key in r.metrics for r in self.runs))
        columns = {key: [run.metrics[key] for run in self.runs] for key in shared}
        return {k: Figure(fmean(v), stdev(v) if len(v) > 1 else None) for k, v in columns.items()}

    @property
    def bracket(self) -> tuple[float, float] | None:
        """The narrowest range that holds the bracket of each run."""
        if "guarantee/robust_error_upper" not in self.metrics:
            return None
        return (
            min(run.metrics["guarantee/robust_error_lower"] for run in self.runs),
            max(run.metrics["guarantee/robust_error_upper"] for run in self.runs),
        )


def group(runs: Sequence[RunRecord]) -> list[Row]:
    """A seed counts once in a row. An exact repeat is dropped, and any other gets a new row."""
    methods: dict[str, dict[int, dict[str, RunRecord]]] = defaultdict(lambda: defaultdict(dict))
    for run in runs:
        outcome = {k: v for k, v in run.metrics.items() if k.startswith(f"target/{run.split}/")}
        repeats = methods[identity([run.method, run.settings])][run.seed]
        repeats.setdefault(identity([run.fingerprints, outcome]), run)
    rows = []
    for seeds in methods.values():
        columns = [list(seeds[seed].values()) for seed in sorted(seeds)]
        for index in range(max(map(len, columns))):
            rows.append(Row(tuple(each[index] for each in columns if index < len(each)), index + 1))
    return rows


def rules(measure: str) -> tuple[str, ...]:
    """The settings that say what a figure means."""
    return ("threat", "evaluation.tolerance" if measure == "error" else "loss")


def same_problem(one: Row, other: Row) -> bool:
    """They share test rows, or would have if they had shared a seed."""
    if {r.fingerprints["test"] for r in one.runs} & {r.fingerprints["test"] for r in other.runs}:
        return True
    same_data = part(one.settings, "data") == part(other.settings, "data")
    return same_data and not set(one.seeds) & set(other.seeds)


def connected(rows: Sequence[Row]) -> list[list[Row]]:
    """The rows, split by the problem that they were tested on."""
    problems: list[list[Row]] = []
    for row in rows:
        home = next((p for p in problems if any(same_problem(row, each) for each in p)), None)
        if home is None:
            problems.append([row])
        else:
            home.append(row)
    return problems


def blocks(rows: Sequence[Row], measure: str) -> list[list[Row]]:
    """Rows whose figures mean the same: one threat, one problem. In the order of their settings."""
    by_rule: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        by_rule[identity(part(row.settings, *rules(measure)))].append(row)

    def order(block: Sequence[Row]) -> list[tuple[str, float, str]]:
        settings = part(block[0].settings, "data", *rules(measure)).items()
        return [(k, v, "") if isinstance(v, int | float) else (k, 0, str(v)) for k, v in settings]

    return sorted((block for each in by_rule.values() for block in connected(each)), key=order)
