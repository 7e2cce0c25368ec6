"""Transfer algorithms, their settings, and the `fit` through which they train."""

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
    """A kind of network that computes features. Each task has a linear head on top of it.

    It may also be `Normalizing`, `Constrained`, `LipschitzBounded`, `Freezable` or `FromAuxiliary`.
    """

    def build(self, shape: tuple[int, ...]) -> nn.Module:
        """A new module from inputs (rows, *shape) to features (rows, k). The host seeds torch."""


class Regularizer(Protocol):
    """A penalty on flattened weights (..., d). The built-in `l2` is ‖w‖², with no factor 1/2."""

    @property
    def strong_convexity(self) -> float:
        """Its modulus of strong convexity in the Euclidean norm: 2 for ‖w‖², and 0 if none."""

    def value(self, weights: Tensor) -> Tensor:
        """The penalty, summed over the last axis."""

    def proximal(self, weights: Tensor, strength: float) -> Tensor:
        """The v that minimises strength · value(v) + ‖v − weights‖² / 2."""


@dataclass(frozen=True)
class Head:
    """The model's last linear layer, from features to outputs. Its bias counts as a weight."""

    norm_limit: float | None = None
    """The largest Euclidean norm that a head's weights may have. With null there is no limit."""
    free_bias: bool = False
    """Leave the bias out of the penalty and of `norm_limit`."""

    def __post_init__(self) -> None:
        require(self.norm_limit is None or self.norm_limit > 0, "norm_limit must be positive.")


@dataclass(frozen=True)
class Training:
    """The settings of one stage of training."""

    objective: str | Objective = "adversarial"
    """What the stage minimises: an objective's name, or the objective with its own keys."""
    epochs: int | None = None
    """The number of passes over the rows. With null, it is the fewest that give both `min_steps`
    steps and `min_epochs` epochs."""
    min_steps: int = 600
    """The fewest gradient steps to take, when `epochs` is null."""
    min_epochs: int = 10
    """The fewest epochs to run, when `epochs` is null."""
    batch_size: int = 128
    """The most distinct inputs in a batch. An epoch's batches differ in size by at most one row."""
    optimizer: Literal["adam", "adamw", "sgd"] = "adam"
    """`adam`, `adamw` or `sgd`."""
    learning_rate: float = 0.003
    """The peak learning rate, which `schedule` and `warmup` scale down."""
    schedule: Schedule = "cosine"
    """How the learning rate changes: `cosine`, `constant`, `inverse`, `inverse_sqrt`, `multistep`,
    or `one_cycle`, which follows the curve of torch's `OneCycleLR`."""
    momentum: float = 0.0
    """The momentum of `sgd`. The other optimisers ignore it."""
    clip_norm: float | None = None
    """Scale down any gradient whose norm is above this. With null, nothing is clipped."""
    ramp: float = 0.0
    """The share of the steps over which the threat grows from 0 to its full size."""
    clean_weight: float = 0.0
    """The share of the clean loss in an adversarial or certified objective."""
    trades_weight: float = 6.0
    """The weight of the KL divergence in the objective `trades`."""
    lam: float = 0.0
    """The weight of the `regularizer` on each head. By default the penalty is lam · ‖w‖²."""
    class_weight: Literal["none", "balanced"] = "none"
    """`balanced` gives each class the same total weight. `none` gives each row the same weight."""
    weight_decay: float = 0.0
    """The optimiser's decay of every trained parameter. The reported objective leaves it out."""
    warmup: float = 0.0
    """The share of the steps over which the learning rate grows from 0."""
    milestones: tuple[float, ...] = (0.5, 0.75)
    """The shares of the steps at which the `multistep` schedule divides the rate by 10."""
    ema: float | None = None
    """The decay, such as 0.999, of a moving average of the weights and buffers. The average is what
    the stage validates and keeps. With null there is no average."""
    keep: Literal["last", "best"] = "last"
    """Which epoch's weights to end with: the `last`, or the `best` on the validation rows."""
    patience: int | None = None
    """Stop after this many epochs that do no better on the validation rows. Epochs during `ramp`
    and `warmup` do not count. With null, the stage never stops early."""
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
        """Whether the validation rows decide when it stops or which epoch it keeps."""
        return self.keep == "best" or self.patience is not None

    @property
    def needs_steps(self) -> bool:
        """Whether these settings need gradient steps, so that no convex solver may replace them."""
        return bool(self.weight_decay or self.ema) or self.uses_validation

    def epochs_for(self, rows: int) -> int:
        """The number of epochs that a stage with this many rows runs."""
        batches = -(-rows // (self.batch_size * self.accumulate))
        return self.epochs or max(self.min_epochs, -(-self.min_steps // batches))


@dataclass(frozen=True)
class Episodes:
    """The size of an episode, which is a small classification task drawn from a larger one."""

    ways: int
    """The most classes in an episode."""
    shots: int
    """The most rows of each class."""


@dataclass(frozen=True, eq=False)
class Stage:
    """Gradient training of the model's unfrozen parameters, in place.

    The objective is the mean over tasks of each task's mean loss, plus `penalty()`. Several tasks
    need a `robust_transfer.nn.MultiTask` model; one task may have any module.
    """

    name: str
    """Its name in logs and checkpoints, such as `source` or `target`."""
    model: nn.Module
    """The model to train. It takes raw inputs."""
    tasks: Sequence[Task]
    training: Training
    penalty: Callable[[], Tensor] | None = None
    """Returns a scalar that is added to the loss and differentiated with it."""
    proximal: Callable[[float], None] | None = None
    """Called without gradients after each step, with that step's learning rate. Use it to project
    the weights, or to take a proximal step."""
    proximal_penalty: Callable[[], Tensor] | None = None
    """The penalty that `proximal` applies. It is added to the reported objective, but is not
    differentiated."""
    order: Tensor | None = None
    """A fixed order of the rows for every epoch, in place of shuffling."""
    sequential: bool = False
    """Train on one device, because the steps are too small to share among several."""
    episodes: Episodes | None = None
    """Train a `MultiTask`'s body on episodes, with their class means in place of its heads."""


@dataclass(frozen=True, eq=False)
class SolverStage:
    """A stage that your own solver runs. The host calls `step` until it has converged."""

    name: str
    model: nn.Module
    """The model that `step` updates in place."""
    tasks: Sequence[Task]
    step: Callable[[], tuple[float, bool]]
    """Advance once. Returns the objective, and whether the solver has converged."""
    max_steps: int
    """The host stops after this many steps, even without convergence."""
    request: Any = None
    """The same work as a `solvers.Request`. A study then solves many such stages in one batch, and
    does not call `step`."""


@dataclass(frozen=True, eq=False)
class Fitted:
    """A finished stage."""

    stage: Stage | SolverStage
    objective: float
    """The regularised objective at the final model, on all of the stage's rows."""
    steps: int
    """How many steps it took."""
    seconds: float


@dataclass(frozen=True, eq=False)
class Auxiliary:
    """A trained model to transfer from: head(body(inputs(x))) on the target's raw inputs.

    Runs share these modules, so copy them before changing anything.
    """

    name: str
    inputs: nn.Sequential
    """The layers that crop, resize and normalise the target's inputs for this model."""
    body: nn.Module | None
    """The network that returns features (rows, k). If it is None, the algorithm must first train
    one on the task `source`."""
    head: nn.Linear | None
    """Maps the features to the target's outputs. For a model that is yet to be trained, it maps the
    source task's outputs to them. It is None if the model cannot give the target's outputs."""
    source: str | None = None
    """The name of the source task on which to train it, if it has no `body` yet."""
    mismatch: str | None = None
    """A message that says why `head` is None and what the user can do. The features still work."""
    no_gradient: str | None = None
    """Why the model has no gradient for attacks, if it has none. It can then only be a teacher."""


@dataclass(frozen=True)
class Ranked:
    """How useful one source task or auxiliary model is, judged on the target's training rows."""

    index: int
    """Its position among the sources, or among the auxiliary models."""
    loss: float
    """The cross-validated robust loss of a head on its outputs."""
    gain: float
    """How much lower that loss is than a constant predictor's, as a share of the latter."""
    diversity: float
    """From 0 to 1: how much of its outputs the sources ranked above it leave unexplained."""


@dataclass(frozen=True, eq=False)
class Setup:
    """The components that the run's config chose, for an algorithm to build with."""

    threat: Threat
    attack: Attack
    """The attack that is used in training."""
    loss: Loss
    representation: Representation
    regularizer: Regularizer
    head: Head = field(default_factory=Head)
    auxiliary: tuple[Auxiliary, ...] = ()
    """The trained models to transfer from."""
    objectives: Mapping[str, type] = field(default_factory=dict, repr=False)
    """The registered objectives by name. If this is empty, those of the installed packages."""
    unlabelled: Task | None = field(default=None, repr=False)
    """The target's unlabelled rows, if the algorithm `UsesUnlabelled`. `pretrain` gets none."""

    def objective(self, chosen: str | Objective) -> Objective:
        """The objective that a `Training.objective` stands for."""
        return objective_of(chosen, self.objectives)

    def objective_traits(self, chosen: str | Objective) -> ObjectiveTraits:
        """What that objective declares about itself. Use this rather than compare its name."""
        return traits_of(self.objective(chosen))


class Fit(Protocol):
    """What an algorithm trains with. Call `fit(stage)` to train a stage and get its `Fitted`.

    Each `fit` has a path within the run, such as `pretrain` or `adapt/fold-2`, which names its
    random streams and checkpoints.
    """

    @property
    def setup(self) -> Setup:
        """The run's threat, attack, loss and other components."""

    @property
    def device(self) -> torch.device:
        """Where a solver may run a network. The host keeps a `SolverStage`'s model on the CPU."""

    def __call__(self, stage: Stage | SolverStage) -> Fitted:
        """Train a stage. Its random stream and checkpoint follow from the path and its name."""

    def at(self, label: str) -> "Fit":
        """A `fit` with the label added to its path, for side work. It logs no curves."""

    def generator(self, label: str) -> torch.Generator:
        """A random stream that depends on the seed, the path and the label alone."""

    def body(self, tasks: Sequence[Task]) -> nn.Sequential:
        """A new representation. If it asks for normalised inputs, a layer with the mean and
        deviation of these tasks comes first."""

    def record(self, facts: Mapping[str, Any]) -> None:
        """Log JSON values that the algorithm chose, as params `fitted.*`. Bounds can read them."""

    def warn(self, message: str) -> None:
        """Add a warning to the run's result."""


class Algorithm(Protocol):
    """A transfer algorithm. It has no training loop: it describes stages and calls `fit`.

    docs/plugins/algorithms.md lists its optional abilities.
    """

    def pretrain(self, sources: Sequence[Task], fit: Fit) -> Any:
        """Learn from the sources, without seeing the target. The result is passed to `adapt`."""

    def adapt(self, transferred: Any, target_train: Task, fit: Fit) -> nn.Module:
        """Return the target's model, which takes raw inputs. Leave `transferred` unchanged."""
