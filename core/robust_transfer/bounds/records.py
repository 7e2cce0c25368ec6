"""Evaluating bound plugins. The host, not the plugin, decides what counts as guaranteed."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any, Literal

from robust_transfer.bounds.evidence import Evidence
from robust_transfer.bounds.quantities import Quantities
from robust_transfer.contracts import Bound, BoundValue, Quantity, RunOutline, Unavailable
from robust_transfer.registry import Registry

INDEPENDENT = "independent rows"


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
            if not hasattr(bound, "applies") or bound.applies(outline):
                chosen[entry.name] = bound
    return chosen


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
    bounds: Mapping[str, Bound], evidence: Evidence
) -> tuple[list[dict[str, Any]], list[str]]:
    """A JSON record for each bound, and a warning for each that failed. None stops the run."""
    quantities, records, warnings = Quantities(evidence), [], []
    for name, bound in bounds.items():
        try:
            declared = _Declared(quantities, (*bound.needs, *getattr(bound, "measures", ())))
            value = bound.evaluate(declared, evidence.outline)
            inputs = {key: q for key, q in declared.read.items() if key in bound.needs}
            records.append(_record(name, value, inputs, evidence.caveats))
        except Unavailable as error:
            records.append(_blank(name, str(error)))
        except Exception as error:
            warnings.append(f"The bound {name!r} failed, and logs no number: {error!r}")
            records.append(_blank(name, repr(error)))
    return records, warnings


def bound_metrics(records: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    return {
        f"bound/{record['name']}/{side}": record[side]
        for record in records
        for side in ("theoretical", "empirical")
        if record[side] is not None and record["theoretical"] is not None
    }


def _finite(value: float | None) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None


def _blank(name: str, reason: str) -> dict[str, Any]:
    nulls = dict.fromkeys(("quantity", "theoretical", "empirical", "vacuous", "validity", "mode"))
    return {
        "name": name,
        **nulls,
        "guaranteed": False,
        "inputs": {},
        "conditions": {},
        "reason": reason,
    }


def _record(
    name: str, value: BoundValue, inputs: Mapping[str, Quantity], caveats: Sequence[str]
) -> dict[str, Any]:
    violated = [condition for condition, state in value.conditions.items() if state == "violated"]
    theoretical = None if violated else _finite(value.theoretical)
    assumed = {condition for condition, state in value.conditions.items() if state == "assumed"}
    vacuous = None
    if theoretical is not None:
        vacuous = (
            theoretical >= value.trivial if value.side == "upper" else theoretical <= value.trivial
        )
    return {
        "name": name,
        "quantity": value.quantity,
        "theoretical": theoretical,
        "empirical": _finite(value.empirical),
        "guaranteed": theoretical is not None
        and (value.validity, value.mode) == ("proved", "high_probability")
        and assumed <= {INDEPENDENT}
        and not caveats
        and not any(quantity.optimistic for quantity in inputs.values()),
        "vacuous": vacuous,
        "validity": value.validity,
        "mode": value.mode,
        "terms": {} if violated else {term: _finite(size) for term, size in value.terms.items()},
        "inputs": {key: {**asdict(q), "value": _finite(q.value)} for key, q in inputs.items()},
        "conditions": dict(value.conditions),
        "warnings": list(caveats),
        "reason": f"violated: {'; '.join(violated)}" if violated else value.reason,
    }
