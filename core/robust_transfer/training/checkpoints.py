"""A stage at one of its steps, as a safetensors file.

The random state is the seed and the step, since every draw of a step is derived from those two.
"""

import json
import logging
from dataclasses import dataclass, field, fields
from pathlib import Path
from urllib.parse import quote

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from robust_transfer.errors import require_format
from robust_transfer.files import write_atomically

FORMAT = 1
_OPTIMIZER = "optimizer:"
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
    """The stage that it can stand in for. None where the weights are not all of its state."""
    origin: str = ""
    """The run that trained it."""


def checkpoint_file(folder: Path, path: str) -> Path:
    return folder / f"{quote(path.replace('/', '.'), safe='')}.safetensors"


def save_checkpoint(file: Path, checkpoint: Checkpoint) -> None:
    tensors = checkpoint.weights | {_OPTIMIZER + k: v for k, v in checkpoint.optimizer.items()}
    notes = {f.name: json.dumps(getattr(checkpoint, f.name)) for f in fields(Checkpoint)[2:]}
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
        {k: v for k, v in tensors.items() if not k.startswith(_OPTIMIZER)},
        {k.removeprefix(_OPTIMIZER): v for k, v in tensors.items() if k.startswith(_OPTIMIZER)},
        **{f.name: json.loads(notes[f.name]) for f in fields(Checkpoint) if f.name in notes},
    )
