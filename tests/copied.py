"""Built-in plugins copied out of the package, as a researcher would start a variant."""

import inspect
from pathlib import Path

from robust_transfer.hooks import KINDS
from robust_transfer.registry import discover


def copy_out(kind, name):
    """Copy the built-in's whole source file into the working folder, and register it as `my_NAME`.

    Returns the plugin file and the new name. The copy is no subclass of the original.
    """
    cls, renamed = discover().find(kind, name), f"my_{name}"
    hook = (
        "\n\nfrom robust_transfer import hookimpl\n\n\n"
        f"class Renamed({cls.__name__}):\n    pass\n\n\n"
        f"@hookimpl\ndef {KINDS[kind]}():\n    return {{{renamed!r}: Renamed}}\n"
    )
    file = Path(f"{renamed}.py")
    file.write_text(inspect.getsource(inspect.getmodule(cls)) + hook, encoding="utf-8")
    return file, renamed
