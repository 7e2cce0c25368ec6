"""The wrapper through which a model is called when it does not take floats and return a tensor."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointFunction

from robust_transfer.adapter.logits import LastOperation, Link, Origin, logits_of

Path = tuple[str | int, ...]


@dataclass(frozen=True)
class Calling:
    """How to call one model. It is stored with an auxiliary model, so it holds JSON values."""

    dtype: str | None = None
    """The type that inputs are cast to, such as `float16`."""
    fewest_rows: int = 1
    most_rows: int | None = None
    """Smaller batches are padded, and larger ones are split."""
    path: Path = ()
    """The keys, positions and attributes that lead from the model's result to its tensor."""
    link: Link | None = None
    """The function that the model applies to its logits, which is undone."""
    checkpoints: bool = False
    """Whether it uses reentrant checkpointing, which `torch.autograd.grad` refuses."""
    overwrites: bool = False
    """Whether it changes, in place, its input or a tensor that its gradient needs."""


class Adapted(nn.Module):
    """The model as a function from any number of float rows to one tensor (rows, K)."""

    like: Tensor | None
    ties = True

    def __init__(self, model: nn.Module, calling: Calling) -> None:
        super().__init__()
        self.model, self.calling = model, calling
        # As a buffer, the type follows the weights through `double()` and `float()`.
        like = calling.dtype and torch.zeros((), dtype=getattr(torch, calling.dtype))
        self.register_buffer("like", like if calling.dtype else None, persistent=False)  # type: ignore[arg-type]

    def forward(self, x: Tensor) -> Tensor:
        most = self.calling.most_rows
        if most and len(x) > most:
            return torch.cat([self.forward(part) for part in x.split(most)])
        outputs, origin = self.watched(x) if self.calling.link else (self._call(x), None)
        if self.calling.link:
            outputs = logits_of(outputs, self.calling.link, origin, self.ties)
        if len(outputs) > len(x):
            outputs = outputs[: len(x)]
        return outputs.to(torch.promote_types(outputs.dtype, torch.float32))

    def watched(self, x: Tensor) -> tuple[Tensor, Origin | None]:
        """The model's own outputs for one padded batch, and how it made them, if that is seen."""
        # TorchScript's optimiser would fuse the last operation with others.
        unfused = torch.jit.optimized_execution(False)  # type: ignore[attr-defined]
        with unfused, LastOperation() as watcher:
            outputs = self._call(x)
        return outputs, watcher.origin_of(outputs, len(outputs))

    def _call(self, x: Tensor) -> Tensor:
        calling = self.calling
        x = x.to(x.dtype if self.like is None else self.like.dtype, copy=True)
        if len(x) < calling.fewest_rows:
            x = x[torch.arange(calling.fewest_rows, device=x.device) % len(x)]
        with ExitStack() as stack:
            if calling.checkpoints:
                stack.enter_context(without_checkpoints())
            if calling.overwrites and torch.is_grad_enabled():
                stack.enter_context(
                    torch.autograd.graph.saved_tensors_hooks(
                        lambda saved: saved.detach().clone(), lambda saved: saved
                    )
                )
            result = self.model(x)
        for key in calling.path:
            indexed = isinstance(key, int) or isinstance(result, Mapping)
            result = result[key] if indexed else getattr(result, str(key))
        outputs: Tensor = result
        return outputs if outputs.ndim == 2 else outputs.reshape(len(x), -1)


@contextmanager
def without_checkpoints() -> Iterator[list[Any]]:
    """Reentrant checkpoints simply call their function. Yields the functions that were called."""
    called: list[Any] = []

    def call(function: Any, _preserve_rng_state: bool, *arguments: Any) -> Any:
        called.append(function)
        return function(*arguments)

    own = vars(CheckpointFunction).get("apply")
    CheckpointFunction.apply = call  # type: ignore[method-assign]
    try:
        yield called
    finally:
        del CheckpointFunction.apply
        if own:
            CheckpointFunction.apply = own  # type: ignore[method-assign]


def weights_of(model: nn.Module) -> Iterator[Tensor]:
    """The model's floating-point parameters, then its buffers."""
    return (t for t in chain(model.parameters(), model.buffers()) if t.is_floating_point())


def input_dtype(model: nn.Module, x: Tensor) -> torch.dtype:
    """The type that the rows `x` are rounded to as they enter the model."""
    return model.like.dtype if isinstance(model, Adapted) and model.like is not None else x.dtype


def without_ties(model: nn.Module) -> nn.Module:
    """The model's logits as it computes them, even where its rounded probabilities are equal."""
    if not isinstance(model, Adapted):
        return model
    untied = copy.copy(model)
    untied.ties = False
    return untied


def fixed_rows(model: nn.Module) -> int | None:
    """The only batch size that the model inside takes, if it has one."""
    return model.calling.most_rows if isinstance(model, Adapted) else None
