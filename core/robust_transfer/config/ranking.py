"""The `ranking` key."""

from dataclasses import dataclass

from robust_transfer.errors import require


@dataclass(frozen=True)
class RankingConfig:
    keep: int | None = None
    """Learn from this many of the best sources. None: only report the ranking."""
    rows: int | None = None
    """Training rows that are spent on the choice, and not learnt from. None: all do both."""

    def __post_init__(self) -> None:
        require(self.keep is None or self.keep > 0, "keep must be positive.")
        require(self.rows is None or self.rows > 1, "rows must be at least 2.")
        require(self.keep or not self.rows, "rows are set aside for a choice, so it needs keep.")
