"""Named quantities, each computed when it is first read, and only once."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from pkgutil import iter_modules

from robust_transfer.bounds import providers
from robust_transfer.bounds.evidence import Evidence
from robust_transfer.contracts import Quantity, Unavailable
from robust_transfer.errors import choices

Provider = Callable[["Quantities"], Quantity]


@cache
def all_providers() -> dict[str, Provider]:
    names = (f"{providers.__name__}.{m.name}" for m in iter_modules(providers.__path__))
    offers = (getattr(import_module(name), "PROVIDERS", {}) for name in names)
    return {name: provider for offer in offers for name, provider in offer.items()}


class Quantities:
    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self._known: dict[str, Quantity | Unavailable] = {}

    def get(self, name: str) -> Quantity:
        if name not in all_providers():
            raise Unavailable(f"there is no quantity {name!r}. {choices(name, all_providers())}")
        if name not in self._known:
            try:
                self._known[name] = all_providers()[name](self)
            except Unavailable as error:
                self._known[name] = error
        found = self._known[name]
        if isinstance(found, Unavailable):
            raise found
        return found
