"""The built-in plugins. They register through the same entry point group as anyone's.

Each folder is one kind. A file in it offers its classes in a dict called `OFFERS`. An algorithm's
own bounds and quantities lie beside it, so those two kinds use `BOUNDS` and `QUANTITIES` there.
"""

from importlib import import_module
from pkgutil import walk_packages

from robust_transfer import hookimpl
from robust_transfer.nn import rules


def _offers(folder: str, table: str = "OFFERS") -> dict[str, type]:
    package = import_module(f"{__name__}.{folder}")
    found = walk_packages(package.__path__, f"{package.__name__}.")
    modules = [import_module(module.name) for module in found]
    return {name: cls for module in modules for name, cls in getattr(module, table, {}).items()}


@hookimpl
def register_threats() -> dict[str, type]:
    return _offers("threats")


@hookimpl
def register_attacks() -> dict[str, type]:
    return _offers("attacks")


@hookimpl
def register_certifiers() -> dict[str, type]:
    return _offers("certifiers")


@hookimpl
def register_representations() -> dict[str, type]:
    return _offers("representations")


@hookimpl
def register_losses() -> dict[str, type]:
    return _offers("losses")


@hookimpl
def register_regularizers() -> dict[str, type]:
    return _offers("regularizers")


@hookimpl
def register_algorithms() -> dict[str, type]:
    return _offers("algorithms")


@hookimpl
def register_bounds() -> dict[str, type]:
    return _offers("bounds") | _offers("algorithms", "BOUNDS")


@hookimpl
def register_quantities() -> dict[str, type]:
    folders = ("quantities", "bounds", "algorithms")
    return {name: cls for folder in folders for name, cls in _offers(folder, "QUANTITIES").items()}


@hookimpl
def register_layers() -> dict[str, type]:
    """They lie in `robust_transfer.nn`, which must work before any plugin is loaded."""
    return dict(rules.BUILT_IN)


@hookimpl
def register_datasets() -> dict[str, type]:
    return _offers("datasets")


@hookimpl
def register_objectives() -> dict[str, type]:
    return _offers("objectives")
