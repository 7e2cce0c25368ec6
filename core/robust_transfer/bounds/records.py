"""Evaluating bound plugins. The host, not the plugin, decides what counts as guaranteed."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, Literal

from robust_transfer.bounds.evidence import Evidence
from robust_transfer.bounds.independence import choice_of_sources
from robust_transfer.bounds.quantities import Quantities
from robust_transfer.contracts import (
    Bound,
    BoundValue,
    ForSomeRuns,
    Measuring,
    Quantity,
    RunOutline,
    SmoothingCertifier,
    Unavailable,
)
from robust_transfer.errors import cause_of
from robust_transfer.registry import Registry
from robust_transfer.theory.conditions import ConditionViolated

INDEPENDENT, EXCHANGEABLE = "independent rows", "exchangeable tasks"


def choose_bounds(
    entries: Sequence[Literal["auto"] | Bound], outline: RunOutline, registry: Registry
) -> dict[str, Bound]:
    """The named bounds, and for `auto` every other one that needs no settings and applies."""
    chosen = {registry.name_of(entry): entry for entry in entries if not isinstance(entry, str)}
    for entry in registry.entries if "auto" in entries else ():
        if entry.kind == "bound" and entry.name not in chosen:
            try:
                bound = entry.cls()
            except TypeError:
                continue
            if _applies(bound, outline):
                chosen[entry.name] = bound
    return chosen


def _applies(bound: Bound, outline: RunOutline) -> bool:
    try:
        return not isinstance(bound, ForSomeRuns) or bool(bound.applies(outline))
    except Exception:
        return True  # `evaluate_bounds` asks again, and reports the fault under the bound's name


class _Declared(Mapping[str, Quantity]):
    """The quantities that one bound declared, with a note of those that it read."""

    def __init__(self, quantities: Quantities, names: Sequence[str]) -> None:
        self.quantities, self.names = quantities, names
        self.read: dict[str, Quantity] = {}

    def __getitem__(self, name: str) -> Quantity:
        if name not in self.names:
            raise KeyError(f"{name} is not among the bound's needs")
        self.read[name] = self.quantities.get(name)
        return self.read[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


def evaluate_bounds(
    bounds: Mapping[str, Bound], evidence: Evidence, quantities: Quantities | None = None
) -> tuple[list[dict[str, Any]], list[str]]:
    """A JSON record for each bound, and a warning for each that failed. None stops the run."""
    quantities, records, warnings = quantities or Quantities(evidence), [], []
    for name, bound in bounds.items():
        try:
            if isinstance(bound, ForSomeRuns):
                bound.applies(evidence.outline)
            share = evidence.doubtful_share + _chance_of_false_proof(bound, evidence)
            measures = bound.measures if isinstance(bound, Measuring) else ()
            declared = _Declared(quantities, (*bound.needs, *measures))
            value = bound.evaluate(declared, quantities.outline)
            inputs = {key: q for key, q in declared.read.items() if key in bound.needs}
            value = _paying_for(share, value)
            records.append(_record(name, value, inputs, evidence))
        except Unavailable as error:
            records.append(_blank(name, str(error)))
        except ConditionViolated as error:
            record = _blank(name, f"violated condition: {error.condition}")
            records.append(record | {"conditions": {error.condition: "violated"}})
        except Exception as error:
            warnings.append(f"The bound {name!r} failed, and logs no number: {cause_of(error)}")
            records.append(_blank(name, repr(error)))
    return records, [*quantities.failures, *warnings]


def bound_metrics(records: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    return {
        f"bound/{record['name']}/{side}": record[side]
        for record in records
        for side in ("theoretical", "empirical")
        if record[side] is not None and record["theoretical"] is not None
    }


def describe(quantity: Quantity) -> dict[str, Any]:
    interval = quantity.interval and [_finite(end) for end in quantity.interval]
    return {**asdict(quantity), "value": _finite(quantity.value), "interval": interval}


def _finite(value: float | None) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None


def _blank(name: str, reason: str) -> dict[str, Any]:
    unknown = ("quantity", "theoretical", "empirical", "vacuous", "validity", "mode")
    return {
        "name": name,
        **dict.fromkeys((*unknown, "side", "trivial", "measurement")),
        "guaranteed": False,
        **{key: {} for key in ("terms", "inputs", "arguments", "conditions")},
        "warnings": [],
        "reason": reason,
    }


def _flatters(quantity: Quantity, side: str) -> bool:
    """An attack's figure flatters an upper bound, and a certificate's flatters a lower one."""
    if side == "lower":
        return quantity.origin not in ("exact", "lower_bound")
    return quantity.optimistic


def _chance_of_false_proof(bound: Bound, evidence: Evidence) -> float:
    """For a smoothed model, of which only held-out rows say anything."""
    for certifier in evidence.plan.certifiers:
        if isinstance(certifier, SmoothingCertifier):
            if not all(name.startswith("heldout/") for name in bound.needs):
                raise Unavailable("it is about the model without smoothing")
            return certifier.alpha
    return 0.0


def _paying_for(share: float, value: BoundValue) -> BoundValue:
    """The bound if that share of rows, which may not be independent, had the worst outcome."""
    proved = (value.validity, value.mode) == ("proved", "high_probability")
    if not (share and proved and INDEPENDENT in value.conditions) or value.theoretical is None:
        return value
    if value.side == "upper":
        change = min(share * value.trivial, max(value.trivial - value.theoretical, 0.0))
    else:
        span = value.arguments.get("clip", 1.0)
        change = max(-share * span, min(value.trivial - value.theoretical, 0.0))
    terms = {**(value.terms or {"independent rows": value.theoretical}), "doubtful rows": change}
    return replace(value, theoretical=value.theoretical + change, terms=terms)


def _record(
    name: str, value: BoundValue, inputs: Mapping[str, Quantity], evidence: Evidence
) -> dict[str, Any]:
    trusted = {key: Quantity(v, "assumed", optimistic=True) for key, v in value.settings.items()}
    inputs = {**inputs, **trusted}
    conditions = dict(value.conditions)
    on_training_rows = any("train" in (q.rows, *q.rows_read) for q in inputs.values())
    if on_training_rows and INDEPENDENT in conditions:
        if evidence.outline.sampling == "shots":
            conditions[INDEPENDENT] = "violated"
        if evidence.filled_from_train:
            conditions["missing values filled in without the training rows"] = "violated"
    conditions |= choice_of_sources(evidence, inputs)
    allowed = {INDEPENDENT}
    if EXCHANGEABLE in conditions and evidence.outline.held_out_tasks:
        allowed.add(EXCHANGEABLE)
        if evidence.filled_from_train:
            conditions["missing values filled in without the training rows"] = "violated"
    arguments = {key: v if math.isfinite(v) else str(v) for key, v in value.arguments.items()}
    violated = [condition for condition, state in conditions.items() if state == "violated"]
    assumed = {condition for condition, state in conditions.items() if state == "assumed"}
    theoretical, vacuous, reason = _finite(value.theoretical), None, value.reason
    if violated:
        theoretical, reason = None, f"violated condition: {'; '.join(violated)}"
    elif theoretical is None:
        reason = reason or "the bound is not finite"
    else:
        vacuous = bool(
            theoretical >= value.trivial if value.side == "upper" else theoretical <= value.trivial
        )
    return {
        "name": name,
        "quantity": value.quantity,
        "theoretical": theoretical,
        "empirical": _finite(value.empirical),
        "guaranteed": theoretical is not None
        and (value.validity, value.mode) == ("proved", "high_probability")
        and assumed <= allowed
        and not evidence.caveats
        and not any(_flatters(quantity, value.side) for quantity in inputs.values()),
        "vacuous": vacuous,
        "validity": value.validity,
        "mode": value.mode,
        "side": value.side,
        "trivial": _finite(value.trivial),
        "measurement": value.measurement and describe(value.measurement),
        "terms": {} if violated else {term: _finite(size) for term, size in value.terms.items()},
        "inputs": {key: describe(quantity) for key, quantity in inputs.items()},
        "arguments": {} if violated else arguments,
        "conditions": conditions,
        "warnings": [*evidence.caveats, *evidence.cautions],
        "reason": reason,
    }
