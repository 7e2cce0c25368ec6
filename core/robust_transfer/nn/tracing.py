"""Reading a module's own `forward` as a graph of known layers, with torch.fx."""

import copy
import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.utils import parametrize

from robust_transfer.nn.graph import MOVES, UnknownLayer, altered, chain, leaves, unknown_layers
from robust_transfer.nn.layers import Normalize, Sum
from robust_transfer.nn.operations import ROWS, RULES, VIEWS

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.AlphaDropout)
_IN_PLACE = ("iadd", "isub", "imul", "itruediv")


def as_graph(model: nn.Module, x: Tensor | None = None) -> nn.Module:
    """The model's function in evaluation mode as known layers, or else the model itself.

    Layers and their weights are shared; constants such as a mean or a temperature are copied.
    Tracing cannot see everything that Python can do, so give some inputs `x`: the graph is then
    returned only if it gives the model's outputs on them. They also supply sizes that the
    `forward` reads from its tensors.
    """
    if not unknown_layers(model):
        return model
    try:
        graph = trace(model, x)
    except UnknownLayer:
        return model
    return model if unknown_layers(graph) else graph


def trace(model: nn.Module, x: Tensor | None = None) -> nn.Sequential:
    """A graph in which torch's own unknown layers stay as they are. Raises with the reason."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            model.eval()
            graph = _Reader(model, x).read()
            if x is not None and not same_outputs(graph(x.clone()), model(x.clone())):
                raise UnknownLayer("its traced graph gives other outputs")
            return graph
    except UnknownLayer:
        raise
    except Exception as error:  # a forward is the user's code, and may raise anything on a proxy
        reason = str(error).partition("\n")[0] or type(error).__name__
        raise UnknownLayer(f"it cannot be traced ({reason})") from error
    finally:
        for module, mode in modes:
            module.training = mode


def same_outputs(first: Tensor, second: Tensor) -> bool:
    """Whether two computations of one thing differ by no more than rounding."""
    if first.numel() != second.numel():
        return False
    first, second = first.flatten().double(), second.flatten().double()
    scale = float(second.nan_to_num(0.0, 0.0, 0.0).abs().max())
    return torch.allclose(first, second, rtol=0, atol=1e-4 * scale, equal_nan=True)


class _Proxy(fx.Proxy):
    """Also records `+=` and its kin, which fx would take for `+`."""

    def __len__(self) -> int:
        if self.node.target in ("size", getattr):
            raise UnknownLayer("it counts a tensor's axes")
        return ROWS


for _name in _IN_PLACE:
    setattr(
        _Proxy,
        f"__{_name}__",
        lambda self, other, name=_name: self.tracer.create_proxy(
            "call_function", getattr(operator, name), (self, other), {}
        ),
    )


class _Tracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        whole = super().is_leaf_module(m, module_qualified_name)
        return whole or altered(m) or not unknown_layers(m)

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)


class _Call(nn.Module):
    """Calls the model with one argument, so that the others keep their defaults."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Any:
        return self.model(x)


@dataclass(eq=False)
class _Value:
    """A tensor that depends on the input: the layers that lead to it."""

    layers: tuple[nn.Module, ...]
    memory: list["_Value"]
    """The values that may share its storage."""
    overwritten: bool = False

    def __post_init__(self) -> None:
        self.memory.append(self)


class _UnknownSize:
    """A size that only an input could supply. It may be unpacked, but not used."""


def _holds_unknown_size(arguments: Any) -> bool:
    if isinstance(arguments, tuple | list):
        return any(_holds_unknown_size(argument) for argument in arguments)
    return isinstance(arguments, _UnknownSize)


class _Reader:
    def __init__(self, model: nn.Module, x: Tensor | None) -> None:
        self.original, self.x = _Call(model), x
        # Tracing runs the forward, which may store proxies on its module or change its buffers.
        self.copy = copy.deepcopy(self.original, {id(p): p for p in model.parameters()})
        floats = (t for t in (*model.parameters(), *model.buffers()) if t.is_floating_point())
        self.like = next(floats, torch.zeros(()) if x is None else x)

    def read(self) -> nn.Sequential:
        state = torch.get_rng_state()
        nodes = list(_Tracer().trace(self.copy).nodes)
        self.limit = 20 * (len(nodes) + len(list(self.original.modules())))
        values: dict[fx.Node, Any] = {}
        for node in nodes:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            inputs = [v for n in node.all_input_nodes if isinstance(v := values[n], _Value)]
            if any(value.overwritten for value in inputs):
                raise UnknownLayer("it reads a tensor that an in-place operation has overwritten")
            values[node] = self._evaluate(node, list(args), dict(kwargs), inputs)
        if not torch.equal(state, torch.get_rng_state()):
            raise UnknownLayer("it draws random numbers")
        if not isinstance(result := values[nodes[-1]], _Value):
            raise UnknownLayer("it does not return one tensor that depends on its input")
        return nn.Sequential(*result.layers).eval()

    def _evaluate(
        self, node: fx.Node, args: list[Any], kwargs: dict[str, Any], inputs: list[_Value]
    ) -> Any:
        target: Any = node.target
        if node.op == "placeholder":
            return _Value((), [])
        if node.op == "output":
            return args[0]
        if node.op == "get_attr":
            return operator.attrgetter(target)(self.copy)
        if node.op == "call_module":
            return self._module(self.original.get_submodule(target), *args)
        name = target if isinstance(target, str) else target.__name__
        in_place = name in _IN_PLACE or name.endswith("_") or bool(kwargs.get("inplace"))
        if not inputs:
            if in_place:  # the tensor may be a weight that is shared with the model
                raise UnknownLayer(f"it changes its own state with {name}")
            call = operator.methodcaller(name, *args[1:], **kwargs)
            return call(args[0]) if node.op == "call_method" else target(*args, **kwargs)
        if name in ("size", "getattr"):
            return self._attribute(name, *args, **kwargs)
        if _holds_unknown_size([*args, *kwargs.values()]):
            raise UnknownLayer("it reads sizes that only an input can supply")
        # Rules go by name, and a function kept whole by `fx.wrap` may have any name.
        home = "torch" if isinstance(target, str) else target.__module__ or "torch"
        if home.partition(".")[0] not in ("torch", "_operator"):
            raise UnknownLayer(f"it calls {home}.{name}")
        try:
            operation = name[1:] if name in _IN_PLACE else name.rstrip("_")
            layers = self._operation(operation, args, kwargs)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            how = "" if isinstance(error, KeyError) else " in a way that no layer does"
            raise UnknownLayer(f"it calls {name}{how}") from error
        return self._result(layers, inputs[0], view=name in VIEWS, in_place=in_place)

    def _result(
        self, layers: tuple[nn.Module, ...], source: _Value, view: bool, in_place: bool
    ) -> _Value:
        if in_place and not view:
            for value in source.memory:
                value.overwritten = True
        return _Value(layers, source.memory if view or in_place else [])

    def _module(self, module: nn.Module, value: _Value) -> _Value:
        layers = chain(module)
        view = all(isinstance(layer, (*MOVES, *_DROPOUTS)) for layer in layers)
        first = next((m for m in layers if not isinstance(m, (*MOVES, *_DROPOUTS))), None)
        in_place = getattr(first, "inplace", False)
        plain = (simple for layer in layers for simple in _plain(layer))
        return self._result((*value.layers, *plain), value, view, in_place)

    def _attribute(self, name: str, value: _Value, dim: Any = None) -> Any:
        if dim in ("device", "dtype"):
            return getattr(self.like, dim)
        if name == "getattr" and dim != "shape":
            raise UnknownLayer(f"it reads a tensor's {dim}")
        shape: tuple[object, ...] = (ROWS, *[_UnknownSize()] * 3)
        if self.x is not None:
            shape = (ROWS, *nn.Sequential(*value.layers)(self.x[:2].clone()).shape[1:])
        return shape[dim] if isinstance(dim, int) else shape

    def _operation(
        self, name: str, args: list[Any], kwargs: dict[str, Any]
    ) -> tuple[nn.Module, ...]:
        first, *rest = args
        if rest and isinstance(rest[0], _Value):
            if isinstance(first, _Value):
                return self._joined(first, rest[0], {"add": 1, "sub": -1}[name], **kwargs)
            name = {"add": "add", "mul": "mul", "sub": "rsub"}[name]
            first, rest = rest[0], [first, *rest[1:]]
        if name == "add" and isinstance(rest[0], int) and rest[0] == 0:  # how Python's sum starts
            return tuple(first.layers)
        layers = (RULES | VIEWS)[name](*rest, **kwargs)
        return (*first.layers, *(self._placed(layer) for layer in layers))

    def _placed(self, layer: nn.Module) -> nn.Module:
        dtype = torch.promote_types(self.like.dtype, torch.float32)
        return layer.to(self.like.device, dtype) if isinstance(layer, Normalize) else layer

    def _joined(
        self, left: _Value, right: _Value, sign: int, alpha: float = 1
    ) -> tuple[nn.Module, ...]:
        """The layers that both have in common, then a `Sum` of what is left of each."""
        pairs = list(zip(left.layers, right.layers, strict=False))
        shared = next((i for i, (a, b) in enumerate(pairs) if a is not b), len(pairs))
        total = Sum(*(nn.Sequential(*value.layers[shared:]) for value in (left, right)))
        total.weights.data = self.like.new_tensor([1, sign * alpha])
        # Paths that cross are written out twice, which can double the graph at every layer.
        if sum(1 for _ in leaves(total)) > self.limit:
            raise UnknownLayer("its skip connections cross too often")
        return (*left.layers[:shared], total)


def _plain(layer: nn.Module) -> list[nn.Module]:
    """The layer without what evaluation does not need: working in place, or a parametrisation."""
    if altered(layer):
        return [layer]
    if type(layer) is nn.ReLU and layer.inplace:
        return [nn.ReLU()]
    if type(layer) in _DROPOUTS[1:]:
        return []
    kind = parametrize.type_before_parametrizations(layer)
    if kind is not type(layer) and kind is nn.Linear:
        return RULES["linear"](layer.weight, layer.bias)
    if kind is not type(layer) and kind is nn.Conv2d and layer.padding_mode == "zeros":
        settings = (layer.stride, layer.padding, layer.dilation, layer.groups)
        return RULES["conv2d"](layer.weight, layer.bias, *settings)
    return [layer]
