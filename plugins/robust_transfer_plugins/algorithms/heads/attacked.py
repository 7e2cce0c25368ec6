"""The adversarial objective by turns: solve the head on a bank, then attack it from where the
last attack ended."""

import copy
from collections.abc import Iterator
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot, pad

from robust_transfer import AttackProblem
from robust_transfer.contracts import Fit, Scoring, Setup, SolverStage, Task, Training
from robust_transfer.nn import Frozen
from robust_transfer.nn.affine import linear_layer
from robust_transfer_plugins.algorithms.heads.bank import SLOTS, Bank
from robust_transfer_plugins.algorithms.transfer.convex import MOST_VALUES, TIE_BREAK, row_weights
from robust_transfer_plugins.attacks.gradient import PGD, slope_of
from robust_transfer_plugins.attacks.region import region_of
from robust_transfer_plugins.regularizers.norms import SquaredL2

TOLERANCE = 0.01
"""It stops once the bank promises no more than this share of the objective."""
MAX_ROUNDS, _FOLD_ROUNDS, _THOROUGH_STEPS = 80, 6, 100
_STEPS = (0.8, 0.4)
"""The lengths of a round's attack steps, in radii of the threat."""
_BOLDNESS = 0.6
"""The attacked head lies this far from the best one towards the bank's, which exploits its gaps."""


def suits_a_bank(body: nn.Module, task: Task, training: Training, setup: Setup) -> bool:
    """L-BFGS needs a smooth convex problem, and only PGD can go on from an earlier point."""
    constants = setup.loss.constants(1.0, task.kind, task.outputs)
    if not (
        training.objective == "adversarial"
        and type(setup.attack) is PGD
        and type(setup.regularizer) is SquaredL2
        and constants.convex
        and constants.smoothness
    ):
        return False
    with torch.no_grad():
        width = max(body(task.inputs(slice(1)).clone()).numel(), task.outputs)
    return max(task.x.numel(), len(task) * SLOTS * width) <= 2 * MOST_VALUES


class Attacked:
    name: ClassVar[str] = "bank"

    def __init__(self, body: nn.Module, task: Task, training: Training, fit: Fit) -> None:
        self.body, self.task, self.setup = body, task, fit.setup
        self.network = Frozen(copy.deepcopy(body)).to(fit.device)
        self.x, self.y = task.inputs().to(fit.device), task.y.to(fit.device)
        self.points = self.x.clone()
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

    def held_out_loss(self, lam: float, folds: Tensor, fit: Fit) -> float:
        """The folds share the bank. A row is scored by attacking the head that never saw it."""
        copies = len(self.task) // len(folds)
        folds = folds.repeat(copies)
        held = folds == torch.arange(int(folds.max()) + 1)[:, None]
        weights = self.weights * ~held
        weights /= weights.sum(dim=1, keepdim=True)
        heads, push = self._constant(weights), weights.new_zeros(len(weights))
        for turn in range(_FOLD_ROUNDS):  # a row meets each head that learns it in turn
            heads, push = self.bank.improve(heads, weights, lam, push)
            self._attack(heads, (folds + 1 + turn % (len(held) - 1)) % len(held))
        heads, _ = self.bank.improve(heads, weights, lam, push, _THOROUGH_STEPS)
        self._attack(heads, folds, afresh=True)
        return float((self.bank.robust_losses(heads) * held * self.weights).sum())

    def fit(self, lam: float, fit: Fit) -> nn.Module:
        start, rounds = self._constant(self.weights[None])[0], self._rounds(lam)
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
        fit(SolverStage("target", model, [self.task], advance, MAX_ROUNDS))
        if gap > 5 * TOLERANCE:
            fit.warn(
                f"After {MAX_ROUNDS} rounds of attacks the head's objective may still be {gap:.0%} "
                "above its minimum. Raise algorithm.target.lam, or set algorithm.solver=gradient."
            )
        return model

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
        """Add a vector for each row, against the head `faces[row]`. Afresh: the run's attack."""
        own, faces = heads.to(self.x), faces.to(self.x.device)
        search = self._restart if afresh else self._go_on
        found = [search(own, faces[rows], rows).cpu() for rows in self.batches]
        self.bank.add(torch.cat(found), heads)

    def _go_on(self, heads: Tensor, faces: Tensor, rows: Tensor) -> Tensor:
        problem, point = self._problem(heads, faces, rows), self.points[rows]
        region = region_of(problem.threat, problem.x)
        for share in _STEPS:
            with torch.enable_grad():
                leaf = point.detach().requires_grad_()
                gradient = slope_of(problem.loss(leaf), leaf)
            point = region.advance(point, gradient, share)
        return self._settle(rows, point)

    def _restart(self, heads: Tensor, faces: Tensor, rows: Tensor) -> Tensor:
        with torch.enable_grad():
            return self._settle(rows, self.setup.attack.perturb(self._problem(heads, faces, rows)))

    @torch.no_grad()
    def _settle(self, rows: Tensor, point: Tensor) -> Tensor:
        self.points[rows] = point
        features: Tensor = self.network(point)
        return features

    def _problem(self, heads: Tensor, faces: Tensor, rows: Tensor) -> AttackProblem:
        def forward(candidates: Tensor, among: Tensor) -> Tensor:
            outputs: Tensor = self.network(candidates) @ heads[..., :-1].mT + heads[:, None, :, -1]
            return outputs[faces[among], torch.arange(len(among), device=among.device)]

        x, y, local = self.x[rows], self.y[rows], rows - rows[0]
        scoring = self.bank.scoring
        return AttackProblem(x, y, self.setup.threat, self.generator, scoring, forward, local)
