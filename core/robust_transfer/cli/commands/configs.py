"""`robust-transfer configs`."""

from typing import Annotated

import typer

from robust_transfer.errors import choices, require


def command(
    name: Annotated[str | None, typer.Argument(help="The config to print.")] = None,
) -> None:
    """List the shipped configs, or print one."""
    from robust_transfer.config.layers import shipped

    configs = shipped()
    if name is not None:
        require(name in configs, f"There is no shipped config {name!r}. {choices(name, configs)}")
        print(configs[name].read_text(encoding="utf-8"), end="")
        return
    width = max(map(len, configs))
    for known, path in configs.items():
        summary = path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
        print(f"{known:{width}}  {summary}")
