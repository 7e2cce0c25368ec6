"""What the bounds are held against: the generalisation gap and the excess robust risk."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from robust_transfer.bounds.anatomy import anatomy, heads_on
from robust_transfer.bounds.estimators.best import best_head_losses, compare, cross_fitted_losses
from robust_transfer.bounds.estimators.estimate import mean_of
from robust_transfer.bounds.provenance import estimated
from robust_transfer.bounds.quantities import Provider, Quantities
from robust_transfer.contracts import Quantity, Unavailable
from robust_transfer.evaluation import Report, assess
from robust_transfer.randomness import stream

_PLENTY, _EXACT_TEST, _SEARCHED_TEST = 10_000, 2048, 128


def robust_losses(report: Report) -> Tensor:
    if "attacked" not in report.losses:
        raise Unavailable("no attack ran, so the robust loss was not measured")
    return report.losses["attacked"].double().cpu()


def known_truth(known: Quantities) -> Any:
    """The process behind the rows, if it is a shared subspace with a head for each task."""
    truth = known.evidence.truth
    names = ("basis", "source_heads", "target_head", "draw")
    return truth if all(hasattr(truth, name) for name in names) else None


def _gap(known: Quantities) -> Quantity:
    heldout = robust_losses(known.evidence.report("heldout"))
    gap = mean_of(heldout - robust_losses(known.evidence.report("train")).mean())
    return estimated(gap, "heldout", "attacked loss on the held-out rows, less that in training")


def _on_truth(known: Quantities, truth: Any) -> list[Quantity]:
    """The rival is the best head on the true subspace, or beside the auxiliary models."""
    evidence, parts = known.evidence, known.shared(anatomy)
    setup, rows = evidence.outline.setup, stream(evidence.plan.seed, "bounds", "fresh rows")
    size = _EXACT_TEST if parts.affine else _SEARCHED_TEST
    test = truth.draw("target", truth.target_head, size, rows)
    own = heads_on(known, test).losses(parts.head[None])[0]
    if len(own) < size:
        raise Unavailable("the inputs are too wide to fit the best head cheaply")
    body: nn.Module = parts.body
    if "hypothesis" in evidence.outline.facts:
        limit: float | None = known.get("hypothesis/comparator_penalty").value ** 0.5
        note = "on fresh rows, against the best hypothesis whose squared norm is at most τ"
    else:
        subspace = nn.Linear(truth.basis.shape[1], len(truth.basis), bias=False, device="meta")
        subspace.weight = nn.Parameter(truth.basis.to(parts.head), requires_grad=False)
        body, limit = subspace, setup.head.norm_limit
        note = "on fresh rows, against the best head on the true representation"
    cheap = body is not parts.body or parts.affine
    rival = best_head_losses(
        body=body,
        plenty=truth.draw("target", truth.target_head, _PLENTY if cheap else 1000, rows),
        test=test,
        threat=setup.threat,
        loss=setup.loss,
        generator=evidence.generator("best head"),
        norm_limit=limit,
        auxiliary=parts.auxiliary,
    )
    found = compare(own, rival)
    return [estimated(e, "none", note) for e in (found.best_risk, found.excess_risk)]


def _on_more_data(known: Quantities) -> list[Quantity]:
    evidence, heldout = known.evidence, known.evidence.task("heldout")
    if len(heldout) < 2:
        raise Unavailable("it takes two held-out rows or more")
    plan = replace(evidence.plan, seek_errors=False)
    rival = cross_fitted_losses(
        learn=lambda rows: evidence.refit(rows, "more data"),
        losses=lambda model, rows: robust_losses(assess(model, rows, plan)),
        train=evidence.train,
        heldout=heldout,
    )
    found = compare(robust_losses(evidence.report("heldout")), rival)
    rows = len(evidence.train) + len(heldout) // 2
    note = f"against the same algorithm trained on more data ({rows:,} rows), not the class's best"
    return [estimated(e, "heldout", note) for e in (found.best_risk, found.excess_risk)]


def _comparison(known: Quantities) -> list[Quantity]:
    if truth := known_truth(known):
        with torch.no_grad():
            return _on_truth(known, truth)
    if known.evidence.effort.best_in_class:
        return _on_more_data(known)
    raise Unavailable("it takes evaluation.best_in_class=true")


def _comparator_risk(known: Quantities) -> Quantity:
    """The best risk in the class, or failing that the risk of the one member at hand."""
    try:
        return known.get("target/best_risk")
    except Unavailable:
        if known.evidence.heldout is None:
            return known.get("target/training_risk")
    risk = mean_of(robust_losses(known.evidence.report("heldout")), "up").at_least(0.0)
    return estimated(risk, "heldout", "the model's own attacked loss, in place of the best")


PROVIDERS: dict[str, Provider] = {
    "target/gap": _gap,
    "target/best_risk": lambda known: known.shared(_comparison)[0],
    "target/excess_risk": lambda known: known.shared(_comparison)[1],
    "target/comparator_risk": _comparator_risk,
}
