"""The list of plugins, with their settings."""

import dataclasses
import json
import textwrap
from collections.abc import Sequence
from typing import Any

from robust_transfer.config.convert import default_of, dump
from robust_transfer.registry import Entry, Registry


def print_catalogue(registry: Registry, kinds: Sequence[str]) -> None:
    for kind in kinds:
        print(f"{kind}:")
        for entry in sorted((e for e in registry.entries if e.kind == kind), key=lambda e: e.name):
            _print_entry(entry, registry)
        print()


def _print_entry(entry: Entry, registry: Registry) -> None:
    summary = (entry.cls.__doc__ or "").strip().partition("\n")[0]
    if summary.startswith(f"{entry.cls.__name__}("):  # the signature that dataclasses make up
        summary = ""
    origin = "" if entry.owner.name == "robust-transfer" else f" [from {entry.owner.name}]"
    print(f"  {entry.name:18} {summary}{origin}")
    settings = [
        setting
        for field in dataclasses.fields(entry.cls)
        if field.init
        for setting in _settings(field.name, default_of(field), registry)
    ]
    if settings:
        print(
            textwrap.fill(
                "  ".join(settings),
                100,
                initial_indent=" " * 21,
                subsequent_indent=" " * 21,
                break_long_words=False,
            )
        )


def _settings(key: str, default: Any, registry: Registry) -> list[str]:
    if default is dataclasses.MISSING:
        return [f"{key}=(required)"]
    value = dump(default, registry)
    if isinstance(value, dict) and value:
        return [
            line
            for name, item in value.items()
            for line in _settings(f"{key}.{name}", item, registry)
        ]
    return [
        f"{key}={value if isinstance(value, str) else json.dumps(value, separators=(',', ':'))}"
    ]
