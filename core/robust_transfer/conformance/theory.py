"""Contract checks for bounds and quantities. Each must give a number on some example run."""

import math
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from robust_transfer.bounds.evidence import Evidence
from robust_transfer.bounds.measured import MEASURED
from robust_transfer.bounds.quantities import Quantities
from robust_transfer.bounds.records import evaluate_bounds
from robust_transfer.conformance.examples import FLAT, example_config, example_learner, example_of
from robust_transfer.conformance.verdicts import NotTried, expect
from robust_transfer.contracts import Bound, ClaimsResults, QuantityProvider, Unavailable
from robust_transfer.errors import InputError, choices
from robust_transfer.experiment.results.theory import evidence_of
from robust_transfer.registry import Registry
from robust_transfer.theory.conditions import ConditionViolated

_HINT = "a class attribute `example_config` can give the settings of a run that suits it"
_EVALUATION = {"attacks": ["pgd"], "stability_refits": 2}
_runs: dict[tuple[object, ...], Evidence] = {}
"""Example runs that are trained already, by their plugins and settings."""


def check_bound(bound: Bound, registry: Registry) -> str:
    name, known = registry.name_of(bound), [*MEASURED, *registry.names("quantity")]
    for needed in bound.needs:
        expect(needed in known, f"there is no quantity {needed!r}. {choices(needed, known)}")
    reasons = []
    for evidence in _example_runs(bound, registry, name):
        (record,), failures = evaluate_bounds({name: bound}, evidence)
        expect(not failures, " ".join(failures))
        if record["theoretical"] is not None:
            return f"gives {record['theoretical']:.4g} for {evidence.outline.algorithm}"
        reasons.append(record["reason"])
    reason = next(iter(reasons), "no run could be prepared")
    raise NotTried(f"it withholds its number on every example run ({reason}); {_HINT}")


def check_quantity(provider: QuantityProvider, registry: Registry) -> str:
    """Of every name that the class is registered under."""
    names = [e.name for e in registry.entries if (e.kind, e.cls) == ("quantity", type(provider))]
    for name in names:
        expect(name not in MEASURED, f"the host computes {name!r} itself; choose another name")
    missing = dict.fromkeys(names, "no run could be prepared")
    for index, evidence in enumerate(_example_runs(provider, registry)):
        first, second = Quantities(evidence), Quantities(evidence)
        for name in list(missing):
            try:
                values = [quantities.get(name).value for quantities in (first, second)]
            except (Unavailable, ConditionViolated) as error:
                expect(not first.failures, " ".join(first.failures))
                missing[name] = missing[name] if index else str(error)
                continue
            expect(not math.isnan(values[0]), f"{name} is not a number")
            expect(values[0] == values[1], f"{name} must be the same for the same seed")
            del missing[name]
        if not missing:
            return f"computes {len(names)} named value(s), the same for the same seed"
    name, reason = next(iter(missing.items()))
    raise NotTried(f"{name} is unavailable on every example run ({reason}); {_HINT}")


def _example_runs(plugin: object, registry: Registry, claim: str = "") -> Iterator[Evidence]:
    """A run of each algorithm in turn, starting with those that claim the result."""
    own = example_config(plugin)
    algorithms = [None] if "algorithm" in own else _algorithms(registry, claim)
    for algorithm in algorithms:
        config = {**FLAT, "evaluation": _EVALUATION, "algorithm": algorithm}
        config |= {**example_config(algorithm), **own}
        key = (*registry.owners, repr(config))
        if key not in _runs:
            try:
                learner = example_learner(registry, config)
            except InputError:
                if algorithm is None:
                    raise
                continue
            _runs[key] = evidence_of(learner, learner.learn())
        yield _runs[key]


def _algorithms(registry: Registry, claim: str) -> list[Any]:
    examples = []
    for entry in registry.entries:
        with suppress(NotTried, InputError):
            examples += [example_of(entry, registry)] if entry.kind == "algorithm" else []

    def claims(algorithm: object) -> Collection[str]:
        return algorithm.claims if isinstance(algorithm, ClaimsResults) else ()

    return sorted(examples, key=lambda each: (claim not in claims(each), not claims(each)))
