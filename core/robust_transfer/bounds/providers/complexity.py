"""Rademacher complexities of the first paper's classes: clean, robust and local.

Signs are fitted on a subsample when the rows are many. The result is then carried to all rows at
the rate 1 / √n. A class that has nearly memorised the subsample falls more slowly than that, so
this too errs down.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Literal

import torch
from torch import nn

from robust_transfer.bounds.anatomy import anatomy, training_heads, training_inputs
from robust_transfer.bounds.estimators.estimate import Estimate, mean_of
from robust_transfer.bounds.estimators.geometry import exact_ball
from robust_transfer.bounds.estimators.networks import NetworkClass, network_complexity
from robust_transfer.bounds.estimators.rademacher import head_complexity
from robust_transfer.bounds.provenance import derived, estimated
from robust_transfer.bounds.providers.classes import ROWS, SIDES, Side, product, source_networks
from robust_transfer.bounds.quantities import Provider, Quantities
from robust_transfer.contracts import Quantity, Scoring
from robust_transfer.nn import is_affine
from robust_transfer.theory.fixed_point import envelope_fixed_point
from robust_transfer.theory.linear_complexity import robust_linear_complexity

HEAD_DRAWS = 8
"""Heads are cheap, so they get this many times `evaluation.sign_draws`."""
_SIZE = {"source": "source/rows", "target": "train/rows"}


def at_all_rows(estimate: Estimate, used: float, rows: float, side: Side) -> Quantity:
    note = "by fitting signs"
    if used < rows:
        note += f" on {used:g} of a task's {rows:g} rows, carried to all at the rate 1/√n"
    return estimated(estimate.scaled(math.sqrt(used / rows)), ROWS[side], note)


def _networks(known: Quantities) -> NetworkClass:
    constrain = getattr(known.evidence.outline.setup.representation, "constrain", None)

    def keep_in_class(body: nn.Module) -> None:
        if constrain and isinstance(body, nn.Sequential):
            constrain(body[-1])

    return replace(
        known.shared(source_networks),
        head_norm=known.get("source/head_norm").value,
        feature_norm=known.get("source/feature_norm").value,
        constrain=keep_in_class,
    )


def _fitted(
    side: Side,
    known: Quantities,
    of: Literal["outputs", "clean_losses", "robust_losses"] = "robust_losses",
    level: float = math.inf,
) -> Quantity:
    evidence, draws = known.evidence, known.evidence.effort.sign_draws
    generator = evidence.generator(f"{side} signs")
    if side == "source":
        networks = known.shared(_networks)
        used = len(networks.x) / len(networks.heads)
        found = network_complexity(
            networks, of=of, generator=generator, risk_level=level, draws=draws
        )
    else:
        heads = known.shared(training_heads)
        used = len(heads.y)
        found = head_complexity(
            heads,
            norm_limit=known.get("target/head_norm").value,
            generator=generator,
            robust=of == "robust_losses",
            risk_level=level,
            start=known.shared(anatomy).head if level < math.inf else None,
            draws=HEAD_DRAWS * draws,
        )
    return at_all_rows(found, used, known.get(_SIZE[side]).value, side)


def _training_risk(side: Side, known: Quantities) -> Quantity:
    if side == "source":
        losses = known.shared(_networks).attacked(known.evidence.generator("source risk"))[1]
    else:
        losses = known.shared(training_heads).losses(known.shared(anatomy).head[None])[0]
    note = "the trained model's robust loss on its own training rows"
    return estimated(mean_of(losses.detach().cpu(), "down").at_least(0.0), ROWS[side], note)


def _risk_level(side: Side, known: Quantities) -> Quantity:
    """Any level would do. This one leaves room around the trained model."""
    level = max(2 * known.get(f"{side}/training_risk").value, 1e-6)
    return Quantity(level, "exact", rows=ROWS[side], note="twice the trained model's robust loss")


def _local_complexity(side: Side, known: Quantities) -> Quantity:
    return _fitted(side, known, level=known.get(f"{side}/risk_level").value)


def _predictor_complexity(side: Side, known: Quantities) -> Quantity:
    """Worst-case and absolute-valued. Each task has a head of its own, so n counts, not n t."""
    outputs = product(known, f"{side}/head_norm", f"{side}/feature_norm")
    of_heads = outputs.value / math.sqrt(known.get(_SIZE[side]).value)
    if side == "source" and not is_affine(known.shared(source_networks).body):
        fitted = _fitted(side, known, "outputs")
        if fitted.value > of_heads:
            return fitted
    return derived(of_heads, outputs, note="head norm × feature norm / √n")


def _loss_complexity(side: Side, known: Quantities) -> Quantity:
    """By contraction: 2 L R + (the loss of the output 0) / √N."""
    evidence = known.evidence
    parents = [known.get(f"{side}/{name}") for name in ("loss_lipschitz", "predictor_complexity")]
    scoring = Scoring(evidence.train.kind, evidence.outline.setup.loss)
    tasks = evidence.sources if side == "source" else [evidence.train]
    at_zero = max(float(scoring.losses(torch.zeros(len(t), 1), t.y).max()) for t in tasks)
    rows = known.get("source/all_rows" if side == "source" else "train/rows").value
    value = 2 * parents[0].value * parents[1].value + at_zero / math.sqrt(rows)
    return derived(value, *parents, note="from the predictors', by contraction")


def _class_complexity(side: Side, known: Quantities) -> Quantity:
    """Of the robust losses: the closed form for a linear model under a ball, else the fit."""
    threat, x = known.evidence.outline.setup.threat, known.shared(training_inputs)
    linear = known.shared(anatomy).affine and not known.get("representation/lipschitz").optimistic
    if not linear or exact_ball(threat, x) is None:
        return known.get(f"{side}/robust_complexity")
    names = (f"{side}/loss_lipschitz", f"{side}/head_norm", f"{side}/feature_norm")
    slope, head, features, radius = (known.get(n) for n in (*names, "representation/radius"))
    margins = robust_linear_complexity(
        weight_radius=head.value,
        input_rms_norm=features.value,
        samples=known.get(_SIZE[side]).value,
        dimension=1,
        radius=radius.value,
        order=2,
    )
    note = "the closed form for linear models, one task at a time"
    return derived(slope.value * margins.total, slope, head, features, radius, note=note)


def _slope(side: Side, known: Quantities) -> Quantity:
    """K = √(r* / b), where r* is the fixed point of √b × the local complexity."""
    bound, level = known.get(f"{side}/loss_bound"), known.get(f"{side}/risk_level").value
    fits = [known.get(f"{side}/{name}_complexity") for name in ("local", "robust")]
    fixed_point = envelope_fixed_point(
        levels=[level, bound.value], values=[math.sqrt(bound.value) * fit.value for fit in fits]
    )
    note = "from the least sub-root function above the local complexity at two levels"
    return derived(math.sqrt(fixed_point / bound.value), *fits, note=note)


_BY_SIDE: dict[str, Callable[[Side, Quantities], Quantity]] = {
    "robust_complexity": _fitted,
    "clean_complexity": lambda side, known: _fitted(side, known, "clean_losses"),
    "local_complexity": _local_complexity,
    "training_risk": _training_risk,
    "risk_level": _risk_level,
    "predictor_complexity": _predictor_complexity,
    "loss_complexity": _loss_complexity,
    "class_complexity": _class_complexity,
    "slope": _slope,
}
PROVIDERS: dict[str, Provider] = {
    f"{side}/{name}": partial(provider, side)
    for side in SIDES
    for name, provider in _BY_SIDE.items()
}
