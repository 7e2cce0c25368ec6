"""What an evaluation found."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from robust_transfer.theory.holdout import clopper_pearson_lower, clopper_pearson_upper


@dataclass(frozen=True)
class AttackRecord:
    """What one attack achieved and cost. A pass is one row through the model."""

    name: str
    rows: int
    successes: int
    """Rows that it broke and that were right before: unattacked, or so far in a cascade."""
    forward_passes: int
    gradient_passes: int
    seconds: float


@dataclass(frozen=True, eq=False)
class Standing:
    """What one of the listed attacks achieved alone, over all its stages and both searches."""

    name: str
    """A repeated name gets a number, as in `pgd.2`."""
    damage: Tensor = field(repr=False)
    """Whether each row is wrong under this attack. For regression with no tolerance, its loss."""
    passes: int
    seconds: float


@dataclass(frozen=True)
class CurvePoint:
    """The errors under the same threat at another size."""

    eps: float
    attacked_error: float | None
    certified_error: float | None


@dataclass(frozen=True, eq=False)
class Votes:
    """What sampling adds to the report on a smoothed classifier."""

    abstained: Tensor = field(repr=False)
    """Rows with no clear winner at the clean input. They count as wrong."""
    outvoted: Tensor = field(repr=False)
    """The broken rows on which another class won, and which did not merely abstain."""
    false_proof: float
    """The chance that a row which is not robust is certified."""
    false_defeat: float
    """The chance that a robust row is outvoted."""
    passes: int
    """Noisy copies that the clean predictions and the certificates took."""


@dataclass(frozen=True, eq=False)
class Report:
    """Rates over the rows, then one entry a row. What could not be computed is None."""

    clean_error: float | None
    attacked_error: float | None
    certified_error: float | None
    """The share of rows not proved robust. None when no certifier applies."""
    clean_loss: float | None
    attacked_loss: float | None
    certified_loss: float | None
    adversarial: Tensor = field(repr=False)
    """The worst input found for each row. If the rows were streamed, for `adversarial_rows`."""
    certified: Tensor = field(repr=False)
    wrong: Tensor = field(repr=False)
    """Wrong without any attack."""
    broken: Tensor = field(repr=False)
    """Wrong at `adversarial`. It includes `wrong`."""
    outputs: Tensor = field(repr=False)
    """(rows, K) at the clean inputs."""
    losses: dict[str, Tensor] = field(repr=False)
    """Each row's `clean`, `attacked` and `certified` loss, where computed."""
    attacks: tuple[AttackRecord, ...] = ()
    """The search for errors, in the order that it ran."""
    certifiers: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    diagnostics: tuple[str, ...] = ()
    """A short, stable code for each sign of an unreliable figure. Each also has a warning."""
    loss_attacks: tuple[AttackRecord, ...] = ()
    """The search for a high loss. It runs first, and a cascade skips the rows that it breaks."""
    curve: tuple[CurvePoint, ...] = ()
    """Error against eps, on request."""
    certified_margins: Tensor | None = field(default=None, repr=False)
    """For each row, a proved lower bound on its smallest margin under any allowed change."""
    adversarial_rows: Tensor | None = field(default=None, repr=False)
    """The rows that `adversarial` holds, if it is only a sample. None: it holds every row."""
    attacked_outputs: Tensor | None = field(default=None, repr=False)
    """(rows, 1) at the worst inputs, if those are not all kept and the model has one output."""
    standings: tuple[Standing, ...] = ()
    """One for each listed attack. None of them was told what another found."""
    votes: Votes | None = None
    """Set if the figures are those of the model's majority vote under noise."""

    @property
    def kept_rows(self) -> Tensor:
        """The row of each entry of `adversarial`."""
        every = self.adversarial_rows is None
        return torch.arange(len(self.wrong)) if every else self.adversarial_rows  # type: ignore[return-value]

    def bracket(self, delta: float = 0.05) -> tuple[float, float] | None:
        """Ends that hold the true robust error with probability 1 − delta, delta / 2 a side.

        It is valid when the rows are independent and played no part in choosing the model.
        """
        if self.clean_error is None:
            return None
        rows, votes = len(self.broken), self.votes
        lost, open_rows = votes.outvoted if votes else self.broken, ~self.certified
        lower = clopper_pearson_lower(errors=int(lost.sum()), rows=rows, delta=delta / 2)
        upper = clopper_pearson_upper(errors=int(open_rows.sum()), rows=rows, delta=delta / 2)
        if votes:  # each end pays for the rows that sampling may have misjudged
            return max(lower - votes.false_defeat, 0.0), min(upper + votes.false_proof, 1.0)
        return lower, upper

    def metrics(self) -> dict[str, float]:
        """The rates that were computed, by name."""
        names = (f"{a}_{b}" for b in ("error", "loss") for a in ("clean", "attacked", "certified"))
        return {name: value for name in names if (value := getattr(self, name)) is not None}
