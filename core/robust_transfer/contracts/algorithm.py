"""Transfer algorithms, the parts they are made from, and the seam through which they train."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import torch
from torch import Tensor, nn

from robust_transfer.contracts.attack import Attack
from robust_transfer.contracts.data import Task
from robust_transfer.contracts.loss import Loss
from robust_transfer.contracts.objective import (
    ConfiguredObjective,
    Objective,
    ObjectiveTraits,
    objective_of,
    traits_of,
)
from robust_transfer.contracts.threat import Threat
from robust_transfer.errors import require

Schedule = Literal["cosine", "constant", "inverse", "inverse_sqrt", "multistep", "one_cycle"]


class Representation(Protocol):
    """A class of feature maps. Its optional abilities are in `contracts.components`."""

    def build(self, shape: tuple[int, ...]) -> nn.Module:
        """A fresh map from inputs (rows, *shape) to features (rows, k). The host seeds torch."""


class Regularizer(Protocol):
    """A penalty on flattened weights (..., d). The squared Euclidean norm is ‖w‖², unhalved."""

    @property
    def strong_convexity(self) -> float:
        """The modulus in the Euclidean norm: 2 for ‖w‖²."""

    def value(self, weights: Tensor) -> Tensor:
        """The penalty, summed over the last axis."""

    def proximal(self, weights: Tensor, strength: float) -> Tensor:
        """The v that minimises strength · value(v) + ‖v − weights‖² / 2."""


@dataclass(frozen=True)
class Head:
    """The linear map from features to outputs. Its bias is one of its weights."""

    norm_limit: float | None = None
    """A limit on the Euclidean norm of each task's head, with its bias."""
    free_bias: bool = False
    """Leave the bias out of the penalty and the limit."""

    def __post_init__(self) -> None:
        require(self.norm_limit is None or self.norm_limit > 0, "norm_limit must be positive.")


@dataclass(frozen=True)
class Training:
    """How one stage trains."""

    objective: str | Objective = "adversarial"
    """A registered objective's name, or an objective. It reads back as text in either case."""
    epochs: int | None = None
    """None: as many as it takes to make `min_steps` steps, and at least `min_epochs`."""
    min_steps: int = 600
    min_epochs: int = 10
    batch_size: int = 128
    optimizer: Literal["adam", "adamw", "sgd"] = "adam"
    learning_rate: float = 0.003
    schedule: Schedule = "cosine"
    momentum: float = 0.0
    clip_norm: float | None = None
    ramp: float = 0.0
    """The share of the steps over which the threat grows from nothing to its full size."""
    clean_weight: float = 0.0
    """The share of the clean loss in an adversarial or certified objective."""
    trades_weight: float = 6.0
    lam: float = 0.0
    """The weight of the penalty: lam · ‖w‖² by default."""
    class_weight: Literal["none", "balanced"] = "none"
    weight_decay: float = 0.0
    """The optimiser's own, on every trained parameter."""
    warmup: float = 0.0
    """The share of the steps over which the learning rate grows from nothing."""
    milestones: tuple[float, ...] = (0.5, 0.75)
    """The shares of the steps at which the `multistep` schedule divides the rate by 10."""
    ema: float | None = None
    """The decay of a moving average of the weights, which is then validated and kept."""
    keep: Literal["last", "best"] = "last"
    """`best` ends with the weights of the epoch that did best on the validation rows."""
    patience: int | None = None
    """Stop after this many epochs that do no better on the validation rows."""
    accumulate: int = 1
    """The number of batches whose gradients make one step."""

    def __post_init__(self) -> None:
        if not isinstance(self.objective, str):
            object.__setattr__(self, "objective", ConfiguredObjective.of(self.objective))
        counts = ("epochs", "min_steps", "min_epochs", "batch_size", "patience", "accumulate")
        for name in (*counts, "learning_rate"):
            value = getattr(self, name)
            require(value is None or value > 0, f"{name} must be positive, not {value}.")
        for name in ("ramp", "clean_weight", "momentum"):
            require(0 <= getattr(self, name) <= 1, f"{name} must lie between 0 and 1.")
        require(self.clip_norm is None or self.clip_norm > 0, "clip_norm must be positive.")
        require(min(self.lam, self.trades_weight) >= 0, "lam and trades_weight cannot be negative.")
        require(0 <= self.weight_decay < math.inf, "weight_decay must be finite and not negative.")
        require(self.ema is None or 0 <= self.ema < 1, "ema is a decay below 1, such as 0.999.")
        require(
            all(0 <= share <= 1 for share in (self.warmup, *self.milestones)),
            "warmup and milestones are shares of the steps, so they lie between 0 and 1.",
        )

    @property
    def uses_validation(self) -> bool:
        return self.keep == "best" or self.patience is not None

    @property
    def needs_steps(self) -> bool:
        """Whether it asks for something that a solver of the same loss would not do."""
        return bool(self.weight_decay or self.ema) or self.uses_validation

    def epochs_for(self, rows: int) -> int:
        batches = -(-rows // (self.batch_size * self.accumulate))
        return self.epochs or max(self.min_epochs, -(-self.min_steps // batches))


@dataclass(frozen=True)
class Episodes:
    """The most classes in an episode, and the most rows of each."""

    ways: int
    shots: int


@dataclass(frozen=True, eq=False)
class Stage:
    """Gradient training of the model's unfrozen parameters, in place.

    The objective is the mean over tasks of each task's mean loss, plus `penalty()`. Several tasks
    need a `robust_transfer.nn.MultiTask` model; one task may have any module.
    """

    name: str
    model: nn.Module
    tasks: Sequence[Task]
    training: Training
    penalty: Callable[[], Tensor] | None = None
    proximal: Callable[[float], None] | None = None
    """Called without gradients after each step, with that step's size."""
    proximal_penalty: Callable[[], Tensor] | None = None
    """A penalty that `proximal` takes care of: it is reported, but not differentiated."""
    order: Tensor | None = None
    """A fixed order of the rows for every epoch, in place of shuffling."""
    sequential: bool = False
    """Too small or too serial to share among devices."""
    episodes: Episodes | None = None
    """Train a `MultiTask`'s body on episodes, with their class means in place of its heads."""


@dataclass(frozen=True, eq=False)
class SolverStage:
    """A solver that updates the model in place and needs no batches or autograd from the host."""

    name: str
    model: nn.Module
    tasks: Sequence[Task]
    step: Callable[[], tuple[float, bool]]
    """Advance once. Returns the objective, and whether the solver has converged."""
    max_steps: int
    request: Any = None
    """A `solvers.Request` for the same work, which a study batches in place of calling `step`."""


@dataclass(frozen=True, eq=False)
class Fitted:
    """A finished stage."""

    stage: Stage | SolverStage
    objective: float
    """The regularised objective at the final model, on all of the stage's rows."""
    steps: int
    seconds: float


@dataclass(frozen=True, eq=False)
class Auxiliary:
    """A trained model to transfer from: head(body(inputs(x))) on the target's raw inputs.

    Runs share these modules, so copy them before changing anything.
    """

    name: str
    inputs: nn.Sequential
    """Its own cropping, resizing and normalisation."""
    body: nn.Module | None
    """Returns features (rows, k). None: the algorithm is to train it on the task `source`."""
    head: nn.Linear | None
    """Returns the target's outputs, from the features or else from the source task's outputs."""
    source: str | None = None
    mismatch: str | None = None
    """Why there is no head, with the remedy. The features can be used all the same."""
    no_gradient: str | None = None
    """Why attacks cannot see through it. Such a model serves only as a teacher."""


@dataclass(frozen=True)
class Ranked:
    """One source task, or auxiliary model, as the target's training rows judge it."""

    index: int
    loss: float
    """The cross-validated robust loss of a head on its outputs."""
    gain: float
    """The share of a constant predictor's loss that this saves."""
    diversity: float
    """From 0 to 1: how much of its outputs the sources ranked above it leave unexplained."""


@dataclass(frozen=True, eq=False)
class Setup:
    """The configured parts that an algorithm builds with."""

    threat: Threat
    attack: Attack
    loss: Loss
    representation: Representation
    regularizer: Regularizer
    head: Head = field(default_factory=Head)
    auxiliary: tuple[Auxiliary, ...] = ()
    objectives: Mapping[str, type] = field(default_factory=dict, repr=False)
    """The registered objectives by name. If this is empty, those of the installed packages."""
    unlabelled: Task | None = field(default=None, repr=False)
    """The target's unlabelled rows, if the algorithm `UsesUnlabelled`. `pretrain` gets none."""

    def objective(self, chosen: str | Objective) -> Objective:
        """The objective that a `Training.objective` stands for."""
        return objective_of(chosen, self.objectives)

    def objective_traits(self, chosen: str | Objective) -> ObjectiveTraits:
        """What that objective declares. Ask this rather than compare its name."""
        return traits_of(self.objective(chosen))


class Fit(Protocol):
    """The host's trainer, at one path of a run such as `pretrain` or `adapt/fold-2`."""

    @property
    def setup(self) -> Setup: ...

    @property
    def device(self) -> torch.device:
        """Where a solver may run a network. The host keeps a `SolverStage`'s model on the CPU."""

    def __call__(self, stage: Stage | SolverStage) -> Fitted:
        """Train a stage. Its random stream and checkpoint follow from the path and its name."""

    def at(self, label: str) -> "Fit":
        """A trainer further down the path, for side fits such as folds. They log no curves."""

    def generator(self, label: str) -> torch.Generator:
        """A random stream that depends on the seed, the path and the label alone."""

    def body(self, tasks: Sequence[Task]) -> nn.Sequential:
        """A fresh representation, behind a normalising layer fitted on these tasks if it asks."""

    def record(self, facts: Mapping[str, Any]) -> None:
        """Log JSON values that the algorithm settled on. Bounds can read them."""

    def warn(self, message: str) -> None:
        """Add a warning to the run's result."""


class Algorithm(Protocol):
    """A transfer algorithm. It has no training loop: it describes stages and calls `fit`.

    Its optional abilities are the protocols in `algorithm_abilities.py` and `parts.py`.
    """

    def pretrain(self, sources: Sequence[Task], fit: Fit) -> Any:
        """Learn from the sources. It never sees the target."""

    def adapt(self, transferred: Any, target_train: Task, fit: Fit) -> nn.Module:
        """The target's model, on raw inputs. It leaves `transferred` unchanged."""
