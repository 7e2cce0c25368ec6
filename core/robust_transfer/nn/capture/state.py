"""Finding the Python state that a model could carry from one call to the next.

If a call leaves all of it as it was, and draws on no outside source, then the next call starts from
the same state and takes the same path. That rules out a branch that is taken once in a thousand
calls, which no number of trial calls could.
"""

import dis
import gc
import logging
import random
import re
import warnings
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import CodeType, FunctionType, GeneratorType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robust_transfer.nn.capture.entries import Unconfirmed
from robust_transfer.nn.capture.watching import RANDOM, is_users

Code = Mapping[CodeType, dict[str, Any]]
_ATOMS = (str, bytes, int, float, complex, np.generic, type(None), torch.dtype)
_GLOBAL_HOOKS = [
    name
    for name in vars(torch.nn.modules.module)
    if re.fullmatch(r"_global_(for|back)ward(_pre)?_hooks", name)
]
_GENERATOR = "a random generator"
_SIZE_NAMES = frozenset({"len", "size", "shape", "numel"})


@dataclass(frozen=True)
class State:
    """What can be reached from the model, and from the globals that its code names, by path."""

    values: dict[tuple[str, ...], Any]
    tensors: dict[tuple[str, ...], tuple[Tensor, Any]]
    """With their memory."""

    @classmethod
    def of(cls, model: nn.Module, code: Code) -> "State":
        names = {name for part in code for name in part.co_names}
        waiting: list[tuple[tuple[str, ...], Any]] = [
            ((f"{name}#{index}",), scope[name])
            for index, (part, scope) in enumerate(code.items())
            for name in part.co_names
            if name in scope
        ]
        waiting += [
            ((_GENERATOR,), (np.random.get_state(), hash(random.getstate()))),
            (("hooks",), global_hooks()),
            ((), model),
        ]
        state = cls({}, {})
        seen: dict[int, tuple[tuple[str, ...], Any]] = {}
        while waiting:
            path, item = waiting.pop()
            if isinstance(item, _ATOMS):
                state.values[path] = item if item == item else "NaN"
            elif isinstance(item, Tensor):
                if item.layout == torch.strided:
                    state.tensors[path] = (item, item.untyped_storage())
            elif id(item) in seen:
                state.values[path] = seen[id(item)][0]
            else:
                seen[id(item)] = (path, item)  # holding it stops its id from being used again
                state.values[path] = type(item)
                waiting += [((*path, str(key)), part) for key, part in _parts(item, names)]
        return state

    def carried_since(self, earlier: "State", written: list[Any]) -> list[tuple[str, Tensor]]:
        """The tensors that a call has replaced or changed. Raises if it changed anything else."""
        paths = (self.values.keys() | self.tensors.keys()) ^ (
            earlier.values.keys() | earlier.tensors.keys()
        )
        changed = [*paths, *(p for p, v in self.values.items() if earlier.values.get(p, v) != v)]
        if any(_GENERATOR in path for path in changed):
            raise Unconfirmed(f"{RANDOM} (it advances a random generator)")
        if changed:
            raise Unconfirmed(f"it keeps state between calls, in {_name(min(changed))}")
        memory = set(map(id, written))
        return [
            (_name(path), tensor)
            for path, (tensor, storage) in self.tensors.items()
            if id(storage) in memory or storage is not earlier.tensors.get(path, (0, 0))[1]
        ]

    def named_sizes(self, code: Code) -> set[int]:
        """The whole numbers that code which reads a size and compares things could branch on."""
        reads_sizes = any(_SIZE_NAMES.intersection(part.co_names) for part in code)
        comparing = [part for part in code if reads_sizes and _compares(part)]
        names = {
            name
            for part in comparing
            for name in (*part.co_names, *part.co_freevars, *part.co_varnames)
        }
        numbers = [value for part in comparing for value in part.co_consts]
        numbers += [
            v for path, v in self.values.items() if path and path[-1].partition("#")[0] in names
        ]
        flat = (
            n
            for value in numbers
            for n in (value if isinstance(value, tuple | frozenset) else [value])
        )
        return {n for n in flat if type(n) is int and n > 0}


def script_sizes(model: nn.Module) -> set[int]:
    """`named_sizes` for TorchScript. Raises for what a script can do without being watched."""
    sizes: set[int] = set()
    for module in model.modules():
        if isinstance(module, torch.jit.ScriptModule):
            with suppress(AttributeError, RuntimeError):  # a container has no forward
                text = str(module.inlined_graph)
                if "prim::SetAttr" in text:
                    raise Unconfirmed("its TorchScript keeps state between calls")
                if "prim::tolist" in text:
                    raise Unconfirmed("its TorchScript reads a tensor's values with tolist")
                if "prim::If" in (own := str(module.graph)):
                    sizes.update(
                        map(int, re.findall(r"int = prim::Constant\[value=([1-9]\d*)\]", own))
                    )
    return sizes


def global_hooks() -> dict[str, dict[Any, Any]]:
    """The tables of hooks that run for every module."""
    return {name: getattr(torch.nn.modules.module, name) for name in _GLOBAL_HOOKS}


def _compares(code: CodeType) -> bool:
    tests = ("COMPARE_OP", "CONTAINS_OP")
    return any(i.opname in tests or i.argrepr in ("%", "//") for i in dis.get_instructions(code))


def _name(path: tuple[str, ...]) -> str:
    words = [word.partition("#")[0] for word in path]
    return repr(next((w for w in reversed(words) if w.isidentifier()), "the model"))


def _parts(item: Any, names: set[str]) -> Iterator[tuple[Any, Any]]:
    home = getattr(type(item), "__module__", "") or ""
    if isinstance(item, dict):
        yield from list(item.items())
    elif isinstance(item, list | tuple | set | frozenset):
        yield from enumerate(item)
    elif isinstance(item, np.ndarray):
        yield 0, item.tolist() if item.dtype == object else zlib.crc32(item.tobytes())
    elif isinstance(item, FunctionType):
        for name, cell in zip(item.__code__.co_freevars, item.__closure__ or (), strict=True):
            with suppress(ValueError):  # an empty cell
                yield name, cell.cell_contents
        defaults = item.__defaults__ or ()
        last = item.__code__.co_varnames[: item.__code__.co_argcount][::-1]
        yield from zip(last, reversed(defaults), strict=False)
        yield from {**(item.__kwdefaults__ or {}), **vars(item)}.items()
    elif isinstance(item, ModuleType):
        if is_users(vars(item).get("__file__") or "<frozen") and item is not np:
            yield from ((name, value) for name, value in vars(item).items() if name in names)
    elif isinstance(item, type):
        for kind in item.__mro__:
            if kind.__module__.partition(".")[0] not in ("torch", "builtins", "typing"):
                yield from (
                    (k, v)
                    for k, v in vars(kind).items()
                    if k in names or k in ("forward", "__call__")
                )
    elif home.startswith("numpy.random"):
        yield _GENERATOR, _hidden(item)
    elif isinstance(item, nn.Module) or not (
        home.startswith("torch") or isinstance(item, logging.Logger | CodeType)
    ):
        yield from getattr(item, "__dict__", {}).items()
        yield "(class)", type(item)
        if not isinstance(item, nn.Module):
            yield "(hidden)", _hidden(item)


def _hidden(item: Any) -> list[Any]:
    """What an object holds besides its attributes, as a counter or an iterator does."""
    if isinstance(item, GeneratorType) and item.gi_frame:
        return [item.gi_frame.f_lasti, *gc.get_referents(item)]
    kind: Any = type(item)
    if kind.__reduce__ is not object.__reduce__:
        with suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return [list(p) if isinstance(p, Iterator) else p for p in item.__reduce__()[1:]]
    return [] if hasattr(item, "__dict__") else gc.get_referents(item)
