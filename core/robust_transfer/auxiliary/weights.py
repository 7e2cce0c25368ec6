"""Weights from a state dict or a safetensors file. Nothing is unpickled."""

import pickle
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from robust_transfer.errors import InputError, require

_WRAPPERS = ("state_dict", "model_state_dict", "model", "net")
_REMEDY = (
    "Where you trust the file, load it yourself and save its weights alone: "
    "torch.save(model.state_dict(), 'weights.pt')."
)


def load_weights(module: nn.Module, path: Path) -> None:
    state, wanted = read_weights(path), module.state_dict()
    if not state.keys() & wanted.keys():  # saved from a wrapper such as DataParallel
        for prefix in ("module.", "_orig_mod.", "model."):
            if all(key.startswith(prefix) for key in state):
                state = {key.removeprefix(prefix): value for key, value in state.items()}
    shared = [key for key in wanted if key in state]
    problems = {
        "it lacks": [k for k in wanted if k not in state and "num_batches_tracked" not in k],
        "the model has no place for": [key for key in state if key not in wanted],
        "shapes differ at": [
            f"{key} ({tuple(state[key].shape)} for the model's {tuple(wanted[key].shape)})"
            for key in shared
            if state[key].shape != wanted[key].shape
        ],
    }
    found = [
        f"{words} {', '.join(keys[:3])}{f' and {len(keys) - 3} more' * (len(keys) > 3)}"
        for words, keys in problems.items()
        if keys
    ]
    require(not found, f"{path} does not fit the model: {'; '.join(found)}.")
    module.load_state_dict(state, strict=False)


def read_weights(path: Path) -> dict[str, Tensor]:
    try:
        with path.open("rb") as file:
            start = file.read(9)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    found: Any
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if start[8:] == b"{":
                found = load_file(path)
            else:
                found = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # each format has many ways to be damaged
        archive = start.startswith((b"PK", b"\x80"))
        if archive and (isinstance(error, pickle.UnpicklingError) or "TorchScript" in str(error)):
            raise InputError(
                f"{path} holds more than tensors, and unpickling it could run any code. {_REMEDY}"
            ) from None
        raise InputError(
            f"{path} is not a state dict or a safetensors file, or it is damaged."
        ) from error
    for key in _WRAPPERS:
        if isinstance(found, Mapping) and isinstance(found.get(key), Mapping):
            found = found[key]
    require(
        isinstance(found, Mapping)
        and found
        and all(isinstance(k, str) and isinstance(v, Tensor) for k, v in found.items()),
        f"{path} does not hold a state dict: names, each with a tensor. {_REMEDY}",
    )
    return dict(found)
