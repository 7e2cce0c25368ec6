"""The `evaluation` keys of a config."""

from dataclasses import dataclass

from robust_transfer.contracts import Attack, Certifier
from robust_transfer.errors import require


@dataclass(frozen=True)
class EvaluationConfig:
    attacks: tuple[Attack, ...]
    certifiers: tuple[Certifier, ...]
    delta: float = 0.05
    """The chance that a guarantee is allowed to fail."""
    tolerance: float | None = None
    """In regression, a miss by more than this, in the label's units, is an error."""
    curve: tuple[float, ...] | bool = False
    """Other values of eps at which to measure the test errors. True: from 0 to twice eps."""
    batch_size: int = 256
    source_rows: int = 2048
    """The most rows, over all sources, that the `source/...` metrics are measured on."""
    bounds_every: int | None = None
    """Also evaluate the bounds every so many epochs of the target's training."""
    sign_draws: int = 2
    """Pairs of sign vectors behind a network's Rademacher complexity. Heads get 8 times more."""
    stability_refits: int = 0
    """Measure stability on this many samples, each with one row replaced. 0: two, if needed."""
    diversity_pool: int = 0
    """Measure task diversity by refitting every head on this many damaged representations."""
    best_in_class: bool = False
    """On real data, measure excess risk by adapting again on more rows, not by a new head."""
    tight_calibration: bool = False
    """Bound the uncertified test rows again, as tightly as possible, for smaller conformal sets."""

    def __post_init__(self) -> None:
        require(0 < self.delta < 1, f"delta must lie between 0 and 1, not {self.delta}.")
        require(self.tolerance is None or self.tolerance > 0, "tolerance must be positive.")
        require(self.batch_size > 0, "batch_size must be positive.")
        require(self.source_rows >= 0, "source_rows cannot be negative.")
        require(
            self.bounds_every is None or self.bounds_every > 0, "bounds_every must be positive."
        )
        require(self.sign_draws >= 2, "sign_draws must be at least 2, to give an interval.")
        require(
            self.stability_refits == 0 or self.stability_refits >= 2,
            "stability_refits must be 0, or at least 2 to give an interval.",
        )
        require(self.diversity_pool >= 0, "diversity_pool cannot be negative.")
