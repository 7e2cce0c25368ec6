"""One evaluation: clean outputs, then certificates, then attacks, each checking the other."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from robust_transfer.adapter import full_precision
from robust_transfer.attacking import at_rest
from robust_transfer.contracts import (
    AdvisingCertifier,
    Attack,
    Certifier,
    ChecksInputs,
    Loss,
    RefutingCertifier,
    Scoring,
    StagedAttack,
    Task,
    Threat,
)
from robust_transfer.evaluation.chunks import assess_in_chunks
from robust_transfer.evaluation.curve import threats_by_size
from robust_transfer.evaluation.diagnostics import diagnose, is_random
from robust_transfer.evaluation.proofs import audit, prove, usable
from robust_transfer.evaluation.report import CurvePoint, Report, Standing
from robust_transfer.evaluation.search import Search
from robust_transfer.evaluation.smoothed import assess_smoothed
from robust_transfer.evaluation.subject import Subject
from robust_transfer.evaluation.voting import smoothing_for
from robust_transfer.randomness import isolated
from robust_transfer.registry import Registry


@dataclass(frozen=True, eq=False)
class Plan:
    """The threat, attacks, certifiers and other settings of one evaluation."""

    threat: Threat
    attacks: Sequence[Attack]
    certifiers: Sequence[Certifier]
    registry: Registry
    loss: Loss | None = None
    tolerance: float | None = None
    batch_size: int = 256
    seed: int = 0
    seek_errors: bool = True
    """False skips the search for errors: only the search for a high loss runs."""
    tighten: bool = True
    """False keeps only the first certifier, which is the cheapest."""
    curve: Sequence[float] | bool = False
    """Other values of eps at which to measure the errors. True: from 0 to twice the threat's."""
    train: Task | None = None
    """Rows for the attacks that are fitted first. They must not be held-out rows."""
    keep_adversarial: bool = False
    """Keep the worst input of every streamed row, not only of a sample."""


def assess(model: nn.Module, task: Task, plan: Plan) -> Report:
    """Evaluate the model on the task. The model and the global random state stay as they were."""
    if smoothing := smoothing_for(plan.certifiers, plan.threat, task):
        plan = replace(plan, certifiers=[smoothing])  # a curve then keeps the same noise
    if task.lazy:
        return assess_in_chunks(
            lambda chunk: _assess_chunk(model, chunk, plan), model, task, plan.keep_adversarial
        )
    with (
        torch.inference_mode(False),
        isolated(plan.seed, "assess"),
        at_rest(model),
        full_precision(),
    ):
        tolerance = plan.tolerance if task.kind == "regression" else None
        scoring = Scoring(task.kind, plan.loss, tolerance)
        subject = Subject(model, task, plan.threat, scoring, plan.batch_size)
        return _with_curve(subject, plan) if plan.curve else _assess(subject, plan, None)


def _assess_chunk(model: nn.Module, chunk: Task, plan: Plan) -> Report:
    if isinstance(plan.threat, ChecksInputs):  # only a sample may have been checked so far
        plan.threat.check(replace(chunk, x=chunk.extremes()).inputs())
    return assess(model, chunk, plan)


def _with_curve(subject: Subject, plan: Plan) -> Report:
    """Each size starts from the inputs found for the one before, so that errors never fall."""
    own, threats = threats_by_size(plan.threat, plan.curve, subject.scoring)
    errors_only = replace(subject, scoring=replace(subject.scoring, loss=None))
    points, known = [], None
    for size, threat in threats.items():
        if size == own:
            report = headline = _assess(subject, plan, known)
        else:
            report = _assess(replace(errors_only, threat=threat), plan, known)
        points.append(CurvePoint(size, report.attacked_error, report.certified_error))
        known = report.adversarial
    return replace(headline, curve=tuple(points))


def _assess(subject: Subject, plan: Plan, known: Tensor | None) -> Report:
    """`known` holds inputs from an earlier search, used where the threat allows them."""
    if smoothing := smoothing_for(plan.certifiers, plan.threat, subject.task):
        return assess_smoothed(subject, smoothing, plan, known)
    scoring = subject.scoring
    clean = subject.clean_outputs()
    random = is_random(subject, clean)  # a proof about one draw says nothing of the next
    certifiers, warnings = usable(() if random else plan.certifiers, subject, plan.registry)
    certifiers = certifiers if plan.tighten else certifiers[:1]
    proofs = prove(subject, certifiers, clean) if certifiers else None
    certified = proofs.certified if proofs else torch.zeros(len(clean), dtype=torch.bool)

    worst = scoring.worst_losses(proofs.lower) if proofs else None
    search, standings = _attack(subject, plan, clean, random, certified, worst, known)
    if proofs and proofs.points is not None and _counts_counterexamples(plan):
        search.adopt(proofs.points)
    losses = {}
    if scoring.loss is not None:
        losses["clean"] = scoring.losses(clean, subject.task.y)
    if scoring.loss is not None and plan.attacks:
        losses["attacked"] = search.loss

    if proofs:
        audit(subject, proofs, search.adversarial)
        certified = certified & ~search.broken & scoring.has_errors
        if worst is not None and worst.isfinite().all():
            losses["certified"] = worst.maximum(search.loss.double())  # equal but for rounding

    def rate(flags: Tensor, computed: object = True) -> float | None:
        return int(flags.sum()) / len(flags) if scoring.has_errors and computed else None

    last = certifiers[-1][1].certifier if certifiers else None
    diagnostics = diagnose(search, clean, certified)
    means = {name: float(values.double().mean()) for name, values in losses.items()}
    return Report(
        clean_error=rate(search.wrong),
        attacked_error=rate(search.broken, plan.attacks),
        certified_error=rate(~certified, proofs),
        clean_loss=means.get("clean"),
        attacked_loss=means.get("attacked"),
        certified_loss=means.get("certified"),
        adversarial=search.adversarial,
        certified=certified,
        wrong=search.wrong,
        broken=search.broken,
        outputs=clean,
        losses=losses,
        attacks=tuple(search.records),
        certifiers=proofs.names if proofs else (),
        warnings=tuple(dict.fromkeys([*warnings, *search.warnings, *diagnostics.values()])),
        diagnostics=tuple(diagnostics),
        loss_attacks=tuple(search.loss_records),
        certified_margins=scoring.worst_margin(proofs.safe) if proofs else None,
        standings=tuple(standings),
        next_step=last.advice() if isinstance(last, AdvisingCertifier) else "",
    )


def _counts_counterexamples(plan: Plan) -> bool:
    """Whether the counterexamples that certifiers find count towards the attacked error.

    They do not when plain attacks are named beside the default certifiers, so that the error is the
    one that those attacks reached.
    """
    named = any(isinstance(certifier, RefutingCertifier) for certifier in plan.certifiers)
    return named or any(isinstance(attack, StagedAttack) for attack in plan.attacks)


def _attack(
    subject: Subject,
    plan: Plan,
    clean: Tensor,
    random: bool,
    certified: Tensor,
    certified_losses: Tensor | None,
    known: Tensor | None,
) -> tuple[Search, list[Standing]]:
    """Each listed attack searches alone, so that they can be ranked. Returns their worst case."""

    # With several attacks, `known` holds what all of them found, so none may start from it.
    before, after = (known, None) if len(plan.attacks) < 2 else (None, known)

    def start() -> Search:
        search = Search(subject, clean, plan.registry, plan.seed, random, plan.train)
        if before is not None:
            search.adopt(before)
        return search

    joint, standings, seen = None, [], Counter[str]()
    for attack in plan.attacks:
        search, name = start(), plan.registry.name_of(attack)
        search.repeat = seen[name]
        seen[name] += 1
        if subject.scoring.loss is not None:
            search.raise_losses(attack, certified_losses)
        if subject.scoring.has_errors and plan.seek_errors:
            search.find_errors(attack, certified)
        standings.append(search.standing(f"{name}.{seen[name]}" if search.repeat else name))
        if joint is None:
            joint = search
        else:
            joint.absorb(search)
    joint = joint or start()
    if after is not None:
        joint.adopt(after)
    return joint, standings
