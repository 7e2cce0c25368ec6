"""`robust-transfer plugins`."""

import sys
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from robust_transfer.cli.options import Plugins
from robust_transfer.errors import choices, require

command = typer.Typer(help="List, scaffold and check plugins.", rich_markup_mode=None)


@command.callback(invoke_without_command=True)
def default(context: typer.Context, plugin: Plugins = None) -> None:
    if context.invoked_subcommand is None:
        list_plugins(None, plugin)


@command.command("list")
def list_plugins(
    kind: Annotated[str | None, typer.Argument(help="Only this kind, such as attack.")] = None,
    plugin: Plugins = None,
) -> None:
    """Show every plugin with its settings and their defaults."""
    from robust_transfer.cli.catalogue import print_catalogue
    from robust_transfer.hooks import KINDS
    from robust_transfer.registry import discover

    require(
        kind is None or kind in KINDS, f"There is no kind {kind!r}. {choices(kind or '', KINDS)}"
    )
    registry = discover(plugin or ())
    print_catalogue(registry, [kind] if kind else list(KINDS))
    for problem in registry.problems:
        print(f"warning: {problem}", file=sys.stderr)


@command.command()
def new(
    kind: Annotated[str, typer.Argument(help="Such as attack.")],
    name: Annotated[str, typer.Argument(help="Its name in configs, such as my_attack.")],
) -> None:
    """Write a working plugin and its test into this folder."""
    from robust_transfer.conformance.scaffold import scaffold

    plugin, test, usage = scaffold(kind, name, Path.cwd())
    print(f"Wrote {plugin.name} and {test.name}. Next:")
    print(f"  robust-transfer plugins check {plugin.name}")
    print(f"  robust-transfer run quickstart --plugin {plugin.name} {usage}")


@command.command()
def check(
    file: Annotated[
        Path | None, typer.Argument(help="A plugin file. By default, all that are installed.")
    ] = None,
) -> None:
    """Test plugins against their contracts."""
    from robust_transfer.conformance.suite import check_plugins

    outcomes = check_plugins(file)
    for outcome in outcomes:
        print(f"{outcome.status:7} {outcome.kind} {outcome.name}: {outcome.detail}")
    counts = Counter(outcome.status for outcome in outcomes)
    print(f"{counts['ok']} passed, {counts['FAILED']} failed, {counts['skipped']} not checked.")
    failed = sorted({f"{o.kind} {o.name!r}" for o in outcomes if o.status == "FAILED"})
    require(not failed, f"The contract is broken by: {', '.join(failed)}.")
    # Some built-ins need the user's files or an extra, which is nothing for the user to mend.
    skipped = [f"{o.kind} {o.name!r}" for o in outcomes if o.status == "skipped" and not o.built_in]
    require(not skipped, f"Not checked, and so not passed: {', '.join(skipped)}.")
