"""Weights from a state dict, a training checkpoint or a safetensors file. Nothing is unpickled."""

import pickle
import re
import warnings
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from robust_transfer.errors import InputError, require

State = dict[str, Tensor]
Pairing = dict[str, str]
"""From the model's names for its tensors to the file's."""

# Parts of a name that only say how the model was wrapped while it trained.
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_\w+_wrapped_module)\.")
_AVERAGED = re.compile(r"(?i:(?<![a-z])(ema|swa|avg|averaged?|shadow)(?![a-z]))|EMA|[a-z]Ema")
_USUAL_KEYS = ("state_dict", "model_state_dict", "model", "net")
_REMEDY = (
    "Where you trust the file, load it yourself and save its weights alone: "
    "torch.save(model.state_dict(), 'weights.pt')."
)


def load_weights(module: nn.Module, path: Path, key: str | None = None) -> list[str]:
    """Load the weights that fit the module. Returns warnings that complete "The model ...".

    A file may hold several sets, under keys of a dict or under prefixes of the names. `key` picks
    one; otherwise plain weights are preferred to averaged ones.
    """
    state, wanted = read_weights(path), module.state_dict()
    pairings = _pairings(state, wanted)
    whole = {k: p for k, p in pairings.items() if not _problems(state, wanted, p, ())}
    copies = {name for pairing in whole.values() for name in pairing.values()}
    spare = [name for name in state if name not in copies and not _AVERAGED.search(name)]
    problems = {
        place: _problems(
            state, wanted, pairing, [n for n in spare if _lies_under(n, place, pairing)]
        )
        for place, pairing in (pairings or {"": {}}).items()
    }
    fitting = sorted((place for place in whole if not problems[place]), key=_preference)
    if not fitting:
        nearest = max(problems, key=lambda place: len(pairings.get(place, ())))
        raise InputError(f"{path} does not fit the model: {problems[nearest]}.")
    require(
        key in (None, *fitting),
        f"weights_key must be one of {', '.join(map(repr, fitting))} for {path}, not {key!r}.",
    )
    taken = fitting[0] if key is None else key
    module.load_state_dict({own: state[name] for own, name in whole[taken].items()}, strict=False)
    if key is not None:
        return []
    said = f"took the weights {_where(taken)} in {path.name}"
    if others := fitting[1:]:
        kind = "averaged" if all(map(_AVERAGED.search, others)) else "other"
        places = " and ".join(map(_where, others))
        return [f"{said}, which also holds {kind} weights {places}. To choose, set weights_key."]
    arrays = (name for name, tensor in state.items() if tensor.ndim and tensor.is_floating_point())
    left = [name for name in arrays if name not in copies and "." in name]
    if averaged := list(filter(_AVERAGED.search, left)):
        return [f"{said}, and not the averaged ones, such as {averaged[0]!r}."]
    # Beside the model, a state dict may hold a step of it that the factory lacks.
    parent = taken.rpartition(".")[0]
    if left := [name for name in left if name.startswith(parent)]:
        return [f"{said}, and has no place for {_some(left)}."]
    return []


def _pairings(state: State, wanted: State) -> dict[str, Pairing]:
    """For each place in the file where some of the model's names occur, how they pair up."""
    own = {_WRAPPERS.sub("", name): name for name in wanted} | {name: name for name in wanted}
    found: dict[str, Pairing] = {}
    for name in sorted(state, key=len):
        for start in (0, *(dot.end() for dot in re.finditer(r"\.", name))):
            if match := own.get(name[start:]) or own.get(_WRAPPERS.sub("", name[start:])):
                pairing = found.setdefault(name[:start].removesuffix("."), {})
                if pairing.setdefault(match, name) == name:
                    break
    return found


def _lies_under(name: str, place: str, pairing: Pairing) -> bool:
    return name not in pairing.values() and (not place or name.startswith(f"{place}."))


def _problems(state: State, wanted: State, pairing: Pairing, extra: Sequence[str]) -> str:
    problems = {
        "it lacks": [k for k in wanted if k not in pairing and "num_batches_tracked" not in k],
        "the model has no place for": extra,
        "shapes differ at": [
            f"{own} ({tuple(state[name].shape)} for the model's {tuple(wanted[own].shape)})"
            for own, name in pairing.items()
            if state[name].shape != wanted[own].shape
        ],
    }
    return "; ".join(f"{words} {_some(names)}" for words, names in problems.items() if names)


def _preference(place: str) -> tuple[bool, bool, int]:
    unusual = not set(place.split(".")) <= {"", *_USUAL_KEYS}
    return bool(_AVERAGED.search(place)), unusual, len(place)


def _where(place: str) -> str:
    return f"under {place!r}" if place else "at the top level"


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)


def read_weights(path: Path) -> State:
    """Every tensor in the file. The keys of nested dicts are joined with dots."""
    try:
        with path.open("rb") as file:
            start = file.read(9)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    found: Any
    try:
        # Training scripts, such as timm's, often save their arguments beside the weights.
        with warnings.catch_warnings(), torch.serialization.safe_globals([Namespace]):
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
    state = dict(_tensors_in(found, ""))
    require(state, f"{path} does not hold a state dict: names, each with a tensor. {_REMEDY}")
    return state


def _tensors_in(value: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor) and name:
        yield name, value
    elif isinstance(value, list) and _AVERAGED.search(name):
        for index, part in enumerate(value):
            yield from _tensors_in(part, f"{name}[{index}]")
    elif isinstance(value, Mapping):
        for key, part in value.items():
            if isinstance(key, str):  # an optimiser's state is under numbers
                yield from _tensors_in(part, f"{name}.{key}" if name else key)
