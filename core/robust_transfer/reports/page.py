"""One self-contained HTML page. It has no script, and loads nothing."""

import base64
import logging
from dataclasses import replace
from functools import cache
from importlib import resources
from typing import TYPE_CHECKING, Any

from jinja2 import Environment, StrictUndefined, Template

from robust_transfer.reports import curves, wording
from robust_transfer.reports.comparison import LEVELS, Comparison, Entry, compare
from robust_transfer.reports.records import Selection, select
from robust_transfer.reports.worth import bound_lines
from robust_transfer.tracking.location import REPORT, command_for, redact

if TYPE_CHECKING:
    from robust_transfer.tracking.store import Store

MOST_CLOSE_UPS = 8
"""Rows whose bounds and examples are shown. Their pictures take about 150 kB a row."""
_log = logging.getLogger("robust_transfer")


def store_page(store: "Store", run_id: str) -> None:
    """Write `report.html` on a run, a sweep or a study, as its last step or after its end.

    A failure is only a warning: the results are safe without the page.
    """
    from robust_transfer.tracking.files import RunFiles  # slow to import

    try:
        run = store.get(run_id)
        selection = select(store, [run], ending=run.info.run_id)
        page = render(run.info.run_name, selection, compared(selection), own=run.info.run_id)
        RunFiles(store, run).write(REPORT, page)
    except Exception as error:
        _log.warning(
            "The run %s has no %s (%s). Try: %s",
            *(run_id, REPORT, redact(repr(error))[:300]),
            command_for(store.shown, "compare", run_id, "--html", REPORT),
        )


def compared(selection: Selection, by: str | None = None) -> Comparison | None:
    """None if no run has a result."""
    if not selection.runs:
        return None
    comparison = compare(selection.runs, by)
    return replace(comparison, warnings=[*comparison.warnings, *selection.left_out])


def render(
    title: str, selection: Selection, comparison: Comparison | None, own: str | None = None
) -> str:
    """`own` is the run that the page is stored on, which is marked and shown first."""
    studies = [(study, _image(study.figure)) for study in selection.studies]
    content = _content(comparison, own) if comparison else {"warnings": selection.left_out}
    page = _template().render(title=title, studies=studies, comparison=comparison, **content)
    return page.encode(errors="replace").decode()  # a file's name may not be valid Unicode


@cache
def _template() -> Template:
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return environment.from_string(
        resources.files(__package__).joinpath("page.html").read_text("utf-8")
    )


def _image(content: bytes | None, kind: str = "png") -> str | None:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}" if content else None


def _content(comparison: Comparison, own: str | None) -> dict[str, Any]:
    entries = comparison.entries
    mine = next((e for e in entries if any(run.run_id == own for run in e.row.runs)), None)
    foremost = sorted(entries, key=lambda entry: (entry is not mine, entry.number - entry.best))
    charts = {
        "Each model under smaller and larger threats.": (curves.model_lines(comparison), "error"),
        "Each point is a row of the table.": (curves.row_lines(comparison), comparison.measure),
    }
    first = entries[0].row.settings
    return {
        "levels": LEVELS,
        "confidence": _confidence(comparison),
        "methods_differ": len({entry.row.method for entry in entries}) == len(entries),
        "legend": wording.legend(comparison),
        "verdicts": [wording.verdict(comparison, winner) for winner in comparison.winners],
        "warnings": comparison.warnings,
        "run_warnings": wording.run_warnings(comparison),
        "rows": [_row(comparison, entry, entry is mine and len(entries) > 1) for entry in entries],
        "charts": [
            (
                caption,
                _image(curves.draw(lines, measure), "svg+xml"),
                len(lines) - curves.MOST_LINES,
            )
            for caption, (lines, measure) in charts.items()
            if lines
        ],
        "close_ups": [_close_up(comparison, entry) for entry in foremost[:MOST_CLOSE_UPS]],
        "shared": [
            (key, wording.brief(value))
            for key, value in first.items()
            if all(key in e.row.settings and e.row.settings[key] == value for e in entries)
        ],
    }


def _confidence(comparison: Comparison) -> str:
    """That of the runs' own brackets, which each run sets for itself."""
    deltas = {run.details["delta"] for entry in comparison.entries for run in entry.row.runs}
    return " or ".join(map(wording.confidence, sorted(deltas, reverse=True)))


def _setting_of(comparison: Comparison, entry: Entry) -> str:
    """What the rows of the entry's block have in common."""
    details = entry.row.runs[0].details
    block = [e.row for e in comparison.entries if e.best == entry.best]
    facts = [f"Target “{details['task']}”" if "task" in details else "Target"]
    for key, noun in (("train_rows", "labels"), ("test_rows", "test rows")):
        counts = sorted({run.details[key] for r in block for run in r.runs if key in run.details})
        if counts:
            facts.append(f"{counts[0]:,}{f' to {counts[-1]:,}' * (len(counts) > 1)} {noun}")
    sentence = f"{', '.join(facts)}. Threat: {details['threat']}."
    if comparison.measure == "loss":
        return f"{sentence} Loss: {entry.row.settings.get('loss.name')}."
    tolerance = details.get("tolerance")
    return f"{sentence} An error is a miss by more than {tolerance:g}." if tolerance else sentence


def _row(comparison: Comparison, entry: Entry, is_own: bool) -> dict[str, Any]:
    row, measure = entry.row, comparison.measure
    bars = [
        [
            100 * run.metrics["guarantee/robust_error_lower"],
            100 * (run.known_error or 0),
            100 * run.metrics.get("target/test/certified_error", 1.0),
            100 * run.metrics["guarantee/robust_error_upper"],
        ]
        for run in row.runs
        if row.bracket and measure == "error"
    ]
    constant = row.constant(measure)
    return {
        "number": entry.number,
        "heading": _setting_of(comparison, entry) if entry.number == entry.best else None,
        "method": wording.method(entry),
        "is_own": is_own,
        "settings": wording.settings(comparison, entry),
        "runs": row.runs,
        "figures": [wording.figure(row.figure(k, measure), measure) for k in LEVELS],
        "behind": wording.difference(comparison, entry),
        "bracket": wording.bracket(row.bracket),
        "bars": bars,
        "constant": constant and wording.figure(replace(constant, std=None), measure),
    }


def _close_up(comparison: Comparison, entry: Entry) -> dict[str, Any]:
    """The row's first seed, so that it is not picked for its looks."""
    run = entry.row.runs[0]
    seed = f", seed {run.seed}" if len(entry.row.runs) > 1 else ""
    numbers = sum(bound["theoretical"] is not None for bound in run.bounds)
    return {
        "name": f"Row {entry.number}, {wording.method(entry)}{seed}",
        "bounds": bound_lines(run.bounds),
        "figure": _image(run.read("bounds.png")) if numbers > 1 else None,
        "examples": _image(run.read("examples.png")),
    }
