"""Row counts, errors and losses of the run's model."""

from functools import partial

from robust_transfer.bounds.evidence import Split
from robust_transfer.bounds.quantities import Provider, Quantities
from robust_transfer.contracts import Quantity, Unavailable


def _rows(split: Split, known: Quantities) -> Quantity:
    return Quantity(len(known.evidence.task(split)), "exact", rows=split)


def _measured(split: Split, level: str, measure: str, known: Quantities) -> Quantity:
    value = getattr(known.evidence.report(split), f"{level}_{measure}")
    if value is None:
        raise Unavailable(f"the {level} {measure} was not computed")
    if level == "attacked":  # an attack can miss the worst case, and so flatters an upper bound
        return Quantity(value, "lower_bound", rows=split, optimistic=True)
    return Quantity(value, "exact" if level == "clean" else "upper_bound", rows=split)


_SPLITS: tuple[Split, ...] = ("train", "heldout")
PROVIDERS: dict[str, Provider] = {
    **{f"{split}/rows": partial(_rows, split) for split in _SPLITS},
    **{
        f"{split}/{level}_{measure}": partial(_measured, split, level, measure)
        for split in _SPLITS
        for level in ("clean", "attacked", "certified")
        for measure in ("error", "loss")
    },
}
