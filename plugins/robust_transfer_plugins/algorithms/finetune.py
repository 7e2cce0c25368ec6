"""Robust fine-tuning of one auxiliary model: in full, or by RoLI, L2-SP or LoRA."""

import copy
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from robust_transfer.contracts import (
    Auxiliary,
    Fit,
    Ranked,
    Setup,
    SourceParts,
    Stage,
    Task,
    Threat,
    Training,
)
from robust_transfer.errors import require
from robust_transfer.nn import Frozen, Sum, unknown_layers
from robust_transfer.nn.affine import linear_layer
from robust_transfer.nn.low_rank import add_low_rank, merge_low_rank
from robust_transfer.solvers.heads import Penalty, Predictor, counted, predictor_solver
from robust_transfer_plugins.algorithms.heads.ranking import rank_models
from robust_transfer_plugins.algorithms.transfer.parts import auxiliary_parts
from robust_transfer_plugins.algorithms.transfer.sources import (
    SOURCE_TRAINING,
    Transferred,
    default_settings,
    features_of,
    transfer,
)

_TUNING = Training(min_steps=150, min_epochs=5, learning_rate=1e-3)
_HEAD = Training(min_steps=150, min_epochs=5, learning_rate=0.05, lam=0.01)


@dataclass(frozen=True, kw_only=True)
class FineTune:
    """Fine-tune an auxiliary model on the target, under attack."""

    method: Literal["full", "roli", "l2sp", "lora", "scratch"] = "full"
    """`full` trains all weights. `roli` first fits the head robustly (Hua et al., 2024). `l2sp`
    penalises the distance from the starting weights (Li et al., 2018). `lora` trains a low-rank
    update of each weight matrix (Hu et al., 2022). `scratch` starts from random weights."""
    lora_rank: int = 8
    """The rank of each update under `lora`."""
    lora_alpha: float | None = None
    """Each update is scaled by lora_alpha / lora_rank. With null, it is not scaled."""
    lam: float | None = None
    """The weight of the penalty on all trained weights. With null it is 0.01 for `l2sp`, and else
    0."""
    index: int = 0
    """Which of the auxiliary models to fine-tune, counted from 0."""
    target: Training = _TUNING
    """How the fine-tuning trains."""
    head: Training = _HEAD
    """How `roli` fits the head before the fine-tuning."""
    source: Training = SOURCE_TRAINING
    """How auxiliary models are trained on source tasks."""

    uses_auxiliary = True
    example_config = {"auxiliary": "sources"}  # noqa: RUF012 (never changed)

    def __post_init__(self) -> None:
        require(0 <= (self.lam or 0) < math.inf, "lam must be finite and not negative.")
        require(self.lora_rank > 0, "lora_rank must be positive.")
        require(self.lora_alpha is None or self.lora_alpha > 0, "lora_alpha must be positive.")
        require(not self.target.lam, "Set lam beside the algorithm's name, not under target.")

    def defaults(self, target: Task, threat: Threat, models: Sequence[Auxiliary]) -> dict[str, Any]:
        return default_settings(models)

    def check(self, sources: Sequence[Task], target_train: Task, setup: Setup) -> None:
        models = setup.auxiliary
        require(models, "The algorithm finetune needs a model under `auxiliary`.")
        require(0 <= self.index < len(models), f"algorithm.index must be 0 to {len(models) - 1}.")
        body = models[self.index].body
        unknown = [] if body is None else unknown_layers(body)
        require(
            not (setup.objective_traits(self.target.objective).certifies and unknown),
            f"Interval bounds have no rule for the layer {', '.join(unknown)}.",
        )

    def baselines(self, sources: Sequence[Task], setup: Setup) -> dict[str, Any]:
        """Scratch has the same layers and objective, with the longer training that it needs."""
        if self.method == "scratch":
            return {}
        longer = replace(
            self.target,
            epochs=None,
            min_steps=4 * self.target.min_steps,
            min_epochs=max(4 * (self.target.epochs or 0), 2 * self.target.min_epochs),
            learning_rate=max(self.target.learning_rate, SOURCE_TRAINING.learning_rate),
            ramp=0.5,
        )
        if self.target.epochs:
            longer = replace(longer, epochs=4 * self.target.epochs)
        offers = {
            "scratch": {"algorithm": {"method": "scratch", "lam": 0, "target": asdict(longer)}}
        }
        if any(model.head is None for model in setup.auxiliary):
            return offers
        beta = [float(index == self.index) for index in range(len(setup.auxiliary))]
        untouched = {"name": "auxiliary", "beta": beta, "source": asdict(self.source)}
        return {"auxiliary": {"algorithm": untouched}, **offers}

    def pretrain(self, sources: Sequence[Task], fit: Fit) -> Transferred:
        return transfer(sources, self.source, fit)

    def source_parts(self, transferred: Transferred) -> SourceParts:
        return auxiliary_parts(transferred)

    def rank(
        self, transferred: Transferred, sources: Sequence[Task], target_train: Task, fit: Fit
    ) -> list[Ranked]:
        return rank_models(transferred.models, target_train, self.target, fit)

    def adapt(self, transferred: Transferred, target_train: Task, fit: Fit) -> nn.Module:
        task, setup, chosen = target_train, fit.setup, transferred.models[self.index]
        assert chosen.body is not None
        body: nn.Module = copy.deepcopy(chosen.body)
        if self.method == "scratch":
            for layer in body.modules():
                if hasattr(layer, "reset_parameters"):
                    layer.reset_parameters()  # type: ignore[operator]
        else:
            body = Frozen(body)  # a few rows would spoil BatchNorm's statistics
        if self.method == "lora":
            scale = (self.lora_alpha or self.lora_rank) / self.lora_rank
            tuned = add_low_rank(body, self.lora_rank, scale, fit.generator("lora"))
        else:
            sums = {id(layer.weights) for layer in body.modules() if isinstance(layer, Sum)}
            tuned = [weight for weight in body.parameters() if id(weight) not in sums]
        for weight in tuned:
            weight.requires_grad_()
        kept = chosen.head is not None and self.method != "scratch"
        start = self._head(chosen, kept, task, fit)
        head = linear_layer(start[:, :-1], start[:, -1]).requires_grad_()
        model = nn.Sequential(Frozen(copy.deepcopy(chosen.inputs)), body, head)

        def weights() -> Tensor:
            matrix = counted(torch.cat([head.weight, head.bias[:, None]], dim=1), setup)
            return torch.cat([part.flatten() for part in (*tuned, matrix)])

        centre = weights().detach() * (self.method == "l2sp")
        if not kept:  # a new head has no starting point worth staying near
            centre[sum(weight.numel() for weight in tuned) :] = 0
        lam = 0.01 * (self.method == "l2sp") if self.lam is None else self.lam

        def penalty() -> Tensor:
            return lam * setup.regularizer.value(weights() - centre.to(head.weight.device))

        def limit(step_size: float) -> None:
            parts = [head.weight] + [head.bias] * (not setup.head.free_bias)
            norm = torch.cat([part.flatten() for part in parts]).norm()
            for part in parts:
                part *= ((setup.head.norm_limit or math.inf) / norm).clamp(max=1)

        after_step = limit if setup.head.norm_limit else None
        fit(Stage("target", model, [task], self.target, penalty if lam else None, after_step))
        merge_low_rank(body)
        fit.record({"lam": lam, "method": self.method, "head": "kept" if kept else "new"})
        return model

    @torch.no_grad()
    def _head(self, chosen: Auxiliary, kept: bool, task: Task, fit: Fit) -> Tensor:
        """The head that fine-tuning starts from, with the bias last."""
        features = features_of(chosen)
        size = features(task.inputs(slice(2))).shape[1]
        start = torch.zeros(task.outputs, size + 1)
        if kept and chosen.head is not None:
            start = torch.cat([chosen.head.weight, chosen.head.bias[:, None]], dim=1)
        if self.method == "roli":
            predictor = Predictor.centred(features, start, task.shape)
            solver = predictor_solver(predictor, task, self.head, fit.setup)
            return start + solver.fit("head", Penalty(self.head.lam, (1.0,)), fit).weights.to(start)
        if not kept:
            start[:, :-1].normal_(std=0.5 * size**-0.5, generator=fit.generator("head"))
            start[:, -1] = task.y.mean() if task.classes is None else 0
        return start


OFFERS = {"finetune": FineTune}
