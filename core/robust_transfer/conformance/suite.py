"""Running each plugin through the checks for its kind."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from robust_transfer.conformance import algorithm, layer, learning, objective, robustness, theory
from robust_transfer.conformance.examples import example_of
from robust_transfer.conformance.verdicts import NotTried
from robust_transfer.errors import PluginError, cause_of
from robust_transfer.randomness import isolated
from robust_transfer.registry import Entry, Registry, discover

CHECKS: dict[str, Callable[[Any, Registry], str]] = {
    "threat": robustness.check_threat,
    "attack": robustness.check_attack,
    "certifier": robustness.check_certifier,
    "representation": learning.check_representation,
    "loss": learning.check_loss,
    "regularizer": learning.check_regularizer,
    "algorithm": algorithm.check_algorithm,
    "bound": theory.check_bound,
    "quantity": theory.check_quantity,
    "objective": objective.check_objective,
    "layer": layer.check_layer,
    "dataset": learning.check_dataset,
}


@dataclass(frozen=True)
class Outcome:
    kind: str
    name: str
    status: Literal["ok", "skipped", "FAILED"]
    detail: str
    built_in: bool = False


def check_plugins(file: Path | None = None) -> list[Outcome]:
    """The outcome for each plugin of the file, or for every installed one."""
    known = discover().problems if file else []
    registry = discover([file] if file else [])
    if problems := [problem for problem in registry.problems if problem not in known]:
        raise PluginError(" ".join(problems))
    return [check_entry(e, registry) for e in to_check(registry) if e.owner.path or not file]


def to_check(registry: Registry) -> list[Entry]:
    """Every entry, except that one check covers all the names of a quantity's class."""
    keys = (
        (e.kind, e.cls if e.kind == "quantity" else (e.name, e.owner)) for e in registry.entries
    )
    first: dict[object, Entry] = {}
    for key, entry in zip(keys, registry.entries, strict=True):
        first.setdefault(key, entry)
    return list(first.values())


def check_entry(entry: Entry, registry: Registry) -> Outcome:
    outcome = partial(
        Outcome, entry.kind, entry.name, built_in=entry.owner.name == "robust-transfer"
    )
    try:
        with isolated(0):
            return outcome("ok", CHECKS[entry.kind](example_of(entry, registry), registry))
    except NotTried as reason:
        return outcome("skipped", str(reason))
    except Exception as error:
        return outcome("FAILED", cause_of(error))
