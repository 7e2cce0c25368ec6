"""The nine plugin hooks. Each returns `{name: dataclass}`; the fields are the config keys."""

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
}
Offer = dict[str, type] | None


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
