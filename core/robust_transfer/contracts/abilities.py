"""What an attack, a certifier, a threat or a dataset may do beyond its required methods.

A plugin has an ability by having its method; it need not inherit from anything. The host asks with
`isinstance`, which looks at names only, so the signatures here are for type checkers and readers.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, Self, runtime_checkable

from torch import Generator, Tensor, nn

from robust_transfer.contracts.attack import Attack, AttackProblem, AttackSetting
from robust_transfer.contracts.certifier import Certifier, CertifyProblem
from robust_transfer.contracts.data import Task, Tasks
from robust_transfer.contracts.threat import Threat


@runtime_checkable
class SelectiveAttack(Protocol):
    """An attack that works only in some settings. In others, a run is refused before it trains."""

    def supports(self, setting: AttackSetting) -> bool | str:
        """True if it works in this setting, and otherwise a sentence that says why not."""


@runtime_checkable
class AdvisingAttack(Protocol):
    """An attack that can tell when its own settings are poor."""

    def advice(self, setting: AttackSetting) -> Sequence[str]:
        """Warnings for the user."""


@runtime_checkable
class StagedAttack(Protocol):
    """An attack that stands for several others, which an evaluation runs in turn."""

    def stages(self, setting: AttackSetting) -> Sequence[Attack]:
        """The attacks to run in its place. Each sees only the rows that are still undecided."""


@runtime_checkable
class FittableAttack(Protocol):
    """An attack that first learns from training rows: a universal perturbation, a surrogate."""

    def fitted_on(self, problem: AttackProblem) -> Attack:
        """The attack to run on other rows. `problem` holds training rows, and never test rows."""


@runtime_checkable
class HasTrainingDefaults(Protocol):
    """An attack with other defaults in training than in evaluation, such as a random start."""

    def training_defaults(self) -> Mapping[str, object]:
        """Values for the attack's keys that a config leaves out, when a run trains with it."""


@runtime_checkable
class SelectiveCertifier(Protocol):
    """A certifier that knows only some models or threats."""

    def supports(self, model: nn.Module, threat: Threat) -> bool | str:
        """True if it works on this model and threat, and otherwise a sentence that says why not."""


@runtime_checkable
class StagedCertifier(Protocol):
    """A certifier that stands for several others."""

    def stages(self, model: nn.Module, threat: Threat) -> Sequence[Certifier]:
        """The certifiers to run in its place, cheapest first."""


@runtime_checkable
class CheapCertifier(Protocol):
    """A certifier that may be run on every row, and not only on those that are still undecided."""

    @property
    def every_row(self) -> bool:
        """Whether it is cheap enough to bound the loss of rows that are already decided."""


@runtime_checkable
class RefutingCertifier(Protocol):
    """A certifier that also searches for counterexamples."""

    def bounds_and_points(self, problem: CertifyProblem) -> tuple[Tensor, Tensor]:
        """What `lower_bounds` returns, and the worst input found for each row, shaped like x."""


@runtime_checkable
class SmoothingCertifier(Certifier, Protocol):
    """A certifier that replaces the model by its majority vote under added noise.

    The vote is then what is attacked, stored and used. The host draws the votes and tests them.
    """

    @property
    def samples(self) -> int:
        """The most votes for one certificate."""

    @property
    def votes(self) -> int:
        """The most votes for one prediction."""

    @property
    def alpha(self) -> float:
        """The chance that one certificate or one prediction may be wrong about the majority."""

    def sized_for(self, threat: Threat, x: Tensor) -> Self:
        """A copy whose noise is sized for this threat. Later threats do not change it."""

    def noise(self, x: Tensor, generator: Generator) -> Tensor:
        """Independent noise for each row, shaped like x. It must not depend on x's values."""

    def needed_share(self, threat: Threat, x: Tensor) -> float:
        """The share of votes above which a class keeps its majority at every allowed point."""


@runtime_checkable
class AdvisingCertifier(Protocol):
    def advice(self) -> str:
        """How to spend more on the rows that stay undecided, and at what cost, in a sentence."""


@runtime_checkable
class ChecksInputs(Protocol):
    """A threat that fits only some inputs."""

    def check(self, x: Tensor) -> None:
        """Raise InputError if it does not fit these rows."""


@runtime_checkable
class DependsOnData(Protocol):
    """A threat with settings that come from the data, such as a scale for each feature."""

    def for_tasks(self, tasks: Tasks) -> Threat:
        """The threat with those settings filled in. `tasks.test` holds the training rows again.

        If the result depends on the target's rows, bounds on those rows are withheld.
        """


@runtime_checkable
class SizedOnTarget(Protocol):
    """A threat whose given settings may have been measured on the target by an earlier run."""

    @property
    def sized_on_target(self) -> bool:
        """If true, bounds on the training rows are withheld. If false, the host still checks."""


@runtime_checkable
class AdvisingThreat(Protocol):
    """A threat that can tell when its settings suit the data poorly."""

    def advice_for(self, tasks: Tasks) -> Sequence[str]:
        """Warnings for the user. It is called on the threat as configured, before `for_tasks`."""


@runtime_checkable
class Described(Protocol):
    """A threat that can describe itself in words."""

    def describe(self) -> str:
        """What the threat allows, in a few words, for summaries and reports."""


@runtime_checkable
class HasEps(Protocol):
    """A threat whose size is one number."""

    @property
    def eps(self) -> float:
        """The threat's size, for run names, curves, and step sizes given in the input's units."""


@runtime_checkable
class HasAttackStages(Protocol):
    """A threat that chooses the attacks that evaluate it."""

    def attack_stages(
        self, setting: AttackSetting, default: Callable[[AttackSetting], list[Attack]]
    ) -> Sequence[Attack]:
        """The attacks that `auto` runs. `default(setting)` gives the standard ones."""


@runtime_checkable
class HasTrainingAttack(Protocol):
    """A threat that needs another training attack than `pgd`."""

    @property
    def training_attack(self) -> str:
        """The name of the attack that a run trains with under this threat, by default."""


@runtime_checkable
class SharedSubspace(Protocol):
    """A dataset's `truth`, where each task's labels come from its own head on one subspace."""

    @property
    def basis(self) -> Tensor:
        """The subspace, as a matrix (k, d) with orthonormal rows."""

    @property
    def source_heads(self) -> Tensor:
        """The source tasks' true heads, (tasks, outputs, k)."""

    @property
    def target_head(self) -> Tensor:
        """The target's true head, (outputs, k)."""

    def draw(self, name: str, head: Tensor, rows: int, generator: Generator) -> Task:
        """Fresh rows of the task with this head."""


@runtime_checkable
class HasScoreLaw(Protocol):
    """A dataset's `truth` that gives a study the population risk of a linear model."""

    def score_law(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The values that the target's margin or residual takes, and their probabilities."""
