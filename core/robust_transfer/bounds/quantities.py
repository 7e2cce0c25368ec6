"""Named quantities, each computed when it is first read, and only once."""

from collections.abc import Callable
from functools import partial

from robust_transfer.bounds.evidence import Evidence, Split
from robust_transfer.contracts import Quantity, Unavailable
from robust_transfer.errors import choices


def _rows(split: Split, evidence: Evidence) -> Quantity:
    return Quantity(len(evidence.task(split)), "exact", rows=split)


def _measured(split: Split, level: str, measure: str, evidence: Evidence) -> Quantity:
    value = getattr(evidence.report(split), f"{level}_{measure}")
    if value is None:
        raise Unavailable(f"the {level} {measure} was not computed")
    if level == "attacked":  # an attack can miss the worst case, and so flatters an upper bound
        return Quantity(value, "lower_bound", rows=split, optimistic=True)
    return Quantity(value, "exact" if level == "clean" else "upper_bound", rows=split)


_SPLITS: tuple[Split, ...] = ("train", "heldout")
PROVIDERS: dict[str, Callable[[Evidence], Quantity]] = {
    **{f"{split}/rows": partial(_rows, split) for split in _SPLITS},
    **{
        f"{split}/{level}_{measure}": partial(_measured, split, level, measure)
        for split in _SPLITS
        for level in ("clean", "attacked", "certified")
        for measure in ("error", "loss")
    },
}


class Quantities:
    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self._known: dict[str, Quantity | Unavailable] = {}

    def get(self, name: str) -> Quantity:
        if name not in PROVIDERS:
            raise Unavailable(f"there is no quantity {name!r}. {choices(name, PROVIDERS)}")
        if name not in self._known:
            try:
                self._known[name] = PROVIDERS[name](self.evidence)
            except Unavailable as error:
                self._known[name] = error
        found = self._known[name]
        if isinstance(found, Unavailable):
            raise found
        return found
