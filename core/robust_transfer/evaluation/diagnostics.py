"""Signs that a robustness figure means less than it seems to."""

import torch
from torch import Tensor

from robust_transfer.contracts import HasAttackStages, Projectable
from robust_transfer.evaluation.search import Search
from robust_transfer.evaluation.subject import Subject, outputs_of

SAME_PREDICTION = "The model makes the same prediction for every row"
_PROBED_ROWS = 64
_COLLAPSED_SPREAD = 0.05  # of a logit over the rows: about a point of probability
_FURTHER_STEPS = (0.2, 0.1, 0.1, 0.05, 0.05)  # as shares of the threat's radius


def is_random(subject: Subject, clean: Tensor) -> bool:
    """Whether a second pass over the same rows gives other outputs, beyond rounding."""
    noise = 1e-5 * float(clean.nan_to_num(0.0, 0.0, 0.0).abs().max())
    return not torch.allclose(subject.clean_outputs(), clean, 0, noise, equal_nan=True)


def diagnose(search: Search, clean: Tensor, certified: Tensor) -> dict[str, str]:
    """A warning for each sign, under a code that does not change between releases."""
    subject, found = search.subject, {}
    if not clean.isfinite().all():
        found["non_finite_outputs"] = (
            "The model's outputs are not finite on some rows. They count as errors."
        )
    if search.random:
        found["random_model"] = (
            "The model is random: the same input gives different outputs. Nothing is certified, "
            "and each error is that of one draw, so the attacked error is only a rough guide."
        )
    if _is_constant(subject, clean):
        found["constant_predictor"] = (
            f"{SAME_PREDICTION}, and a constant predictor's robustness is empty. "
            f"{_cure_for_constant(subject, clean)}"
        )
    # A stronger attack could only break rows that are neither broken nor certified.
    if certified.any() and not _many(~search.broken & ~certified):
        return found
    if (share := _flat_share(subject, ~search.wrong & ~certified)) >= 0.05:
        found["zero_gradients"] = (
            f"The gradient is zero on about {share:.0%} of the rows, which no certificate covers, "
            "so gradient attacks may understate the attacked error."
        )
    # A threat with its own search may need no gradients, and may have no small steps to take.
    if not (search.random or isinstance(subject.threat, HasAttackStages)):
        if count := _missed_by_gradients(search):
            found["gradient_free_wins"] = (
                f"Gradient-free search broke {count} of the rows that gradient attacks could not, "
                "so gradients look masked and the attacked error may be understated. Try "
                "{name: auto, thorough: true}, or an attack made for this model."
            )
        if _still_improving(search, clean, certified):
            found["still_improving"] = (
                "The attack was still improving at its last step, so the attacked error is "
                "understated. Give it more steps, or use {name: auto, thorough: true}."
            )
    return found


def _is_constant(subject: Subject, clean: Tensor) -> bool:
    y = subject.task.y
    if len(y) < 10 or (y == y[0]).all():
        return False
    if subject.scoring.kind == "regression":
        return bool(clean.std() < 1e-3 * y.std())
    predictions = clean.argmax(dim=1) if clean.shape[1] > 1 else clean[:, 0] > 0
    return bool((predictions == predictions[0]).all())


def _cure_for_constant(subject: Subject, clean: Tensor) -> str:
    kind = subject.scoring.kind
    if kind == "regression" or clean.std(dim=0).max() < _COLLAPSED_SPREAD:
        return (
            "Training may have collapsed: try a smaller threat, or for a network in certified "
            "training a larger clean_weight and representation.batch_norm."
        )
    cure = "algorithm.target.class_weight=balanced"
    if kind == "binary":
        cure = "decision.recall or decision.threshold, and name the class in decision.positive"
    return f"Its scores do differ between rows. For a run to find a rarer class, set {cure}."


def _many(rows: Tensor) -> bool:
    """Whether a mask holds at least two rows, and 1% of all."""
    return int(rows.sum()) >= max(2, 0.01 * len(rows))


def _margin_and_slope(subject: Subject, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The smallest margin and its gradient, which is zero where it is missing or NaN."""
    x = x.detach().clone().requires_grad_()
    with torch.enable_grad():
        margin = subject.scoring.margins(outputs_of(subject.model, x), y).min(dim=1).values
        if not margin.requires_grad:
            return margin, torch.zeros_like(x)
        (gradient,) = torch.autograd.grad(margin.sum(), x, materialize_grads=True)
    return margin.detach(), gradient.nan_to_num(0.0)


def _flat_share(subject: Subject, undecided: Tensor) -> float:
    """An estimate of the share of all rows that are undecided and have no usable gradient."""
    rows, flat = undecided.nonzero()[:, 0], 0
    probed = rows[:: -(-len(rows) // _PROBED_ROWS) or 1]
    for _, x, y in subject.batches(probed):
        try:
            flat += int((_margin_and_slope(subject, x, y)[1] == 0).flatten(1).all(dim=1).sum())
        except RuntimeError:  # the model ran without gradients, so its backward pass failed
            return 1.0
    return flat / max(len(probed), 1) * len(rows) / len(undecided)


def _missed_by_gradients(search: Search) -> int:
    """How many rows only gradient-free attacks broke, if at least two and 1% of all."""
    missed = search.without_gradients & ~search.with_gradients
    tried = any(record.gradient_passes for record in [*search.records, *search.loss_records])
    return int(missed.sum()) if tried and _many(missed) else 0


def _still_improving(search: Search, clean: Tensor, certified: Tensor) -> bool:
    """Whether a few more steps from the rows nearest to an error would change the result.

    They would if they break 1% of all rows, or if on half of the rows tried they add a twentieth to
    the attack's progress. The test does not use the attack itself, so it works for any plugin. The
    errors that it finds are not counted.
    """
    subject, threat, scoring = search.subject, search.subject.threat, search.subject.scoring
    records = search.records if scoring.has_errors else search.loss_records
    if not isinstance(threat, Projectable) or not any(r.gradient_passes for r in records):
        return False
    start = scoring.margins(clean, subject.task.y).amin(dim=1)
    undecided = ~search.broken & ~certified if scoring.has_errors else start.isfinite()
    order = (search.margin / start).argsort(stable=True)
    chosen, lowest = order[undecided[order]][: _PROBED_ROWS // 2], search.margin.clone()
    for rows, x, y in subject.batches(chosen):
        point = search.adversarial[rows].to(x)
        _, slope = _margin_and_slope(subject, point, y)
        for share in _FURTHER_STEPS:
            point = threat.project(x, point + share * threat.ascent(point, -slope))
            margin, slope = _margin_and_slope(subject, point, y)
            lowest[rows] = lowest[rows].fmin(margin.cpu())
    gain, progress = (search.margin - lowest)[chosen], (start - search.margin)[chosen]
    gaining = gain > 0.05 * progress + 1e-3 * start[chosen].abs()
    broken = int(scoring.wrong(lowest[chosen]).sum()) if scoring.has_errors else 0
    return broken >= max(2, 0.01 * len(start)) or bool(gaining.sum() > len(chosen) / 2)
