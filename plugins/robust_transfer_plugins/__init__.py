"""The built-in plugins. They register through the same entry point group as anyone's.

Each folder is one kind. A file in it offers its classes in a dict called `OFFERS`.
"""

from importlib import import_module
from pkgutil import iter_modules

from robust_transfer import hookimpl


def _offers(folder: str) -> dict[str, type]:
    package = import_module(f"{__name__}.{folder}")
    modules = [
        import_module(f"{package.__name__}.{m.name}") for m in iter_modules(package.__path__)
    ]
    return {name: cls for module in modules for name, cls in getattr(module, "OFFERS", {}).items()}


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
    return _offers("bounds")


@hookimpl
def register_datasets() -> dict[str, type]:
    return _offers("datasets")
