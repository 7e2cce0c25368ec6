"""Deciding whether numeric labels are classes or quantities."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from robust_transfer.errors import require
from robust_transfer_plugins.datasets.assembly import Assembly
from robust_transfer_plugins.datasets.names import Array, Names, listing, number

MOST_INFERRED_CLASSES = 20


@dataclass(frozen=True, kw_only=True)
class Labelled(Assembly):
    kind: Literal["auto", "classification", "regression"] = "auto"
    """`classification` or `regression`. `auto` takes text, two values, or up to 20 whole numbers as
    classes. An integer array may have any number of classes up to half its rows."""
    threshold: float | None = None
    """Cuts a numeric label into two classes: below this, and at least this."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.threshold is None or self.kind != "regression",
            "threshold makes classes, so it cannot go with kind: regression.",
        )

    def interpret(
        self, labels: Names | Array, what: str, most_classes: int = MOST_INFERRED_CLASSES
    ) -> tuple[Names | Array, str]:
        """Classes or numbers, and a sentence that says which and why."""
        values = labels
        if isinstance(values, Names):
            numbers = np.array([number(name) for name in values.names])
            text = [n for n, v in zip(values.names, numbers, strict=True) if not np.isfinite(v)]
            if text:
                require(
                    self.kind != "regression" and self.threshold is None,
                    f"{what} must be numbers for regression or a threshold, not {listing(text)}.",
                )
                return labels, f"{what} is text, so this is classification."
            values = numbers[values.codes]
        if self.threshold is not None:
            names = (f"below {self.threshold:g}", f"at least {self.threshold:g}")
            above = values >= self.threshold
            return Names(above.astype(np.int64), names), f"{what} is cut at {self.threshold:g}."
        distinct = np.unique(values)
        whole = bool((distinct % 1 == 0).all())
        discrete = len(distinct) <= (most_classes if whole else 2) or bool(
            self.classes or self.class_groups or self.shots
        )
        kind = ("regression", "classification")[discrete] if self.kind == "auto" else self.kind
        note = f"{what} has {len(distinct):,} distinct {'whole ' if whole else ''}numbers"
        note += f", read as {kind}." + (" data.kind changes that." if self.kind == "auto" else "")
        if kind == "regression":
            require(len(distinct) > 1, f"{what} is {distinct[0]:g} in every row.")
            require(
                np.abs(distinct).max() <= np.finfo(np.float32).max,
                f"{what} has values too large for 32-bit floats.",
            )
            centre = float(np.median(values))
            step = float(np.spacing(np.float32(abs(centre))))
            require(
                step <= 0.05 * np.std(values, dtype=np.float64),
                f"{what} varies too little for its size: near {centre:g}, 32-bit floats have "
                f"steps of {step:g}. Subtract a constant such as {centre:.0f} from it first.",
            )
            return values.astype(np.float64), note
        return labels if isinstance(labels, Names) else Names.of(values), note
