"""The algorithm and the other components that a config gets where it names none."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from robust_transfer.config.convert import Converter, default_of
from robust_transfer.config.layers import Layer
from robust_transfer.contracts import (
    Algorithm,
    Attack,
    DefaultCandidate,
    HasTrainingAttack,
    HasTrainingDefaults,
    Situation,
)
from robust_transfer.contracts.algorithm_abilities import HasDefaults
from robust_transfer.registry import Entry, Registry

_DISTRIBUTION = "robust-transfer"


def name_in(component: Any) -> Any:
    """The name in a component's settings, if it has one."""
    return component.get("name") if isinstance(component, Mapping) else component


def without_blanks(layer: Layer) -> Layer:
    """A key that is null or empty takes its default. Empty `baselines` mean none, so they stay."""
    kept = {k: v for k, v in layer.values.items() if v not in (None, {}) or k == "baselines"}
    return Layer(kept, layer.folders, layer.file)


def algorithms(registry: Registry) -> list[Entry]:
    """The algorithms, with the built-in ones first so that a plugin's subclass is no default."""
    entries = [entry for entry in registry.entries if entry.kind == "algorithm"]
    return sorted(entries, key=lambda entry: entry.owner.name != _DISTRIBUTION)


def default_algorithms(situation: Situation, registry: Registry) -> list[Entry]:
    """The algorithms that offer to be the default, with the most suitable first."""
    offers = [
        (priority, entry)
        for entry in algorithms(registry)
        if issubclass(entry.cls, DefaultCandidate)
        and (priority := entry.cls.default_priority(situation)) is not None
    ]
    return [entry for _, entry in sorted(offers, key=lambda offer: -offer[0])]


def known_keys(settings: Any, cls: Any) -> Iterator[str]:
    """Those of the settings' keys, at any depth, that are fields of the dataclass."""
    if isinstance(settings, Mapping) and is_dataclass(cls):
        for spec in fields(cls):
            if spec.name in settings:
                yield spec.name
                yield from known_keys(settings[spec.name], default_of(spec))


def with_defaults(
    layer: Layer, situation: Situation, converter: Converter, algorithm_name: str | None
) -> Layer:
    """The layer on top of the components that suit the data and that the algorithm prefers."""
    given, target = without_blanks(layer), situation.target_train
    defaults: dict[str, Any] = {
        "representation": "cnn" if len(target.shape) == 3 else "mlp",
        "loss": "squared" if target.kind == "regression" else "logistic",
        "regularizer": "l2",
        "algorithm": algorithm_name,
        "attack": situation.threat.training_attack
        if isinstance(situation.threat, HasTrainingAttack)
        else "pgd",
        "evaluation": {"attacks": ["auto"], "certifiers": ["auto"]},
    }
    chosen = Layer(defaults).under(given).resolved()["algorithm"]
    algorithm = converter.convert(chosen, Algorithm, "algorithm")
    if isinstance(algorithm, HasDefaults):
        preferred = algorithm.defaults(target, situation.threat, situation.auxiliary)
        if "representation" in given.values:  # the attack was chosen for the other representation
            preferred.pop("attack", None)
        own = preferred.pop("algorithm", {})  # and these for the usual kind of representation
        usual = name_in(given.values.get("representation")) in (None, defaults["representation"])
        if own and usual:
            defaults["algorithm"] = {"name": converter.registry.name_of(algorithm), **own}
        defaults |= preferred
    return _with_training_defaults(Layer(defaults).under(given), converter)


def _with_training_defaults(layer: Layer, converter: Converter) -> Layer:
    chosen = layer.resolved()["attack"]
    attack = converter.convert(chosen, Attack, "attack")
    if not isinstance(attack, HasTrainingDefaults):
        return layer
    return Layer({"attack": {"name": name_in(chosen), **attack.training_defaults()}}).under(layer)
