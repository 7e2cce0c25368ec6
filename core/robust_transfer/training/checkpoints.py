"""Reading and writing a stage's checkpoint, which is a safetensors file.

The random state is the seed and the step, since every draw of a step is derived from those two.
Format 2 added `state`, and computes `key` in another way.
"""

import json
import logging
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from robust_transfer.errors import require_format
from robust_transfer.files import write_atomically

FORMAT = 2
_OPTIMIZER, _STATE = "optimizer:", "state:"
_NOTES = ("seed", "steps", "epoch_values", "seconds", "objective", "key", "origin")
_log = logging.getLogger("robust_transfer")


@dataclass(frozen=True, eq=False)
class Checkpoint:
    weights: dict[str, Tensor]
    optimizer: dict[str, Tensor] = field(default_factory=dict)
    """By `INDEX.NAME`, such as `0.exp_avg`. Empty once the stage has finished."""
    seed: int = 0
    steps: int = 0
    epoch_values: list[float] = field(default_factory=list)
    """The objectives of the unfinished epoch's batches."""
    seconds: float = 0.0
    objective: float | None = None
    """None until the stage has finished."""
    key: str | None = None
    """The hash of the stage that it belongs to. None if it lacks some of the stage's state."""
    origin: str = ""
    """The run that trained it."""
    state: dict[str, Any] = field(default_factory=dict)
    """The state of the callbacks and of the loss scaler."""
    format: int = FORMAT


def checkpoint_file(folder: Path, path: str) -> Path:
    return folder / f"{quote(path.replace('/', '.'), safe='')}.safetensors"


def save_checkpoint(file: Path, checkpoint: Checkpoint) -> None:
    tensors = checkpoint.weights | {_OPTIMIZER + k: v for k, v in checkpoint.optimizer.items()}
    notes = {name: json.dumps(getattr(checkpoint, name)) for name in _NOTES}
    notes["state"] = json.dumps(_encoded(checkpoint.state, tensors))
    # Cloned, since safetensors refuses tied weights.
    tensors = {name: t.detach().cpu().contiguous().clone() for name, t in tensors.items()}
    write_atomically(file, save(tensors, metadata={"format": str(FORMAT), **notes}))


def read_checkpoint(file: Path) -> Checkpoint | None:
    """None if it is missing or damaged, since the stage can always be trained again."""
    if not file.is_file():
        return None
    try:
        with safe_open(file, "pt") as stored:
            notes = stored.metadata() or {}
            tensors = {name: stored.get_tensor(name).clone() for name in stored.keys()}  # noqa: SIM118
    except SafetensorError as error:
        _log.warning("The checkpoint %s is damaged (%s), so its stage starts again.", file, error)
        return None
    number = notes.get("format", "")
    require_format(int(number) if number.isdigit() else None, FORMAT, f"The checkpoint {file}")
    return Checkpoint(
        {k: v for k, v in tensors.items() if not k.startswith((_OPTIMIZER, _STATE))},
        {k.removeprefix(_OPTIMIZER): v for k, v in tensors.items() if k.startswith(_OPTIMIZER)},
        **{name: json.loads(notes[name]) for name in _NOTES if name in notes},
        state=_decoded(json.loads(notes["state"]), tensors) if "state" in notes else {},
        format=int(number),
    )


def can_store(state: object) -> bool:
    """Whether it holds only tensors, numbers, text and paths, in dicts, lists and tuples."""
    try:
        _encoded(state, {})
    except TypeError:
        return False
    return True


def _encoded(value: Any, tensors: dict[str, Tensor]) -> Any:
    """JSON that keeps tuples and the types of keys. Tensors are added to `tensors`, and named."""
    if isinstance(value, Tensor):
        tensors[name := f"{_STATE}{len(tensors)}"] = value
        return {"tensor": name}
    if isinstance(value, dict):
        return {"dict": _encoded([list(pair) for pair in value.items()], tensors)}
    if isinstance(value, tuple):
        return {"tuple": _encoded(list(value), tensors)}
    if isinstance(value, list):
        return [_encoded(item, tensors) for item in value]
    if isinstance(value, os.PathLike):
        return {"path": os.fspath(value)}
    if isinstance(value, np.number | np.bool_):
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(f"A checkpoint cannot hold a {type(value).__name__}.")


def _decoded(value: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, list):
        return [_decoded(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    make: Any = {"tensor": tensors.__getitem__, "dict": dict, "tuple": tuple, "path": Path}[kind]
    return make(_decoded(content, tensors))
