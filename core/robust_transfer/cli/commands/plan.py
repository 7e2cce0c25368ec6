"""`robust-transfer plan`."""

import json
import sys
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Annotated, Any

import typer

from robust_transfer.cli.options import Json, Overrides, Plugins, TrackingUri
from robust_transfer.errors import require
from robust_transfer.tracking.location import REPORT, how_to_see

if TYPE_CHECKING:
    from robust_transfer.studies.planning.forecast import Forecast


def command(
    config: Annotated[str, typer.Argument(help="A YAML file, or a name from `configs`.")],
    overrides: Overrides = None,
    error: Annotated[
        float | None,
        typer.Option("--error", "--reach", help="The error that you want, such as 0.1."),
    ] = None,
    vary: Annotated[str, typer.Option(help="What to get more of: labels or sources.")] = "labels",
    level: Annotated[
        str, typer.Option(help="The error: certified, attacked or clean.")
    ] = "certified",
    sizes: Annotated[
        str, typer.Option(metavar="N,N,N", help="The sizes to measure, such as 10,20,40.")
    ] = "",
    tasks: Annotated[
        int | None, typer.Option(help="How many source tasks to hold out. By default up to 12.")
    ] = None,
    repeats: Annotated[
        int | None, typer.Option(help="Random splits of each. By default 24 to 48 in all.")
    ] = None,
    plugin: Plugins = None,
    as_json: Json = False,
    tracking_uri: TrackingUri = None,
) -> None:
    """Forecast how many labels, or source tasks, a wanted error needs."""
    words = sizes.replace(",", " ").split()
    require(all(map(str.isdecimal, words)), f"--sizes takes whole numbers, not {sizes!r}.")
    settings = list(overrides or ())
    if tracking_uri:
        settings.append(f"tracking.uri={json.dumps(tracking_uri, ensure_ascii=False)}")
    from robust_transfer.studies.planning.plan import Question, plan

    question = Question(error, vary, level, list(map(int, words)), tasks, repeats)
    with redirect_stdout(sys.stderr):  # a plugin's prints must not spoil the result
        found = plan(config, settings, question, plugins=plugin or (), progress=True)
    print(found.to_json()) if as_json else _print_plan(found)
    for warning in found.warnings:
        print(f"warning: {warning}", file=sys.stderr)


def _print_plan(found: "Forecast") -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    console = Console(markup=False, highlight=False, emoji=False)
    details: dict[str, Any] = found.details
    noun, measure = _noun(found), found.measure.replace("_", " ")
    fixed = f"{details['sources']} sources" if noun == "labels" else f"{details['labels']:,} labels"
    console.print(
        f"\nThe mean {measure} of {len(details['held_out_tasks'])} held-out source tasks, each "
        f"learnt as the target would be, with {fixed}.\nThreat: {details['threat']}.\n"
    )
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, caption=" ")
    for name in (noun, "forecast", "90% interval", "measured", "spread of tasks"):
        table.add_column(name, justify="right")
    for point in found.points:
        values = (point.forecast, *point.interval, point.measured, point.spread)
        middle, low, high, measured, spread = (_shown(found, value) for value in values)
        table.add_row(f"{point.size:,}", middle, f"{low} to {high}", measured, spread)
    console.print(table)
    if check := found.check:
        console.print(
            f"Check: the sizes up to a quarter of {check.size:,} forecast "
            f"{_shown(found, check.forecast)} for it, and {_shown(found, check.measured)} was "
            "measured."
        )
    if target := found.target:
        how = "by cross-validation" if target.cross_validated else f"on {target.rows:,} test rows"
        console.print(
            f"The target itself has {_shown(found, target.measured)} with {target.size:,} {noun}, "
            f"{how}. That plays no part in the forecast."
        )
    console.print(f"\n{_verdict(found)} This is an estimate for an average task, not a guarantee.")
    link = details["link"].replace(f"/{REPORT}", "/plan.png")
    where = how_to_see(link, details["store"], views=False)
    console.print(f"\nPlan {found.run_id}. {where}", soft_wrap=True)


def _noun(found: "Forecast") -> str:
    return "labels" if found.vary == "labels" else "source tasks"


def _shown(found: "Forecast", value: float | None) -> str:
    if value is None:
        return "-"
    return f"{min(value, 1):.1%}" if found.measure.endswith("error") else f"{value:.4g}"


def _verdict(found: "Forecast") -> str:
    answer, noun, last = found.answer, _noun(found), found.points[-1]
    if answer is None:
        return f"Give --error to see how many {noun} a certain error needs."
    goal = f"{found.measure.replace('_', ' ').capitalize()} {_shown(found, answer.wanted)}"
    if answer.size == found.points[0].size:
        return f"{goal} needs {answer.size:,} {noun} or fewer."
    if answer.size:
        most = f"{answer.most:,}" if answer.most else f"over {last.size:,}"
        return f"{goal} needs about {answer.size:,} {noun} ({answer.fewest or 1:,} to {most})."
    luck = f" The low end of the interval gets there at {answer.fewest:,}." if answer.fewest else ""
    if answer.status == "out_of_reach":
        return (
            f"{goal} looks out of reach with more {noun} alone: the curve levels off at about "
            f"{_shown(found, found.floor)}.{luck}"
        )
    return f"{goal} needs over {last.size:,} {noun}, which is as far as the forecast goes.{luck}"
