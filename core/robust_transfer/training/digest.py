"""Hashing a Python object with all that it refers to, closures included, to key a stage's cache.

It is the same in every process, so it can tell whether a stored stage is this very stage.
"""

import hashlib
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePath
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from robust_transfer.lazy import LazyRows


def digest(value: object, ignore: Iterable[object] = ()) -> str:
    """A SHA-256 of the value, but for the ignored objects. Code counts by its name alone.

    What cannot be read, such as an open file, gives a hash that never matches again.
    """
    result = hashlib.sha256()
    # Holding each object stops its id from being used again.
    seen = {id(item): (-1, item) for item in ignore}
    visited, waiting = 0, [value]
    while waiting:
        item = waiting.pop()
        if item is None or isinstance(item, str | bytes | int | float | PurePath | torch.dtype):
            result.update(f"{item!r};".encode())
        elif id(item) in seen:
            result.update(f"@{seen[id(item)][0]};".encode())
        else:
            if not isinstance(item, tuple):  # whether equal tuples are one object is luck
                seen[id(item)], visited = (visited, item), visited + 1
            parts = _parts(item)
            result.update(f"{type(item).__qualname__}({len(parts)});".encode())
            waiting += parts
    return result.hexdigest()


def _parts(item: Any) -> list[Any]:
    if isinstance(item, Tensor):
        data = item.detach().to_dense().cpu().contiguous()
        # A single value counts as contiguous whatever its stride.
        data = data.as_strided([data.numel()], [1]).view(torch.uint8)
        content = hashlib.sha256(data.numpy().data).digest()
        return [item.dtype, tuple(item.shape), item.requires_grad, content]
    if isinstance(item, torch.device):  # each rank has a GPU of its own
        return [item.type]
    if isinstance(item, LazyRows):  # not where they are stored, nor who reads them
        return [item.dtype, item.seed, item.outline]
    if isinstance(item, torch.fx.GraphModule):  # an exported graph holds tensors without values
        tensors = {name: part for name, part in vars(item).items() if isinstance(part, Tensor)}
        layers = {name: part for name, part in item.named_children() if name != "_guards_fn"}
        return [item.code, tensors, item._parameters, item._buffers, layers]
    if isinstance(item, nn.Module):  # the host sets the mode
        return [{name: part for name, part in vars(item).items() if name != "training"}]
    if isinstance(item, Mapping):
        return list(item.items())
    if isinstance(item, list | tuple):
        return list(item)
    if isinstance(item, set | frozenset):
        return sorted(map(digest, item))
    if isinstance(item, FunctionType):
        name = (item.__qualname__, item.__code__.co_firstlineno)
        return [name, item.__defaults__, item.__kwdefaults__, *(item.__closure__ or ())]
    if isinstance(item, MethodType):
        return [item.__func__, item.__self__]
    if isinstance(item, BuiltinFunctionType):
        return [item.__qualname__, item.__self__]
    if isinstance(item, type | ModuleType):
        return [item.__name__]
    if isinstance(item, CellType):
        return [] if item == CellType() else [item.cell_contents]
    try:
        recipe = item.__reduce_ex__(4)
    except Exception:
        return [uuid.uuid4().hex]
    if isinstance(recipe, str):
        return [recipe]
    return [list(part) if isinstance(part, Iterator) else part for part in recipe]
