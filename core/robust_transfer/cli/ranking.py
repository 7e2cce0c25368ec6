"""A comparison of runs, on the terminal."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from robust_transfer.reports import tables, wording
from robust_transfer.reports.comparison import Comparison
from robust_transfer.reports.records import StudyRecord


def print_comparison(comparison: Comparison | None, studies: Sequence[StudyRecord]) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    for study in studies:
        console.print(wording.one_line(f"{study.name}: {study.verdict}. {study.summary}") + "\n")
    if comparison is None:
        return
    names, figures = tables.names(comparison), tables.figures(comparison)
    apart = comparison.shown and tables.width(names) + tables.width(figures) + 2 > console.width
    console.print(_table(comparison, [line[:2] for line in names] if apart else names, figures), "")
    console.print(wording.legend(comparison))
    for winner in comparison.winners:
        console.print("\n" + " ".join(wording.verdict(comparison, winner)))
    if apart:
        settings = tables.settings(comparison)
        console.print("", _table(comparison, settings, [[] for _ in settings]))
    if warned := [e.number for e in comparison.entries if any(r.warnings for r in e.row.runs)]:
        rows = wording.listed("row", warned)
        console.print(f"\nThere are warnings on {rows}: --html and --json list them.")


def _table(comparison: Comparison, left: list[list[str]], right: list[list[str]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0), pad_edge=False)
    for name in left[0]:
        table.add_column(name, overflow="fold")
    for name in right[0]:
        table.add_column(name, justify="right", overflow="fold")
    ranked = any(entry.number != entry.best for entry in comparison.entries)
    for entry in comparison.entries:
        if ranked and entry.number == entry.best and entry.number > 1:
            table.add_section()
        table.add_row(*left[entry.number], *right[entry.number])
    return table
