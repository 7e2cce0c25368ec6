"""What an algorithm may hand over, so that bounds can be computed for its model."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from torch import Tensor, nn

from robust_transfer.contracts.algorithm import Training


@dataclass(frozen=True, eq=False)
class SourceParts:
    """What `pretrain` learnt or loaded. The host copies it before the target is seen."""

    representation: nn.Module | None = None
    """The module that maps raw inputs to features (rows, k)."""
    heads: tuple[Tensor, ...] = ()
    """Each source task's head on those features: (outputs, k + 1), with the bias last."""
    auxiliary: tuple[nn.Module, ...] = ()
    """The models f_j, from raw inputs to the target's outputs."""


@dataclass(frozen=True, eq=False)
class ModelParts:
    """The target's model as h(x) + Σ β_j f_j(x), where h(x) = weights @ (features(x), 1).

    The host checks that the parts compute the model. If they do not, no bound may read them.
    """

    features: nn.Module
    """The module that maps raw inputs to features (rows, k)."""
    weights: Tensor
    """(outputs, k + 1), with the bias last. The penalty and the norm limit apply to these."""
    beta: tuple[float, ...] = ()
    """One weight for each of the `SourceParts.auxiliary`. Empty if the model adds none."""
    centre: Tensor | None = None
    """Σ β_j f_j as weights on the same features, if it is linear in them."""
    top: Tensor | None = None
    """A fixed layer (outputs, width). With it, h(x) = top @ relu(weights @ (features(x), 1))."""
    training: Training | None = None
    """The settings with which the weights were fitted."""
    suboptimality: float | None = None
    """How far the fitted objective can be above its minimum, if a solver proved that."""

    @property
    def head(self) -> Tensor | None:
        """The whole model as one linear head on the features, if it is one."""
        if self.top is not None or (self.beta and self.centre is None):
            return None
        return self.weights if self.centre is None else self.weights + self.centre


@runtime_checkable
class ClaimsResults(Protocol):
    """An algorithm that names the theorems that apply to it."""

    @property
    def claims(self) -> Collection[str]:
        """The names of their bounds. `bounds: auto` adds each one that suits the run."""


@runtime_checkable
class HasSourceParts(Protocol):
    """An algorithm that says what it transfers."""

    def source_parts(self, transferred: Any) -> SourceParts:
        """The parts of what `pretrain` returned."""


@runtime_checkable
class HasModelParts(Protocol):
    """An algorithm that says what its model is made of."""

    def model_parts(
        self, transferred: Any, model: nn.Module, facts: Mapping[str, Any]
    ) -> ModelParts:
        """The parts of what `adapt` returned, or of a stage's model while that trains.

        `model` is a private copy on the CPU, and `facts` is what the algorithm has recorded so
        far. Raise `Unavailable`, with the reason, for a model that has no such parts.
        """
