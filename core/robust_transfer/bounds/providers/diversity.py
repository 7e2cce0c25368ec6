"""Task diversity (ν, ε): by the closed form, or over a pool when `evaluation` asks for one."""

import math
from functools import partial

import torch

from robust_transfer.bounds.anatomy import anatomy
from robust_transfer.bounds.estimators.diversity import (
    closed_form_diversity,
    damaged_copies,
    pooled_diversity,
)
from robust_transfer.bounds.estimators.geometry import some_rows
from robust_transfer.bounds.provenance import estimated
from robust_transfer.bounds.providers.classes import source_heads, source_model, source_networks
from robust_transfer.bounds.providers.risk import known_truth
from robust_transfer.bounds.quantities import Provider, Quantities
from robust_transfer.contracts import Quantity, Unavailable
from robust_transfer.theory.conditions import require

_POOL_ROWS = 256


@torch.no_grad()
def _closed_form(known: Quantities) -> list[Quantity]:
    evidence = known.evidence
    generator, fitted = evidence.generator("diversity"), source_heads(known)
    if truth := known_truth(known):
        heads, features = truth.source_heads[:, 0], len(truth.basis)
        pair = closed_form_diversity(
            source_heads=heads,
            target_head=truth.target_head[0],
            feature_energy=features,
            generator=generator,
            ridge=0.0 if len(heads) >= features else None,
        )
        return [estimated(e, "none", "the closed form on the true heads: a proxy") for e in pair]
    networks = known.shared(source_networks)
    pair = closed_form_diversity(
        source_heads=fitted,
        target_head=known.shared(anatomy).head,
        feature_energy=1 + float(networks.body(networks.x).square().sum(dim=1).mean()),
        generator=generator,
    )
    return [estimated(e, "train", "the closed form on the fitted heads: a proxy") for e in pair]


def _pooled(known: Quantities) -> list[Quantity]:
    evidence, body = known.evidence, known.shared(source_model).body
    setup, generator = evidence.outline.setup, evidence.generator("pool")
    if not list(body.parameters()):
        raise Unavailable("the representation has no weights, so its class has one member")
    pair = pooled_diversity(
        reference=body,
        pool=damaged_copies(body, evidence.effort.diversity_pool, generator),
        sources=[some_rows(task, _POOL_ROWS, generator) for task in evidence.sources],
        target=some_rows(evidence.task("heldout"), 4 * _POOL_ROWS, generator),
        threat=setup.threat,
        loss=setup.loss,
        generator=generator,
        norm_limit=setup.head.norm_limit,
    )
    require(pair[0].value > 0, "diverse source tasks")
    if math.isinf(pair[0].value):
        raise Unavailable("no representation in the pool harms the target, so it says nothing of ν")
    return [estimated(e, "heldout", "over a pool of damaged representations") for e in pair]


def _diversity(index: int, known: Quantities) -> Quantity:
    return known.shared(_pooled if known.evidence.effort.diversity_pool else _closed_form)[index]


PROVIDERS: dict[str, Provider] = {
    "diversity/nu": partial(_diversity, 0),
    "diversity/eps": partial(_diversity, 1),
}
