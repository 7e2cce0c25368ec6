"""One call of a model, watched for anything that could make another call go differently."""

import logging
import random
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from robust_transfer.nn.capture.entries import Unconfirmed
from robust_transfer.nn.capture.operations import AFFINE
from robust_transfer.nn.rules import rule_for_call

RANDOM = "it is random, at least now and then"
_OUTSIDE = {
    **dict.fromkeys(("time", "datetime", "_datetime"), "it reads the clock"),
    **dict.fromkeys(("posix", "nt", "io", "_io", "_socket"), "it calls the operating system"),
}
_TORCH, _OURS, _LOGGING = (
    str(Path(file).parents[up] / "_")[:-1]
    for file, up in ((torch.__file__, 0), (__file__, 2), (logging.__file__, 0))
)
_PYTHON = (sysconfig.get_path("stdlib"), "<frozen")


def is_users(file: str) -> bool:
    """Whether code in this file belongs to the model, and not to Python, torch or this package."""
    if file.startswith((_TORCH, _OURS)):
        return False
    return not file.startswith(_PYTHON) or "-packages" in file


@dataclass(frozen=True, eq=False)
class Call:
    """One of torch's operations, with its arguments."""

    operation: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self) -> Any:
        return self.operation(*self.args, **self.kwargs)

    def run_on(self, given: dict[str, Any]) -> Any:
        values = list(given.values())
        return self.operation(*values[: len(self.args)], **{k: given[k] for k in self.kwargs})

    @cached_property
    def name(self) -> str:
        """The same in place as not. Another library's operation keeps its prefix."""
        return str(self.operation._schema.name).removeprefix("aten::").rstrip("_")

    @cached_property
    def given(self) -> dict[str, Any]:
        names = (argument.name for argument in self.operation._schema.arguments)
        return {**dict(zip(names, self.args, strict=False)), **self.kwargs}

    @property
    def defaults(self) -> dict[str, Any]:
        arguments = self.operation._schema.arguments
        return {a.name: a.default_value for a in arguments if a.has_default_value()}

    @cached_property
    def inputs(self) -> list[Tensor]:
        return _tensors([value for key, value in self.given.items() if key != "out"])

    @property
    def written(self) -> list[Tensor]:
        arguments = self.operation._schema.arguments
        return _tensors(
            [self.given.get(a.name) for a in arguments if a.alias_info and a.alias_info.is_write]
        )

    def outputs(self, result: Any) -> list[Tensor]:
        return list({id(t): t for t in (*_tensors(result), *self.written)}.values())

    @property
    def is_view(self) -> bool:
        shares = self.operation.is_view or torch.Tag.inplace_view in self.operation.tags
        return shares or self.name in ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")

    @property
    def takes_only_shapes(self) -> bool:
        shaped = self.name.endswith("_like") or self.name.startswith(("new_", "sym_"))
        return shaped or self.name in ("is_same_size", "is_contiguous")

    @property
    def sizes_follow_values(self) -> bool:
        return torch.Tag.dynamic_output_shape in self.operation.tags

    @property
    def gives_floats(self) -> bool:
        dtypes = [self.given.get("dtype"), *(t.dtype for t in self.written)]
        return all(dtype is None or dtype.is_floating_point for dtype in dtypes)

    @property
    def only_copies(self) -> bool:
        """False if it adds, or may mix in whole numbers, which would pass for entries' numbers."""
        data = _tensors(
            [v for k, v in self.given.items() if k not in ("index", "indices", "mask", "condition")]
        )
        return all(t.is_floating_point() for t in data) and not self.given.get("accumulate")

    @property
    def is_random(self) -> bool:
        if torch.Tag.nondeterministic_seeded not in self.operation.tags:
            return False
        settings = {**self.defaults, **self.given}
        switches = ("train", "training", "dropout", "dropout_p")
        return all(settings.get(key) is None or settings[key] for key in switches)


def _tensors(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


class Watcher(TorchDispatchMode):
    """Sees every operation of torch, and every function that Python calls."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        self.doubt: Unconfirmed | None = None
        self.code: dict[CodeType, dict[str, Any]] = {}
        """The model's own code that ran, with its globals."""
        self.written: list[Any] = []
        """The memory that was changed in place."""
        self.steps: list[tuple[Any, ...]] = []
        """The entrywise operations that are not affine, with their constants."""
        self._busy = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch would import its compiler, which takes seconds

    def watch(self, function: Callable[[Tensor], Any], x: Tensor) -> Any:
        """Call the function. Raises Unconfirmed if the next call might go differently."""
        profiler = sys.getprofile()
        # TorchScript would fuse operations.
        with torch.jit.optimized_execution(False), self:  # type: ignore[attr-defined]
            sys.setprofile(self._profile)
            try:
                result = function(x)
            finally:
                sys.setprofile(profiler if callable(profiler) else None)
        if self.doubt:
            raise self.doubt
        return result

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        call = Call(func, tuple(args), kwargs or {})
        if self._busy:
            return call.run()
        if any(not kind.__module__.startswith("torch.nn") and kind is not Tensor for kind in types):
            return NotImplemented  # the subclass turns it into plain operations, which are seen
        if torch.is_inference_mode_enabled() and self.decomposes:  # autograd does so otherwise
            with self:
                if (result := func.decompose(*args, **call.kwargs)) is not NotImplemented:
                    return result
        profiler = sys.getprofile()
        sys.setprofile(None)
        try:
            self._note(call)
            with torch._C.DisableTorchFunction():
                return self.operate(call)
        finally:
            sys.setprofile(profiler)

    def _note(self, call: Call) -> None:
        if call.is_random:
            self.distrust(f"{RANDOM} (it calls {call.name})")
        if not call.is_view:
            self.written += [t.untyped_storage() for t in call.written]
        entrywise = torch.Tag.pointwise in call.operation.tags and call.name not in AFFINE
        if entrywise or call.name == "_local_scalar_dense":
            self.steps.append((call.name, *(v for v in call.args if isinstance(v, int | float))))

    def _profile(self, frame: FrameType, event: str, subject: Any) -> None:
        file = frame.f_code.co_filename
        if event == "c_call":
            self._called_builtin(file, subject)
        elif event in ("call", "return"):
            if event == "call" and is_users(file):
                self.code[frame.f_code] = frame.f_globals
            if rule_for_call(frame.f_code):
                with self._aside():
                    self.entered(frame) if event == "call" else self.returned(frame, subject)

    def _called_builtin(self, file: str, function: Any) -> None:
        owner, name = getattr(function, "__self__", None), function.__name__
        if isinstance(owner, Tensor):
            if name in ("numpy", "tolist"):
                with self._aside():
                    self.left_torch(owner, name)
        elif not file.startswith((_TORCH, _OURS, _LOGGING)):
            home = (
                function.__module__ or getattr(owner, "__module__", None) or type(owner).__module__
            )
            if isinstance(owner, random.Random) or name in ("urandom", "getrandom"):
                self.distrust(f"{RANDOM} (it draws random numbers in Python)")
            elif home in _OUTSIDE and name not in ("sleep", "write", "flush", "fspath"):
                self.distrust(f"{_OUTSIDE[home]} ({name})")

    def distrust(self, reason: object) -> None:
        """Raised after the call, since the model's code could catch an exception."""
        self.doubt = self.doubt or Unconfirmed(str(reason))

    @contextmanager
    def _aside(self) -> Iterator[None]:
        """For the watcher's own operations."""
        self._busy = True
        try:
            with torch.no_grad(), torch._C.DisableTorchFunction():
                yield
        finally:
            self._busy = False

    # What a subclass that builds a graph overrides.
    decomposes = False

    def operate(self, call: Call) -> Any:
        return call.run()

    def left_torch(self, tensor: Tensor, method: str) -> None: ...

    def entered(self, frame: FrameType) -> None: ...

    def returned(self, frame: FrameType, result: Any) -> None: ...
