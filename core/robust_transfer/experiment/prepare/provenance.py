"""What a run was made from: its settings, its data and its code."""

import hashlib
import platform
import sys
from collections.abc import Iterable, Mapping
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from robust_transfer.config.convert import dump
from robust_transfer.config.layers import Layer, walk
from robust_transfer.config.schema import Config
from robust_transfer.contracts import Task
from robust_transfer.registry import Registry
from robust_transfer.tracking.location import redact

FORMAT = 1
_PACKAGES = ("robust-transfer", "torch", "pytorch-lightning", "mlflow", "numpy", "scipy")
_version = cache(metadata.version)  # it parses a long file each time


def fingerprint(tasks: Iterable[Task], complete: bool = False) -> str:
    """A SHA-256 of the tasks' inputs, labels and classes, in order.

    Of streamed inputs it covers only an outline, unless it is `complete`. It then reads them all,
    and equals that of the same inputs in memory.
    """
    digest, inputs = hashlib.sha256(), {}
    for task in tasks:
        if task.lazy:
            inputs[id(task.x)] = task.lazy.survey().sha256 if complete else task.lazy.outline
        elif id(task.x) not in inputs:
            inputs[id(task.x)] = hashlib.sha256(task.x.contiguous().numpy().data).digest()
        digest.update(inputs[id(task.x)] + repr((tuple(task.x.shape), task.classes)).encode())
        digest.update(task.y.contiguous().numpy().data)
    return digest.hexdigest()


def resolved_config(config: Config, layer: Layer, registry: Registry) -> dict[str, Any]:
    """Every setting with its default filled in. Values from the environment stay references."""
    values: dict[str, Any] = dump(config, registry)
    secrets = {k: v for k, v in walk(layer.values) if isinstance(v, str) and "oc.env" in v}

    def public(value: Any, key: str) -> Any:
        if key in secrets:
            return secrets[key]
        if isinstance(value, dict):
            return {name: public(item, f"{key}.{name}") for name, item in value.items()}
        if isinstance(value, list):
            return [public(item, f"{key}.{index}") for index, item in enumerate(value)]
        return redact(value) if isinstance(value, str) else value

    return {key: public(value, key) for key, value in values.items()}


def as_params(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Dotted keys. A list stays one value, so that runs line up in a comparison."""
    params = {}
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            params.update(as_params(value, f"{prefix}{key}."))
        else:
            params[prefix + key] = value
    return params


def code_digest(registry: Registry) -> str:
    """A hash of the source of this package and of every plugin, since a version can be edited."""
    installed = (entry.cls.__module__ for entry in registry.entries if not entry.owner.path)
    packages = sorted({name.partition(".")[0] for name in (__name__, *installed)})
    versions = [owner.version for owner in registry.owners]
    parts = (*map(_source_digest, packages), *versions, _version("torch"))
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()


@cache
def _source_digest(package: str) -> str:
    """Read once, as the code itself is."""
    module = sys.modules.get(package)
    files = [file for root in getattr(module, "__path__", ()) for file in Path(root).rglob("*.py")]
    if not files and (single := getattr(module, "__file__", None)):
        files = [Path(single)]
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).hexdigest()


def code_versions(registry: Registry) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "packages": {
            "python": platform.python_version(),
            **{p: _version(p) for p in _PACKAGES},
        },
        "plugins": {owner.name: owner.version for owner in registry.owners if not owner.path},
        "plugin_files": [
            {"path": str(o.path), "sha256": o.version} for o in registry.owners if o.path
        ],
    }
