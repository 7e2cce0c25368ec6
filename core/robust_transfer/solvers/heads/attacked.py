"""The `bank` solver, which alternates between fitting a head on cached attacks and attacking it.

Any attack will do. One that can carry on from its last points takes only a few steps in each round.
"""

import copy
import math
from collections.abc import Iterator, Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot, pad

from robust_transfer.attacking import perturb
from robust_transfer.contracts import Fit, Scoring, Setup, SolverStage, Task, Training
from robust_transfer.nn import Frozen
from robust_transfer.nn.affine import linear_layer
from robust_transfer.nn.enclosed_rows import head_weights
from robust_transfer.solvers.declarations import (
    confirmed_constants,
    confirmed_l1_ratio,
    continuation_of,
)
from robust_transfer.solvers.folds import fold_weights, held_out_mean
from robust_transfer.solvers.heads.bank import SLOTS, Bank
from robust_transfer.solvers.heads.convex import MOST_VALUES, TIE_BREAK
from robust_transfer.solvers.heads.objective import plain_loss, row_weights
from robust_transfer.solvers.heads.predictor import Penalty, Solution

TOLERANCE = 0.01
"""It stops when the cached attacks show that the objective is within this share of its minimum."""
MAX_ROUNDS, _FOLD_ROUNDS, _THOROUGH_STEPS = 80, 6, 100
_BOLDNESS = 0.6
"""The attacked head lies this far from the best one towards the bank's, which exploits its gaps."""


def suits_a_bank(body: nn.Module, task: Task, training: Training, setup: Setup) -> bool:
    """The bank is solved by L-BFGS, which needs a smooth convex problem, and must fit in memory."""
    smooth = setup.loss.constants(1.0, task.kind, task.outputs).smoothness
    convex = confirmed_constants(setup.loss, math.inf, task.kind, task.outputs).convex
    if plain_loss(training, setup) != "attacked" or not (smooth and convex):
        return False
    with torch.no_grad():
        features = body(task.inputs(slice(1)).clone()).numel()
    # Outputs weigh more than features: every fold has its own, and their gradient keeps copies.
    size = max(task.x.numel(), len(task) * SLOTS * max(features, 8 * task.outputs))
    l1_ratio = confirmed_l1_ratio(setup.regularizer, task.outputs * (features + 1))
    return l1_ratio == 0 and size <= 2 * MOST_VALUES


class BankSolver:
    name: ClassVar[str] = "bank"

    def __init__(self, body: nn.Module, task: Task, training: Training, fit: Fit) -> None:
        self.body, self.task, self.setup = body, task, fit.setup
        self.network = Frozen(copy.deepcopy(body)).to(fit.device)
        self.x, self.y = task.inputs().to(fit.device), task.y.to(fit.device)
        self.points, self.continuation = self.x.clone(), continuation_of(fit.setup.attack)
        self.generator = torch.Generator(fit.device).manual_seed(
            fit.generator("bank").initial_seed()
        )
        self.batches = torch.arange(len(task), device=fit.device).split(
            max(256, training.batch_size)
        )
        self.weights = row_weights(task, training)
        with torch.no_grad():
            clean = torch.cat([self.network(self.x[rows]).cpu() for rows in self.batches])
        self.bank = Bank(
            pad(clean.double(), (0, 1), value=1.0)[:, None],
            task.y.double() if task.classes is None else task.y,
            Scoring(task.kind, fit.setup.loss),
            fit.setup.head,
            training.clean_weight,
        )

    def held_out_losses(self, penalties: Sequence[Penalty], folds: Tensor, fit: Fit) -> list[float]:
        folds = folds.repeat(len(self.task) // len(folds))  # a row's copies are held out with it
        return [self._held_out_loss(penalty.lam, folds) for penalty in penalties]

    def _held_out_loss(self, lam: float, folds: Tensor) -> float:
        """The folds share the bank. A row is scored by attacking the head that never saw it."""
        weights = fold_weights(folds, self.weights)
        heads, push = self._constant(weights), weights.new_zeros(len(weights))
        for turn in range(_FOLD_ROUNDS):  # a row meets each head that learns it in turn
            heads, push = self.bank.improve(heads, weights, lam, push)
            self._attack(heads, (folds + 1 + turn % (len(heads) - 1)) % len(heads))
        heads, _ = self.bank.improve(heads, weights, lam, push, _THOROUGH_STEPS)
        self._attack(heads, folds, afresh=True)
        return float(held_out_mean(self.bank.robust_losses(heads), folds, self.weights))

    def fit(self, name: str, penalty: Penalty, fit: Fit) -> Solution:
        start, rounds = self._constant(self.weights[None])[0], self._rounds(penalty.lam)
        layer = linear_layer(start[:, :-1], start[:, -1]).requires_grad_()
        gap = 0.0

        def advance() -> tuple[float, bool]:
            nonlocal gap
            head, value, gap = next(rounds)
            with torch.no_grad():
                layer.weight.copy_(head[:, :-1])
                layer.bias.copy_(head[:, -1])
            return value, gap <= TOLERANCE

        model = nn.Sequential(Frozen(self.body), layer)
        fitted = fit(SolverStage(name, model, [self.task], advance, MAX_ROUNDS))
        if gap > 5 * TOLERANCE:
            fit.warn(
                f"After {MAX_ROUNDS} rounds of attacks the head's objective may still be {gap:.0%} "
                "above its minimum. Raise algorithm.target.lam, or set algorithm.solver=gradient."
            )
        return Solution(model, head_weights(layer), (), fitted.objective)

    def _constant(self, weights: Tensor) -> Tensor:
        """Heads that no attack can move: the mean label, or the classes' log shares."""
        heads = weights.new_zeros(len(weights), self.task.outputs, self.bank.features.shape[2])
        if self.task.classes is None:
            heads[:, 0, -1] = weights @ self.bank.y
        else:
            count = len(self.task.classes)
            logits = (weights @ one_hot(self.bank.y, count).to(weights) + 1e-3).log()
            logits += TIE_BREAK * torch.arange(count)
            logits -= logits.mean(dim=1, keepdim=True)
            heads[..., -1] = logits if self.task.outputs > 1 else logits.diff(dim=1)
        return self.bank.within_limit(heads)

    def _rounds(self, lam: float) -> Iterator[tuple[Tensor, float, float]]:
        """The best head that has been attacked, its objective, and the share that may be gained."""
        bank, weights = self.bank, self.weights[None]
        faces, push = torch.zeros(len(self.task), dtype=torch.long), weights.new_zeros(1)
        best = solved = self._constant(weights)

        def value(heads: Tensor) -> float:
            return float(bank.objective(heads, weights, lam))

        def gap(hope: float) -> float:
            return 1 - hope / value(best) if value(best) > 1e-9 else 0.0

        for turn in range(1, MAX_ROUNDS + 1):
            solved, push = bank.improve(solved, weights, lam, push)
            hope = value(solved)
            trial = best.lerp(solved, _BOLDNESS if gap(hope) > 2 * TOLERANCE else 1.0)
            self._attack(trial, faces)
            best = min(best, trial, key=value)
            if gap(hope) <= TOLERANCE:  # a solve that was cut short may have hoped for too little
                solved, push = bank.improve(solved, weights, lam, push, _THOROUGH_STEPS)
                hope = value(solved)
            if gap(hope) <= TOLERANCE or turn == MAX_ROUNDS:
                self._attack(best, faces, afresh=True)
            yield best[0], value(best), gap(hope)

    def _attack(self, heads: Tensor, faces: Tensor, afresh: bool = False) -> None:
        """Add a vector for each row, against the head `faces[row]`. Afresh: the whole attack."""
        own, faces = heads.to(self.x), faces.to(self.x.device)
        found = [self._search(own, faces[rows], rows, afresh).cpu() for rows in self.batches]
        self.bank.add(torch.cat(found), heads)

    @torch.no_grad()
    def _search(self, heads: Tensor, faces: Tensor, rows: Tensor, afresh: bool) -> Tensor:
        """The features at the points that the attack finds."""

        def forward(candidates: Tensor, among: Tensor) -> Tensor:
            outputs: Tensor = self.network(candidates) @ heads[..., :-1].mT + heads[:, None, :, -1]
            return outputs[faces[among], torch.arange(len(among), device=among.device)]

        onward = None if afresh else self.continuation
        self.points[rows] = perturb(
            onward or self.setup.attack,
            type(self.setup.attack).__name__,
            model=self.network,
            forward=forward,
            x=self.x[rows],
            y=self.y[rows],
            threat=self.setup.threat,
            scoring=self.bank.scoring,
            generator=self.generator,
            incumbent=self.points[rows] if onward else None,
        )
        features: Tensor = self.network(self.points[rows])
        return features
