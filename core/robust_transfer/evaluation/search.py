"""Running attacks over a data set, and keeping the worst input found for each row."""

import time
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from robust_transfer.attacking import Queries, check_attack, fit_attack, perturb
from robust_transfer.contracts import (
    Attack,
    AttackSetting,
    FittableAttack,
    Scoring,
    StagedAttack,
    Task,
)
from robust_transfer.contracts.data import sampled
from robust_transfer.errors import InputError
from robust_transfer.evaluation.report import AttackRecord, Standing
from robust_transfer.evaluation.subject import Subject, outputs_of
from robust_transfer.randomness import stream
from robust_transfer.registry import Registry

AUDITED_ROWS = 16  # certified rows that a cascade attacks anyway, to catch a faulty certifier
_NEAR_CEILING, _AT_CEILING = 0.995, 0.999  # shares of the certified loss, of a batch and of a row


@dataclass
class _Turn:
    """One attack within a search, with its successes and its cost so far."""

    attack: Attack
    name: str
    position: int
    in_cascade: bool
    """Whether it may skip decided rows, and is told what earlier stages found."""
    queries: Queries = field(default_factory=Queries)
    rows: int = 0
    successes: int = 0
    seconds: float = 0.0

    def record(self) -> AttackRecord:
        forward, gradient = self.queries.forward, self.queries.gradient
        return AttackRecord(self.name, self.rows, self.successes, forward, gradient, self.seconds)


class Search:
    """The smallest margin and the largest loss that any attack has reached, row by row."""

    def __init__(
        self,
        subject: Subject,
        clean: Tensor,
        registry: Registry,
        seed: int,
        random: bool = False,
        train: Task | None = None,
    ) -> None:
        self.subject, self.registry, self.seed, self.random = subject, registry, seed, random
        scoring, task = subject.scoring, subject.task
        self.adversarial = task.inputs().to(subject.placement[1], copy=task.x.is_floating_point())
        self.margin = scoring.margins(clean, task.y).amin(dim=1).nan_to_num(-torch.inf)
        self.loss = scoring.losses(clean, task.y)
        self.wrong = self.broken
        self.train = train
        self._fitted: list[tuple[Attack, Attack]] = []
        self.with_gradients = torch.zeros_like(self.wrong)
        self.without_gradients = torch.zeros_like(self.wrong)
        """The rows that attacks of each sort have broken."""
        self.records: list[AttackRecord] = []
        self.loss_records: list[AttackRecord] = []
        self.warnings: list[str] = []
        self.repeat = 0
        """How many attacks of the same name ran before. Each gets other random numbers."""

    @property
    def broken(self) -> Tensor:
        return self.subject.scoring.wrong(self.margin)

    def absorb(self, other: "Search") -> None:
        """Merge another search into this one, keeping the worse finding for each row."""
        worse = other.margin < self.margin
        self.adversarial[worse] = other.adversarial[worse]
        self.margin, self.loss = self.margin.minimum(other.margin), self.loss.maximum(other.loss)
        self.with_gradients |= other.with_gradients
        self.without_gradients |= other.without_gradients
        self.records += other.records
        self.loss_records += other.loss_records
        self.warnings += other.warnings

    def standing(self, name: str) -> Standing:
        """What this search has found and cost so far."""
        records = [*self.loss_records, *self.records]
        return Standing(
            name,
            (self.broken if self.subject.scoring.has_errors else self.loss).clone(),
            sum(record.forward_passes for record in records),
            sum(record.seconds for record in records),
        )

    def adopt(self, points: Tensor) -> None:
        """Start from inputs found earlier, wherever this threat allows them."""
        for rows, x, y in self.subject.batches(torch.arange(len(points))):
            point = points[rows].to(x)
            refused = ~self.subject.threat.contains(x, point)
            point[refused] = x[refused]
            self._judge(rows, x, point, y)

    def raise_losses(self, attack: Attack, ceiling: Tensor | None = None) -> None:
        """Maximise the loss on every row.

        `ceiling` is the rows' certified loss. The later stages of a cascade leave a batch that is
        within 0.5% of it, and any row that is within 0.1%.
        """
        turns = self._turns(attack, seeks_errors=False)
        for rows, x, y in self.subject.batches(torch.arange(len(self.margin))):
            highest = x.clone()
            for turn in turns:
                before, chosen = self.loss[rows], torch.arange(len(rows))
                if ceiling is not None and turn.in_cascade and turn is not turns[0]:
                    chosen = chosen[~(before >= _AT_CEILING * ceiling[rows])]
                    if not len(chosen) or before.sum() >= _NEAR_CEILING * ceiling[rows].sum():
                        continue
                part = (rows[chosen], x[chosen], y[chosen], highest[chosen])
                found = self._attack(turn, self.subject.scoring, *part)
                higher = (self.loss[rows] > before)[chosen]
                highest[chosen[higher]] = found[higher]
        self.loss_records += [turn.record() for turn in turns]

    def find_errors(self, attack: Attack, certified: Tensor) -> None:
        """Minimise the margin, which no scaling of the outputs can flatten.

        A plain attack sees every row. The stages of a cascade see only undecided rows.
        """
        scoring = replace(self.subject.scoring, loss=None)
        audited = torch.zeros_like(certified)
        audited[self.margin.where(certified, torch.inf).argsort()[:AUDITED_ROWS]] = True
        for turn in self._turns(attack, seeks_errors=True):
            wanted = torch.ones_like(certified)
            if turn.in_cascade:
                wanted = ~self.broken & (~certified | audited)
                audited = torch.zeros_like(certified)
            for rows, x, y in self.subject.batches(wanted.nonzero()[:, 0]):
                self._attack(turn, scoring, rows, x, y, self.adversarial[rows].to(x))
            self.records.append(turn.record())

    def _turns(self, listed: Attack, seeks_errors: bool) -> list[_Turn]:
        subject, turns = self.subject, list[_Turn]()
        linear, staged = not self.random and subject.is_linear, isinstance(listed, StagedAttack)
        setting = AttackSetting(
            subject.threat, subject.scoring.kind, linear, seeks_errors, self.random
        )
        for attack in listed.stages(setting) if isinstance(listed, StagedAttack) else [listed]:
            name = self.registry.name_of(attack)
            self.warnings += check_attack(attack, name, setting)
            turn = _Turn(attack, name, len(turns) + self.repeat, staged and not linear)
            turn.attack = self._fit(turn)
            turns.append(turn)
        return turns

    def _fit(self, turn: _Turn) -> Attack:
        """The attack after it has learnt from the training rows, if it is one that learns.

        One fit serves the search for losses and the search for errors.
        """
        attack, subject, start = turn.attack, self.subject, time.perf_counter()
        if not isinstance(attack, FittableAttack):
            return attack
        if earlier := [fitted for given, fitted in self._fitted if given is attack]:
            return earlier[0]
        if self.train is None:
            raise InputError(
                f"The attack {turn.name!r} is fitted on training rows first. Pass some as "
                "train=(x, y), and not the rows that are evaluated."
            )
        (train,), (device, dtype) = sampled([self.train]), subject.placement
        fitted = fit_attack(
            attack,
            turn.name,
            model=subject.model,
            forward=self._forward,
            x=train.inputs().to(device, dtype),
            y=train.y.to(device),
            threat=subject.threat,
            scoring=subject.scoring,
            generator=stream(self.seed, turn.name, "fit", turn.position, device=device),
            queries=turn.queries,
            batch_size=subject.batch_size,
        )
        self._fitted.append((attack, fitted))
        turn.seconds += time.perf_counter() - start
        return fitted

    def _forward(self, candidates: Tensor, _: Tensor) -> Tensor:
        return outputs_of(self.subject.model, candidates)

    def _attack(
        self, turn: _Turn, scoring: Scoring, rows: Tensor, x: Tensor, y: Tensor, incumbent: Tensor
    ) -> Tensor:
        subject, start, gradients = self.subject, time.perf_counter(), turn.queries.gradient
        seeks_errors = scoring.loss is None
        path = (turn.name, turn.position, seeks_errors, int(rows[0]))
        found = perturb(
            turn.attack,
            turn.name,
            model=subject.model,
            forward=self._forward,
            x=x,
            y=y,
            threat=subject.threat,
            scoring=scoring,
            generator=stream(self.seed, *path, device=x.device),
            queries=turn.queries,
            incumbent=incumbent if turn.in_cascade else None,
            batch_size=subject.batch_size,
            fitted=True,
        )
        # A stage may hand back what an earlier one found, which is no success of its own.
        earlier = (self.broken if turn.in_cascade else self.wrong)[rows]
        successes = self._judge(rows, x, found, y) & ~earlier & scoring.has_errors
        sort = self.with_gradients if turn.queries.gradient > gradients else self.without_gradients
        sort[rows] |= successes
        turn.rows += len(rows)
        turn.successes += int(successes.sum())
        turn.seconds += time.perf_counter() - start
        return found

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
