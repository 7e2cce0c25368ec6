"""The `study` keys of a config, and the series that they describe."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, reduce
from pathlib import Path
from textwrap import shorten
from typing import Any, Literal

from robust_transfer.config.convert import Converter, check_keys
from robust_transfer.config.layers import ConfigSource, Layer, parse_override, read, walk
from robust_transfer.errors import choices, require
from robust_transfer.registry import Registry, discover
from robust_transfer.studies.rates.measures import MEASURES
from robust_transfer.tracking.location import redact

_UNVARIED = ("seed", "experiment", "tracking", "study")
_UNNAMED = ("tracking.", "trainer.", "experiment=")
_MOST_REPLICATES, _HIGHEST_POWER, _LONGEST_NAME = 100_000, 10, 80


@dataclass(frozen=True, kw_only=True)
class Claim:
    """What one curve shows, and what theory says of it."""

    measure: str
    """What the vertical axis shows: a measure such as `excess_risk`, or any metric of a run."""
    against: str | None = None
    """A measure or metric for the horizontal axis. With null, it shows the varied key."""
    bound: str | None = None
    """The bound to draw beside the curve, or a measure such as `complexity_bound`."""
    slope: float | None = None
    """The predicted exponent. With null, it is the bound's own slope on the grid."""
    towards: Literal["large", "small"] = "large"
    """The end of the axis that the prediction is about."""
    tolerance: float = 0.1
    """How much worse than predicted a slope may be. This leaves room for logarithms."""
    control: bool = False
    """The series breaks a condition of the claim, and so has to miss the predicted slope."""
    scale: Mapping[str, float] = field(default_factory=dict)
    """Settings that move with the varied key, each as this power of it.
    They have their configured values at the first point. A count must come out whole."""
    relative_to: Mapping[str, Any] | None = None
    """Changes to the config. The mean is divided by the mean under them, on the same seeds."""

    def __post_init__(self) -> None:
        for key in ("measure", "against"):
            name = getattr(self, key)
            require(
                name is None or name in MEASURES or "/" in name,
                f"{key} must be a measure, or a run's metric such as target/test/attacked_error, "
                f"not {name!r}. {choices(name or '', MEASURES)}",
            )
        require(self.slope is None or math.isfinite(self.slope), "slope must be finite.")
        require(0 < self.tolerance < math.inf, "tolerance must be positive.")
        require(
            not (self.relative_to and self.bound),
            "A ratio has no bound to draw. Beside relative_to, set bound to null.",
        )

    @property
    def quantities(self) -> list[str]:
        """What each replicate must supply."""
        own = self.bound if self.bound in MEASURES else None
        return [name for name in (self.measure, self.against, own) if name]


@dataclass(frozen=True, kw_only=True)
class Axis:
    """The grid of a study, and its series."""

    vary: str
    """The config key that the study varies."""
    values: tuple[str, ...]
    """At least three values for that key."""
    replicates: int = 10
    """Replicate i is the run with `seed` + i, at every point."""
    series: Mapping[str, Mapping[str, Any] | None] = field(default_factory=dict)
    """For each label, its own keys of `Claim`, and under `set` its changes to the config."""

    def __post_init__(self) -> None:
        require(
            self.vary.partition(".")[0].strip() not in ("", *_UNVARIED),
            f"vary must name a setting such as data.train_size, not {self.vary!r}.",
        )
        require(len(self.values) > 2, "values needs at least 3 entries, such as [20, 40, 80].")
        require(len(set(self.values)) == len(self.values), "values has an entry twice.")
        require(
            2 < self.replicates <= _MOST_REPLICATES,
            f"replicates must lie between 3 and {_MOST_REPLICATES:,}.",
        )


@dataclass(frozen=True)
class Series:
    label: str
    claim: Claim
    base: Layer
    settings: tuple[Mapping[str, str], ...]
    """What each point changes in `base`: the varied key, and those that move with it."""
    numbers: tuple[float, ...] | None
    """The values, where they are the axis."""
    reference: "Series | None" = None
    """What a ratio divides by."""

    @cached_property
    def layers(self) -> tuple[Layer, ...]:
        """The config at each value."""
        changes = ([parse_override(f"{k}={v}") for k, v in at.items()] for at in self.settings)
        return tuple(reduce(Layer.under, each, self.base) for each in changes)

    @cached_property
    def key(self) -> str:
        """Series with the same key have the same configs, and share their replicates."""
        return repr([layer.values for layer in self.layers])


@dataclass(frozen=True)
class Design:
    axis: Axis
    series: tuple[Series, ...]
    layer: Layer
    """The whole config, as the user gave it."""
    registry: Registry
    name: str
    """The overrides and the config's name."""

    @property
    def tracked(self) -> bool:
        """Whether it reads the metrics of runs, so that each replicate has to be one."""
        return self.series[0].claim.measure not in MEASURES


def read_design(
    config: ConfigSource, overrides: Sequence[str] = (), plugins: Sequence[str | Path] = ()
) -> Design:
    layer, registry = read(config, overrides), discover(plugins)
    given, convert = layer.values.get("study"), Converter(registry).convert
    require(
        isinstance(given, Mapping),
        "The config needs `study`, with at least study.vary, study.values and study.measure. "
        "See `robust-transfer configs study-target-samples`.",
    )
    assert isinstance(given, Mapping)
    of_claim, of_axis = ([f.name for f in fields(cls)] for cls in (Claim, Axis))
    check_keys(given, [*of_axis, *of_claim], "study.")
    axis: Axis = convert({k: v for k, v in given.items() if k in of_axis}, Axis, "study")
    require(
        axis.vary not in (override.partition("=")[0].strip() for override in overrides),
        f"The study varies {axis.vary}. Give its grid as study.values=[a,b,c].",
    )
    base = Layer({k: v for k, v in layer.values.items() if k != "study"}, layer.folders)
    shared = {k: v for k, v in given.items() if k in of_claim}
    chosen = {label: own for label, own in axis.series.items() if own is not None}
    chosen, claims, series = chosen or {"": {}}, {}, []
    for label, own in chosen.items():
        key = f"study.series.{label}" if label else "study"
        check_keys(own, [*of_claim, "set"], f"{key}.")
        stated = shared | {k: v for k, v in own.items() if k != "set"}
        if isinstance(scale := stated.get("scale"), Mapping):  # {a: {b: 1}} is {a.b: 1}
            stated["scale"] = {
                name: power for name, power in walk(scale) if name and power is not None
            }
        claims[label] = convert(stated, Claim, key)
    for label, own in chosen.items():
        key, claim = f"study.series.{label}" if label else "study", claims[label]
        changed = base.under(_changes(own["set"], f"{key}.set", layer)) if own.get("set") else base
        # Series with the same settings get the same config, and so share their replicates.
        for other, theirs in chosen.items():
            if theirs.get("set") == own.get("set") and claims[other].bound not in (None, *MEASURES):
                changed = _with_bound(changed, claims[other].bound, registry)
        each = _series(label or claim.measure, claim, changed, axis, registry)
        if claim.relative_to:
            where = f"{key if 'relative_to' in own else 'study'}.relative_to"
            below = changed.under(_changes(claim.relative_to, where, layer))
            reference = _series(f"{each.label} (reference)", claim, below, axis, registry)
            require(
                each.layers[0].resolved() != reference.layers[0].resolved(),
                f"{where} changes nothing. It cannot change {axis.vary}, which the study varies.",
            )
            each = replace(each, reference=reference)
        series.append(each)
    require(
        len({name in MEASURES for each in series for name in each.claim.quantities}) == 1,
        f"A study reads either the metrics of runs or the measures ({', '.join(MEASURES)}), "
        "not both.",
    )
    require(
        series[0].claim.measure not in MEASURES
        or not any(point.values.get("decision") for each in series for point in each.layers),
        f"The measures ({', '.join(MEASURES)}) are of the model without a decision threshold. "
        "Leave `decision` out, or study a run's metric, such as target/test/certified_auc.",
    )
    return Design(axis, tuple(series), layer, registry, _name(config, overrides, axis))


def _name(config: ConfigSource, overrides: Sequence[str], axis: Axis) -> str:
    """What differs between two studies of one config comes first."""
    given = " ".join(each for each in overrides if not each.strip().startswith(_UNNAMED))
    title = f"study {axis.vary}" if isinstance(config, Mapping) else Path(config).stem
    return f"{shorten(redact(given), _LONGEST_NAME, placeholder=' …')} {title}".lstrip(" …")


def _series(label: str, claim: Claim, base: Layer, axis: Axis, registry: Registry) -> Series:
    convert = Converter(registry).convert
    numbers: tuple[float, ...] = ()
    if claim.scale or not claim.against:
        numbers = convert(axis.values, tuple[float, ...], "study.values")
    require(
        all(0 < number < math.inf for number in numbers),
        "study.values must be positive and finite, since the axis is logarithmic.",
    )
    settings = tuple({axis.vary: value} for value in axis.values)
    configured = dict(walk(base.resolved())) if claim.scale else {}
    for key, power in claim.scale.items():
        require(
            key != axis.vary and key.partition(".")[0] not in _UNVARIED,
            f"study.scale cannot move {key}.",
        )
        require(abs(power) <= _HIGHEST_POWER, f"study.scale.{key} must lie between -10 and 10.")
        require(
            key in configured,
            f"study.scale moves {key}, so the config must give its value at the first point. "
            f"{choices(key, configured)}",
        )
        first = convert(configured[key], float, key)
        for at, number in zip(settings, numbers, strict=True):
            at[key] = f"{first * (number / numbers[0]) ** power:.10g}"
    return Series(label, claim, base, settings, None if claim.against else numbers)


def _changes(values: Any, key: str, layer: Layer) -> Layer:
    require(isinstance(values, Mapping), f"{key} must be a mapping of settings.")
    for name in values:
        require(name not in _UNVARIED, f"{key} cannot change {name}: all series share it.")
    folders = layer.folders.items()
    own = {k.removeprefix(f"{key}."): v for k, v in folders if k.startswith(f"{key}.")}
    return Layer(values, own)


def _with_bound(layer: Layer, name: str, registry: Registry) -> Layer:
    known = [*registry.names("bound"), *MEASURES]
    require(name in known, f"study.bound: there is no bound {name!r}. {choices(name, known)}")
    listed = layer.values.get("bounds", "auto") or []
    listed = listed if isinstance(listed, list) else [listed]
    names = [entry.get("name") if isinstance(entry, Mapping) else entry for entry in listed]
    return layer if name in names else layer.under(Layer({"bounds": [*listed, name]}))
