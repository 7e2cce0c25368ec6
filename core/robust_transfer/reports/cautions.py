"""The reasons why rows of one table may not be comparable."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from robust_transfer.reports.rows import Row, connected, rules
from robust_transfer.reports.settings import differing, part


def cautions(blocks: Sequence[Sequence[Row]], measure: str) -> list[str]:
    rows = [row for block in blocks for row in block]
    return [*_between_blocks(rows, measure), *_within_blocks(blocks), *_about_runs(rows)]


def _keys(rows: Sequence[Row], *roots: str) -> list[str]:
    return differing([part(row.settings, *roots) for row in rows])


def _between_blocks(rows: Sequence[Row], measure: str) -> Iterator[str]:
    threat, rule = rules(measure)
    if keys := _keys(rows, threat):
        yield (
            f"The threats differ ({', '.join(keys)}). Rows are ranked only against rows under the "
            "same threat."
        )
    if keys := _keys(rows, rule):
        yield (
            f"The {measure} is not defined alike ({', '.join(keys)}). Rows are ranked only against "
            "rows that define it alike."
        )
    if len(connected(rows)) > 1:
        cause = ", ".join(_keys(rows, "data")) or "the same settings gave other rows"
        yield (
            f"The test data differ ({cause}). Rows are ranked only against rows with the same "
            "test data."
        )


def _within_blocks(blocks: Sequence[Sequence[Row]]) -> Iterator[str]:
    def keys(*roots: str) -> str:
        return ", ".join({key: None for block in blocks for key in _keys(block, *roots)})

    def changed(block: Sequence[Row]) -> bool:
        seen = {(run.seed, run.fingerprints["data"]) for row in block for run in row.runs}
        return len(seen) > len({seed for seed, _ in seen})

    if (cause := keys("data")) or any(map(changed, blocks)):
        cause = cause or "the same settings gave other rows"
        yield f"The training data differ ({cause}), so a gap may be the data's doing."
    if cause := keys("evaluation.attacks", "evaluation.certifiers"):
        yield (
            f"The evaluations differ ({cause}). A weaker attack or a tighter certifier makes the "
            "same model look better."
        )
    for block in blocks:
        yield from _solvers(block)
    if any(row.seeds != block[0].seeds for block in blocks for row in block):
        yield (
            "The rows do not all have the same seeds. A mean covers all of a row's runs, and a "
            "difference only those that share test rows."
        )


def _solvers(block: Sequence[Row]) -> Iterator[str]:
    """Runs of one algorithm and objective whose heads were fitted in different ways, unasked."""
    solvers = defaultdict(set)
    for run in (run for row in block for run in row.runs):
        facts = run.details.get("facts", {})
        asked = (run.settings.get(f"algorithm.{key}") for key in ("name", "solver"))
        if "solver" in facts:
            solvers[(*asked, str(facts.get("objective")))].add(str(facts["solver"]))
    for (algorithm, *_), found in solvers.items():
        if len(found) > 1:
            yield (
                f"Runs of {algorithm} used different head solvers ({', '.join(sorted(found))}), "
                "so a gap may be the solver's doing. Each run logs its own as fitted.solver."
            )


def _about_runs(rows: Sequence[Row]) -> Iterator[str]:
    if repeats := [str(number) for number, row in enumerate(rows, start=1) if row.repeat > 1]:
        yield (
            "The same settings and seed gave other figures when run again, so the later runs have "
            f"rows of their own ({', '.join(repeats)})."
        )
    versions = defaultdict(set)
    for run in (run for row in rows for run in row.runs):
        for name, version in run.versions.items():
            versions[name].add(version)
    if mixed := [name for name, found in versions.items() if len(found) > 1]:
        yield f"The runs were made with different versions of {', '.join(mixed)}."
