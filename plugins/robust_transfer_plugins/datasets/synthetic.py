"""Tasks that share a known linear representation."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from robust_transfer.contracts import Inputs, Task, Tasks
from robust_transfer.errors import require
from robust_transfer_plugins.datasets.arrays import Arrays

# The midpoint rule over ±8 deviations, with nodes crowded at zero, where a density may jump.
_STEPS = (torch.arange(2000, dtype=torch.float64) - 999.5) * 0.0058
_NODES = 0.05 * _STEPS.sinh()
_NORMAL = (_STEPS.cosh().log() - _NODES.square() / 2).softmax(dim=0)


@dataclass(frozen=True, eq=False)
class LinearTruth:
    """x ~ N(0, I / d), and a task's signal is √d · head @ basis @ x, a standard normal.

    With a margin, each row then moves along its task's direction, away from the boundary. Labels
    are flipped last.
    """

    basis: Tensor
    """(k, d), with orthonormal rows."""
    source_heads: Tensor
    """(tasks, outputs, k), with rows of length 1."""
    target_head: Tensor
    """(outputs, k)."""
    settings: "Synthetic"

    def draw(self, name: str, head: Tensor, rows: int, generator: torch.Generator) -> Task:
        """Fresh rows of the task with this head."""
        settings = self.settings
        z = torch.randn(rows, settings.dimension, generator=generator)
        signal = z @ self.basis.T @ head.T
        noisy = signal + settings.noise * torch.randn(signal.shape, generator=generator)
        if settings.margin:
            z += settings.margin * (2.0 * (noisy > 0) - 1) @ head @ self.basis
        x = z / settings.dimension**0.5
        if settings.kind == "regression":
            return Task(name, x, noisy[:, 0], None)
        y = (noisy[:, 0] > 0).long() if settings.kind == "binary" else noisy.argmax(dim=1)
        if settings.flip:
            y ^= torch.rand(rows, generator=generator) < settings.flip
        return Task(name, x, y, tuple(map(str, range(max(2, len(head))))))

    def score_law(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The law of the target's margin, or residual, under an affine model with one output.

        `weights` is (d + 1,), with the bias last. A residual is normal, and a margin is skew normal
        in each class. The result is quadrature nodes and their probabilities.
        """
        settings, direction = self.settings, (self.target_head[0] @ self.basis).double()
        slopes, bias = weights[:-1].double() / settings.dimension**0.5, weights[-1].double()
        if settings.kind == "regression":
            spread = math.hypot(float((slopes - direction).norm()), settings.noise)
            return bias + spread * _NODES, _NORMAL
        along, spread = float(slopes @ direction), float(slopes.norm())
        informed = along / math.hypot(1, settings.noise)
        skew = informed / max(spread**2 - informed**2, 1e-100) ** 0.5
        margins = spread * _NODES + settings.margin * along
        each_class = _NORMAL * torch.special.ndtr(skew * _NODES)
        scores, chances = torch.cat([margins + bias, margins - bias]), each_class.repeat(2)
        if flip := settings.flip:
            return torch.cat([scores, -scores]), torch.cat([(1 - flip) * chances, flip * chances])
        return scores, chances


@dataclass(frozen=True)
class Synthetic:
    """Gaussian inputs of length about 1, labelled through a shared subspace and a head a task."""

    kind: Literal["binary", "multiclass", "regression"] = "binary"
    """The kind of every task."""
    classes: int = 3
    """For `multiclass`."""
    dimension: int = 20
    """The number of inputs, d."""
    features: int = 3
    """The dimension of the shared subspace, k."""
    sources: int = 8
    """The number of source tasks, t."""
    source_size: int = 200
    """The rows of each source task, n."""
    train_size: int = 40
    """The target's training rows, m."""
    validation_size: int = 0
    """The target's validation rows."""
    test_size: int = 1000
    """The target's test rows."""
    noise: float = 0.1
    """The deviation of the noise added to the signal."""
    margin: float = 0.0
    """For `binary`: the signal moves this far towards the row's label, which parts the classes."""
    similarity: float | None = None
    """The cosine between each source's head and the target's. With null, they are independent."""
    flip: float = 0.0
    """For `binary`: the chance that a row gets the wrong label, wherever the row lies."""
    fragile: float | None = None
    """The share of each feature's variance that is spread over many inputs, where an linf attack
    can undo it. The rest lies in one input of the feature's own.
    With null, the subspace is random."""

    def __post_init__(self) -> None:
        require(0 < self.features <= self.dimension, "features must be between 1 and dimension.")
        require(self.classes > 2, "classes must exceed 2; for two use kind: binary.")
        require(min(self.source_size, self.train_size) > 0, "Sizes must be positive.")
        require(self.test_size >= 0, "test_size cannot be negative.")
        require(
            min(self.sources, self.validation_size, self.noise) >= 0, "Nothing may be negative."
        )
        require(0 <= self.margin < math.inf, "margin must be finite and not negative.")
        require(not self.margin or self.kind == "binary", "margin needs kind: binary.")
        require(0 <= self.flip <= 0.5, "flip must lie between 0 and 0.5.")
        require(not self.flip or self.kind == "binary", "flip needs kind: binary.")
        if self.fragile is not None:
            require(0 <= self.fragile <= 1, "fragile must lie between 0 and 1.")
            require(2 * self.features <= self.dimension, "fragile needs two inputs a feature.")
        if self.similarity is not None:
            require(abs(self.similarity) <= 1, "similarity must lie between -1 and 1.")
            require(self.features > 1, "similarity needs at least 2 features.")

    def load(self, generator: torch.Generator) -> Tasks:
        # A stream for each part: changing one size leaves the other parts' rows as they were.
        seeds = torch.randint(2**62, (6,), generator=generator).tolist()
        world, heads, source, train, validation, test = (
            torch.Generator().manual_seed(s) for s in seeds
        )
        outputs = self.classes if self.kind == "multiclass" else 1

        def head(stream: torch.Generator) -> Tensor:
            return torch.nn.functional.normalize(
                torch.randn(outputs, self.features, generator=stream)
            )

        basis = self._basis(world)
        own = head(world)
        drawn = [self._turned(head(heads), own) for _ in range(self.sources)]
        stacked = torch.stack(drawn) if drawn else torch.empty(0, outputs, self.features)
        truth = LinearTruth(basis, stacked, own, self)

        def target(rows: int, stream: torch.Generator) -> Task:
            return truth.draw("target", truth.target_head, rows, stream)

        def sources(rows: int) -> tuple[Task, ...]:
            return tuple(truth.draw(f"source-{i}", h, rows, source) for i, h in enumerate(drawn))

        return Tasks(
            sources=sources(self.source_size),
            train=target(self.train_size, train),
            test=target(self.test_size, test),
            validation=target(self.validation_size, validation) if self.validation_size else None,
            source_tests=sources(self.source_size),
            inputs=Inputs((self.dimension,), encoding={"bytes": False}),
            truth=truth,
        )

    def _basis(self, generator: torch.Generator) -> Tensor:
        spread_over = self.dimension - (0 if self.fragile is None else self.features)
        dense: Tensor
        dense = torch.linalg.qr(torch.randn(spread_over, self.features, generator=generator)).Q.T
        if self.fragile is None:
            return dense
        own = math.sqrt(1 - self.fragile) * torch.eye(self.features)
        return torch.cat([own, math.sqrt(self.fragile) * dense], dim=1)

    def _turned(self, head: Tensor, target: Tensor) -> Tensor:
        if self.similarity is None:
            return head
        across = torch.nn.functional.normalize(head - (head * target).sum(1, keepdim=True) * target)
        return self.similarity * target + math.sqrt(1 - self.similarity**2) * across

    read_inputs = staticmethod(Arrays.read_inputs)


OFFERS = {"synthetic": Synthetic}
