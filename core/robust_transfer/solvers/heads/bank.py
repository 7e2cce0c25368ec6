"""The bank: a cache of each row's attacked features, and the heads that do best against it.

A row's largest loss over its vectors is convex in the head and never above its robust loss, so
each attack adds a cutting plane, and minimising over the head needs no network.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from robust_transfer.contracts import Head, Scoring
from robust_transfer.solvers.lbfgs import minimise

SLOTS = 16
_TEMPERATURE = 0.03
_STIFFNESS = 20.0


@dataclass(eq=False)
class Bank:
    """Heads are (R, outputs, k + 1), and `weights` (R, rows) say which rows each one learns."""

    features: Tensor
    """(rows, slots, k + 1) doubles, with a constant last feature. The first slot is clean."""
    y: Tensor
    scoring: Scoring
    head: Head
    clean_weight: float

    def __post_init__(self) -> None:
        clean = self.features[:: -(-len(self.y) // 1024), 0]
        _, sizes, axes = torch.linalg.svd(clean / len(clean) ** 0.5, full_matrices=False)
        self._sizes, self._axes = sizes, axes

    def add(self, features: Tensor, heads: Tensor) -> None:
        """Store a vector (rows, k) for each row. When full, it replaces the most harmless one."""
        new = pad(features.double(), (0, 1), value=1.0)
        if self.features.shape[1] < SLOTS:
            self.features = torch.cat([self.features, new[:, None]], dim=1)
        else:
            slot = 1 + self._losses(heads).amax(dim=0)[:, 1:].argmin(dim=1)
            self.features[torch.arange(len(new)), slot] = new

    def _losses(self, heads: Tensor) -> Tensor:
        """(R, rows, slots)."""
        rows, slots, _ = self.features.shape
        outputs = (heads.flatten(0, 1) @ self.features.flatten(0, 1).T).view(*heads.shape[:2], -1)
        y = self.y.repeat_interleave(slots).repeat(len(heads))
        return self.scoring.losses(outputs.mT.flatten(0, 1), y).view(-1, rows, slots)

    def robust_losses(self, heads: Tensor, softness: float = 0.0) -> Tensor:
        """Each row's largest loss (R, rows), or a smooth maximum, mixed with its clean one."""
        losses = self._losses(heads)
        worst = softness * (losses / softness).logsumexp(dim=2) if softness else losses.amax(dim=2)
        return worst.lerp(losses[..., 0], self.clean_weight) if self.clean_weight else worst

    def objective(
        self, heads: Tensor, weights: Tensor, lam: float, softness: float = 0.0
    ) -> Tensor:
        """(R,)."""
        penalty = lam * self._counted(heads).square().sum(dim=(1, 2))
        return (weights * self.robust_losses(heads, softness)).sum(dim=1) + penalty

    def _counted(self, heads: Tensor) -> Tensor:
        return heads[..., :-1] if self.head.free_bias else heads

    def _excess(self, heads: Tensor) -> Tensor:
        """By what share each head is longer than the limit."""
        excess: Tensor = self._counted(heads).norm(dim=(1, 2)) / self.head.norm_limit - 1
        return excess

    def within_limit(self, heads: Tensor) -> Tensor:
        if self.head.norm_limit is None:
            return heads
        shrunk = heads.clone()
        self._counted(shrunk).div_(1 + self._excess(heads).clamp_min(0)[:, None, None])
        return shrunk

    def improve(
        self, heads: Tensor, weights: Tensor, lam: float, push: Tensor, steps: int = 12
    ) -> tuple[Tensor, Tensor]:
        """Some L-BFGS steps, in coordinates that whiten the features.

        `push` (R,) holds the multipliers of the norm limit. It is returned, updated.
        """
        scale = max(float(self.objective(heads, weights, lam).mean()), 1e-12)
        moments = self._sizes.square()
        floor = 8 * lam + 0.1 * float(moments.sum()) / heads.shape[2]
        gains = (moments + floor).rsqrt() - floor**-0.5

        def moved(u: Tensor) -> Tensor:
            whitened: Tensor = u * floor**-0.5 + (u @ self._axes.T * gains) @ self._axes
            return heads + whitened.mul(scale**0.5)

        def smoothed(u: Tensor) -> Tensor:
            w = moved(u)
            value = self.objective(w, weights, lam, _TEMPERATURE * scale).sum() / scale
            if self.head.norm_limit is not None:
                value = value + _STIFFNESS / 2 * (self._excess(w) + push).relu().square().sum()
            return value

        best = moved(minimise(smoothed, torch.zeros_like(heads), steps, 1e-5))
        if self.head.norm_limit is not None:
            push = (push + self._excess(best)).relu()
        return self.within_limit(best), push
