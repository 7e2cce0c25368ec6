"""Running attacks over a data set, and keeping the worst input found for each row."""

import time
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from robust_transfer.attacking import Queries, check_attack, perturb
from robust_transfer.contracts import Attack, AttackSetting, Scoring
from robust_transfer.evaluation.report import AttackRecord
from robust_transfer.evaluation.subject import Subject, outputs_of
from robust_transfer.nn import is_affine
from robust_transfer.randomness import stream
from robust_transfer.registry import Registry

AUDITED_ROWS = 16  # certified rows that a cascade attacks anyway, to catch a faulty certifier


class Search:
    """The smallest margin and the largest loss that any attack has reached, row by row."""

    def __init__(self, subject: Subject, clean: Tensor, registry: Registry, seed: int) -> None:
        self.subject, self.registry, self.seed = subject, registry, seed
        scoring, task = subject.scoring, subject.task
        self.adversarial = task.inputs().to(subject.placement[1], copy=True)
        self.margin = scoring.margins(clean, task.y).amin(dim=1).nan_to_num(-torch.inf)
        self.loss = scoring.losses(clean, task.y)
        self.wrong = self.broken
        self.records: list[AttackRecord] = []
        self.warnings: list[str] = []

    @property
    def broken(self) -> Tensor:
        return self.subject.scoring.wrong(self.margin)

    def raise_losses(self, attacks: Sequence[Attack]) -> None:
        """Maximise the loss on every row."""
        for attack, _ in self._expanded(attacks, seeks_errors=False):
            self._run(attack, self.subject.scoring, torch.ones_like(self.wrong))

    def find_errors(self, attacks: Sequence[Attack], certified: Tensor) -> None:
        """Minimise the margin, which no scaling of the outputs can flatten.

        An attack named in the config sees every row, so that attacks can be ranked. The stages of
        a cascade see only undecided rows.
        """
        scoring = replace(self.subject.scoring, loss=None)
        audited = torch.zeros_like(certified)
        audited[self.margin.where(certified, torch.inf).argsort()[:AUDITED_ROWS]] = True
        for attack, cascade in self._expanded(attacks, seeks_errors=True):
            wanted = torch.ones_like(certified)
            if cascade:
                wanted = ~self.broken & (~certified | audited)
                audited = torch.zeros_like(certified)
            self.records.append(self._run(attack, scoring, wanted))

    def _expanded(self, attacks: Sequence[Attack], seeks_errors: bool) -> list[tuple[Attack, bool]]:
        """Each attack to run, and whether it may skip decided rows."""
        subject = self.subject
        setting = AttackSetting(
            subject.threat, subject.scoring.kind, is_affine(subject.model), seeks_errors
        )
        expanded = []
        for entry in attacks:
            stages = getattr(entry, "stages", None)
            for attack in stages(setting) if stages else [entry]:
                self.warnings += check_attack(attack, self.registry.name_of(attack), setting)
                expanded.append((attack, stages is not None and not setting.linear))
        return expanded

    def _run(self, attack: Attack, scoring: Scoring, wanted: Tensor) -> AttackRecord:
        subject, name = self.subject, self.registry.name_of(attack)
        queries, successes, start = Queries(), 0, time.perf_counter()
        for rows, x, y in subject.batches(wanted.nonzero()[:, 0]):
            path = (name, len(self.records), scoring.loss is None, int(rows[0]))
            found = perturb(
                attack,
                name,
                model=subject.model,
                forward=lambda candidates, _: outputs_of(subject.model, candidates),
                x=x,
                y=y,
                threat=subject.threat,
                scoring=scoring,
                generator=stream(self.seed, *path, device=x.device),
                queries=queries,
            )
            successes += int((self._judge(rows, x, found, y) & ~self.wrong[rows]).sum())
        seconds = time.perf_counter() - start
        return AttackRecord(
            name, int(wanted.sum()), successes, queries.forward, queries.gradient, seconds
        )

    @torch.no_grad()
    def _judge(self, rows: Tensor, x: Tensor, found: Tensor, y: Tensor) -> Tensor:
        """Keep what is worse than before. Returns which rows are wrong at the found points."""
        scoring = self.subject.scoring
        outputs = outputs_of(self.subject.model, found)
        # An unmoved row keeps its clean figures, which another batch size could round differently.
        moved = (found != x).flatten(1).any(dim=1).cpu()
        margin = scoring.margins(outputs, y).amin(dim=1).nan_to_num(-torch.inf).cpu()
        worse = moved & (margin < self.margin[rows])
        self.adversarial[rows[worse]] = found.cpu()[worse]
        self.margin[rows[worse]] = margin[worse]
        self.loss[rows[moved]] = self.loss[rows].maximum(scoring.losses(outputs, y).cpu())[moved]
        return moved & scoring.wrong(margin)
