"""Comparing penalties for the target's correction, on held-out sources and by cross-validation.

The heads under all penalties are averaged, each with a weight like its posterior probability.
"""

import torch
from torch import Tensor

from robust_transfer.contracts import Fit, Task
from robust_transfer.solvers import deal_folds
from robust_transfer_plugins.algorithms.pooling.correction import PARTS, PRIORS, Corrector
from robust_transfer_plugins.algorithms.pooling.network import Hidden, Rows
from robust_transfer_plugins.algorithms.pooling.pretrained import Pretrained

_LABELS, _TEST_ROWS = 60, 120
_MOST_TRUST = 150
"""The sources count for at most this many held-out rows, so that a target can overrule them."""
_WORK = 60_000
"""The most weights that are fitted at once for each penalty. Wide tables get fewer episodes."""


def corrected_head(
    source: Pretrained, pooled: Tensor, task: Task, episodes: int, fit: Fit
) -> tuple[Tensor, float]:
    """The target's head, and its mean worst-case loss on the target's rows."""
    pool, generator = source.pool, fit.generator("penalties")
    corrector = Corrector(pool.worst.of_kind(task.kind), pool.ramps, source.column_scale)
    rows, hidden = source.encoder.rows(task), source.hidden.joined()
    affordable = _WORK // (pooled.numel() + _LABELS * pool.ramps.movable)
    folds = deal_folds(task, 5 if affordable > 1 else 2, generator)
    heads, own_loss = _target_fits(rows, folds, hidden, pooled, corrector, generator)
    evidence = len(task) * own_loss if len(task) > 2 else torch.zeros(len(heads))
    # One source alone says nothing of how tasks differ, and a small one says little.
    rows_a_source = float(pool.task.bincount().clamp(max=_TEST_ROWS).float().mean())
    trust = min((pool.tasks - 1) ** 0.5 * rows_a_source / 1.5, _MOST_TRUST)
    episodes = min(episodes, 2 * affordable) if trust else 0
    theirs = _source_losses(source, len(task), episodes, generator)
    if theirs is not None:
        evidence = evidence + trust * theirs
    shares = (-evidence).softmax(dim=0)
    table = [
        {**dict(zip(PARTS, prior, strict=True)), "share": round(share, 3)}
        for prior, share in zip(PRIORS, shares.tolist(), strict=True)
    ]
    how = "cross-validation" + " and held-out sources" * (theirs is not None)
    fit.record({"penalties": table, "penalties_weighed_by": how})
    head = (heads * shares[:, None, None]).sum(dim=0)
    bands = corrector.worst.bands(rows, hidden)
    return head, float(
        corrector.total_losses(bands, head[None, None], rows.weight[None]) / len(task)
    )


def _source_losses(
    source: Pretrained, labels: int, episodes: int, generator: torch.Generator
) -> Tensor | None:
    """Each penalty's loss when sources play the target of the fold that left their rows out.

    None if no source has rows enough.
    """
    pool, folds, labels = source.pool, len(source.heads), min(labels, _LABELS)
    group = pool.task * folds + pool.fold
    sizes = group.bincount()
    able = (sizes >= 4).nonzero()[:, 0]
    if not len(able) or episodes < 2:
        return None
    able = able[torch.randperm(len(able), generator=generator)]
    enough = able[sizes[able] >= 1.5 * labels]  # these can spare as many labels as the target has
    able = enough if len(enough) >= 6 else able
    chosen = able[torch.arange(episodes) % len(able)]
    index = torch.zeros(episodes, labels + _TEST_ROWS, dtype=torch.long)
    used = torch.zeros(index.shape)
    for episode, own in enumerate(chosen):
        rows = (group == own).nonzero()[:, 0]
        rows = rows[torch.randperm(len(rows), generator=generator)]
        train = min(labels, 2 * len(rows) // 3)
        for start, part in ((0, rows[:train]), (labels, rows[train : train + _TEST_ROWS])):
            index[episode, start : start + len(part)] = part
            used[episode, start : start + len(part)] = 1
    corrector, fold = Corrector(pool.worst, pool.ramps, source.column_scale), chosen % folds
    bands = pool.worst.bands(pool.rows[index], source.hidden[fold])
    weights, (first, rest) = (
        used * bands.rows.weight,
        torch.arange(index.shape[1]).tensor_split([labels]),
    )
    heads = corrector.heads(bands.select(first), source.heads[fold], weights[:, first], generator)
    shares = weights[:, rest] / weights[:, rest].sum(dim=1, keepdim=True)
    return pool.worst.surprise(corrector.total_losses(bands.select(rest), heads, shares)).mean(
        dim=0
    )


def _target_fits(
    rows: Rows,
    folds: Tensor,
    hidden: Hidden,
    pooled: Tensor,
    corrector: Corrector,
    generator: torch.Generator,
) -> tuple[Tensor, Tensor]:
    """For each penalty, the head from all of the target's rows, and its cross-validated loss."""
    held = folds == torch.arange(-1, int(folds.max()) + 1)[:, None]  # the first holds out none
    count, worst = len(held), corrector.worst
    every = torch.arange(len(folds)).expand(count, -1)
    bands = worst.bands(rows[every], hidden[torch.zeros(count, dtype=torch.long)])
    heads = corrector.heads(bands, pooled.expand(count, -1, -1), rows.weight * ~held, generator)
    total = torch.zeros(heads.shape[1])
    for part in torch.arange(len(folds)).split(128):
        weights = (rows.weight * held)[:, part]
        total += corrector.total_losses(bands.select(part), heads, weights).sum(dim=0)
    return heads[0], worst.surprise(total / rows.weight.sum())
