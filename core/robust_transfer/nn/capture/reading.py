"""Building the graph while the model runs."""

import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import FrameType
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from robust_transfer.nn.capture.checks import only_decides_to_raise
from robust_transfer.nn.capture.entries import MIXES_ROWS, Entries, Unconfirmed, Value
from robust_transfer.nn.capture.operations import COPIES, applied, convert
from robust_transfer.nn.capture.watching import Call, Watcher
from robust_transfer.nn.graph import UnknownLayer
from robust_transfer.nn.rules import rule_for_call

_BRANCHES = (
    "it reads a value that depends on the input into Python (with `if`, `item` or the like), "
    "so its control flow may take another branch for other inputs or in another batch"
)


class Reader(Watcher):
    """Follows the input `x`, and the tensors that earlier calls have left on the model."""

    decomposes = True

    def __init__(self, x: Tensor, carried: Iterable[tuple[str, Tensor]]) -> None:
        super().__init__()
        self.entries = Entries(len(x))
        self.escape: UnknownLayer | None = None
        """Why values may reach the output by some way other than torch's operations."""
        self.precisions, self.input_precisions = {x.dtype}, {x.dtype}
        self._open: dict[FrameType, Value | None] = {}
        for name, tensor in carried:
            self.entries.spoil(tensor, Unconfirmed(f"it keeps state between calls, in {name}"))
        self.entries.write(x, Value((), self.entries.row_shape(x.shape, 0)))

    def operate(self, call: Call) -> Any:
        entries = self.entries
        if call.is_view:
            return call.run()
        varying = [t for t in call.inputs if entries.varies(t)]
        # Only floats can be followed, and an index or a mask must be constant.
        floats = all(t.is_floating_point() for t in varying) and call.gives_floats
        if varying and floats and call.name in COPIES and call.only_copies:
            return self._copy(call, varying)
        value: Value | UnknownLayer | None = None
        if varying and not call.takes_only_shapes:
            value = entries.problem(*varying) or self._convert(call, floats)
        elif "empty" in call.name:
            value = UnknownLayer("it computes something outside torch's operations")
        result = call.run()
        if varying and isinstance(value, UnknownLayer):
            value = self._graver(call, result, value, varying)
        for tensor in call.outputs(result):
            if isinstance(value, Value):
                self._write(tensor, value)
                value = UnknownLayer(f"it uses a further result of {call.name}")
            elif value:
                entries.spoil(tensor, value)
            elif entries.tracked(tensor):
                entries.numbers(tensor).zero_()
        return result

    def _copy(self, call: Call, varying: list[Tensor]) -> Any:
        def numbers(value: Any) -> Any:
            is_data = isinstance(value, Tensor) and value.is_floating_point()
            return self.entries.numbers(value) if is_data else value

        given = tree_map(numbers, call.given)
        given |= {"value": 0} if not isinstance(given.get("value", varying[0]), Tensor) else {}
        is_input = any(map(self.entries.is_input, varying))
        copied = given["self"] if call.name == "_to_copy" else call.run_on(given)
        result = call.run()
        self.entries.numbers(result).copy_(copied.clone())
        self.precisions.add(result.dtype)
        self.input_precisions |= {result.dtype} if is_input else set()
        return result

    def _convert(self, call: Call, floats: bool) -> Value | UnknownLayer:
        try:
            given = {key: value for key, value in call.given.items() if key != "out"}
            value = convert(self.entries, call.name, given, call.defaults) if floats else None
        except UnknownLayer as problem:
            return problem.with_traceback(None)
        return value or UnknownLayer(f"it calls {call.name.strip('_')}{_place()}")

    def _graver(
        self, call: Call, result: Any, problem: UnknownLayer, varying: list[Tensor]
    ) -> UnknownLayer:
        """What an operation that no layer does may mean, besides that there is no graph."""
        if isinstance(result, int | float | complex) and not only_decides_to_raise(sys._getframe()):
            from_state = isinstance(problem, Unconfirmed) and MIXES_ROWS not in str(problem)
            self.distrust(problem if from_state else _BRANCHES)
        if call.sizes_follow_values:
            self.escape = self.escape or problem
        sizes = [t.numel() for t in tree_leaves(result) if isinstance(t, Tensor)]
        pooled = sizes[:1] == [1] and self.entries.rows > 1 and varying[0].numel() > 1
        if (
            pooled
            and varying[0].shape[0] == self.entries.rows
            and not isinstance(problem, Unconfirmed)
        ):
            return Unconfirmed(f"{MIXES_ROWS}, through {call.name} over them")
        return problem

    def _write(self, tensor: Tensor, value: Value) -> None:
        shape = self.entries.row_shape(tensor.shape, value.axis)
        value = value.reshaped(shape) if value.shape else replace(value, shape=shape)
        self.entries.write(tensor, value)
        self.precisions.add(tensor.dtype)

    def left_torch(self, tensor: Tensor, method: str) -> None:
        if self.entries.varies(tensor):
            if isinstance(problem := self.entries.problem(tensor), Unconfirmed):
                self.distrust(problem)
            self.escape = self.escape or UnknownLayer(f"it takes values out of torch with {method}")

    def entered(self, frame: FrameType) -> None:
        """Note the input of a Python function or a module that has a rule of its own."""
        code, rule = frame.f_code, rule_for_call(frame.f_code)
        assert rule is not None
        # Code compares equal by its text alone. A plugin file may have been run more than once,
        # so its classes are told by their names.
        functions: list[Any] = [type(rule).function, rule.module and rule.module.forward]
        own = (function.__code__ for function in functions if hasattr(function, "__code__"))
        if not any(Path(c.co_filename).resolve() == Path(code.co_filename).resolve() for c in own):
            return
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        (_, x), *rest = ((name, frame.f_locals[name]) for name in names)
        if isinstance(module := x, nn.Module):
            if (
                type(module).__qualname__ != getattr(rule.module, "__qualname__", None)
                or len(rest) != 1
            ):
                return
            x, layer = rest[0][1], rule.build(rule.settings(module)).double()
            layer.load_state_dict(module.state_dict())
        elif any(isinstance(value, Tensor) for _, value in rest):
            return
        else:
            layer = rule.from_call(code.co_name, dict(rest))  # type: ignore[assignment]
        if self.entries.varies(x):
            with suppress(UnknownLayer):
                self._open[frame] = applied(self.entries, rule, layer, x)

    def returned(self, frame: FrameType, result: Any) -> None:
        """Use that rule where the operations inside could not be read."""
        value = self._open.pop(frame, None)
        if (
            value
            and self.entries.varies(result)
            and type(self.entries.problem(result)) is UnknownLayer
        ):
            self._write(result, value)


def _place() -> str:
    """The innermost module that is running."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "_call_impl":
        frame = frame.f_back
    return f" in {type(frame.f_locals['self']).__name__}" if frame else ""
