"""The predictor h + Σ β_j f_j: its fixed parts, and how they go together into a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol, Self

import torch
from torch import Tensor, nn

from robust_transfer.contracts import Fit, Setup, Task
from robust_transfer.nn import Frozen, Sum
from robust_transfer.nn.affine import affine_matrix, linear_layer


@dataclass(frozen=True)
class Penalty:
    """The penalty lam · Ω(h) on the head, and the weights β of the auxiliary models."""

    lam: float
    """The weight of the regularizer Ω."""
    beta: tuple[float, ...] = ()
    """One weight for each auxiliary model. If β is learned, this is where it starts."""
    nu: float | None = None
    """If it is given, β is learned too, under the penalty nu · ‖β‖² / 2. Otherwise β is fixed."""


@dataclass(frozen=True, eq=False)
class Solution:
    """What a solver's `fit` returns."""

    model: nn.Module
    """The finished model, on raw inputs."""
    weights: Tensor
    """h's weights, (outputs or width, features + 1), with the bias last."""
    beta: tuple[float, ...]
    """The weights of the auxiliary models."""
    objective: float
    """The robust training loss plus the penalty."""
    suboptimality: float | None = None
    """How far the objective is above the minimum at most, where that is proved."""


@dataclass(frozen=True, eq=False)
class Predictor:
    """The fixed parts of a model h + Σ β_j f_j, whose weights a solver is to find.

    The hypothesis is h(x) = W φ(x) + b, where φ(x) = mixing @ features(x). With `top`, it is top @
    relu(W φ(x) + b).
    """

    shape: tuple[int, ...]
    """The shape of one input."""
    outputs: int
    """The number of outputs."""
    features: nn.Module | None
    """The fixed module that h is built on. If it is None, the model has no h."""
    auxiliary: tuple[nn.Module, ...] = ()
    """The models f_j."""
    mixing: Tensor | None = None
    """A fixed matrix that is applied to the features. None stands for the identity."""
    top: Tensor | None = None
    """The fixed last layer (outputs, width) of a two-layer h."""
    trunk: nn.Module | None = None
    """A module that runs first, if h and the f_j are all linear in its output."""

    @classmethod
    def centred(cls, body: nn.Module, centre: Tensor, shape: tuple[int, ...]) -> Self:
        """One linear head on `body`, penalised by its distance from `centre` (outputs, k + 1).

        Fit it with `Penalty(lam, beta=(1.0,))`. The solution's `weights` are the head less the
        centre, and its model holds their sum. With `nu`, a multiple of the centre is learned too.
        """
        fixed = Frozen(linear_layer(centre[:, :-1], centre[:, -1]))
        return cls(shape, len(centre), nn.Flatten(), (fixed,), trunk=body)

    @torch.no_grad()
    def feature_values(self, x: Tensor) -> Tensor:
        """φ(x), the values that h's weights multiply."""
        assert self.features is not None
        values: Tensor = self.features(x if self.trunk is None else self.trunk(x))
        return values if self.mixing is None else values @ self.mixing.T.to(values)

    def hypothesis(self, weights: Tensor) -> nn.Module:
        """h as a module. `mixing` is merged into its linear layer, to keep certificates tight."""
        assert self.features is not None
        weight, bias = weights[:, :-1].double(), weights[:, -1]
        layer = linear_layer(weight if self.mixing is None else weight @ self.mixing, bias)
        return nn.Sequential(Frozen(self.features), layer.requires_grad_(), *self.top_layers())

    def top_layers(self) -> list[nn.Module]:
        """The ReLU and fixed layer that end a two-layer h. It is empty for any other h."""
        return [] if self.top is None else [nn.ReLU(), Frozen(linear_layer(self.top))]

    def combined(self, h: nn.Module | None, beta: Sequence[float]) -> tuple[nn.Module, Sum | None]:
        """The model h + Σ β_j f_j, and its `Sum` layer if it has one."""
        if h is not None and not self.auxiliary:
            return h, None
        total = Sum(*([] if h is None else [h]), *self.auxiliary)
        with torch.no_grad():
            total.weights[-len(beta) :] = torch.tensor(beta)
        return (total if self.trunk is None else nn.Sequential(self.trunk, total)), total

    def model(self, weights: Tensor, beta: Sequence[float]) -> nn.Module:
        """The finished model. With a `trunk`, the sum is merged into one linear layer."""
        h = None if self.features is None else self.hypothesis(weights)
        model, total = self.combined(h, beta)
        if self.trunk is None or total is None:
            return model
        with torch.no_grad():
            shape = self.trunk(torch.zeros(1, *self.shape)).shape[1:]
        matrix = affine_matrix([total], shape)
        last = linear_layer(matrix[:, :-1], matrix[:, -1]).requires_grad_()
        return nn.Sequential(self.trunk, nn.Flatten(), last)


class HeadSolver(Protocol):
    """A way to minimise a head's robust loss plus its penalty, on one task's rows."""

    name: ClassVar[str]
    """What a run logs as `fitted.solver`."""

    def held_out_losses(self, penalties: Sequence[Penalty], folds: Tensor, fit: Fit) -> list[float]:
        """For each penalty, the mean robust loss of rows under the heads that did not see them."""

    def fit(self, name: str, penalty: Penalty, fit: Fit) -> Solution:
        """Fit on all rows, as a stage with this name."""


class PredictorSolver(HeadSolver, Protocol):
    """A solver for a predictor, which may have auxiliary models."""

    @property
    def predictor(self) -> Predictor: ...

    @property
    def task(self) -> Task: ...

    @property
    def setup(self) -> Setup: ...

    def auxiliary_loss(self, beta: Sequence[float]) -> float:
        """The robust loss at h = 0."""
