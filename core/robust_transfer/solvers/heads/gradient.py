"""Learning the predictor by gradient steps, with the attack going through the whole sum."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor, nn

from robust_transfer.contracts import Fit, Scoring, Setup, Stage, Task, Training
from robust_transfer.nn import Frozen, Normalize, Sum
from robust_transfer.nn.affine import linear_layer
from robust_transfer.solvers.heads.objective import (
    counted,
    for_folds,
    held_out_loss,
    robust_losses,
    row_weights,
)
from robust_transfer.solvers.heads.predictor import Penalty, Predictor, Solution

_SURVEYED_ROWS = 1024
_HIDDEN_SPREAD = 0.3  # with less than a few steps' worth, all units of a sign learn the same thing


@dataclass(frozen=True, eq=False)
class Trainable:
    """A `Predictor` as a module for gradient steps. Only `layer`, and perhaps β, is trained."""

    model: nn.Module
    """The whole model, on raw inputs."""
    total: Sum | None
    """The sum of h and the auxiliary models, whose weights hold β. None if the model is h alone."""
    layer: nn.Linear
    """The trained layer of h."""
    scaling: Normalize
    """Rescales the features before `layer`. It changes the optimiser's path, not the objective."""

    @classmethod
    def of(
        cls, predictor: Predictor, task: Task, beta: Sequence[float], generator: torch.Generator
    ) -> "Trainable":
        """Build the model with h = 0. Hidden units start as equal pairs whose outputs cancel."""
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
        """h's weights on the unscaled features, with the bias last."""
        weight = self.layer.weight / self.scaling.deviation
        return torch.cat([weight, (self.layer.bias - weight @ self.scaling.mean)[:, None]], dim=1)

    @torch.no_grad()
    def set_weights(self, weights: Tensor) -> None:
        """Set what `weights()` returns."""
        self.layer.weight.copy_(weights[:, :-1] * self.scaling.deviation)
        self.layer.bias.copy_(weights[:, -1] + weights[:, :-1] @ self.scaling.mean)

    @torch.no_grad()
    def keep_within(self, setup: Setup) -> None:
        """Scale the weights down to `head.norm_limit`, if they exceed it."""
        if setup.head.norm_limit is not None:
            weights = self.weights()
            part = counted(weights, setup)
            part *= (setup.head.norm_limit / part.norm()).clamp(max=1)
            self.set_weights(weights)


@dataclass(frozen=True, eq=False)
class GradientSolver:
    """A `PredictorSolver` that takes gradient steps, and so works for any loss and threat."""

    predictor: Predictor
    task: Task
    setup: Setup
    training: Training

    name: ClassVar[str] = "gradient"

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
        """Fit on all rows, as a stage with this name."""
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
        """For each penalty, the cross-validated robust loss."""

        def model_of(index: int, fold: int, held: Tensor) -> nn.Module:
            if self.predictor.features is None:
                return self.predictor.combined(None, penalties[index].beta)[0]
            rest = replace(self, task=self.task.select(~held), training=for_folds(self.training))
            return rest.fit("target", penalties[index], fit.at(f"fold-{fold}-{index}")).model

        return [
            held_out_loss(partial(model_of, index), folds, self.task, self.training, self.setup)
            for index in range(len(penalties))
        ]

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
