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
    """What `evaluate` found: figures over all rows, and tensors with one entry for each row.

    A figure that could not be computed is None. A regression has errors only with a `tolerance`.
    """

    clean_error: float | None
    """The share of rows that the model gets wrong without any attack."""
    attacked_error: float | None
    """The share of rows that are wrong under some attack. The true robust error is at least
    this."""
    certified_error: float | None
    """The share of rows that are not proved robust. The true robust error on these rows is at most
    this. It is None when no certifier applies."""
    clean_loss: float | None
    """The mean loss without any attack. Losses need a `loss`, or a regression."""
    attacked_loss: float | None
    """The mean of the highest loss that the attacks reached on each row."""
    certified_loss: float | None
    """A proved upper bound on the mean of each row's worst-case loss."""
    adversarial: Tensor = field(repr=False)
    """The worst input found for each row. For streamed rows, it holds only `adversarial_rows`."""
    certified: Tensor = field(repr=False)
    """For each row, whether it is proved to be right under every allowed change."""
    wrong: Tensor = field(repr=False)
    """For each row, whether the model is wrong without any attack."""
    broken: Tensor = field(repr=False)
    """For each row, whether the model is wrong at the worst input found. It includes `wrong`."""
    outputs: Tensor = field(repr=False)
    """The model's outputs at the clean inputs, (rows, K)."""
    losses: dict[str, Tensor] = field(repr=False)
    """Each row's `clean`, `attacked` and `certified` loss, where computed."""
    attacks: tuple[AttackRecord, ...] = ()
    """What each attack did in the search for errors, in the order in which they ran. A record has
    `name`, `rows`, `successes`, `forward_passes`, `gradient_passes` and `seconds`."""
    certifiers: tuple[str, ...] = ()
    """The names of the certifiers that ran."""
    warnings: tuple[str, ...] = ()
    """Sentences about anything that makes the figures doubtful."""
    diagnostics: tuple[str, ...] = ()
    """A short, stable code for each sign of an unreliable figure. Each also has a warning."""
    loss_attacks: tuple[AttackRecord, ...] = ()
    """Like `attacks`, for the search for a high loss. That search runs first, and a cascade then
    skips the rows that it broke."""
    curve: tuple[CurvePoint, ...] = ()
    """If a curve was asked for, a point for each size of the threat, with `eps`, `attacked_error`
    and `certified_error`."""
    certified_margins: Tensor | None = field(default=None, repr=False)
    """For each row, a proved lower bound on its smallest margin under any allowed change."""
    adversarial_rows: Tensor | None = field(default=None, repr=False)
    """The indices of the rows in `adversarial`, if it is a sample. None if it holds every row."""
    attacked_outputs: Tensor | None = field(default=None, repr=False)
    """(rows, 1) at the worst inputs, if those are not all kept and the model has one output."""
    standings: tuple[Standing, ...] = ()
    """What each listed attack achieved alone, with its `name`, `passes`, `seconds` and `damage`.
    That is whether it broke each row, or for a regression with no tolerance each row's loss."""
    votes: Votes | None = None
    """Set if the figures are those of a smoothed model. It says which rows `abstained`, and which
    were `outvoted`."""
    next_step: str = field(default="", repr=False)
    """How the last certifier says that it could spend more. `advice` says whether that matters."""

    @property
    def advice(self) -> str:
        """What more work could gain, if at least 1% of the rows are neither proved nor broken."""
        count, rows = int((~self.certified & ~self.broken).sum()), len(self.broken)
        if not self.next_step or self.attacked_error is None or count < 0.01 * rows:
            return ""
        return (
            f"Neither a proof nor an attack decides {count:,} of the {rows:,} rows, so more work "
            f"could narrow the gap by up to {100 * count / rows:.1f} points. {self.next_step}"
        )

    @property
    def kept_rows(self) -> Tensor:
        """The index of the row that each entry of `adversarial` belongs to."""
        every = self.adversarial_rows is None
        return torch.arange(len(self.wrong)) if every else self.adversarial_rows  # type: ignore[return-value]

    def bracket(self, delta: float = 0.05) -> tuple[float, float] | None:
        """A lower and an upper bound on the true robust error, which hold with chance 1 − delta.

        Each end may fail with chance delta / 2. The rows must be independent, and must have played
        no part in choosing the model. It is None if there are no errors to count.
        """
        if self.clean_error is None:
            return None
        rows, votes = len(self.broken), self.votes
        lost, open_rows = votes.outvoted if votes else self.broken, ~self.certified
        lower = clopper_pearson_lower(errors=int(lost.sum()), rows=rows, delta=delta / 2)
        upper = clopper_pearson_upper(errors=int(open_rows.sum()), rows=rows, delta=delta / 2)
        if votes:  # widen each end by the chance that sampling misjudged a row
            return max(lower - votes.false_defeat, 0.0), min(upper + votes.false_proof, 1.0)
        return lower, upper

    def metrics(self) -> dict[str, float]:
        """The errors and mean losses that were computed, by name."""
        names = (f"{a}_{b}" for b in ("error", "loss") for a in ("clean", "attacked", "certified"))
        return {name: value for name in names if (value := getattr(self, name)) is not None}
