"""Robust task diversity (ν, ε): target excess ≤ source excess / ν + ε for every representation."""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from robust_transfer.contracts import Loss, Task, Threat
from robust_transfer.theory.conditions import ConditionViolated
from robust_transfer.theory.diversity import linear_diversity, pool_diversity, pool_slack
from robust_transfer.theory.estimate import Estimate, mean_of, resampled
from robust_transfer_plugins.quantities.estimators.heads import best_head, head_class

_REPLICATES = 100
_RIDGE_SHARE = 0.01


def closed_form_diversity(
    *,
    source_heads: Tensor,
    target_head: Tensor,
    feature_energy: float,
    generator: torch.Generator,
    ridge: float | None = None,
) -> tuple[Estimate, Estimate]:
    """ν and ε from heads (tasks, k) and (k,), with intervals from resampling the source tasks.

    The formula is proved for the clean squared loss. For any other risk it is a proxy that can err
    either way. The default ridge is 1% of the heads' mean squared entry.
    """
    heads, target = (t.detach().double().cpu().numpy() for t in (source_heads, target_head))
    ridge = _RIDGE_SHARE * float(np.mean(heads**2)) if ridge is None else ridge

    def pair(rows: np.ndarray) -> tuple[float, float]:
        found = linear_diversity(
            source_heads=heads[rows], target_head=target, feature_energy=feature_energy, ridge=ridge
        )
        return found.diversity, found.slack

    def replicate(rows: np.ndarray) -> tuple[float, float]:
        try:
            return pair(rows)
        except ConditionViolated:  # without a ridge, these tasks do not span the target
            return 0.0, 0.0

    diversity, slack = pair(np.arange(len(heads)))
    again = np.array([replicate(rows) for rows in _resamples(len(heads), generator)])
    return resampled(diversity, again[:, 0], "either"), resampled(slack, again[:, 1], "either")


def damaged_copies(body: nn.Module, count: int, generator: torch.Generator) -> list[nn.Module]:
    """Copies whose weights keep their length, but are mixed with more and more noise."""
    copies = []
    for index in range(count):
        share, damaged = (index + 1) / count, copy.deepcopy(body).eval()
        for tensor in (t.data for t in damaged.parameters()):
            noise = torch.empty_like(tensor).normal_(generator=generator)
            length = tensor.norm()
            tensor.lerp_(noise * length / noise.norm(), share)
            tensor.mul_(length / tensor.norm().clamp_min(1e-30))
        copies.append(damaged)
    return copies


def pooled_diversity(
    *,
    reference: nn.Module,
    pool: Sequence[nn.Module],
    sources: Sequence[Task],
    target: Task,
    threat: Threat,
    loss: Loss,
    generator: torch.Generator,
    norm_limit: float | None = None,
) -> tuple[Estimate, Estimate]:
    """The largest ν that the pool leaves standing, and the ε that goes with it.

    Every head is refitted on every representation, and excess risk is taken over `reference`, which
    stands in for the true one. Target excess within its own noise goes into ε. A larger pool could
    only lower ν and raise ε. The intervals come from resampling rows.
    """

    def losses(body: nn.Module, task: Task) -> np.ndarray:
        heads = head_class(body=body, task=task, threat=threat, loss=loss, generator=generator)
        with torch.no_grad():
            return heads.losses(best_head(heads, norm_limit=norm_limit)[None])[0].cpu().numpy()

    def excess(tasks: Sequence[Task]) -> np.ndarray:
        """(pool, rows). Each row is weighted so that the mean over rows is a mean over tasks."""
        mean_rows = sum(map(len, tasks)) / len(tasks)
        table = [
            np.concatenate([losses(body, task) * mean_rows / len(task) for task in tasks])
            for body in (reference, *pool)
        ]
        return np.asarray(np.array(table[1:]) - table[0], dtype=np.float64)

    source, wanted = excess(sources), excess([target])
    noise = float(np.median([mean_of(rows).interval[1] - rows.mean() for rows in wanted]))

    def diversity(source_rows: np.ndarray, target_rows: np.ndarray) -> float:
        return pool_diversity(
            source_excess=source[:, source_rows].mean(axis=1),
            target_excess=wanted[:, target_rows].mean(axis=1),
            slack=noise,
        )

    pairs = list(
        zip(*(_resamples(side.shape[1], generator) for side in (source, wanted)), strict=True)
    )
    nu = diversity(np.arange(source.shape[1]), np.arange(wanted.shape[1]))
    slacks = [noise]
    if 0 < nu < np.inf:
        slacks = [
            pool_slack(
                source_excess=source[:, rows].mean(axis=1),
                target_excess=wanted[:, target_rows].mean(axis=1),
                diversity=nu,
            )
            for rows, target_rows in pairs
        ]
    again = [diversity(*pair) for pair in pairs]
    return resampled(nu, again, "up"), resampled(noise, slacks, "down")


def _resamples(count: int, generator: torch.Generator) -> np.ndarray:
    shape = (_REPLICATES, count)
    return torch.randint(count, shape, generator=generator, device=generator.device).cpu().numpy()
