"""Running each plugin through the checks for its kind."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from robust_transfer.config.convert import Converter, default_of
from robust_transfer.conformance import learning, robustness
from robust_transfer.conformance.verdicts import NotTried
from robust_transfer.errors import InputError, PluginError, cause_of
from robust_transfer.randomness import isolated
from robust_transfer.registry import Entry, Registry, discover

CHECKS: dict[str, Callable[[Any, Registry], str]] = {
    "threat": robustness.check_threat,
    "attack": robustness.check_attack,
    "certifier": robustness.check_certifier,
    "representation": learning.check_representation,
    "loss": learning.check_loss,
    "regularizer": learning.check_regularizer,
    "algorithm": learning.check_algorithm,
    "bound": learning.check_bound,
    "dataset": learning.check_dataset,
}


@dataclass(frozen=True)
class Outcome:
    kind: str
    name: str
    status: Literal["ok", "skipped", "FAILED"]
    detail: str


def check_plugins(file: Path | None = None) -> list[Outcome]:
    """The outcome for each plugin of the file, or for every installed one."""
    known = discover().problems if file else []
    registry = discover([file] if file else [])
    if problems := [problem for problem in registry.problems if problem not in known]:
        raise PluginError(" ".join(problems))
    return [check_entry(e, registry) for e in registry.entries if e.owner.path or not file]


def check_entry(entry: Entry, registry: Registry) -> Outcome:
    try:
        with isolated(0):
            detail = CHECKS[entry.kind](example_of(entry, registry), registry)
    except NotTried as reason:
        return Outcome(entry.kind, entry.name, "skipped", str(reason))
    except Exception as error:
        return Outcome(entry.kind, entry.name, "FAILED", cause_of(error))
    return Outcome(entry.kind, entry.name, "ok", detail)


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
