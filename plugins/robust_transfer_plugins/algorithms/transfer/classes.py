"""The hypothesis classes that A-RERM and PSAT share."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import nn

from robust_transfer.contracts import Enclosed, Fit, Objective, Setup, SourceParts, Task, Training
from robust_transfer.errors import require
from robust_transfer.nn import Box, Frozen, Normalize, enclose, is_affine, unknown_layers
from robust_transfer.solvers.heads import Predictor
from robust_transfer_plugins.algorithms.transfer.kernels import Kernel
from robust_transfer_plugins.algorithms.transfer.parts import auxiliary_parts
from robust_transfer_plugins.algorithms.transfer.sources import (
    SOURCE_TRAINING,
    Transferred,
    features_of,
    head_of,
    trains,
    transfer,
)


@dataclass(frozen=True, kw_only=True)
class HypothesisTransfer:
    """The form of the correction h, which `arerm` and `psat` share."""

    hypothesis: Literal["linear", "kernel", "two_layer"] = "linear"
    """The form of the correction h: `linear`, `kernel` or `two_layer`. Two layers are `width` ReLUs
    under fixed top weights ±1 / width, whose signs come in opposite pairs so that h starts at
    zero."""
    kernel: Kernel = Kernel()  # noqa: RUF009 (it is frozen)
    width: int = 64
    """The number of hidden units of `two_layer`."""
    biased: bool = False
    """Learn one linear layer w under the penalty ‖w − u‖², where u is the auxiliary models' last
    layer. If the model is a network, h then works on its features."""
    source: Training = SOURCE_TRAINING
    """How auxiliary models are trained on source tasks."""

    uses_auxiliary = True
    example_config = {"representation": "identity"}  # noqa: RUF012 (never changed)

    def __post_init__(self) -> None:
        require(self.width > 0 and self.width % 2 == 0, "width must be even, and at least 2.")
        require(not self.biased or self.hypothesis == "linear", "biased needs hypothesis: linear.")

    def pretrain(self, sources: Sequence[Task], fit: Fit) -> Transferred:
        return transfer(sources, self.source, fit)

    def source_parts(self, transferred: Transferred) -> SourceParts:
        return auxiliary_parts(transferred, self.biased)

    def check_parts(
        self, target: Task, setup: Setup, beta: object, objective: str | Objective
    ) -> None:
        models = setup.auxiliary
        check_auxiliary(setup, beta, objective)
        network = trains(setup, target.shape)
        require(
            not network or any(model.source for model in models),
            "This algorithm learns h on fixed features, and a representation with weights only "
            "shapes the models of `auxiliary: sources`. Set that, or use representation=identity, "
            "with algorithm.hypothesis=kernel or two_layer for a nonlinear h.",
        )
        if self.hypothesis == "kernel":
            self.kernel.method(len(target))
        if self.biased:
            require(models, "algorithm.biased needs an auxiliary model to be biased towards.")
            require(
                len(models) == 1
                or not any(network if m.body is None else not is_affine(m.body) for m in models),
                "algorithm.biased needs linear auxiliary models, or else just one.",
            )

    def predictor(
        self, transferred: Transferred, task: Task, fit: Fit
    ) -> tuple[Predictor, dict[str, Any]]:
        """The fixed parts, and facts about them."""
        functions = transferred.functions
        learned_from_rows: list[str] = []
        facts: dict[str, Any] = {"hypothesis": self.hypothesis, "biased": self.biased}
        facts["auxiliary"] = [model.name for model in transferred.models]
        facts["class_depends_on_rows"] = learned_from_rows
        if self.biased:
            facts["input_shape"] = list(task.shape)
        if self.biased and not all(map(is_affine, functions)):
            (model,) = transferred.models
            head, trunk = Frozen(head_of(model)), features_of(model)
            return Predictor(task.shape, task.outputs, nn.Flatten(), (head,), trunk=trunk), facts

        features = copy.deepcopy(transferred.source_body)
        if features is None:
            features = fit.body([task])
            learned_from_rows += ["normalisation"] * isinstance(features[0], Normalize)
        features = features.to(torch.get_default_dtype()).eval()
        predictor = Predictor(task.shape, task.outputs, features, functions)
        if self.biased:
            require(is_affine(features), "algorithm.biased needs representation=identity here.")
            return replace(predictor, trunk=nn.Identity()), facts
        generator = fit.generator("hypothesis")
        if self.hypothesis == "two_layer":
            signs = 2.0 * torch.randint(2, (task.outputs, self.width // 2), generator=generator) - 1
            signs = torch.cat([signs, -signs], dim=1)  # twins, so that h can start at zero
            facts["width"] = self.width
            return replace(predictor, top=signs / self.width), facts
        if self.hypothesis == "kernel":
            rows = torch.randperm(len(task), generator=generator)
            rows = rows[: self.kernel.sample_size(len(task))].split(64)
            sample = torch.cat([predictor.feature_values(task.inputs(part)) for part in rows])
            own = fit.generator("random features")
            layers, mixing, facts["kernel"] = self.kernel.build(sample, len(task), own)
            learned_from_rows += ["bandwidth"] * (self.kernel.bandwidth is None)
            learned_from_rows += ["centres"] * (facts["kernel"]["approximation"] != "random")
            if self.kernel.name == "gaussian":
                facts["kernel_bound"] = 2.0  # k(x, x) = 1, and the constant feature adds 1
            return replace(
                predictor, features=nn.Sequential(features, *layers), mixing=mixing
            ), facts
        return predictor, facts


def check_auxiliary(setup: Setup, beta: object, objective: str | Objective) -> None:
    models = setup.auxiliary
    for model in models:
        head_of(model)
        unknown = unknown_layers(model.body) if model.body is not None else []
        require(
            not (setup.objective_traits(objective).certifies and unknown),
            f"The {objective} objective has no rule for the layer {', '.join(unknown)} of the "
            f"auxiliary model {model.name}.",
        )
    if isinstance(beta, tuple):
        require(
            len(beta) == len(models),
            f"algorithm.beta has {len(beta)} entries for {len(models)} auxiliary model(s).",
        )
    else:
        require(beta is None or models, f"algorithm.beta is {beta}, but there is no `auxiliary`.")


def fixed_beta(beta: object, count: int) -> tuple[float, ...]:
    """The given weights, or else equal ones."""
    return beta if isinstance(beta, tuple) else (1 / max(count, 1),) * count


@torch.no_grad()
def squared_feature_reach(predictor: Predictor, task: Task, setup: Setup) -> float:
    """The largest ‖(φ(x), 1)‖² on the training rows: over their enclosures where φ has known
    layers and no kernel, else at the rows themselves."""
    assert predictor.features is not None
    layers = nn.Sequential(*(p for p in (predictor.trunk, predictor.features) if p is not None))
    boxed = isinstance(setup.threat, Enclosed) and not unknown_layers(layers)
    largest = 0.0
    for rows in torch.arange(len(task)).split(256):
        x = task.inputs(rows)
        sizes = predictor.feature_values(x)
        if boxed and predictor.mixing is None:
            box = enclose(layers, Box.around(x, setup.threat))
            sizes = box.centre.abs() + box.radius
        largest = max(largest, float(sizes.square().sum(dim=1).max()))
    return largest + 1
