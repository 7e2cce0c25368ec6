"""A robust linear model, on the target's rows or on all rows pooled: the baselines for tables."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn

from robust_transfer.contracts import Auxiliary, Fit, Setup, Situation, SolverStage, Task, Threat
from robust_transfer.errors import require
from robust_transfer.nn import Normalize
from robust_transfer.nn.affine import linear_layer
from robust_transfer.solvers import deal_folds
from robust_transfer_plugins.algorithms.pooled import Weighting
from robust_transfer_plugins.algorithms.pooling.descent import descend
from robust_transfer_plugins.algorithms.pooling.labels import (
    pooled_task,
    relabelled_head,
    share_labels,
)
from robust_transfer_plugins.algorithms.pooling.network import Encoder, Hidden, refusal

_LAM_A_ROW = (300.0, 30.0, 3.0, 0.3, 0.03)
"""The penalties that are tried, each divided by the number of rows."""
_STEPS, _BATCH, _MANY_ROWS = 150, 256, 1000


@dataclass(frozen=True)
class Linear:
    """A robust linear model of the standardised columns, with a cross-validated l2 penalty."""

    rows: Literal["target", "pooled"] = "target"
    """`target` trains on the target's rows. `pooled` adds all the sources' rows to them."""
    target: Weighting = field(default_factory=Weighting)
    """How the classes are weighted."""

    @property
    def from_scratch(self) -> bool:
        return self.rows == "target"

    @classmethod
    def as_baselines(cls, situation: Situation, setup: Setup) -> dict[str, Any]:
        sources, target = situation.sources, situation.target_train
        if not situation.is_table or refusal([target], setup):
            return {}
        kinds = ["target", *["pooled"] * share_labels(sources, target)]
        plain = {"auxiliary": [], "representation": "identity"}
        return {f"{rows}_linear": {**plain, "algorithm": {"rows": rows}} for rows in kinds}

    def defaults(self, target: Task, threat: Threat, models: Sequence[Auxiliary]) -> dict[str, Any]:
        return {"representation": "identity"}

    def check(self, sources: Sequence[Task], target_train: Task, setup: Setup) -> None:
        reason = refusal([target_train], setup)
        require(not reason, f"This algorithm {reason}.")
        require(
            self.rows == "target" or share_labels(sources, target_train),
            "algorithm.rows=pooled needs sources that have the target's labels.",
        )

    def pretrain(self, sources: Sequence[Task], fit: Fit) -> Sequence[Task]:
        return sources if self.rows == "pooled" else ()

    def adapt(self, transferred: Sequence[Task], target_train: Task, fit: Fit) -> nn.Module:
        task, _ = pooled_task([target_train, *transferred])
        normalize = Normalize.fitted([task])
        # Standardising would inflate a rare category.
        normalize.deviation[((task.x == 0) | (task.x == 1)).all(dim=0)] = 1
        layer = linear_layer(*(torch.zeros(target_train.outputs, *s) for s in (task.shape, ())))

        def solve() -> tuple[float, bool]:
            encoder = Encoder.of(
                task, normalize, task.shape[0], self.target.class_weight, fit.setup
            )
            head, loss = _cross_validated(task, encoder, fit)
            head = relabelled_head(encoder.in_label_units(head), task.classes, target_train.classes)
            layer.load_state_dict({"weight": head[:, :-1], "bias": head[:, -1]})
            return loss, True

        model = nn.Sequential(normalize, layer)
        fit(SolverStage("target", model, [target_train], solve, 1))
        return model


def _cross_validated(task: Task, encoder: Encoder, fit: Fit) -> tuple[Tensor, float]:
    """The head under the best penalty, and its objective. All folds and penalties run at once."""
    rows, worst, generator = encoder.rows(task), encoder.worst, fit.generator("folds")
    count, columns = rows.centre.shape
    folds = deal_folds(task, 5, generator)
    # The first model holds out no rows. Where rows are many, one fold is enough to choose by.
    held = folds == torch.arange(-1, 1 if count > _MANY_ROWS else int(folds.max()) + 1)[:, None]
    weights = rows.weight * ~held
    weights = weights / weights.sum(dim=1, keepdim=True).clamp_min(1e-9)
    lam = torch.tensor(_LAM_A_ROW) / count
    level = worst.typical_loss if task.classes is None else 1.0
    scale = torch.ones(len(lam), 1, columns + 1)
    scale[..., :-1] = (lam * count).rsqrt().clamp(max=min(1, 4 / columns**0.5))[:, None, None]
    free = torch.zeros(len(held), len(lam), task.outputs, columns + 1)
    if task.classes:
        odds = (task.y.bincount(rows.weight, len(task.classes)) + 0.1).log()
        free[..., -1] = odds.diff() + 1e-5 if task.outputs == 1 else odds - odds.mean()
    none = Hidden(torch.zeros(len(held), 0, columns), torch.zeros(len(held), 0))

    def total(batch: Tensor, shares: Tensor) -> Tensor:
        middle, reach = worst.outputs(worst.bands(rows[batch], none), free * scale)
        return (shares[:, None, batch] @ worst.losses(middle, reach, rows.y[batch]))[:, 0] / level

    def penalty() -> Tensor:
        return lam * (free * scale)[..., :-1].square().sum(dim=(2, 3))

    def objective() -> Tensor:
        batch = torch.arange(count)
        if count > _BATCH:
            batch = torch.randint(count, (_BATCH,), generator=generator)
        return (total(batch, weights) * (count / len(batch)) + penalty()).sum()

    steps = _STEPS * (2 if count > _MANY_ROWS else 1)
    for _ in descend([free.requires_grad_()], objective, steps, 0.2 * math.sqrt(_STEPS / steps)):
        pass
    with torch.no_grad():
        shares = torch.cat([weights[:1], (rows.weight * held)[1:]])
        losses = torch.stack([total(b, shares) for b in torch.arange(count).split(1024)]).sum(dim=0)
        best = int(losses[1:].sum(dim=0).argmin())
        fit.record({"lam": float(lam[best]), "lam_chosen_by": "cv"})
        return (free * scale)[0, best], level * float((losses + penalty())[0, best])


OFFERS = {"linear": Linear}
