"""`robust-transfer sweep`."""

import sys
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Annotated, Any

import typer

from robust_transfer.cli.options import Json, Plugins
from robust_transfer.tracking.location import how_to_see

if TYPE_CHECKING:
    from robust_transfer.studies.sweeps.sweep import Sweep

Jobs = Annotated[
    int | None, typer.Option(min=1, help="Runs at once: local workers, or tasks of the array.")
]
Slurm = Annotated[bool, typer.Option("--slurm", help="Submit a Slurm job array, and wait for it.")]
SlurmOptions = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=VALUE", help="For sbatch, such as partition=gpu. May be repeated."),
]
_LEVELS = ("clean", "attacked", "certified")


def command(
    config: Annotated[str, typer.Argument(help="A YAML file, or a name from `configs`.")],
    arguments: Annotated[
        list[str],
        typer.Argument(metavar="KEY=A,B,C...", help="Such as threat.eps=0.05,0.1 seed=0,1,2."),
    ],
    plugin: Plugins = None,
    as_json: Json = False,
    jobs: Jobs = None,
    slurm: Slurm = False,
    slurm_option: SlurmOptions = None,
) -> None:
    """Run a grid of settings as nested runs. Given again, it does only what is missing."""
    if jobs and jobs > 1 and not slurm:
        from robust_transfer.studies.sweeps.workers import warm_up

        warm_up()
    from robust_transfer.studies.sweeps.nested import Placement
    from robust_transfer.studies.sweeps.sweep import sweep

    placement = Placement(jobs, slurm, slurm_option or ())
    with redirect_stdout(sys.stderr):  # a plugin's prints must not spoil the result
        result = sweep(config, arguments, plugins=plugin or (), placement=placement, progress=True)
    print(result.to_json()) if as_json else _print_sweep(result)
    for run in result.failures:
        print(f"error: {run['name']}: {run['error']}", file=sys.stderr)
    if result.failures:
        print("The same command tries the failed runs again.", file=sys.stderr)
        raise typer.Exit(1)


def _print_sweep(result: "Sweep") -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    console, groups = Console(markup=False, highlight=False, emoji=False), result.summary
    splits = {key.split("/")[1] for g in groups for key in g.metrics if key.startswith("target/")}
    split = "cv" if splits == {"cv"} else "test"
    errors = any(f"target/{split}/clean_error" in group.metrics for group in groups)
    measure = "error" if errors else "loss"
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for key in groups[0].settings:
        table.add_column(key, overflow="fold")
    for name in ("runs", *_LEVELS):
        table.add_column(name, justify="right", no_wrap=True)
    for group in groups:
        figures = (group.metrics.get(f"target/{split}/{level}_{measure}") for level in _LEVELS)
        cells = (_cell(each, errors) for each in figures)
        table.add_row(*group.settings.values(), f"{group.finished}/{group.points}", *cells)
    kind = "Test" if split == "test" else "Cross-validated"
    console.print(f"\n{kind} {measure}: the mean over seeds ± the standard deviation.\n")
    console.print(table)
    if warned := sum(bool(run["warnings"]) for run in result.runs):
        console.print(f"\n{warned} of {len(result.runs)} runs have warnings: --json lists them.")
    where = how_to_see(result.link, result.store or None)
    console.print(f"\nSweep {result.run_id}. {where}", soft_wrap=True)


def _cell(figures: dict[str, Any] | None, share: bool) -> str:
    if figures is None:
        return "-"
    values = (figures[name] for name in ("mean", "std") if figures[name] is not None)
    return " ± ".join(f"{value:.1%}" if share else f"{value:.3g}" for value in values)
