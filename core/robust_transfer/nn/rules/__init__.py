"""The table of layer rules: the built-in ones, and those that plugins have registered.

The table is shared by the whole process, since any function that is given a model may need it.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from robust_transfer.errors import PluginError
from robust_transfer.nn import kernels  # noqa: F401 (its layers are found as subclasses)
from robust_transfer.nn.box import Box
from robust_transfer.nn.layers import CustomLeaf, Sum
from robust_transfer.nn.rules import activations, moves, pooling, weighted
from robust_transfer.nn.rules.base import Applied, LayerRule
from robust_transfer.nn.rules.elementwise import ElementwiseRule

BUILT_IN: dict[str, type[LayerRule]] = {
    rule.__name__: rule for file in (activations, moves, pooling, weighted) for rule in file.RULES
}


@dataclass(frozen=True)
class Record:
    name: str
    """The layer's type in a stored model."""
    rule: LayerRule
    plugin: Mapping[str, str] = field(default_factory=dict)
    """Where a plugin's rule came from, which is stored with each layer that needs it."""


_BY_NAME: dict[str, Record] = {}
_BY_TYPE: dict[type, Record] = {}  # of the module, or of the rule for a function without one
_BY_CALL: dict[object, LayerRule] = {}  # the name of an operation, or a Python function's code


def register(name: str, cls: type[LayerRule], plugin: Mapping[str, str] | None = None) -> None:
    """Add a rule. A later rule with the same name or for the same layer takes its place."""
    if plugin and BUILT_IN.get(name) is cls:
        return
    if plugin:
        _check(name, cls)
    record = _BY_NAME[name] = _BY_TYPE[cls.module or cls] = Record(name, cls(), plugin or {})
    _BY_CALL.update(dict.fromkeys([*cls.calls, *_calls_of(cls, bool(plugin))], record.rule))


def _calls_of(cls: type[LayerRule], outside: bool) -> Iterator[object]:
    """How capture recognises the rule's function, and a plugin's module."""
    if function := cls.function:
        from_torch = (getattr(function, "__module__", None) or "").split(".")[0] == "torch"
        if from_torch and hasattr(torch.ops.aten, function.__name__):
            yield function.__name__
        elif hasattr(function, "__code__"):
            yield function.__code__
        else:
            raise PluginError(f"{cls.__name__}.function must be a Python function or torch's own.")
    if outside and cls.module:
        yield cls.module.forward.__code__


def _check(name: str, cls: type[LayerRule]) -> None:
    what = f"the layer rule {name!r}"
    if not issubclass(cls, LayerRule):
        raise PluginError(f"{what} must subclass robust_transfer.nn.LayerRule.")
    if cls.module is None and cls.function is None:
        raise PluginError(f"{what} needs `module` or `function`.")
    if cls.module and not (isinstance(cls.module, type) and issubclass(cls.module, nn.Module)):
        raise PluginError(f"{what} needs a subclass of nn.Module as `module`.")
    base, method = (
        (ElementwiseRule, "curve") if issubclass(cls, ElementwiseRule) else (LayerRule, "interval")
    )
    if getattr(cls, method) is getattr(base, method):
        raise PluginError(f"{what} lacks {method}.")
    if name in ("Sequential", "Sum", "Frozen", "Opaque") or name in _own_leaves():
        raise PluginError(f"{what} has the name of a built-in layer. Rename it.")
    # The certifiers take short cuts through these, which a subclass could get wrong.
    fixed = [r.module for r in BUILT_IN.values() if r.affine and r.module] + [Sum]
    if cls.module and (parent := next((t for t in fixed if issubclass(cls.module, t)), None)):
        raise PluginError(
            f"{what} is for a {parent.__name__}, whose rule is built in. "
            "Hold such a layer in a module of your own instead of subclassing it."
        )


class _OwnLeaf(LayerRule):
    """A `CustomLeaf` carries its own rules."""

    def interval(self, layer: Any, box: Box) -> Box:
        return Box.between(layer(box.clean), *layer.interval(box.lower, box.upper))

    def lipschitz(self, layer: Any, shape: torch.Size | None) -> float | None:
        constant: float | None = layer.lipschitz()
        return constant


def _own_leaves(base: type[CustomLeaf] = CustomLeaf) -> dict[str, type[CustomLeaf]]:
    found: dict[str, type[CustomLeaf]] = {}
    for leaf in base.__subclasses__():
        found |= {leaf.__name__: leaf} if leaf.__module__.startswith("robust_transfer.") else {}
        found |= _own_leaves(leaf)
    return found


def _register_own_leaves() -> None:
    for name, leaf in _own_leaves().items():
        if leaf not in _BY_TYPE:
            register(name, type(name, (_OwnLeaf,), {"module": leaf, "arguments": leaf.arguments}))
            _BY_CALL[leaf.forward.__code__] = _BY_TYPE[leaf].rule


def record_of(layer: nn.Module) -> Record | None:
    if isinstance(layer, CustomLeaf) and type(layer) not in _BY_TYPE:
        _register_own_leaves()
    return _BY_TYPE.get(type(layer.rule) if type(layer) is Applied else type(layer))


def record_named(name: str) -> Record | None:
    _register_own_leaves()
    return _BY_NAME.get(name)


def rule_for_call(call: object) -> LayerRule | None:
    return _BY_CALL.get(call)


for _name, _rule in BUILT_IN.items():
    register(_name, _rule)
_register_own_leaves()
