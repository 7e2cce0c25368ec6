"""Task diversity (ν, ε): by the closed form, or over a pool when `evaluation` asks for one."""

import math
from functools import partial
from typing import ClassVar

import torch

from robust_transfer.contracts import Quantity, RunView, Unavailable
from robust_transfer.theory.conditions import require
from robust_transfer_plugins.algorithms.mtrl_theory.classes import source_model, source_networks
from robust_transfer_plugins.quantities.anatomy import single_head
from robust_transfer_plugins.quantities.estimators.diversity import (
    closed_form_diversity,
    damaged_copies,
    pooled_diversity,
)
from robust_transfer_plugins.quantities.estimators.geometry import some_rows
from robust_transfer_plugins.quantities.provenance import estimated
from robust_transfer_plugins.quantities.risk import known_truth
from robust_transfer_plugins.quantities.table import Provider, Table

_POOL_ROWS = 256


@torch.no_grad()
def _closed_form(run: RunView) -> list[Quantity]:
    generator, fitted = run.generator("diversity"), run.shared(source_model)[1]
    if truth := known_truth(run):
        heads, features = truth.source_heads[:, 0], len(truth.basis)
        pair = closed_form_diversity(
            source_heads=heads,
            target_head=truth.target_head[0],
            feature_energy=features,
            generator=generator,
            ridge=0.0 if len(heads) >= features else None,
        )
        return [estimated(e, "none", "the closed form on the true heads: a proxy") for e in pair]
    networks = run.shared(source_networks)
    pair = closed_form_diversity(
        source_heads=fitted,
        target_head=run.shared(single_head).head,
        feature_energy=1 + float(networks.body(networks.x).square().sum(dim=1).mean()),
        generator=generator,
    )
    return [estimated(e, "train", "the closed form on the fitted heads: a proxy") for e in pair]


def _pooled(run: RunView) -> list[Quantity]:
    body = run.shared(source_model)[0]
    setup, generator = run.outline.setup, run.generator("pool")
    if not list(body.parameters()):
        raise Unavailable("the representation has no weights, so its class has one member")
    pair = pooled_diversity(
        reference=body,
        pool=damaged_copies(body, run.effort.diversity_pool, generator),
        sources=[some_rows(task, _POOL_ROWS, generator) for task in run.sources],
        target=some_rows(run.heldout, 4 * _POOL_ROWS, generator),
        threat=setup.threat,
        loss=setup.loss,
        generator=generator,
        norm_limit=setup.head.norm_limit,
    )
    require(pair[0].value > 0, "diverse source tasks")
    if math.isinf(pair[0].value):
        raise Unavailable("no representation in the pool harms the target, so it says nothing of ν")
    return [estimated(e, "heldout", "over a pool of damaged representations") for e in pair]


def _diversity(index: int, run: RunView) -> Quantity:
    return run.shared(_pooled if run.effort.diversity_pool else _closed_form)[index]


_PROVIDERS: dict[str, Provider] = {
    "diversity/nu": partial(_diversity, 0),
    "diversity/eps": partial(_diversity, 1),
}


class Diversity(Table):
    """The first paper's task diversity (ν, ε)."""

    providers = _PROVIDERS
    requested_by: ClassVar = dict.fromkeys(_PROVIDERS, "diversity_pool")


QUANTITIES = dict.fromkeys(_PROVIDERS, Diversity)
