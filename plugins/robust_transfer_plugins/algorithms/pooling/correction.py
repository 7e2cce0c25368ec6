"""Stage 2: a task's own head, under a penalty that is centred on the pooled head.

The correction has four parts: a bias, a multiple of the pooled predictor, a slope for each column,
and a weight for each feature. A penalty is a normal prior, with one standard deviation a part.
"""

from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor
from torch.nn.functional import pad

from robust_transfer_plugins.algorithms.pooling.descent import descend
from robust_transfer_plugins.algorithms.pooling.network import Bands, WorstCase
from robust_transfer_plugins.algorithms.pooling.ramps import Ramps

PARTS = ("bias", "scale", "slopes", "features")
PRIORS = (
    (0.1, 0.04, 0.08, 0.04),
    (0.3, 0.08, 0.15, 0.08),
    *((0.8, scale, slopes, slopes / 2) for scale, slopes in product((0.08, 0.35), (0.15, 0.5))),
    (0.8, 0.35, 1.2, 0.6),
    (3.0, 1.0, 0.3, 0.15),
    (3.0, 1.0, 2.5, 1.5),
)
"""In logits, or in a regression in standard deviations of the residuals. The scale has no unit."""
_STEPS, _RATE, _BATCH = 35, 0.3, 128
_MANY_WEIGHTS = 10_000_000
"""The most weights times passes. Hundreds of classes get fewer passes."""


@dataclass(frozen=True, eq=False)
class Corrector:
    worst: WorstCase
    ramps: Ramps
    column_scale: Tensor
    """Slopes with these deviations give a function of unit variance."""

    def heads(
        self, bands: Bands, pooled: Tensor, weights: Tensor, generator: torch.Generator
    ) -> Tensor:
        """Heads (problems, priors, outputs, features + 1), each fitted to its problem's rows.

        `pooled` is (problems, outputs, features + 1). `weights` (problems, rows) is 0 for the rows
        that a problem leaves out.
        """
        ramps, (problems, outputs, _), count = self.ramps, pooled.shape, weights.shape[1]
        total = weights.sum(dim=1, keepdim=True).clamp_min(1e-9)
        # The correction pivots on the rows' mean, so that only its bias moves their mean output.
        mean = (weights / total)[:, None] @ torch.cat([bands.rows.centre, bands.centre], dim=-1)
        slopes = pooled[:, None, :, :-1]
        level = pooled[:, None, :, -1:] + slopes @ mean[..., None]
        unit, noise, shift = self._residuals(bands, pooled, weights / total)
        sizes = [1, 1, len(ramps.mean), mean.shape[-1]]
        prior = torch.tensor(PRIORS).repeat_interleave(torch.tensor(sizes), dim=1)[:, None]
        scale = prior.clamp(max=1)  # of the free weights, so that one learning rate suits all
        free = torch.zeros(problems, len(PRIORS), outputs, sum(sizes))
        shrunk = 1 - 1 / (1 + total[..., None, None] * prior[..., :1].square())
        free[..., :1] = shift * shrunk / scale[..., :1]
        rise = ramps.gentle_rise * self.column_scale[ramps.column]
        feature_scale, units = self._feature_scale(bands), bands.centre.shape[-1]

        def heads(own: Tensor) -> Tensor:
            bias, stretch, tilt, bend = own.split(sizes, dim=-1)
            tilt = pad(tilt.index_select(-1, ramps.column) * rise, (0, units))
            change = unit * torch.addcmul(tilt, bend, feature_scale)
            new = torch.addcmul(change, slopes, 1 + stretch.sum(2, keepdim=True) / outputs**0.5)
            return torch.cat([new, level + unit * bias - new @ mean[..., None]], dim=-1)

        def objective() -> Tensor:
            own, part, used = free * scale, bands, weights
            if count > _BATCH:
                batch = torch.randint(count, (_BATCH,), generator=generator)
                part, used = bands.select(batch), weights[:, batch] * (count / _BATCH)
            loss = self.total_losses(part, heads(own), used / noise).sum()
            return loss + (own / prior).square().sum() / 2

        passes = min(-(-count // _BATCH), 5, max(1, _MANY_WEIGHTS // free.numel()))
        for _ in descend([free.requires_grad_()], objective, _STEPS * passes, _RATE / passes**0.5):
            pass
        return heads(free.detach() * scale)

    def total_losses(self, bands: Bands, heads: Tensor, weights: Tensor) -> Tensor:
        """The weighted sum over rows of the worst loss, (problems, priors)."""
        losses = self.worst.losses(*self.worst.outputs(bands, heads), bands.rows.y)
        return (weights[:, None] @ losses)[:, 0]

    def _feature_scale(self, bands: Bands) -> Tensor:
        """Under these, weights of unit variance give a function of about unit variance."""
        ramps, units = self.ramps, bands.centre
        on_ramps = 2 * self.column_scale / ramps.by_column(torch.ones(len(ramps))).sqrt()
        variance = (units - units.mean(dim=1, keepdim=True)).square().mean(dim=1).sum(dim=-1)
        on_units = (variance + 0.1).rsqrt()[:, None].expand(-1, units.shape[-1])
        return torch.cat([on_ramps[ramps.column].expand(len(units), -1), on_units], -1)[
            :, None, None
        ]

    def _residuals(
        self, bands: Bands, pooled: Tensor, shares: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """In a regression: the residuals' size, twice its loss, and their mean in that unit."""
        ones, scoring = torch.ones(len(pooled), 1, 1, 1), self.worst.scoring
        if scoring.kind != "regression":
            return ones, ones[:, 0, 0], 0 * ones

        def mean(values: Tensor) -> Tensor:
            return (shares * values).sum(dim=1, keepdim=True)

        y = bands.rows.y
        residual = y - self.worst.outputs(bands, pooled[:, None])[0][..., 0, 0]
        variance = torch.minimum(*(mean((v - mean(v)).square()) for v in (residual, y)))
        # Few rows can agree by chance, so one imagined row misses by a quarter of a deviation.
        size = (variance + 1 / 16 / (shares > 0).sum(dim=1, keepdim=True).clamp_min(1)).sqrt()
        assert scoring.loss
        noise = 2 * scoring.loss.value(self.worst.unit * size, "regression")
        return size[..., None, None], noise[:, None], (mean(residual) / size)[..., None, None]
