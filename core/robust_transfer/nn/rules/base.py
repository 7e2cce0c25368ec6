"""What a layer rule is: all that storage, capture and the certifiers know about one layer."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from robust_transfer.errors import InputError
from robust_transfer.nn.box import Box
from robust_transfer.nn.relaxations import Affine, Step


class UnknownLayer(InputError):
    """Raised when a model holds a layer that has no rule for what is asked of it."""


@dataclass(frozen=True, eq=False)
class LayerRule:
    """How to store and bound one type of module, or one function of a tensor.

    A subclass sets `module` or `function` or both, and defines `interval`. It may add `relax`,
    which `crown` needs, and `lipschitz`. The layer must treat each row alone and be deterministic.
    """

    module: ClassVar[type[nn.Module] | None] = None
    """The type of module. It is matched exactly, because a subclass may compute anything."""
    function: ClassVar[Callable[..., Tensor] | None] = None
    """A function of one tensor that a `forward` may call, such as `torch.sin`."""
    arguments: ClassVar[tuple[str, ...]] = ()
    """The constructor's arguments, which are also the layer's attributes and are JSON values.
    For a function, its arguments after the tensor."""
    calls: ClassVar[tuple[str, ...]] = ()
    """The names of torch's own operations (`torch.ops.aten`) that the layer stands for."""
    affine = False
    mixes = False
    """Whether an output is a weighted sum of several inputs, which loosens later intervals."""
    example_settings: ClassVar[dict[str, Any]] = {}
    """The arguments with which `plugins check` builds the layer."""
    example_shape: ClassVar[tuple[int, ...]] = (2, 4, 4)
    """The shape of the inputs on which `plugins check` tries it."""

    def accepts(self, layer: Any) -> bool:
        """Whether the bounds hold for a layer with these settings."""
        return True

    def settings(self, layer: Any) -> dict[str, Any]:
        """What is stored besides the layer's `state_dict`."""
        return {name: getattr(layer, name) for name in self.arguments}

    def build(self, settings: Mapping[str, Any]) -> nn.Module:
        """The layer with these settings. Its `state_dict` is loaded afterwards."""
        own = {name: settings[name] for name in self.arguments}
        own = {name: tuple(v) if isinstance(v, list) else v for name, v in own.items()}
        return self.module(**own) if self.module else Applied(self, own)

    def from_call(self, name: str, arguments: dict[str, Any]) -> nn.Module | None:
        """The layer that does what a call does, or None if there is none.

        `arguments` holds those in `self.arguments`, and any others that are not at their default.
        """
        return self.build(arguments) if arguments.keys() == set(self.arguments) else None

    def interval(self, layer: Any, box: Box) -> Box:
        """A box that holds the output for every input in `box`. Training differentiates it."""
        raise NotImplementedError

    def relax(self, layer: Any, box: Box) -> list[Step]:
        """Linear bounds on the layer that hold over the box."""
        raise NotImplementedError

    def looseness(self, lower: Tensor, upper: Tensor) -> Tensor:
        """How much the relaxation of each input would gain from a narrower range."""
        return upper - lower

    def lipschitz(self, layer: Any, shape: torch.Size | None) -> float | None:
        """A Euclidean Lipschitz constant, for inputs of this shape or else of any shape."""
        return None

    def has_lipschitz(self, layer: Any) -> bool:
        """Whether there is a constant once the shape of the input is known."""
        return self.lipschitz(layer, None) is not None

    @property
    def has_relaxation(self) -> bool:
        """Whether the rule defines `relax`."""
        return type(self).relax is not LayerRule.relax


class AffineRule(LayerRule):
    """The rule for an affine layer. It supplies `relax`, since such a layer is already linear."""

    affine = True

    def relax(self, layer: Any, box: Box) -> list[Step]:
        return [Affine(layer, box.clean.shape[1:], self.transposed)]

    def transposed(self, layer: Any, slopes: Tensor, shape: torch.Size) -> Tensor:
        """Slopes on the layer's outputs, taken back to its inputs, which have this shape."""
        with torch.enable_grad():
            origin = slopes.new_zeros(len(slopes), *shape, requires_grad=True)
            outputs = layer.forward(origin)  # past any hook, which could alter the slopes
        return torch.autograd.grad(outputs, origin, slopes, create_graph=slopes.requires_grad)[0]


class Applied(nn.Module):
    """A function that has a rule but no module, as a layer."""

    def __init__(self, rule: LayerRule, settings: Mapping[str, Any]) -> None:
        super().__init__()
        self.rule = rule
        vars(self).update(settings)

    def forward(self, x: Tensor) -> Tensor:
        function = type(self.rule).function
        assert function is not None
        return function(x, **self.rule.settings(self))


def pair(value: int | Sequence[int]) -> tuple[int, int]:
    """A setting of a two-dimensional layer, for each axis."""
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


def overlap(layer: Any) -> int:
    """The most windows of a convolution or a pooling layer that one input lies in."""
    settings = [pair(value) for value in (layer.kernel_size, layer.stride, layer.dilation)]
    axes = list(zip(*settings, strict=True))[: 1 if isinstance(layer, nn.Conv1d) else 2]
    return math.prod(-(-k // s) if d == 1 else k for k, s, d in axes)
