"""Named quantities, each computed when it is first read, and only once."""

from collections.abc import Callable, Mapping
from functools import cache
from importlib import import_module
from pkgutil import iter_modules
from typing import Any, TypeVar

import torch

from robust_transfer.bounds import providers
from robust_transfer.bounds.evidence import Evidence
from robust_transfer.contracts import Quantity, Unavailable
from robust_transfer.errors import choices
from robust_transfer.randomness import isolated
from robust_transfer.theory.conditions import ConditionViolated

Provider = Callable[["Quantities"], Quantity]
T = TypeVar("T")


@cache
def all_providers() -> dict[str, Provider]:
    names = (f"{providers.__name__}.{m.name}" for m in iter_modules(providers.__path__))
    offers = (getattr(import_module(name), "PROVIDERS", {}) for name in names)
    return {name: provider for offer in offers for name, provider in offer.items()}


class Quantities:
    def __init__(self, evidence: Evidence, earlier: Mapping[str, Quantity] | None = None) -> None:
        """`earlier` holds quantities that have not changed since they were computed."""
        self.evidence = evidence
        self.failures: list[str] = []
        self._known: dict[str, Quantity | Unavailable | ConditionViolated] = dict(earlier or {})
        self._shared: dict[object, Any] = {}

    def get(self, name: str) -> Quantity:
        if name not in all_providers():
            raise Unavailable(f"there is no quantity {name!r}. {choices(name, all_providers())}")
        if name not in self._known:
            self._known[name] = self._compute(name)
        found = self._known[name]
        if isinstance(found, Exception):
            raise found
        return found

    def shared(self, work: Callable[["Quantities"], T]) -> T:
        """The result of work that several providers need, such as a pass through the network."""
        if work not in self._shared:
            try:
                self._shared[work] = work(self)
            except (Unavailable, ConditionViolated) as error:
                self._shared[work] = error
        if isinstance(self._shared[work], Exception):
            raise self._shared[work]
        result: T = self._shared[work]
        return result

    def computed(self) -> dict[str, Quantity]:
        return {name: q for name, q in sorted(self._known.items()) if isinstance(q, Quantity)}

    def _compute(self, name: str) -> Quantity | Unavailable | ConditionViolated:
        try:
            with isolated(self.evidence.plan.seed, "bounds", name), torch.inference_mode(False):
                return all_providers()[name](self)
        except (Unavailable, ConditionViolated) as error:
            return error
        except Exception as error:
            self.failures.append(f"The quantity {name!r} could not be computed: {error!r}")
            return Unavailable(f"{name} could not be computed: {error!r}")
