"""Rademacher complexities of MTRL's classes of models: clean, robust and local.

The inputs of a bound fit signs on a subsample when the rows are many, and carry the result to all
rows at the rate 1 / √n. That rate is an assumption, so the measurements beside a bound do without
it. They hold the representation fixed, which is cheap enough to fit heads on a task's full rows.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from robust_transfer.contracts import Constrained, Quantity, RunView, Scoring
from robust_transfer.nn import is_affine
from robust_transfer.solvers.affine import exact_ball
from robust_transfer.theory.estimate import mean_of
from robust_transfer.theory.fixed_point import envelope_fixed_point
from robust_transfer.theory.linear_complexity import robust_linear_complexity
from robust_transfer_plugins.algorithms.mtrl_theory.classes import (
    ROWS,
    SIDES,
    Side,
    configured_part,
    source_model,
    source_networks,
)
from robust_transfer_plugins.quantities.anatomy import (
    HEAD_DRAWS,
    Anatomy,
    heads_on,
    made_up_inputs,
    single_head,
)
from robust_transfer_plugins.quantities.estimators.heads import HeadClass
from robust_transfer_plugins.quantities.estimators.networks import NetworkClass, network_complexity
from robust_transfer_plugins.quantities.estimators.rademacher import head_complexity
from robust_transfer_plugins.quantities.provenance import (
    beside,
    carried_to_all_rows,
    derived,
    estimated,
    floor_on_all_rows,
    product,
)
from robust_transfer_plugins.quantities.table import Provider, Table

_SIZE = {"source": "source/rows", "target": "train/rows"}
_MEASURING_DRAWS, _MEASURING_STEPS = 2, 30


def _training_heads(run: RunView) -> HeadClass:
    return heads_on(run, run.shared(single_head), run.train)


def _networks(run: RunView) -> NetworkClass:
    representation = run.outline.setup.representation
    configured = configured_part(run, run.shared(source_networks).body) is not None

    def keep_in_class(body: nn.Module) -> None:
        if configured and isinstance(representation, Constrained):
            assert isinstance(body, nn.Sequential)
            representation.constrain(body[-1])

    return replace(
        run.shared(source_networks),
        head_norm=run.get("source/head_norm").value,
        feature_norm=run.get("source/feature_norm").value,
        constrain=keep_in_class,
    )


def _fitted(
    side: Side,
    run: RunView,
    of: Literal["outputs", "clean_losses", "robust_losses"] = "robust_losses",
    level: float = math.inf,
) -> Quantity:
    draws = run.effort.sign_draws
    generator = run.generator(f"{side} signs")
    if side == "source":
        networks = run.shared(_networks)
        used = len(networks.x) / len(networks.heads)
        found = network_complexity(
            networks, of=of, generator=generator, risk_level=level, draws=draws
        )
    else:
        heads = run.shared(_training_heads)
        used = len(heads.y)
        found = head_complexity(
            heads,
            norm_limit=run.get("target/head_norm").value,
            generator=generator,
            robust=of == "robust_losses",
            risk_level=level,
            start=run.shared(single_head).head if level < math.inf else None,
            draws=HEAD_DRAWS * draws,
        )
    return carried_to_all_rows(found, used, run.get(_SIZE[side]).value, ROWS[side])


def _robust_complexity(side: Side, run: RunView) -> Quantity:
    if side == "target":
        beside(run, "target/clean_complexity")
    return _fitted(side, run)


def _sampled_tasks(side: Side, run: RunView) -> list[tuple[HeadClass, Tensor, int]]:
    """The heads on the trained representation, the trained head and the rows, for a few tasks."""
    if side == "target":
        tasks = [(run.shared(single_head), run.train)]
    else:
        (body, heads), generator = run.shared(source_model), run.generator("measured tasks")
        order = torch.randperm(len(heads), generator=generator, device=generator.device)
        chosen = order[: max(run.effort.sign_draws, 2)].tolist()
        tasks = [(Anatomy(body, heads[index]), run.sources[index]) for index in chosen]
    return [(heads_on(run, parts, task, many=True), parts.head, len(task)) for parts, task in tasks]


_SAMPLED_TASKS = {side: partial(_sampled_tasks, side) for side in SIDES}


def _measured(local: bool, side: Side, run: RunView) -> Quantity:
    """On a fixed representation each task picks its own head, so the tasks' values average."""
    if side == "target" and len(run.shared(_training_heads).y) == len(run.train):
        return run.get("target/local_complexity" if local else "target/robust_complexity")
    room = run.get(f"{side}/risk_level").value / 2 if local else math.inf
    generator, found = run.generator(f"measured {side} signs"), []
    for heads, trained, rows in run.shared(_SAMPLED_TASKS[side]):
        fit = head_complexity(
            heads,
            norm_limit=run.get(f"{side}/head_norm").value,
            generator=generator,
            risk_level=float(heads.losses(trained[None]).detach().mean()) + room,
            start=trained if local else None,
            draws=_MEASURING_DRAWS * run.effort.sign_draws,
            steps=_MEASURING_STEPS,
        )
        found.append(floor_on_all_rows(fit, len(heads.y), rows, ROWS[side]))
    if len(found) == 1:
        return found[0]
    note = f"{found[0].note}, with the representation fixed, in {len(found)} of the tasks"
    return estimated(mean_of([q.value for q in found], "down").at_least(0.0), "source", note)


def _training_risk(side: Side, run: RunView) -> Quantity:
    if side == "source":
        losses = run.shared(_networks).attacked(run.generator("source risk"))[1]
    else:
        losses = run.shared(_training_heads).losses(run.shared(single_head).head[None])[0]
    note = "the trained model's robust loss on its own training rows"
    return estimated(mean_of(losses.detach().cpu(), "down").at_least(0.0), ROWS[side], note)


def _risk_level(side: Side, run: RunView) -> Quantity:
    """Any level would do. This one leaves room around the trained model."""
    level = max(2 * run.get(f"{side}/training_risk").value, 1e-6)
    return Quantity(level, "exact", rows=ROWS[side], note="twice the trained model's robust loss")


def _local_complexity(side: Side, run: RunView) -> Quantity:
    return _fitted(side, run, level=run.get(f"{side}/risk_level").value)


def _predictor_complexity(side: Side, run: RunView) -> Quantity:
    """Worst-case and absolute-valued. Each task has a head of its own, so n counts, not n t."""
    outputs = product(run, f"{side}/head_norm", f"{side}/feature_norm")
    of_heads = outputs.value / math.sqrt(run.get(_SIZE[side]).value)
    if side == "source" and not is_affine(run.shared(source_networks).body):
        fitted = _fitted(side, run, "outputs")
        if fitted.value > of_heads:
            return fitted
    return derived(of_heads, outputs, note="head norm × feature norm / √n")


def _loss_complexity(side: Side, run: RunView) -> Quantity:
    """By contraction: 2 L R + (the loss of the output 0) / √N."""
    parents = [run.get(f"{side}/{name}") for name in ("loss_lipschitz", "predictor_complexity")]
    scoring = Scoring(run.outline.kind, run.outline.setup.loss)
    tasks = run.sources if side == "source" else [run.train]
    at_zero = max(float(scoring.losses(torch.zeros(len(t), 1), t.y).max()) for t in tasks)
    rows = run.get("source/all_rows" if side == "source" else "train/rows").value
    value = 2 * parents[0].value * parents[1].value + at_zero / math.sqrt(rows)
    return derived(value, *parents, note="from the predictors', by contraction")


def _class_complexity(side: Side, run: RunView) -> Quantity:
    """Of the robust losses: the closed form for a linear model under a ball, else the fit."""
    threat, x = run.outline.setup.threat, made_up_inputs(run)
    linear = run.shared(single_head).affine and not run.get("representation/lipschitz").optimistic
    if not linear or exact_ball(threat, x) is None:
        return run.get(f"{side}/robust_complexity")
    names = (f"{side}/loss_lipschitz", f"{side}/head_norm", f"{side}/feature_norm")
    slope, head, features, radius = (run.get(n) for n in (*names, "representation/radius"))
    margins = robust_linear_complexity(
        weight_radius=head.value,
        input_rms_norm=features.value,
        samples=run.get(_SIZE[side]).value,
        dimension=1,
        radius=radius.value,
        order=2,
    )
    note = "the closed form for linear models, one task at a time"
    return derived(slope.value * margins.total, slope, head, features, radius, note=note)


def _slope(side: Side, run: RunView) -> Quantity:
    """K = √(r* / b), where r* is the fixed point of √b × the local complexity."""
    bound, level = run.get(f"{side}/loss_bound"), run.get(f"{side}/risk_level").value
    fits = [run.get(f"{side}/{name}_complexity") for name in ("local", "robust")]
    fixed_point = envelope_fixed_point(
        levels=[level, bound.value], values=[math.sqrt(bound.value) * fit.value for fit in fits]
    )
    note = "from the least sub-root function above the local complexity at two levels"
    return derived(math.sqrt(fixed_point / bound.value), *fits, note=note)


_BY_SIDE: dict[str, Callable[[Side, RunView], Quantity]] = {
    "robust_complexity": _robust_complexity,
    "clean_complexity": lambda side, run: _fitted(side, run, "clean_losses"),
    "local_complexity": _local_complexity,
    "measured_complexity": partial(_measured, False),
    "measured_local_complexity": partial(_measured, True),
    "training_risk": _training_risk,
    "risk_level": _risk_level,
    "predictor_complexity": _predictor_complexity,
    "loss_complexity": _loss_complexity,
    "class_complexity": _class_complexity,
    "slope": _slope,
}
_PROVIDERS: dict[str, Provider] = {
    f"{side}/{name}": partial(provider, side)
    for side in SIDES
    for name, provider in _BY_SIDE.items()
}


class Complexities(Table):
    """Rademacher complexities of the first paper's classes: clean, robust and local."""

    providers = _PROVIDERS


QUANTITIES = dict.fromkeys(_PROVIDERS, Complexities)
