"""Sample settings for a plugin, and the small runs on which plugins are tried."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from robust_transfer.config.convert import Converter, default_of
from robust_transfer.config.layers import Layer
from robust_transfer.conformance.verdicts import NotTried
from robust_transfer.contracts import Training
from robust_transfer.errors import InputError, PluginError
from robust_transfer.experiment.prepare import prepare_layer
from robust_transfer.experiment.running.learning import Learner
from robust_transfer.registry import Entry, Registry
from robust_transfer.training.distributed import World
from robust_transfer.training.fitter import Ledger

FLAT = {
    "data": {
        "name": "synthetic",
        "dimension": 6,
        "sources": 2,
        "source_size": 30,
        "test_size": 100,
    },
    "threat": {"name": "linf", "eps": 0.01},
    "representation": {"name": "linear", "features": 3},
}
IMAGES = {
    "data": {"name": "digits", "sources": 2, "source_size": 30, "train_size": 30},
    "threat": {"name": "linf", "eps": 0.01, "domain": [0, 1]},
}


def example_of(entry: Entry, registry: Registry) -> Any:
    """The plugin with its defaults, and the settings in its class attribute `example`."""
    required = [
        f.name
        for f in dataclasses.fields(entry.cls)
        if f.init and default_of(f) is dataclasses.MISSING
    ]
    settings = {**({"eps": 0.1} if "eps" in required else {}), **getattr(entry.cls, "example", {})}
    if missing := [name for name in required if name not in settings]:
        raise NotTried(
            f"it needs {', '.join(missing)}; a class attribute `example` can supply that"
        )
    try:
        return Converter(registry).build(entry.cls, settings, entry.name)
    except InputError as error:
        if hasattr(entry.cls, "example") or isinstance(error, PluginError):
            raise
        raise NotTried(f"it needs settings ({error})") from error


def example_config(plugin: object) -> Mapping[str, Any]:
    """The top-level settings that the plugin asks its example run to have."""
    return getattr(plugin, "example_config", {})


def example_learner(registry: Registry, config: Mapping[str, Any]) -> Learner:
    """A learner for the config, with every stage of its algorithm cut to two epochs."""
    job = prepare_layer(Layer({"baselines": {}, **config}), registry)
    algorithm: Any = job.config.algorithm
    settings = {f.name: getattr(algorithm, f.name) for f in dataclasses.fields(algorithm)}
    brief = {
        name: dataclasses.replace(training, epochs=2)
        for name, training in settings.items()
        if isinstance(training, Training)
    }
    shortened = dataclasses.replace(job.config, algorithm=dataclasses.replace(algorithm, **brief))
    return Learner(dataclasses.replace(job, config=shortened), World(), Ledger())
