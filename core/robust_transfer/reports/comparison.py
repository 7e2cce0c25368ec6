"""Rows ranked within their blocks, each set against the best, and the winner's guarantee."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from robust_transfer.errors import require
from robust_transfer.reports.cautions import cautions
from robust_transfer.reports.columns import telling
from robust_transfer.reports.evaluations import ATTACKS, bracket, join_evaluations
from robust_transfer.reports.paired import Difference, Rows, paired_difference
from robust_transfer.reports.records import RunRecord
from robust_transfer.reports.rows import Row, blocks, group
from robust_transfer.reports.settings import differing, part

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
    ranked: bool = True
    """False where the block's rows faced different attacks, and attacked error would rank them."""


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
    shown: Sequence[str] = ()
    """The keys that a table shows. The rest follow from each row's method."""


def compare(runs: Sequence[RunRecord], by: str | None = None) -> Comparison:
    candidates, runs = len(runs), join_evaluations(runs)
    measure = "error" if all(f"target/{r.split}/clean_error" in r.metrics for r in runs) else "loss"
    by, delta = by or _usual_level(runs, measure), min(run.details["delta"] for run in runs)
    require(
        by == "attacked" or any(f"target/{r.split}/{by}_{measure}" in r.metrics for r in runs),
        f"None of these runs has a {by} test {measure} to rank by.",
    )
    entries: list[Entry] = []
    winners, ranked = [], blocks(group(runs), measure)
    for index, block in enumerate(ranked, start=1):
        # A weaker attack makes a model look better, so unequal attacks decide nothing.
        unequal = bool(differing([part(row.settings, ATTACKS) for row in block]))
        order = (by, "attacked", "certified", "clean")
        levels = [level for level in order if not (unequal and level == "attacked")]
        keys = [f"target/{block[0].split}/{level}_{measure}" for level in levels]
        fair = by in levels
        block.sort(key=lambda r: [r.metrics[k].mean if k in r.metrics else math.inf for k in keys])
        best, first = block[0], len(entries) + 1
        for number, row in enumerate(block, start=first):
            gaps = {} if row is best or not fair else _differences(row, best, measure, delta)
            gaps = {level: gap for level, gap in gaps.items() if level in levels}
            entries.append(Entry(number, index, row, first, gaps, fair))
        if fair and keys[0] in best.metrics and sum(len(row.runs) for row in block) > 1:
            run = min(best.runs, key=lambda r: [r.metrics.get(key, math.inf) for key in keys])
            winners.append(Winner(entries[first - 1], run, *bracket(run, delta / candidates)))
    rows = [entry.row for entry in entries]
    keys = differing([row.settings for row in rows])
    if all(row.method == row.settings.get("algorithm.name") for row in rows):
        keys = [key for key in keys if key != "algorithm.name"]
    warnings, shown = cautions(ranked, measure), telling(rows, keys)
    return Comparison(measure, by, delta, candidates, keys, entries, winners, warnings, shown)


def _usual_level(runs: Sequence[RunRecord], measure: str) -> str:
    """Certificates rank the rows if every run has them, and one beats a constant predictor."""
    figures = [run.metrics.get(f"target/{run.split}/certified_{measure}") for run in runs]
    bars = [run.metrics.get(f"constant/{run.split}/{measure}", math.inf) for run in runs]
    useful = None not in figures and any((a or 0) < b for a, b in zip(figures, bars, strict=True))
    return "certified" if useful else "attacked"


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
