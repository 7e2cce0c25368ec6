"""Robust conformal sets and intervals.

A calibration row's score is the worst that its true label can do under any allowed change, as far
as certificates can tell. A new row is as likely to take any rank among the scores, and an attack
cannot take it beyond its own score. So predicting needs only a quantile, and no certifier.
"""

import json
import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from robust_transfer.contracts import Scoring
from robust_transfer.errors import InputError, require, require_format

FORMAT = 1
FILE = "calibration.safetensors"
_log = logging.getLogger("robust_transfer")


@dataclass(frozen=True, eq=False)
class Calibration:
    scores: Tensor
    """Minus each row's certified margin, or its largest certified residual. It may be infinite."""
    doubtful_share: float = 0.0
    """The share of the rows that may be copies. The quantile is raised by as much."""
    caveats: tuple[str, ...] = ()

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        if not (path := folder / FILE).exists():
            return None
        try:
            with safe_open(path, "pt") as file:
                about = json.loads((file.metadata() or {})["calibration"])
                require_format(about["format"], FORMAT, str(path))
                scores = file.get_tensor("scores").clone()
        except (OSError, SafetensorError, KeyError) as error:
            raise InputError(f"{path} is damaged: {error}") from error
        return cls(scores, about["doubtful_share"], tuple(about["caveats"]))

    def save(self, folder: Path) -> None:
        """The scores are sorted, so that they say nothing of any one row."""
        about = {"format": FORMAT, "doubtful_share": self.doubtful_share, "caveats": self.caveats}
        scores = {"scores": self.scores.sort().values}
        save_file(scores, folder / FILE, {"calibration": json.dumps(about)})

    def quantile(self, coverage: float) -> float:
        """The ⌈(n + 1) coverage⌉-th smallest score, and at least 0, so that no set is empty."""
        require(0 < coverage < 1, f"coverage must lie between 0 and 1, not {coverage}.")
        level = Fraction(str(coverage)) + Fraction(self.doubtful_share)
        require(
            level < 1,
            f"A coverage of {coverage:g} is out of reach, as {self.doubtful_share:.1%} of the "
            "calibration rows may be copies of other rows.",
        )
        rows, rank = len(self.scores), math.ceil((len(self.scores) + 1) * level)
        require(
            rank <= rows,
            f"A coverage of {coverage:g} needs at least {math.ceil(level / (1 - level)):,} "
            f"calibration rows, and there are {rows:,}.",
        )
        for caveat in self.caveats:
            _log.warning("The coverage is in doubt. %s", caveat)
        found = float(self.scores.kthvalue(rank).values)
        require(
            found < math.inf,
            f"A coverage of {coverage:g} is out of reach: {int(self.scores.isinf().sum()):,} of "
            f"the {rows:,} calibration rows have no certified bound, or a class that the model "
            "lacks.",
        )
        return max(found, 0.0)

    def sets(self, outputs: Tensor, coverage: float) -> Tensor:
        """(rows, classes) booleans: the classes within the quantile of the leading one."""
        logits = outputs.double()
        if logits.shape[1] == 1:
            logits = torch.cat([torch.zeros_like(logits), logits], dim=1)
        return logits.amax(dim=1, keepdim=True) - logits <= self.quantile(coverage)

    def intervals(self, outputs: Tensor, coverage: float) -> Tensor:
        """(rows, 2), from a regression's outputs (rows, 1)."""
        return outputs.double() + self.quantile(coverage) * torch.tensor([-1.0, 1.0]).double()


class Tightest(Scoring):
    """Asks the certifiers for their best bounds, on rows that are wrong as well."""

    @property
    def has_errors(self) -> bool:
        return False

    def wrong(self, margin: Tensor) -> Tensor:
        return torch.zeros_like(margin, dtype=torch.bool)


def why_not_calibrated(description: Mapping[str, Any]) -> str:
    if description.get("smoothed"):
        return "Conformal sets need certified margins, which a smoothed model does not have."
    if "smoothed" not in description:
        return (
            "This model was stored by an earlier release, without the calibration that a coverage "
            "needs. `robust-transfer evaluate RUN_ID` makes a new run that has it."
        )
    return (
        "This model has no calibration for a coverage. That needs test rows, and a certifier that "
        "applies to the model."
    )
