"""Finding the logits in what a model returns: a tensor, a tuple, a dict or an object."""

from collections.abc import Collection, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from torch import Tensor

from robust_transfer.adapter.calling import Path


def tensors_in(result: Any, rows: int, path: Path = ()) -> dict[Path, Tensor]:
    """Every tensor with a row for each input. For one input, the model may squeeze that axis."""
    if isinstance(result, Tensor):
        return {path: result} if rows == 1 or result.shape[:1] == (rows,) else {}
    parts: Mapping[Any, Any]
    if isinstance(result, Mapping):
        parts = result
    elif isinstance(result, tuple | list):
        parts = dict(zip(getattr(result, "_fields", range(len(result))), result, strict=True))
    else:
        names = [field.name for field in fields(result)] if is_dataclass(result) else []
        parts = {name: getattr(result, name, None) for name in ("logits", *names)}
    found: dict[Path, Tensor] = {}
    for key, part in parts.items():
        if part is not None:
            found |= tensors_in(part, rows, (*path, key))
    return found


def choose(
    tensors: Mapping[Path, Tensor], rows: int, widths: Collection[int]
) -> tuple[Path, str | None]:
    """The path to the logits, and a warning if another tensor could have been meant.

    `widths` are the numbers of outputs that would suit the labels exactly.
    """
    width = {path: tensor.numel() // rows for path, tensor in tensors.items()}
    paths = list(tensors)
    for preferred in (
        lambda path: path[-1:] in (("logits",), ("logit",)),
        lambda path: tensors[path].is_floating_point(),
        lambda path: width[path] in (1, *tensors[path].shape),
        lambda path: width[path] >= min(widths, default=1),
    ):
        paths = list(filter(preferred, paths)) or paths
    exact = [path for path in paths if width[path] in widths]
    best, *others = exact or sorted(paths, key=width.__getitem__)
    if not others:
        return best, None
    return best, (
        f"returns several tensors that could be its logits. {_spelt(best)} was taken, and not "
        f"{' or '.join(map(_spelt, others[:3]))}. If that is wrong, wrap it in a module that "
        "returns the logits alone."
    )


def _spelt(path: Path) -> str:
    return "result" + "".join(f"[{key!r}]" for key in path)
