"""The `evaluation` keys of a config."""

from dataclasses import dataclass

from robust_transfer.contracts import Attack, Certifier
from robust_transfer.errors import require


@dataclass(frozen=True)
class EvaluationConfig:
    attacks: tuple[Attack, ...]
    """The [attacks](#each-attack) behind the attacked figures. The default is `[auto]`."""
    certifiers: tuple[Certifier, ...]
    """The [certifiers](#each-certifier) behind the certified figures. The default is `[auto]`."""
    delta: float = 0.05
    """The chance that a guarantee is allowed to fail."""
    tolerance: float | None = None
    """In regression, a miss by more than this, in the label's units, is an error."""
    curve: tuple[float, ...] | bool = False
    """A list of other values of eps at which to measure the test errors. With true, there are seven
    values from 0 to twice the threat's eps."""
    batch_size: int = 256
    """How many rows are evaluated at once. Lower it to use less memory."""
    source_rows: int = 2048
    """The most rows, over all sources, on which the `source/...` metrics are measured. 0 skips
    them."""
    bounds_every: int | None = None
    """Also evaluate the bounds every so many epochs of the target's training."""
    sign_draws: int = 2
    """How many pairs of random sign vectors estimate a network's Rademacher complexity. A class of
    heads gets 8 times as many."""
    stability_refits: int = 0
    """Measure stability by training again on this many samples, each with one row replaced. With 0,
    two are used if a bound needs the measurement."""
    diversity_pool: int = 0
    """Measure task diversity by refitting every head on this many damaged representations."""
    best_in_class: bool = False
    """On real data, measure the excess risk by running the whole adaptation again on more rows. By
    default only a new head is fitted."""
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
