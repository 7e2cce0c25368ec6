"""How a check of `plugins check` reports that it failed, or that it had no suitable example."""

from robust_transfer.errors import PluginError


class NotTried(Exception):
    """The check has no case that suits the plugin."""


def expect(condition: object, broken: str) -> None:
    if not condition:
        raise PluginError(broken)
