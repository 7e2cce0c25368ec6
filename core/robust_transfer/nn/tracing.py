"""Reading any module as a graph of known layers, and confirming that the graph is the model."""

import copy
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from robust_transfer.nn.capture.entries import MIXES_ROWS, Unconfirmed
from robust_transfer.nn.capture.operations import memory_of
from robust_transfer.nn.capture.reading import Reader
from robust_transfer.nn.capture.state import State, global_hooks, script_sizes
from robust_transfer.nn.capture.watching import Watcher
from robust_transfer.nn.graph import UnknownLayer, unknown_layers
from robust_transfer.nn.layers import Reshape
from robust_transfer.randomness import isolated

ROWS = 3
TRIED_VALUES = 2**22  # input values in all the further batches that are tried
_LOG_SOFTMAX = "it calls log_softmax"
_GRAD_MODES = {"gradients are on": torch.enable_grad, "inference mode is on": torch.inference_mode}


@dataclass(frozen=True, eq=False)
class Capture:
    """A model that is confirmed to be one fixed function of each row."""

    graph: nn.Sequential | None
    """In double precision. All its layers are known, except perhaps a last log-softmax."""
    obstacle: str = ""
    """Why there is no graph."""
    precision: torch.dtype = torch.float64
    """The coarsest type that the model computes in."""
    input_precision: torch.dtype = torch.float64
    """The coarsest type that it rounds its input to."""


def capture(
    model: nn.Module, x: Tensor, batch_size: int | None = None, needs_graph: bool = False
) -> Capture:
    """Watch the model run on some of the rows `x`, in the mode that it is in.

    Raises Unconfirmed, with the cause, if its outputs may depend on anything but the row.
    `batch_size` is for a model that takes only one. With `needs_graph`, a model that has no graph
    is not checked further, and so is not confirmed.
    """
    with ExitStack() as stack:
        for context in (torch.inference_mode(False), torch.no_grad(), isolated(0, "capture")):
            stack.enter_context(context)
        if "torch._dynamo" in sys.modules:  # a compiled part would hide its operations
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        try:
            return _confirmed(model, _batch(x, batch_size or ROWS), batch_size is None, needs_graph)
        except Unconfirmed:
            raise
        except Exception as error:  # a forward is the user's code
            reason = str(error).partition("\n")[0] or type(error).__name__
            raise Unconfirmed(f"it fails when it is watched on a small batch ({reason})") from error


def _confirmed(model: nn.Module, x: Tensor, any_size: bool, needs_graph: bool) -> Capture:
    sizes = script_sizes(model)
    model(x.clone())  # a first call may import modules and fill caches
    first, second = Watcher(), Watcher()
    first.watch(model, x.clone())
    before = State.of(model, first.code)
    second.watch(model, x.clone())
    state = State.of(model, first.code)
    carried = state.carried_since(before, second.written)
    reader = Reader(own := x.clone(), carried)
    outputs = reader.watch(model, own)
    if not isinstance(outputs, Tensor):
        raise Unconfirmed("it does not return one tensor")
    graph, obstacle = None, ""
    try:
        graph = _graph(reader, outputs, x)
    except Unconfirmed:
        raise
    except UnknownLayer as problem:
        obstacle = str(problem)
        if needs_graph:
            return Capture(None, obstacle)
    precision, input_precision = (
        max(types, key=lambda dtype: torch.finfo(dtype).eps)
        for types in (reader.precisions, reader.input_precisions)
    )
    expected = outputs.as_subclass(Tensor).reshape(len(x), -1).clone()
    limit = tolerance(graph, x, expected, precision)

    def check(rows: Tensor, cause: str, mode: Any = torch.no_grad, strict: bool = True) -> None:
        watcher = Watcher()
        with mode():
            given = x[rows].requires_grad_(torch.is_grad_enabled()).clone()
            try:
                found = watcher.watch(model, given).reshape(len(rows), -1)
            except Unconfirmed:
                raise
            except Exception:  # where the model gives no output, no certificate is false
                return
        other_path = strict and graph is not None and watcher.steps != second.steps
        if other_path or not close(found, expected[rows], limit):
            raise Unconfirmed(cause)

    every = torch.arange(len(x))
    check(every, "it gives other outputs when it is called again")
    for rows in (every.roll(1), every * 0, every * 0 + len(x) - 1):
        check(rows, MIXES_ROWS)
    for when, mode in _GRAD_MODES.items():
        # In inference mode torch itself runs other operations.
        check(every, f"it computes something else when {when}", mode, mode is torch.enable_grad)
    sizes |= state.named_sizes(first.code)
    budget = TRIED_VALUES // x[0].numel()
    for size in sorted({1, 2, ROWS + 1, *sizes, *(size + 1 for size in sizes)} if any_size else ()):
        if size <= max(budget, ROWS + 1):
            cause = f"it depends on the size of its batch, and computes something else for {size}"
            check(torch.arange(size) % len(x), cause)
            budget -= size
    if graph is not None and not close(run_graph(graph, x.double()), expected, limit):
        graph, obstacle = None, "the operations that it was seen to run give other outputs"
    return Capture(graph, obstacle, precision, input_precision)


def _graph(reader: Reader, outputs: Tensor, x: Tensor) -> nn.Sequential:
    entries, outputs = reader.entries, outputs.as_subclass(Tensor)
    if problem := entries.problem(outputs) or reader.escape:
        raise problem
    if not entries.varies(outputs):
        raise UnknownLayer("its output was not seen to depend on its input")
    value = entries.read(outputs, 0)
    if unknown_layers(without_log_softmax(nn.Sequential(*value.layers))):
        raise UnknownLayer(_LOG_SOFTMAX)
    layers = [*value.layers, *([Reshape(())] if outputs.shape == (len(x),) else [])]
    return nn.Sequential(*layers).to(x.device, torch.float64).eval()


def without_log_softmax(graph: nn.Sequential) -> nn.Sequential:
    """A last log-softmax shifts all of a row's outputs alike, which no margin can see."""
    return graph[:-1] if len(graph) and type(graph[-1]) is nn.LogSoftmax else graph  # type: ignore[return-value, unused-ignore]


def tolerance(graph: nn.Module | None, x: Tensor, outputs: Tensor, precision: torch.dtype) -> float:
    """How far two honest computations of these outputs may lie apart."""
    coarseness = max(1.0, torch.finfo(precision).eps / torch.finfo(torch.float32).eps)
    limit = max(1e-4, 16 * torch.finfo(precision).eps) * _largest(outputs)
    if graph is not None:  # large values may cancel inside the model
        rounded = run_graph(copy.deepcopy(graph).float(), x.float())
        limit += 8 * coarseness * _largest(run_graph(graph, x.double()) - rounded)
    return limit


def close(first: Tensor, second: Tensor, limit: float) -> bool:
    first, second = (t.detach().as_subclass(Tensor).flatten().double() for t in (first, second))
    same_size = len(first) == len(second)
    return same_size and torch.allclose(first, second, rtol=0, atol=limit, equal_nan=True)


def same_outputs(first: Tensor, second: Tensor) -> bool:
    """Whether two computations of one thing differ by no more than rounding."""
    return close(first, second, 1e-4 * _largest(second))


def _largest(values: Tensor) -> float:
    return float(values.nan_to_num(0.0, 0.0, 0.0).abs().max())


def run_graph(graph: nn.Module, x: Tensor) -> Tensor:
    with without_global_hooks():
        outputs: Tensor = graph(x.clone())
    return outputs


def _batch(x: Tensor, size: int) -> Tensor:
    """Rows from all over x."""
    return x.detach()[torch.linspace(0, len(x) - 1, size).round().long()].contiguous()


@contextmanager
def without_global_hooks() -> Iterator[None]:
    """Hooks for every module are part of the model, so they must not act on its graph as well."""
    saved = [(hooks, dict(hooks)) for hooks in global_hooks().values()]
    try:
        for hooks, _ in saved:
            hooks.clear()
        yield
    finally:
        for hooks, contents in saved:
            hooks.update(contents)


def as_graph(model: nn.Module, x: Tensor | None = None) -> nn.Module:
    """The model's function in evaluation mode as known layers, or else the model itself.

    The model is watched as it runs on some inputs `x`, and the graph takes inputs of their shape.
    Weights are shared where the model uses them as they are; other constants are copied. Without
    `x`, flat inputs and square images are tried, which is slower and may find nothing.
    """
    if not unknown_layers(model):
        return model
    with suppress(UnknownLayer):
        return trace(model, x)
    return model


def trace(model: nn.Module, x: Tensor | None = None, rows: int | None = None) -> nn.Sequential:
    """`as_graph`, but it raises UnknownLayer with the reason why there is no graph.

    `rows` is for a model that takes only one batch size. Its graph takes any.
    """
    with suppress(Exception):  # a copy spares the model's state, but not every model has one
        model = copy.deepcopy(model, {id(p): p for p in model.parameters()})
    modes = [(module, getattr(module, "training", False)) for module in model.modules()]
    try:
        with suppress(NotImplementedError):  # an exported module's mode is fixed
            model.eval()
        first, *others = _guessed_inputs(model) if x is None else [x]
        found = capture(model, first, rows, needs_graph=True)
        if found.graph is None or unknown_layers(found.graph):
            raise UnknownLayer(found.obstacle or _LOG_SOFTMAX)
        _share_weights(found.graph.to(torch.promote_types(first.dtype, torch.float32)), model)
        if x is None and first.ndim == 2:
            found.graph.insert(0, nn.Flatten())
        with torch.no_grad():
            for other in others:
                try:
                    same = same_outputs(found.graph(other.clone()), model(other.clone()))
                except RuntimeError:
                    same = False
                if not same:
                    raise UnknownLayer("its graph depends on the size of its inputs")
        return found.graph
    finally:
        for module, mode in modes:
            module.training = mode


def _share_weights(graph: nn.Module, model: nn.Module) -> None:
    own = {memory_of(p): p for p in model.parameters() if type(p) is nn.Parameter}
    for layer in graph.modules():
        for name, weight in list(layer.named_parameters(recurse=False)):
            original = own.get(vars(weight).pop("origin", ()))
            if original is not None and original.dtype == weight.dtype:
                setattr(layer, name, original)


@torch.no_grad()
def _guessed_inputs(model: nn.Module) -> list[Tensor]:
    """Random rows of each shape that the model's first weight suggests and that the model takes."""
    weight = next((p for p in model.parameters() if p.ndim in (2, 4)), None)
    found = []
    with isolated(0, "shapes"):
        for side in (
            () if weight is None else (0,) if weight.ndim == 2 else (*range(1, 33), 64, 224)
        ):
            assert weight is not None
            x = torch.rand(ROWS, weight.shape[1], *[side] * (weight.ndim - 2)).to(weight)
            with suppress(Exception):
                found += [x] if len(model(x.clone())) == ROWS else []
    if not found:
        raise UnknownLayer("the shape of its inputs is not known")
    return found
