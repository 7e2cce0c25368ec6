"""The settings of runs under dotted keys, and those that tell runs apart."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

Settings = Mapping[str, Any]
TRAINED_UNDER = "trained_under"
"""Not a key of a config. It marks a model evaluated under a threat that it was not trained for."""
_INERT = (
    "seed",
    "experiment",
    "tracking",
    "baselines",
    "trainer.checkpoint_seconds",
    "trainer.timeout_seconds",
)
"""Runs that differ only in these are replicates of one method."""


def flatten(config: Mapping[str, Any]) -> dict[str, Any]:
    """A list of components is opened, as `evaluation.attacks.0.name`. Any other is one value."""

    def leaves(value: Any, key: str) -> Iterator[tuple[str, Any]]:
        if isinstance(value, list) and any(isinstance(item, Mapping) for item in value):
            value = dict(enumerate(value))
        if isinstance(value, Mapping) and value:
            for name, child in value.items():
                yield from leaves(child, f"{key}.{name}")
        else:
            yield key, value

    pairs = (pair for key, value in config.items() for pair in leaves(value, key))
    return {key: value for key, value in pairs if not _is_under(key, _INERT)}


def _is_under(key: str, roots: Sequence[str]) -> bool:
    return any(key == root or key.startswith(f"{root}.") for root in roots)


def part(settings: Settings, *roots: str) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if _is_under(key, roots)}


def threat_name(settings: Settings) -> str:
    """Such as `linf eps=0.1 units=raw`."""
    threat = part(settings, "threat")
    name = threat.pop("threat.name", "")
    fields = (f"{k.removeprefix('threat.')}={v}" for k, v in threat.items() if v is not None)
    return " ".join([name, *fields])


def identity(value: Any) -> str:
    return json.dumps(value, sort_keys=True, default=str)


def differing(everyone: Sequence[Settings]) -> list[str]:
    """The keys that differ. A field that only one component has is told by the component's name.

    A field that is null in some runs and absent from the rest is no difference.
    """
    keys = list({key: None for settings in everyone for key in settings})

    def differs(key: str) -> bool:
        having = [settings for settings in everyone if key in settings]
        if len({identity(settings[key]) for settings in having}) > 1:
            return True
        if len(having) == len(everyone):
            return False
        if having[0][key] is None and not any(other.startswith(f"{key}.") for other in keys):
            return False
        steps = key.split(".")
        names = [".".join([*steps[:end], "name"]) for end in range(1, len(steps))]

        def owners(settings: Settings) -> list[Any]:
            return [settings.get(name) for name in names if name != key]

        known = [owners(settings) for settings in having]
        return any(key not in settings and owners(settings) in known for settings in everyone)

    return [key for key in keys if differs(key)]
