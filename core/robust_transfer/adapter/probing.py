"""Learning how a model must be called, by trying it on some rows."""

import re
import warnings
from collections.abc import Collection
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from robust_transfer.adapter.calling import Adapted, Calling, Path, weights_of, without_checkpoints
from robust_transfer.adapter.results import choose, tensors_in
from robust_transfer.adapter.tokens import refuse_tokens
from robust_transfer.errors import InputError

_LARGEST_GUESS = 4096


class ModelFails(InputError):
    """The model raises an error on these inputs. The message completes "The model ..."."""


def adapt(
    model: nn.Module, x: Tensor, widths: Collection[int], batch_size: int, total_rows: int
) -> tuple[nn.Module, Tensor, list[str]]:
    """The model, wrapped if it needs to be; its tensor for the first row, shaped (1, ...); and
    warnings that complete "The model ...".

    The model must be in evaluation mode, and `x` on its device. `widths` are the numbers of outputs
    that would suit the labels. `batch_size` is the size of later batches, and `total_rows` the size
    of the data: a model that takes only one size most likely takes one of these.
    """
    with torch.no_grad(), warnings.catch_warnings(), without_checkpoints() as checkpointed:
        warnings.simplefilter("ignore")
        refuse_tokens(model, x, "The model")
        trials = _Trials(model, x)
        dtype, rows, tensors = trials.first_success(batch_size, total_rows)
        path, doubt = choose(tensors, rows, widths)
        usual = {2, batch_size, min(3, batch_size)}
        works = {n for n in {1, *usual} if n == rows or path in trials.call(dtype, n)}
    fixed = None if works >= usual else max({rows, *works})
    calling = Calling(
        dtype=None if dtype == x.dtype else str(dtype).removeprefix("torch."),
        fewest_rows=fixed or min(works),
        most_rows=fixed,
        path=path,
        checkpoints=bool(checkpointed),
        overwrites=trials.overwrote,
    )
    if _overwrites_saved_tensor(Adapted(model, calling), x[:2]):
        calling = replace(calling, overwrites=True)
    example = tensors[path][:1] if rows > 1 else tensors[path].squeeze(0)[None]
    adapted = model if calling == Calling() else Adapted(model, calling)
    return adapted, example, [doubt] if doubt else []


@dataclass(eq=False)
class _Trials:
    model: nn.Module
    x: Tensor
    overwrote: bool = False
    errors: list[Exception] = field(default_factory=list)
    returned: str | None = None
    """What the model returned when it ran, but gave no tensor with a row for each input."""

    def call(self, dtype: torch.dtype, rows: int) -> dict[Path, Tensor]:
        """The tensors that the model returns for this many rows. Empty if it fails."""
        batch = self.x[torch.arange(rows, device=self.x.device) % len(self.x)].to(dtype)
        given = batch.clone()
        try:
            result = self.model(given)
        except Exception as error:  # a forward is the user's code, and may raise anything
            self.errors.append(error)
            return {}
        self.overwrote |= given._version > 0 or not torch.equal(given, batch)
        tensors = tensors_in(result, rows)
        if not tensors and self.returned is None:
            what = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
            self.returned = f"{what} for {rows} inputs"
        return tensors

    def first_success(self, *likely: int) -> tuple[torch.dtype, int, dict[Path, Tensor]]:
        """The most precise type and the first batch size with which the model runs."""
        dtypes = {self.x.dtype, torch.float32, *(t.dtype for t in weights_of(self.model))}
        dtypes = {dtype for dtype in dtypes if dtype.itemsize <= self.x.dtype.itemsize}
        sizes = [2]
        for rows in sizes:
            for dtype in sorted(dtypes, key=lambda dtype: torch.finfo(dtype).eps):
                if tensors := self.call(dtype, rows):
                    return dtype, rows, tensors
            if self.returned:
                raise ModelFails(
                    f"must return a tensor with a row for each input, not {self.returned}."
                )
            if rows == 2:  # a model with a fixed batch size usually names it in its error
                last_lines = (str(error).strip().rpartition("\n")[2] for error in self.errors)
                named = [int(n) for line in last_lines for n in re.findall(r"\b\d+\b", line)]
                guesses = [*named[:6], *likely, 1]
                sizes += dict.fromkeys(n for n in guesses if n != 2 and 0 < n <= _LARGEST_GUESS)
        error = self.errors[len(dtypes) - 1]  # for two rows, in the type of the weights
        reason = str(error).strip().rpartition("\n")[2]
        if "indices" in reason and "Long" in reason:
            reason = "it looks up integer tokens, which cannot be changed by a small amount"
        raise ModelFails(
            f"fails on inputs of shape {tuple(self.x.shape[1:])}, in batches of "
            f"{', '.join(map(str, sorted(sizes)))} rows ({type(error).__name__}: {reason})."
        ) from error


def _overwrites_saved_tensor(model: nn.Module, x: Tensor) -> bool:
    """Whether an in-place operation spoils the gradient. Other failures are for attacks to meet."""
    with torch.enable_grad():
        point = x.clone().requires_grad_()
        try:
            torch.autograd.grad(model(point).sum(), point)
        except Exception as error:
            return "modified by an inplace operation" in str(error)
    return False
