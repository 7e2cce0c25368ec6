"""`robust-transfer compare`."""

import sys
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from robust_transfer.cli.options import Json, TrackingUri
from robust_transfer.errors import InputError, choices, require
from robust_transfer.files import write_atomically

if TYPE_CHECKING:
    from robust_transfer.reports.comparison import Comparison
    from robust_transfer.reports.records import Selection
    from robust_transfer.tracking.store import Store


class Format(StrEnum):
    csv = "csv"
    markdown = "markdown"
    latex = "latex"
    json = "json"


class Level(StrEnum):
    clean = "clean"
    attacked = "attacked"
    certified = "certified"


_SUFFIXES = {".csv": Format.csv, ".md": Format.markdown, ".tex": Format.latex, ".json": Format.json}


def command(
    run_ids: Annotated[
        list[str] | None, typer.Argument(metavar="[RUN_ID]...", help="Runs, sweeps or studies.")
    ] = None,
    experiment: Annotated[
        str | None, typer.Option(metavar="NAME", help="Every run of this experiment.")
    ] = None,
    by: Annotated[
        Level | None,
        typer.Option(help="What ranks the rows. By default certified if useful, else attacked."),
    ] = None,
    baselines: Annotated[bool, typer.Option(help="Include each run's baselines.")] = True,
    form: Annotated[Format | None, typer.Option("--format", help="Of the table.")] = None,
    as_json: Json = False,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Write a .csv, .md, .tex or .json."),
    ] = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a self-contained page.")
    ] = None,
    tracking_uri: TrackingUri = None,
) -> None:
    """Set runs side by side, grouped over seeds, and say which to deploy."""
    require(not run_ids or experiment is None, "Give run ids or --experiment, not both.")
    form = _format(form, as_json, output)
    files = [file for file in (output, html) if file]
    require(len({f.resolve() for f in files}) == len(files), "--output and --html are one file.")
    for file in files:
        require(not file.is_dir(), f"Cannot write to {file}: it is a folder.")
        require(file.parent.is_dir(), f"Cannot write to {file}: there is no folder {file.parent}.")

    from robust_transfer.reports.page import compared, render
    from robust_transfer.reports.tables import WRITERS
    from robust_transfer.reports.wording import one_line
    from robust_transfer.tracking.store import Store

    store = Store(tracking_uri, create=False)
    title, selection = _select(store, run_ids or [], experiment, baselines)
    comparison = compared(selection, by and by.value)
    if comparison is None and (form or not selection.studies):
        reasons = "".join(f"\n  {one_line(reason)}" for reason in selection.left_out[:5])
        raise InputError(f"No run has a result to put in a table.{reasons}")
    if comparison:
        comparison = _with_outsiders(store, selection, comparison)
    for warning in comparison.warnings if comparison else selection.left_out:
        print(f"warning: {one_line(warning)}", file=sys.stderr)
    if html:
        _write(html, render(title, selection, comparison))
    if comparison and form and output:
        _write(output, WRITERS[form](comparison))
    elif comparison and form:
        print(WRITERS[form](comparison), end="")
    else:
        from robust_transfer.cli.ranking import print_comparison

        print_comparison(comparison, selection.studies)


def _format(form: Format | None, as_json: bool, output: Path | None) -> Format | None:
    require(not as_json or form in (None, Format.json), f"--json contradicts --format {form}.")
    form = Format.json if as_json else form
    if output and not form:
        form = _SUFFIXES.get(output.suffix.lower())
        require(
            form,
            f"Cannot tell the format of {output}. End it in {', '.join(_SUFFIXES)}, or give "
            "--format. For a page, use --html.",
        )
    return form


def _write(file: Path, text: str) -> None:
    content = text.encode(errors="replace")
    if file.is_symlink() or (file.exists() and not file.is_file()):  # a pipe must not be replaced
        file.write_bytes(content)
    else:
        write_atomically(file, content)
    print(f"Wrote {file}.", file=sys.stderr)


def _select(
    store: "Store", run_ids: list[str], experiment: str | None, baselines: bool
) -> tuple[str, "Selection"]:
    """A title, and the runs."""
    from robust_transfer.reports.records import select

    if not run_ids:
        known = store.experiments()
        if experiment is None or experiment not in known:
            wanted = "Give run ids or --experiment NAME."
            problem = wanted if experiment is None else f"There is no experiment {experiment!r}."
            raise InputError(f"{problem} {choices(experiment or '', known)}")
        roots = store.in_experiment(known[experiment])
        roots = [run for run in roots if baselines or "baseline" not in run.data.tags]
        return f"Experiment {experiment}", select(store, roots, baselines=baselines)
    roots = [store.get(run_id) for run_id in dict.fromkeys(run_ids)]
    for run in roots:
        require(run.info.lifecycle_stage == "active", f"The run {run.info.run_id} was deleted.")
    title = roots[0].info.run_name if len(roots) == 1 else f"Comparison of {len(roots)} runs"
    return title, select(store, roots, baselines=baselines)


def _with_outsiders(
    store: "Store", selection: "Selection", comparison: "Comparison"
) -> "Comparison":
    """The correction for the pick covers only the runs compared, so tell of any others."""
    tests = {
        winner.run.fingerprints["test"]
        for winner in comparison.winners
        if winner.run.split == "test"
    }
    sharing = (run for test in tests for run in store.tagged({"fingerprint.test": test}))
    others = {run.info.run_id for run in sharing if run.info.status == "FINISHED"}
    if not (count := len(others - {run.run_id for run in selection.runs})):
        return comparison
    warning = (
        f"A winner's test rows were also used by {count} run{'s' * (count > 1)} outside this "
        "comparison. If they played a part in your choice, include them, or the guarantee is too "
        "kind."
    )
    return replace(comparison, warnings=[*comparison.warnings, warning])
