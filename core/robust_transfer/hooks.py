"""The plugin hooks. Each returns `{name: dataclass}`; the fields are the config keys."""

import sys
from functools import cache

import pluggy

PROJECT = "robust_transfer"
hookimpl = pluggy.HookimplMarker(PROJECT)
_hookspec = pluggy.HookspecMarker(PROJECT)

KINDS = {
    "threat": "register_threats",
    "attack": "register_attacks",
    "certifier": "register_certifiers",
    "representation": "register_representations",
    "loss": "register_losses",
    "regularizer": "register_regularizers",
    "algorithm": "register_algorithms",
    "bound": "register_bounds",
    "dataset": "register_datasets",
    "objective": "register_objectives",
    "layer": "register_layers",
    "quantity": "register_quantities",
}
Offer = dict[str, type] | None


@cache
def installed(kind: str) -> dict[str, type]:
    """The installed packages' plugins of one kind, for code that runs outside a configured job."""
    manager = pluggy.PluginManager(PROJECT)
    manager.add_hookspecs(sys.modules[__name__])
    manager.load_setuptools_entrypoints(PROJECT)
    offers = getattr(manager.hook, KINDS[kind])()
    return {name: cls for offer in offers for name, cls in offer.items()}


@_hookspec
def register_threats() -> Offer:
    """Sets of allowed changes to an input."""


@_hookspec
def register_attacks() -> Offer:
    """Searches in a threat's set for a high loss."""


@_hookspec
def register_certifiers() -> Offer:
    """Proofs that no point of a threat's set beats a margin."""


@_hookspec
def register_representations() -> Offer:
    """Classes of feature maps."""


@_hookspec
def register_losses() -> Offer:
    """Per-example losses with their constants."""


@_hookspec
def register_regularizers() -> Offer:
    """Penalties with their proximal maps."""


@_hookspec
def register_algorithms() -> Offer:
    """Transfer algorithms."""


@_hookspec
def register_bounds() -> Offer:
    """Theorems, logged beside the quantity that they bound."""


@_hookspec
def register_datasets() -> Offer:
    """Source tasks with a target task."""


@_hookspec
def register_objectives() -> Offer:
    """What a training stage minimises."""


@_hookspec
def register_layers() -> Offer:
    """Rules for a module type or function, so that it can be stored and certified."""


@_hookspec
def register_quantities() -> Offer:
    """Named inputs and measurements for bounds, computed from a run's model and rows."""
