"""`robust-transfer study`."""

import sys
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Annotated

import typer

from robust_transfer.cli.commands.sweep import Jobs, Slurm, SlurmOptions
from robust_transfer.cli.options import Json, Overrides, Plugins
from robust_transfer.tracking.location import how_to_see

if TYPE_CHECKING:
    from robust_transfer.studies.rates.curves import Study


def command(
    config: Annotated[str, typer.Argument(help="A YAML file, or a name from `configs`.")],
    overrides: Overrides = None,
    plugin: Plugins = None,
    as_json: Json = False,
    jobs: Jobs = None,
    slurm: Slurm = False,
    slurm_option: SlurmOptions = None,
) -> None:
    """Vary one setting over many replicates, and hold the measured rate against theory's."""
    from robust_transfer.studies.rates.study import study
    from robust_transfer.studies.sweeps.nested import Placement

    placement = Placement(jobs, slurm, slurm_option or ())
    with redirect_stdout(sys.stderr):  # a plugin's prints must not spoil the result
        result = study(
            config, overrides or (), plugins=plugin or (), placement=placement, progress=True
        )
    print(result.to_json()) if as_json else _print_study(result)
    for failure in result.failures:
        print(f"error: {failure}", file=sys.stderr)
    if result.failures:
        print("The same command tries the failed runs again.", file=sys.stderr)
        raise typer.Exit(1)


def _print_study(result: "Study") -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    from robust_transfer.studies.rates.curves import measured_title

    console = Console(markup=False, highlight=False, emoji=False)
    for curve in result.series:
        claim, points = curve.claim, curve.points
        columns = {result.vary: [point.value for point in points]}
        if claim.against:
            columns[claim.against] = [f"{point.x:.3g}" for point in points]
        columns["mean"] = [f"{point.mean:.3g}" for point in points]
        columns["95% interval"] = ["{:.3g} to {:.3g}".format(*point.interval) for point in points]
        if claim.bound:
            columns["bound"] = ["-" if p.bound is None else f"{p.bound:.3g}" for p in points]
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for name in columns:
            table.add_column(name, justify="right", overflow="fold")
        for row in zip(*columns.values(), strict=True):
            table.add_row(*row)
        label = "" if curve.label == claim.measure else f"{curve.label}: "
        console.print(f"\n{label}{measured_title(claim)}, {result.replicates} replicates\n")
        console.print(table)
        if curve.bound_slope is not None:
            worth = f" ({curve.bound_validity.replace('_', ' ')})" if curve.bound_validity else ""
            console.print(
                f"\nThe bound {claim.bound}{worth} has slope {curve.bound_slope:.2f}.", end=""
            )
        console.print(f"\n{curve.verdict.capitalize()}: {curve.reason}.")
    console.print(f"\nVerdict: {result.verdict}.")
    where = how_to_see(result.link, result.store or None, views=False)
    console.print(f"\nStudy {result.run_id}. {where}", soft_wrap=True)
