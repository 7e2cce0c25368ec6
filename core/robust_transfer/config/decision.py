"""The `decision` keys of a config."""

from dataclasses import dataclass

from robust_transfer.contracts import Tasks
from robust_transfer.errors import choices, require


@dataclass(frozen=True)
class DecisionConfig:
    """Where a model with two classes draws the line between them. Give `threshold` or `recall`."""

    threshold: float | None = None
    """Predict the positive class when its probability is above this."""
    recall: float | None = None
    """Choose the threshold so that this share of the positive class is found."""
    positive: str | None = None
    """The class that `threshold` and `recall` refer to. With null, it is the second class, such as
    1, TRUE or yes."""

    def __post_init__(self) -> None:
        require(
            (self.threshold is None) != (self.recall is None),
            "give either threshold or recall, and set the other to null.",
        )
        for key in ("threshold", "recall"):
            value = getattr(self, key)
            require(value is None or 0 < value < 1, f"{key} must lie between 0 and 1, not {value}.")

    def check(self, tasks: Tasks) -> None:
        """Refuse, before any training, a setting that these tasks have too few rows for."""
        positive = self.positive_index(tasks.train.classes)
        if self.recall is None:
            return
        assert tasks.train.classes
        name = tasks.train.classes[positive]
        if tasks.validation:
            require(
                (tasks.validation.y == positive).any(),
                f"decision.recall cannot be measured: no validation row has the class {name!r}. "
                "Raise data.validation_size, or set it to 0 to cross-validate the training rows.",
            )
        else:
            require(
                tasks.train.y.bincount(minlength=2).min() > 1,
                "decision.recall is cross-validated, so each class needs at least two training "
                "rows. Give more rows, or set decision.threshold.",
            )

    def positive_index(self, classes: tuple[str, ...] | None) -> int:
        """Which class is positive. It also checks that there are two."""
        has = "is a regression" if classes is None else f"has {len(classes)} classes"
        require(classes and len(classes) == 2, f"decision needs two classes, but the target {has}.")
        assert classes
        if self.positive is None:
            return 1
        if self.positive in classes:
            return classes.index(self.positive)
        folded = [name.casefold() for name in classes]
        require(
            self.positive.casefold() in folded,
            f"decision.positive: there is no class {self.positive!r}. "
            f"{choices(self.positive, classes)}",
        )
        return folded.index(self.positive.casefold())
