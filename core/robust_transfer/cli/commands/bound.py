"""`robust-transfer bound`."""

from typing import Annotated

import typer

from robust_transfer.cli.options import Json


def command(
    name: Annotated[str | None, typer.Argument(help="The bound. Leave out to list them.")] = None,
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Its inputs. Leave out to list them."),
    ] = None,
    reach: Annotated[
        float | None,
        typer.Option(help="Find the least sample size at which the bound is at most this."),
    ] = None,
    vary: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY", help="The size that --reach changes. By default, every one."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Evaluate one theorem, or solve it for a sample size.

    Example: robust-transfer bound holdout error=0.02 --reach 0.05
    """
    from robust_transfer.cli import calculator

    if name is None:
        print(calculator.catalogue())
    elif not arguments and reach is None:
        print(calculator.manual(name))
    else:
        answer = calculator.calculate(name, arguments or [], reach, vary or [])
        print(answer.to_json() if as_json else answer.to_text())
