"""The list of plugins, with their settings."""

import dataclasses
import json
import textwrap
from collections.abc import Sequence
from typing import Any

from robust_transfer.bounds.measured import MEASURED
from robust_transfer.config.convert import default_of, dump
from robust_transfer.registry import Entry, Registry


def print_catalogue(registry: Registry, kinds: Sequence[str]) -> None:
    for kind in kinds:
        print(f"{kind}:")
        entries = sorted((e for e in registry.entries if e.kind == kind), key=lambda e: e.name)
        if kind == "quantity":
            _print_quantities(entries)
        else:
            for entry in entries:
                _print_entry(entry, registry)
        print()


def _print_quantities(entries: Sequence[Entry]) -> None:
    """One class computes many quantities, so each class is listed once, with its names."""
    groups = {"Sizes, errors and losses, which the host measures on any run.": sorted(MEASURED)}
    for entry in entries:
        groups.setdefault(_summary(entry), []).append(entry.name)
    for summary, names in groups.items():
        print(f"  {summary}")
        print(textwrap.indent(textwrap.fill("  ".join(names), 94), " " * 6))


def _summary(entry: Entry) -> str:
    summary = (entry.cls.__doc__ or "").strip().partition("\n")[0]
    if summary.startswith(f"{entry.cls.__name__}("):  # the signature that dataclasses make up
        summary = ""
    return summary + (
        "" if entry.owner.name == "robust-transfer" else f" [from {entry.owner.name}]"
    )


def _print_entry(entry: Entry, registry: Registry) -> None:
    print(f"  {entry.name:18} {_summary(entry)}")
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
