"""The `ranking` key."""

from dataclasses import dataclass

from robust_transfer.errors import require


@dataclass(frozen=True)
class RankingConfig:
    keep: int | None = None
    """Learn from only this many of the best sources. With null, the run only reports the
    ranking."""
    rows: int | None = None
    """Use this many random training rows to choose the sources, and learn from the rest. With null,
    every training row does both."""

    def __post_init__(self) -> None:
        require(self.keep is None or self.keep > 0, "keep must be positive.")
        require(self.rows is None or self.rows > 1, "rows must be at least 2.")
        require(self.keep or not self.rows, "rows are set aside for a choice, so it needs keep.")
