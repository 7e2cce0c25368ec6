"""Learning the predictor by gradient steps, with the attack going through the whole sum."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

import robust_transfer
from robust_transfer.contracts import Fit, Scoring, Setup, Stage, Task, Training
from robust_transfer.nn import Box, Frozen, Normalize, Sum, interval_lower_bounds
from robust_transfer.nn.affine import linear_layer
from robust_transfer_plugins.algorithms.transfer.convex import row_weights
from robust_transfer_plugins.algorithms.transfer.predictor import Penalty, Predictor, Solution

_SURVEYED_ROWS = 1024
_HIDDEN_SPREAD = 0.3  # with less than a few steps' worth, all units of a sign learn the same thing


@dataclass(frozen=True, eq=False)
class Trainable:
    """A model in which only `layer`, and perhaps β, trains."""

    model: nn.Module
    total: Sum | None
    layer: nn.Linear
    scaling: Normalize
    """Rescales the features before `layer`. It changes the optimiser's path, not the objective."""

    @classmethod
    def of(
        cls, predictor: Predictor, task: Task, beta: Sequence[float], generator: torch.Generator
    ) -> "Trainable":
        """h starts at zero. Hidden units start as random twins, whose top weights cancel."""
        if predictor.features is None:
            nothing = linear_layer(torch.zeros(task.outputs, 0), torch.zeros(task.outputs))
            return cls(*predictor.combined(None, beta), nothing, Normalize((0,)))
        size = predictor.feature_values(task.inputs(slice(1))).shape[1]
        weights = torch.zeros(task.outputs, size + 1)
        if predictor.top is not None:
            weights = torch.randn(predictor.top.shape[1] // 2, size + 1, generator=generator)
            weights = weights.repeat(2, 1) * _HIDDEN_SPREAD
        layer, scaling = linear_layer(weights[:, :-1], weights[:, -1]), Normalize((size,))
        mixing = [] if predictor.mixing is None else [linear_layer(predictor.mixing)]
        features = Frozen(nn.Sequential(predictor.features, *mixing))
        h = nn.Sequential(features, scaling, layer.requires_grad_(), *predictor.top_layers())
        return cls(*predictor.combined(h, beta), layer, scaling)

    def weights(self) -> Tensor:
        """h's true weights, with the bias last."""
        weight = self.layer.weight / self.scaling.deviation
        return torch.cat([weight, (self.layer.bias - weight @ self.scaling.mean)[:, None]], dim=1)

    @torch.no_grad()
    def set_weights(self, weights: Tensor) -> None:
        self.layer.weight.copy_(weights[:, :-1] * self.scaling.deviation)
        self.layer.bias.copy_(weights[:, -1] + weights[:, :-1] @ self.scaling.mean)

    @torch.no_grad()
    def keep_within(self, setup: Setup) -> None:
        if setup.head.norm_limit is not None:
            weights = self.weights()
            part = counted(weights, setup)
            part *= (setup.head.norm_limit / part.norm()).clamp(max=1)
            self.set_weights(weights)


def counted(weights: Tensor, setup: Setup) -> Tensor:
    """A view of the weights that the penalty and the limit count."""
    return weights[:, :-1] if setup.head.free_bias else weights


@dataclass(frozen=True, eq=False)
class Descent:
    predictor: Predictor
    task: Task
    setup: Setup
    training: Training

    def auxiliary_loss(self, beta: Sequence[float]) -> float:
        """The robust loss at h = 0, as far as the objective's attack or certificate shows it."""
        task = self.task
        if beta:
            model, _ = self.predictor.combined(None, beta)
            losses = robust_losses(model, task, self.training, self.setup)
        else:
            zeros = torch.zeros(len(task), task.outputs)
            losses = Scoring(task.kind, self.setup.loss).losses(zeros, task.y)
        return float(losses.double() @ row_weights(task, self.training))

    def fit(self, name: str, penalty: Penalty, fit: Fit) -> Solution:
        predictor, setup, count = self.predictor, self.setup, len(penalty.beta)
        own = Trainable.of(predictor, self.task, penalty.beta, fit.generator(name))
        if predictor.features is not None:
            self._precondition(own, penalty.lam, fit.generator("survey"))
        learned = (
            own.total.weights.requires_grad_() if own.total and penalty.nu is not None else None
        )

        def regularization() -> Tensor:
            value = penalty.lam * setup.regularizer.value(counted(own.weights(), setup).flatten())
            if learned is None:
                return value
            return value + (penalty.nu or 0.0) * learned[-count:].square().sum() / 2

        def after_step(step_size: float) -> None:
            own.keep_within(setup)
            if learned is not None:
                learned[:-count] = 1  # h's own place in the sum

        stage = Stage(name, own.model, [self.task], self.training, regularization, after_step)
        objective, weights = fit(stage).objective, own.weights().detach()
        beta = penalty.beta if learned is None else tuple(learned[-count:].tolist())
        return Solution(predictor.model(weights, beta), weights, beta, objective)

    def held_out_losses(self, penalties: Sequence[Penalty], folds: Tensor, fit: Fit) -> list[float]:
        weights, totals = row_weights(self.task, self.training), [0.0] * len(penalties)
        for fold in folds.unique().tolist():
            held = folds == fold
            rest = replace(self, task=self.task.select(~held))
            for index, penalty in enumerate(penalties):
                if self.predictor.features is None:
                    model, _ = self.predictor.combined(None, penalty.beta)
                else:
                    model = rest.fit("target", penalty, fit.at(f"fold-{fold}-{index}")).model
                losses = robust_losses(model, self.task.select(held), self.training, self.setup)
                totals[index] += float(losses.double() @ weights[held])
        return totals

    @torch.no_grad()
    def _precondition(self, own: Trainable, lam: float, generator: torch.Generator) -> None:
        """Make one learning rate suit features and labels of any scale."""
        rows = torch.randperm(len(self.task), generator=generator)[:_SURVEYED_ROWS].split(64)
        values = torch.cat([self.predictor.feature_values(self.task.inputs(r)) for r in rows])
        unit, floor = 1.0, 8 * lam + 1e-12
        if self.task.classes is None:
            misses = [self.task.y[r] - own.model(self.task.inputs(r))[:, 0] for r in rows]
            unit, floor = float(torch.cat(misses).std(correction=0)) or 1.0, lam + 1e-12
            mean = torch.cat(misses).mean()
            if self.predictor.top is None:
                own.layer.bias.add_(mean)
            else:
                # Only the units whose top weight has the right sign can supply the mean.
                share = self.predictor.top[0] * mean > 0
                own.layer.bias.add_(share / share.double().mean().clamp_min(0.1) * mean.abs())
        if self.predictor.top is not None:
            floor *= len(self.predictor.top.T)
        spread = (values.var(dim=0, correction=0) + floor).sqrt()
        own.scaling.mean.copy_(values.mean(dim=0))
        own.scaling.deviation.copy_(spread * values.shape[1] ** 0.5 / (2 * unit))


@torch.no_grad()
def robust_losses(model: nn.Module, task: Task, training: Training, setup: Setup) -> Tensor:
    """Each row's loss under the training objective's attack or certificate."""
    scoring = Scoring(task.kind, setup.loss)
    losses = []
    for rows in torch.arange(len(task)).split(256):
        x, y = task.inputs(rows), task.y[rows]
        worst = None
        if training.objective == "standard":
            worst = scoring.losses(model.eval()(x), y)
        elif training.objective == "certified":
            matrix, offset = scoring.specification(y, task.outputs, x.dtype)
            _, lower = interval_lower_bounds(model.eval(), Box.around(x, setup.threat), matrix)
            worst = scoring.worst_losses(lower + offset)
        if worst is None:
            worst = robust_transfer.evaluate(
                model,
                x,
                y,
                threat=setup.threat,
                attacks=[setup.attack],
                certifiers=[],
                loss=setup.loss,
                # It marks a regression, whose labels here might all be 0 or 1.
                tolerance=None if task.classes else 1e-30,
            ).losses["attacked"]
        losses.append(worst)
    return torch.cat(losses)
