"""Rows ranked within their blocks, each set against the best, and the winner's guarantee."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from robust_transfer.errors import require
from robust_transfer.reports.cautions import cautions
from robust_transfer.reports.paired import Difference, Rows, paired_difference
from robust_transfer.reports.records import RunRecord
from robust_transfer.reports.rows import Row, blocks, group
from robust_transfer.reports.settings import differing
from robust_transfer.theory.holdout import clopper_pearson_lower, clopper_pearson_upper

LEVELS = ("clean", "attacked", "certified")


@dataclass(frozen=True)
class Entry:
    """A row in its place in the table."""

    number: int
    block: int
    row: Row
    best: int
    """The number of the block's best row."""
    differences: Mapping[str, Difference]
    """This row minus the best, at each level where runs could be paired."""


@dataclass(frozen=True)
class Winner:
    """The best run of a block's best row."""

    entry: Entry
    run: RunRecord
    lower: float | None
    upper: float | None
    """The bracket on its robust error, with delta shared among all the runs compared."""


@dataclass(frozen=True)
class Comparison:
    measure: str
    """`error`, or `loss` if some run has no errors to count."""
    by: str
    """The level that ranks the rows."""
    delta: float
    candidates: int
    keys: Sequence[str]
    """The settings that differ."""
    entries: Sequence[Entry]
    winners: Sequence[Winner]
    warnings: Sequence[str]

    def metric(self, level: str) -> str:
        return f"target/test/{level}_{self.measure}"


def compare(runs: Sequence[RunRecord], by: str | None = None) -> Comparison:
    measure = "error" if all("target/test/clean_error" in r.metrics for r in runs) else "loss"
    by, delta = by or _usual_level(runs, measure), min(run.details["delta"] for run in runs)
    keys = [f"target/test/{level}_{measure}" for level in (by, "attacked", "certified", "clean")]
    require(
        by == "attacked" or any(keys[0] in run.metrics for run in runs),
        f"None of these runs has a {by} test {measure} to rank by.",
    )
    entries: list[Entry] = []
    winners, ranked = [], blocks(group(runs), measure)
    for index, block in enumerate(ranked, start=1):
        block.sort(key=lambda r: [r.metrics[k].mean if k in r.metrics else math.inf for k in keys])
        best, first = block[0], len(entries) + 1
        for number, row in enumerate(block, start=first):
            differences = {} if row is best else _differences(row, best, measure, delta)
            entries.append(Entry(number, index, row, first, differences))
        if keys[0] in best.metrics and sum(len(row.runs) for row in block) > 1:
            run = min(best.runs, key=lambda r: [r.metrics.get(key, math.inf) for key in keys])
            winners.append(Winner(entries[first - 1], run, *_bracket(run, delta / len(runs))))
    rows = [entry.row for entry in entries]
    shown = differing([row.settings for row in rows])
    if all(row.method == row.settings.get("algorithm.name") for row in rows):
        shown = [key for key in shown if key != "algorithm.name"]
    warnings = cautions(ranked, measure)
    return Comparison(measure, by, delta, len(runs), shown, entries, winners, warnings)


def _usual_level(runs: Sequence[RunRecord], measure: str) -> str:
    """Certificates rank the rows if every run has them, and one beats a constant predictor."""
    key, constant = f"target/test/certified_{measure}", f"constant/test/{measure}"
    useful = all(key in run.metrics for run in runs) and any(
        run.metrics[key] < run.metrics.get(constant, math.inf) for run in runs
    )
    return "certified" if useful else "attacked"


def _bracket(run: RunRecord, delta: float) -> tuple[float | None, float | None]:
    rows = run.details["test_rows"]

    def end(level: str, bound: Callable[..., float]) -> float | None:
        if (error := run.metrics.get(f"target/test/{level}_error")) is None:
            return None
        return bound(errors=round(error * rows), rows=rows, delta=delta / 2)

    return end("attacked", clopper_pearson_lower), end("certified", clopper_pearson_upper)


def _pairs(one: Row, other: Row) -> list[tuple[RunRecord, RunRecord]]:
    """Each run at most once: with its own seed if possible, else with any on its test rows."""
    mine, theirs, pairs = list(one.runs), list(other.runs), []
    for same_seed in (True, False):
        for run in list(mine):
            for partner in theirs:
                shared = run.fingerprints["test"] == partner.fingerprints["test"]
                if shared and (run.seed == partner.seed or not same_seed):
                    pairs.append((run, partner))
                    mine.remove(run)
                    theirs.remove(partner)
                    break
    return pairs


def _differences(row: Row, best: Row, measure: str, delta: float) -> dict[str, Difference]:
    pairs, found = _pairs(row, best), {}
    for level in LEVELS:
        name = f"{level}_{measure}"
        if not all(name in run.outcomes for pair in pairs for run in pair):
            continue
        test_sets: dict[str, list[Rows]] = defaultdict(list)
        for run, partner in pairs:
            test_sets[run.fingerprints["test"]].append(run.outcomes[name] - partner.outcomes[name])
        if result := paired_difference([*test_sets.values()], delta, binary=measure == "error"):
            found[level] = result
    return found
