"""Dividing the target's rows among training, validation and testing."""

from dataclasses import dataclass

import numpy as np
import torch

from robust_transfer.errors import require
from robust_transfer_plugins.datasets.names import Array, Names, fold

TRAIN, VALIDATION, TEST = range(3)
USES = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("validation", "valid", "val", "dev"), VALIDATION),
    **dict.fromkeys(("test", "testing"), TEST),
}


@dataclass(frozen=True, eq=False)
class Layout:
    """What the data themselves say about the split. Each array has one entry a row."""

    uses: Array | None = None
    """TRAIN, VALIDATION or TEST."""
    groups: Array | None = None
    times: Array | None = None

    def ties(self, rows: Array) -> bool:
        """Whether these rows are in an order of time, or some of them share a group."""
        grouped = self.groups is not None and len(np.unique(self.groups[rows])) < len(rows)
        return grouped or self.times is not None


@dataclass(frozen=True, eq=False)
class Split:
    train: Array
    validation: Array
    test: Array
    method: str
    caveats: tuple[str, ...] = ()

    def rest(self, rows: Array, layout: Layout) -> Array:
        """The rows that have no use, and that the layout does not put with the held-out ones."""
        held_out = np.concatenate([self.validation, self.test])
        rest = np.setdiff1d(rows, np.concatenate([self.train, held_out]))
        if layout.uses is not None:
            rest = rest[layout.uses[rest] == TRAIN]
        if layout.groups is not None:
            rest = rest[~np.isin(layout.groups[rest], layout.groups[held_out])]
        return rest


@dataclass(frozen=True, kw_only=True)
class Splitting:
    """How many of the target's rows train, validate and test.

    Give at most one of `train_size`, `train_fraction` and `shots`. With none, the training rows are
    those marked `train`, or else half of the rows.
    """

    train_size: int | None = None
    """The number of training rows."""
    train_fraction: float | None = None
    """The share of the rows to train on."""
    shots: int | None = None
    """The number of training rows of each class."""
    validation_size: int = 0
    """The number of validation rows."""
    test_size: int | None = None
    """The number of test rows. With null, it is all that are left. With 0 there are none, and by
    default every row trains."""

    def __post_init__(self) -> None:
        sizes = (self.train_size, self.train_fraction, self.shots)
        require(sizes.count(None) >= 2, "Give only one of train_size, train_fraction and shots.")
        for key in ("train_size", "shots"):
            size = getattr(self, key)
            require(size is None or size > 0, f"{key} must be positive, not {size}.")
        require(
            self.train_fraction is None or 0 < self.train_fraction <= 1,
            f"train_fraction must lie between 0 and 1, not {self.train_fraction}.",
        )
        require(self.validation_size >= 0, "validation_size cannot be negative.")
        require((self.test_size or 0) >= 0, "test_size cannot be negative.")

    def divide(self, rows: Array, labels: Names | None, layout: Layout, seed: int) -> Split:
        """Split the target's rows, whose `labels` have one entry for each of them."""
        order = shuffled(np.arange(len(rows)), seed)
        if layout.uses is not None:
            split = self._as_marked(order, labels, layout.uses[rows])
        elif layout.times is not None:
            split = self._by_blocks(order, layout.times[rows], "time")
        elif layout.groups is not None:
            groups = np.unique(layout.groups[rows], return_inverse=True)[1]
            ranks = shuffled(np.arange(groups.max() + 1), seed + 1)
            split = self._by_blocks(order, ranks[groups], "group")
        else:
            train, rest = self._draw(order, labels, self._usual(len(rows)))
            validation, test = np.split(rest, [self.validation_size])
            split = Split(train, validation, test, "at random")
        untested = self.test_size == 0 or len(split.train) + len(split.validation) == len(rows)
        require(
            len(split.train) and (len(split.test) or untested),
            f"data: splitting the target's {len(rows):,} rows {split.method} gives "
            f"{len(split.train):,} for training, {len(split.validation):,} for validation and "
            f"{len(split.test):,} for testing. Training needs some, and so does testing unless "
            "data.test_size is 0.",
        )
        require(
            len(split.test) >= (self.test_size or 0),
            f"data.test_size is {self.test_size}, but only {len(split.test):,} rows are left.",
        )
        # From the far end, so that the test rows stay the same as the training set grows.
        test = split.test[:0] if untested else split.test[-(self.test_size or 0) :]
        method = f"{split.method}, {self.shots} a class" if self.shots else split.method
        return Split(rows[split.train], rows[split.validation], rows[test], method, split.caveats)

    def _usual(self, rows: int) -> int:
        return rows - self.validation_size if self.test_size == 0 else rows // 2

    def _count(self, available: int, default: int) -> int:
        if self.train_fraction is not None:
            return max(1, round(self.train_fraction * available))
        require(
            (self.train_size or 0) <= available,
            f"data.train_size is {self.train_size}, but the target has only {available:,} rows "
            "to draw from.",
        )
        return self.train_size or max(default, 0)

    def _draw(self, order: Array, labels: Names | None, default: int) -> tuple[Array, Array]:
        """The first rows of the order, or of each class, and the rest."""
        if self.shots is None:
            count = self._count(len(order), default)
            return order[:count], order[count:]
        require(labels is not None, "data.shots needs classes. For regression, give train_size.")
        assert labels is not None
        chosen = np.zeros(len(order), dtype=bool)
        by_class = Names(labels.codes[order], labels.names).rows_by_name()
        for name in labels.names:
            members = by_class.get(name, order[:0])
            require(
                len(members) >= self.shots,
                f"data.shots is {self.shots}, but the class {name!r} has only {len(members)} rows "
                "to draw from.",
            )
            chosen[members[: self.shots]] = True
        return order[chosen], order[~chosen]

    def _as_marked(self, order: Array, labels: Names | None, uses: Array) -> Split:
        pool, validation, test = (order[uses[order] == use] for use in (TRAIN, VALIDATION, TEST))
        method = "as the data mark them"
        if not len(test) and len(validation):
            validation, test, method = test, validation, f"{method}, testing on `validation`"
        wanted = 0 if len(validation) else self.validation_size
        train, rest = self._draw(pool, labels, len(pool) - wanted)
        validation = (rest if wanted else validation)[: self.validation_size or None]
        require(
            len(validation) >= self.validation_size,
            f"data.validation_size is {self.validation_size}, but only {len(validation):,} rows "
            "are left for it.",
        )
        return Split(train, validation, test, method)

    def _by_blocks(self, order: Array, keys: Array, what: str) -> Split:
        """Split in the order of the keys, so that rows with equal keys stay on one side.

        Where a size falls inside a block of equal keys, the rest of that block is not used.
        """
        require(self.shots is None, f"data.shots cannot go with a split by {what}.")
        rest = order[np.argsort(keys[order], kind="stable")]
        parts = []
        for count in (self._count(len(order), self._usual(len(order))), self.validation_size):
            taken, rest = rest[:count], rest[count:]
            if len(taken):
                rest = rest[keys[rest] != keys[taken[-1]]]
            parts.append(taken)
        test = order[np.isin(order, rest)]
        blocks = len(np.unique(keys[test]))
        caveats = []
        if self.test_size == 0 or not len(test):
            if what == "time" or len(np.unique(keys[parts[0]])) < len(parts[0]):
                caveats.append(
                    f"The rows are tied by {what}, which cross-validation ignores, so its "
                    "estimate may be too hopeful."
                )
        elif what == "time":
            caveats.append(
                "The test rows are later than the training rows, so the two are not independent "
                "draws from one distribution, and rows that are later still may differ again."
            )
        elif blocks < len(test):
            caveats.append(few_groups(len(test), blocks))
        return Split(parts[0], parts[1], test, f"by {what}", tuple(caveats))


def few_groups(rows: int, groups: int) -> str:
    return (
        f"The {rows:,} test rows come from only {groups:,} groups, so they are not independent "
        "and the confidence intervals are too narrow."
    )


def shuffled(rows: Array, seed: int) -> Array:
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))
    return np.asarray(rows[order.numpy()])


def uses_of(marks: Names, where: str) -> Array:
    """The use of each row, from marks such as `train` and `Test`."""
    for code, name in enumerate(marks.names):
        require(
            fold(name) in USES or code not in marks.codes,
            f"{where} holds {name!r}. A split is train, validation or test.",
        )
    return np.take([USES.get(fold(name), TRAIN) for name in marks.names], marks.codes)
