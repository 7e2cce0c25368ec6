"""The problem that the solver minimises."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor

from robust_transfer.contracts import TaskKind
from robust_transfer.errors import choices, require
from robust_transfer.solvers import losses
from robust_transfer.solvers.regions import Region


@dataclass(frozen=True, eq=False)
class Problem:
    """A batch of convex problems, each of which fits a robust linear model.

    Each minimises Σ_i row_weights_i · (worst loss of row i) + Σ ridge · v² + Σ lasso · |v| over v.
    There are R problems, called replicates, with n rows of d features each. Give tensors in double
    precision.

    v (R, p) holds a head W (outputs, q), flattened, and then β. The model is the affine map offset
    + W @ mixing + Σ_j β_j auxiliary_j, a matrix (outputs, d + 1) with the bias last. With many
    classes, each margin is taken at its own worst point: that is the certified loss.
    """

    region: Region
    """Where an attacker may move each row's features."""
    y: Tensor
    """(R, n): class numbers, or floats."""
    kind: TaskKind
    loss: str
    """The name of a `LossFormula`, such as `logistic`."""
    ridge: Tensor | float
    """The weight of each v², as (R, p) or anything that broadcasts to it."""
    outputs: int = 1
    """The number of the model's outputs. Two classes share one."""
    lasso: Tensor | None = None
    """(R, p): the weight of each |v|."""
    row_weights: Tensor | None = None
    """(R, n). None: 1 / n. A fold gives its held-out rows zero."""
    offset: Tensor | None = None
    """(R, outputs, d + 1): a fixed affine map that is added to the model."""
    mixing: Tensor | None = None
    """(R, q, d + 1): maps the features to the head's q inputs. None stands for the identity."""
    auxiliary: Tensor | None = None
    """(R, k, outputs, d + 1): the k affine maps that β weighs."""
    limit: Tensor | None = None
    """(R, p): keeps ‖limit · v‖ ≤ 1. Its entries are zero, or all one number."""
    threshold: float = 1.0
    """Where the Huber loss turns linear."""

    replicated: ClassVar[bool] = True
    """Marks a class whose tensors have a leading axis of problems."""

    def __post_init__(self) -> None:
        if not self.supports(self.loss, self.kind):
            known = [loss for loss in losses.LOSSES if self.supports(loss, self.kind)]
            problem = f"The solver has no {self.loss!r} loss for {self.kind} tasks."
            require(False, f"{problem} {choices(self.loss, known)}")

    supports = staticmethod(losses.supports)

    @cached_property
    def replicates(self) -> int:
        parts = (self.region.centre, self.region.radii, self.y, self.ridges, self.lasso)
        others = (self.row_weights, self.offset, self.mixing, self.auxiliary, self.limit)
        return max(len(part) for part in (*parts, *others) if part is not None)

    @property
    def head_size(self) -> int:
        """q, the number of weights for each output of the head."""
        return self.region.centre.shape[2] + 1 if self.mixing is None else self.mixing.shape[1]

    @property
    def size(self) -> int:
        """p, the length of v."""
        extra = 0 if self.auxiliary is None else self.auxiliary.shape[1]
        return self.outputs * self.head_size + extra

    @cached_property
    def ridges(self) -> Tensor:
        return self.ridge * self.region.centre.new_ones(1, self.size)

    @cached_property
    def weights(self) -> Tensor:
        rows = self.y.shape[1]
        given = self.row_weights
        return self.region.centre.new_full((1, rows), 1 / rows) if given is None else given

    @cached_property
    def sides(self) -> tuple[Tensor, Tensor, Tensor]:
        """The ways to be wrong: a table (P, outputs) of adverse directions in the outputs, each
        row's index (R, n, J) into it, and the constant (R, n, J) that completes its scores."""
        like, y = self.region.centre, self.y[..., None]
        table, shift = (
            like.new_tensor([[1.0], [-1.0]]),
            like.new_tensor(float("hinge" in self.loss)),
        )
        if self.loss in losses.TWO_SIDED:
            label = (y if self.kind == "regression" else 2 * y - 1).to(like)
            index, shift = torch.arange(2, device=y.device), torch.cat([-label, label], dim=2)
            index = index.expand_as(shift)
        elif self.kind == "binary":
            index = y
        else:
            eye = torch.eye(self.outputs).to(like)
            table = (eye[None] - eye[:, None]).flatten(0, 1)
            rivals = torch.arange(self.outputs - 1, device=y.device)
            index = y * self.outputs + rivals + (rivals >= y)
        return table, index.expand(self.replicates, -1, -1), shift

    def model(self, v: Tensor) -> Tensor:
        """The affine map (R, outputs, d + 1) that v stands for."""
        size = self.outputs * self.head_size
        matrix = v[:, :size].view(len(v), self.outputs, self.head_size)
        if self.mixing is not None:
            matrix = matrix @ self.mixing
        if self.auxiliary is not None:
            matrix = matrix + (v[:, None, size:] @ self.auxiliary.flatten(2)).view_as(matrix)
        return matrix if self.offset is None else matrix + self.offset

    def pulled_back(self, gradient: Tensor) -> Tensor:
        """Turn a gradient for the map (R, ..., outputs, d + 1) into one for v (R, ..., p)."""
        head = gradient if self.mixing is None else gradient.flatten(1, -2) @ self.mixing.mT
        head = head.reshape(*gradient.shape[:-2], self.outputs * self.head_size)
        if self.auxiliary is None:
            return head
        maps = self.auxiliary.flatten(2)
        beta = gradient.reshape(len(gradient), -1, maps.shape[2]) @ maps.mT
        return torch.cat([head, beta.view(*head.shape[:-1], -1)], dim=-1)

    def at_centres(self, v: Tensor) -> tuple[Tensor, Tensor]:
        """The table of slopes (R, P, d), and the adverse scores (R, n, J) with no attack."""
        table, index, shift = self.sides
        matrix = self.model(v)
        outputs = (matrix[..., :-1] @ self.region.centre.mT + matrix[..., -1:]).mT
        return table @ matrix[..., :-1], (outputs @ table.T).gather(2, index) + shift

    def robust_losses(self, v: Tensor) -> Tensor:
        """Each row's worst loss, (R, n), whatever its weight."""
        slopes, scores = self.at_centres(v)
        scores = scores + self.region.worst(slopes, self.sides[1])
        return losses.exact(self.loss, self.threshold, scores)

    def objective(self, v: Tensor) -> Tensor:
        """The value that is minimised, (R,)."""
        penalty = self.ridges * v.square() + (0 if self.lasso is None else self.lasso * v.abs())
        return (self.weights * self.robust_losses(v)).sum(dim=1) + penalty.sum(dim=1)

    def feasible(self, v: Tensor) -> Tensor:
        """The nearest v within the limit."""
        if self.limit is None:
            return v
        excess = (self.limit * v).norm(dim=1, keepdim=True).clamp_min(1)
        return v.where(self.limit == 0, v / excess)

    @property
    def certifiable(self) -> bool:
        """Whether every weight is penalised. Only then does `State.gap` prove anything."""
        return bool(((self.ridges + (0 if self.lasso is None else self.lasso)) > 0).all())
