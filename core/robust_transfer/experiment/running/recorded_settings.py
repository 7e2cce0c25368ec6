"""Comparing a job's settings with those that an unfinished run recorded.

The run may have begun under an earlier release. Keys that were added since are not compared, so a
new key must default to what the product did without it. Defaults that have changed since are set
back to their recorded values.
"""

from collections.abc import Mapping
from typing import Any

from robust_transfer.config.layers import Layer


def without_new_keys(now: Any, recorded: Any) -> Any:
    """The present settings, less the keys at any depth that the record does not have."""
    if isinstance(now, Mapping) and isinstance(recorded, Mapping):
        return {key: without_new_keys(now[key], recorded[key]) for key in now if key in recorded}
    if isinstance(now, list) and isinstance(recorded, list) and len(now) == len(recorded):
        return [without_new_keys(*pair) for pair in zip(now, recorded, strict=True)]
    return now


def changed_keys(now: Mapping[str, Any], recorded: Mapping[str, Any]) -> list[str]:
    """The recorded dotted keys that now have another value, or none."""
    known = without_new_keys(now, recorded)
    return [key for key, value in recorded.items() if key not in known or known[key] != value]


def with_earlier_resizing(layer: Layer, recorded: Mapping[str, Any]) -> Layer:
    """A run that recorded no `resize` for its timm models resized their images bilinearly."""
    given, entries = layer.values.get("auxiliary"), recorded.get("auxiliary")
    if not entries or "resize" in entries[0]:
        return layer

    def earlier(entry: Any) -> Any:
        from_timm = isinstance(entry, Mapping) and entry.get("timm")
        return {**entry, "resize": "bilinear"} if from_timm else entry

    changed = list(map(earlier, given)) if isinstance(given, list) else earlier(given)
    return Layer({**layer.values, "auxiliary": changed}, layer.folders)


def layer_of(recorded: Mapping[str, Any], keys: list[str]) -> Layer:
    """A layer that gives these dotted keys their recorded values."""
    layer = Layer()
    for key in keys:
        value = recorded[key]
        for part in reversed(key.split(".")):
            value = {part: value}
        layer = layer.under(Layer(value))
    return layer
