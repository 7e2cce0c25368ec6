"""The excess robust risk, which several bounds are held against."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import nn

from robust_transfer.contracts import Quantity, RunView, SharedSubspace, Task, Unavailable
from robust_transfer.randomness import stream
from robust_transfer.theory.estimate import mean_of
from robust_transfer_plugins.quantities.anatomy import (
    Anatomy,
    anatomy,
    cheap_rows,
    heads_on,
    single_head,
)
from robust_transfer_plugins.quantities.estimators.best import (
    best_head_losses,
    compare,
    cross_fitted_losses,
)
from robust_transfer_plugins.quantities.estimators.geometry import some_rows
from robust_transfer_plugins.quantities.provenance import estimated
from robust_transfer_plugins.quantities.table import Provider, Table

_PLENTY, _EXACT_TEST, _SEARCHED_TEST = 10_000, 2048, 128
_RIVAL_ROWS = 512


def known_truth(run: RunView) -> Any:
    """The process behind the rows, if it is a shared subspace with a head for each task."""
    return run.truth if isinstance(run.truth, SharedSubspace) else None


def _on_truth(run: RunView, rival: Anatomy, limit: float | None, note: str) -> list[Quantity]:
    """The rival is the best head of at most that norm, on its own features."""
    truth, parts = run.truth, run.shared(anatomy)
    setup, rows = run.outline.setup, stream(run.seed, "bounds", "fresh rows")
    size = _EXACT_TEST if parts.affine else _SEARCHED_TEST
    test = truth.draw("target", truth.target_head, size, rows)
    own = heads_on(run, parts, test).losses(parts.head[None])[0]
    if len(own) < size:
        raise Unavailable("the inputs are too wide to fit the best head cheaply")
    losses = best_head_losses(
        body=rival.body,
        plenty=truth.draw("target", truth.target_head, _PLENTY if rival.affine else 1000, rows),
        test=test,
        threat=setup.threat,
        loss=setup.loss,
        generator=run.generator("best head"),
        norm_limit=limit,
        auxiliary=rival.auxiliary,
        like=parts.head,
    )
    found = compare(own, losses)
    return [estimated(e, "none", note) for e in (found.best_risk, found.excess_risk)]


def _heldout_losses(run: RunView) -> torch.Tensor:
    losses = run.report("heldout").losses
    if "attacked" not in losses:
        raise Unavailable("no attack ran, so the robust loss was not measured")
    return losses["attacked"].double().cpu()


def _on_real_data(run: RunView, parts: Anatomy, limit: float) -> list[Quantity]:
    """The rival is a head on the model's own features that also saw half of the held-out rows."""
    setup, generator = run.outline.setup, run.generator("rival head")
    most = cheap_rows(parts, run.train, many=True)
    most = most if parts.affine else min(most, _RIVAL_ROWS)
    train, heldout = (some_rows(task, most, generator) for task in (run.train, _heldout(run)))
    seen = torch.arange(len(heldout)) % 2 == 1
    shown, test = heldout.select(seen), heldout.select(~seen)
    x, y = torch.cat([train.inputs(), shown.inputs()]), torch.cat([train.y, shown.y])
    with torch.no_grad():
        own = heads_on(run, parts, test, many=True).losses(parts.head[None])[0]
        rival = best_head_losses(
            body=parts.body,
            plenty=Task(train.name, x, y, train.classes),
            test=test,
            threat=setup.threat,
            loss=setup.loss,
            generator=generator,
            norm_limit=limit,
            auxiliary=parts.auxiliary,
            like=parts.head,
            aim=parts.head,
        )
    found = compare(own, rival)
    if float(parts.head.norm()) <= limit * (1 + 1e-5):  # the model is a rival too
        best = min(found.best_risk, compare(own, own).best_risk, key=lambda risk: risk.value)
        found = replace(found, best_risk=best, excess_risk=found.excess_risk.at_least(0.0))
    note = f"against a head on the same features, fitted on {len(y):,} rows, not the class's best"
    return [estimated(e, "heldout", note) for e in (found.best_risk, found.excess_risk)]


def _heldout(run: RunView) -> Task:
    if len(run.heldout) < 2:
        raise Unavailable("it takes two held-out rows or more")
    return run.heldout


def _on_more_data(run: RunView) -> list[Quantity]:
    heldout = _heldout(run)
    rival = cross_fitted_losses(
        learn=lambda rows: run.refit(rows, "more data"),
        losses=run.attacked_losses,
        train=run.train,
        heldout=heldout,
    )
    found = compare(_heldout_losses(run), rival)
    rows = len(run.train) + len(heldout) // 2
    note = f"against the same algorithm trained on more data ({rows:,} rows), not the class's best"
    return [estimated(e, "heldout", note) for e in (found.best_risk, found.excess_risk)]


def _against_hypotheses(run: RunView) -> list[Quantity]:
    """The second paper's comparator."""
    if not known_truth(run) and run.effort.best_in_class:
        return run.shared(_on_more_data)
    limit = run.get("hypothesis/comparator_penalty").value ** 0.5
    if not known_truth(run):
        return _on_real_data(run, run.shared(anatomy), limit)
    note = "on fresh rows, against the best hypothesis whose squared norm is at most τ"
    with torch.no_grad():
        return _on_truth(run, run.shared(anatomy), limit, note)


def _against_best(run: RunView) -> list[Quantity]:
    """The first paper's comparator, unless the run only adds a hypothesis to auxiliary models."""
    if "hypothesis" in run.outline.facts and not run.source_parts.heads:
        return run.shared(_against_hypotheses)
    if not (truth := known_truth(run)):
        if run.effort.best_in_class:
            return run.shared(_on_more_data)
        return _on_real_data(run, run.shared(single_head), run.get("target/head_norm").value)
    head = run.shared(anatomy).head
    subspace = nn.Linear(truth.basis.shape[1], len(truth.basis), bias=False, device="meta")
    subspace.weight = nn.Parameter(truth.basis.to(head), requires_grad=False)
    note = "on fresh rows, against the best head on the true representation"
    with torch.no_grad():
        return _on_truth(run, Anatomy(subspace, head), run.outline.setup.head.norm_limit, note)


def _comparator_risk(run: RunView) -> Quantity:
    """The best risk in the class, or failing that the risk of the one member at hand."""
    with suppress(Unavailable):
        return run.get("target/best_risk")
    try:
        run.get("heldout/rows")
    except Unavailable:
        return run.get("target/training_risk")
    risk = mean_of(_heldout_losses(run), "up").at_least(0.0)
    return estimated(risk, "heldout", "the model's own attacked loss, in place of the best")


_PROVIDERS: dict[str, Provider] = {
    "target/best_risk": lambda run: run.shared(_against_best)[0],
    "target/excess_risk": lambda run: run.shared(_against_best)[1],
    "target/comparator_risk": _comparator_risk,
    "hypothesis/excess_risk": lambda run: run.shared(_against_hypotheses)[1],
}


class ExcessRisk(Table):
    """The least robust risk in the model's class, and the model's excess over it."""

    providers = _PROVIDERS
    requested_by: ClassVar = dict.fromkeys(
        ("target/best_risk", "target/excess_risk"), "best_in_class"
    )


QUANTITIES = dict.fromkeys(_PROVIDERS, ExcessRisk)
