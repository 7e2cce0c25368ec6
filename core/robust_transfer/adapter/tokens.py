"""Recognising a model that takes integer tokens, which no threat can change by a small amount."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from robust_transfer.errors import InputError
from robust_transfer.lazy.sources import TOKENS

_LOOK_UPS = (nn.functional.embedding, nn.functional.embedding_bag)


def refuse_tokens(model: nn.Module, x: Tensor, what: str) -> None:
    """Such a model may cast floats to integers itself. Every attack would then seem to fail.

    Looking up positions, or a few columns of categories, is no sign of tokens.
    """
    if not x.equal(x.round()) or not x.any():
        return
    with _LookUps() as seen, torch.no_grad(), suppress(Exception):  # failures are reported later
        model(x.clone())
    if any(i.numel() == x.numel() and i.flatten().to(x).equal(x.flatten()) for i in seen.indices):
        raise InputError(f"{what} looks up its inputs as integer tokens. {TOKENS}")


class _LookUps(TorchFunctionMode):
    def __init__(self) -> None:
        self.indices: list[Tensor] = []

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in _LOOK_UPS and args:
            self.indices.append(args[0])
        return function(*args, **kwargs or {})
