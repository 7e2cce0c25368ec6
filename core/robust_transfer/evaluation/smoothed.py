"""The evaluation of a smoothed classifier: its votes, their certificates, and attacks on them."""

import time
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING

import scipy
import torch
from torch import Tensor, nn

from robust_transfer.contracts import (
    Attack,
    LossConstants,
    Scoring,
    SmoothingCertifier,
    TaskKind,
)
from robust_transfer.errors import PluginError
from robust_transfer.evaluation.diagnostics import SAME_PREDICTION
from robust_transfer.evaluation.report import AttackRecord, Report, Standing, Votes
from robust_transfer.evaluation.search import AUDITED_ROWS, Search
from robust_transfer.evaluation.subject import Subject, outputs_of
from robust_transfer.evaluation.voting import Smoothed, abstains, out_of_reach
from robust_transfer.randomness import stream

if TYPE_CHECKING:
    from robust_transfer.evaluation.assess import Plan

ATTACK_DRAWS = 32
_COSTLY_NOISE = 0.15  # of the rows, lost to the noise alone


def assess_smoothed(
    subject: Subject, certifier: SmoothingCertifier, plan: "Plan", known: Tensor | None
) -> Report:
    """Abstaining is an error. A vote has no loss, so none is reported."""
    rows = _Verdicts(subject, certifier, plan.seed)
    passes, warnings = rows.model.passes, list(rows.warnings)
    undecided = ~rows.outvoted & ~rows.certified
    if known is not None:
        allowed = subject.threat.contains(rows.adversarial, known) & undecided
        rows.judge(allowed.nonzero()[:, 0], known[allowed])
    start, margins = rows.broken.clone(), rows.margins.where(rows.certified, torch.inf)
    audited = rows.certified & (margins.argsort(stable=True).argsort() < AUDITED_ROWS)
    attacked = (undecided | audited).nonzero()[:, 0]
    records, standings, seen = [], [], Counter[str]()
    for attack in plan.attacks:
        began, name = time.perf_counter(), plan.registry.name_of(attack)
        damage, forward, gradient = start.clone(), 0, 0
        if len(attacked):
            search = _search(subject, certifier, plan, attack, attacked, seen[name])
            damage[attacked] |= rows.judge(attacked, search.adversarial)
            forward = ATTACK_DRAWS * sum(each.forward_passes for each in search.loss_records)
            gradient = ATTACK_DRAWS * sum(each.gradient_passes for each in search.loss_records)
            warnings += search.warnings
        seconds, successes = time.perf_counter() - began, int((damage & ~rows.wrong).sum())
        records.append(AttackRecord(name, len(attacked), successes, forward, gradient, seconds))
        seen[name] += 1
        label = f"{name}.{seen[name]}" if seen[name] > 1 else name
        standings.append(Standing(label, damage, forward, seconds))

    name = plan.registry.name_of(certifier)
    false_defeat = certifier.alpha * (1 + len(plan.attacks) + (known is not None))  # one a vote
    _audit(name, int((rows.certified & rows.broken).sum()), certifier.alpha + false_defeat)
    certified, diagnostics = rows.certified & ~rows.broken, _diagnose(subject, rows)
    return Report(
        clean_error=_share(rows.wrong),
        attacked_error=_share(rows.broken) if plan.attacks else None,
        certified_error=_share(~certified),
        clean_loss=None,
        attacked_loss=None,
        certified_loss=None,
        adversarial=rows.adversarial,
        certified=certified,
        wrong=rows.wrong,
        broken=rows.broken,
        outputs=rows.clean,
        losses={},
        attacks=tuple(records),
        certifiers=(name,),
        warnings=tuple(dict.fromkeys([*warnings, *diagnostics.values()])),
        diagnostics=tuple(diagnostics),
        standings=tuple(standings),
        votes=Votes(abstains(rows.clean), rows.outvoted, certifier.alpha, false_defeat, passes),
    )


class _Verdicts:
    """What the votes have shown about each row. It begins with the clean votes and the proofs."""

    def __init__(self, subject: Subject, certifier: SmoothingCertifier, seed: int) -> None:
        self.subject, self.seed = subject, seed
        self.model = Smoothed(subject.model, certifier, subject.batch_size).eval()
        self.adversarial = subject.task.inputs().to(subject.placement[1], copy=True)
        every, first = torch.arange(len(subject.task)), self.adversarial[:1]
        self.model.require_independent_votes(first.to(subject.placement[0]))
        too_large = out_of_reach(certifier, self.model.needed_share(subject.threat, first))
        self.warnings = [too_large] if too_large else []
        self.clean, self.margins = self._vote(every, self.adversarial)
        self.wrong = self.margins <= 0
        self.broken, self.outvoted = self.wrong.clone(), self.wrong & ~abstains(self.clean)
        self.certified = torch.zeros_like(self.wrong)
        for rows, x, y in subject.batches(every[~self.wrong]):
            self.certified[rows] = self.model.certify(x, y, subject.threat, self._keys(rows))

    def judge(self, rows: Tensor, points: Tensor) -> Tensor:
        """Which of the rows are wrong at these points. A tie on a certified row is no error."""
        if not len(rows):
            return self.broken[rows]
        outputs, margins = self._vote(rows, points)
        tied = abstains(outputs)
        lost = (margins <= 0) & ~(tied & self.certified[rows])
        worse = (lost & ~self.outvoted[rows]) | ~self.broken[rows]
        self.adversarial[rows[worse]] = points[worse]
        self.broken[rows] |= lost
        self.outvoted[rows] |= lost & ~tied
        return lost

    def _vote(self, rows: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs, and the label's smallest margin."""
        size, task = self.subject.batch_size, self.subject.task
        parts = zip(rows.split(size), points.split(size), strict=True)
        device = self.subject.placement[0]
        outputs = torch.cat([self.model.vote(x.to(device), self._keys(r)).cpu() for r, x in parts])
        return outputs, Scoring(task.kind).margins(outputs, task.y[rows]).amin(dim=1)

    def _keys(self, rows: Tensor) -> list[tuple[int, int]]:
        return [(self.seed, row) for row in rows.tolist()]


def _share(flags: Tensor) -> float:
    return int(flags.sum()) / len(flags)


def _diagnose(subject: Subject, rows: _Verdicts) -> dict[str, str]:
    found, clean, y = {}, rows.clean, subject.task.y
    winners = clean.argmax(dim=1) if clean.shape[1] > 1 else clean[:, 0] > 0
    if len(y) >= 10 and len(winners[~abstains(clean)].unique()) == 1 < len(y.unique()):
        found["constant_predictor"] = (
            f"{SAME_PREDICTION} under this noise, and a constant predictor's robustness is empty."
        )
    margins = Scoring(subject.task.kind).margins(subject.clean_outputs(), y).amin(dim=1)
    if (noisy := _share(rows.wrong)) > (noiseless := _share(~(margins > 0))) + _COSTLY_NOISE:
        found["hurt_by_noise"] = (
            f"The model gets {noiseless:.0%} of the rows wrong, and its vote under noise "
            f"{noisy:.0%}. Train it under the same noise, or use less."
        )
    return found


def _audit(name: str, beaten: int, chance: float) -> None:
    """Raise if attacks beat more certificates than their chance of failure can explain."""
    if beaten and scipy.special.bdtrc(beaten - 1, AUDITED_ROWS, min(chance, 1.0)) < 1e-6:
        raise PluginError(
            f"The certifier {name!r} is unsound: an attack beat a certificate on {beaten} rows."
        )


def _search(
    subject: Subject,
    certifier: SmoothingCertifier,
    plan: "Plan",
    attack: Attack,
    rows: Tensor,
    repeat: int,
) -> Search:
    """Attack the soft vote's loss. A search for errors would stop as soon as the vote is a tie."""
    task, size = subject.task, max(1, subject.batch_size // ATTACK_DRAWS)
    _, x, _ = next(subject.batches(rows[:1]))
    generator = stream(plan.seed, "soft vote", device=x.device)
    noise = certifier.noise(x.expand(ATTACK_DRAWS // 2, *x.shape[1:]), generator)
    model = _SoftVote(subject.model, torch.cat([noise, -noise])).eval()
    soft = Subject(model, task.select(rows), subject.threat, Scoring(task.kind, _Rivals()), size)
    search = Search(soft, soft.clean_outputs(), plan.registry, plan.seed, train=plan.train)
    search.repeat = repeat
    search.raise_losses(attack)
    return search


class _SoftVote(nn.Module):
    """The logits of the mean probabilities over some fixed noise (Salman et al., 2019)."""

    noise: Tensor

    def __init__(self, base: nn.Module, noise: Tensor) -> None:
        super().__init__()
        self.base = base
        self.register_buffer("noise", noise)

    def forward(self, x: Tensor) -> Tensor:
        outputs = outputs_of(self.base, (x[:, None] + self.noise).flatten(0, 1))
        one = outputs.shape[1] == 1
        logits = nn.functional.pad(outputs, (1, 0)) if one else outputs
        mean: Tensor = logits.log_softmax(dim=1).unflatten(0, (len(x), -1)).logsumexp(dim=1)
        return mean.diff() if one else mean


@dataclass(frozen=True)
class _Rivals:
    """The log-odds against the label. Unlike the cross-entropy, it is nowhere flat."""

    def value(self, scores: Tensor, kind: TaskKind) -> Tensor:
        return (-scores).logsumexp(dim=1)

    def constants(self, reach: float, kind: TaskKind, outputs: int = 1) -> LossConstants:
        return LossConstants(convex=True, decreasing=True)
