"""Untyped values to dataclasses and back, guided by the fields' annotations."""

import dataclasses
import math
import numbers
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import yaml

from robust_transfer.contracts import PROTOCOLS, ConfiguredObjective, Objective
from robust_transfer.errors import InputError, PluginError, choices
from robust_transfer.registry import Registry, missing_members

_KIND_OF = {protocol: kind for kind, protocol in PROTOCOLS.items()}
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class _Mismatch(InputError):
    """The value is not of this type. It may still suit another member of a union of types."""


@dataclass(frozen=True)
class Converter:
    registry: Registry
    folders: Mapping[str, Path] = field(default_factory=dict)

    def convert(self, value: Any, annotation: Any, key: str, default: Any = None) -> Any:
        origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
        if annotation is Any or annotation is object:
            return value
        if annotation is Objective:
            return self._objective(value, key)
        if origin in (Union, UnionType) and Objective in arguments and value is not None:
            objective = self._objective(value, key)
            return ConfiguredObjective.of(objective, self.registry.name_of(objective))
        if origin in (Union, UnionType):
            return self._union(value, arguments, key, default)
        if origin is Literal:
            options = {str(option): option for option in arguments}
            if isinstance(value, str | int) and str(value).casefold() in options:
                return options[str(value).casefold()]
            if isinstance(value, str | int) and str(value) in options:
                return options[str(value)]
            raise _Mismatch(
                f"{key}: {_brief(value)} is not allowed. {choices(str(value), options)}"
            )
        if annotation in _KIND_OF:
            return self.component(value, _KIND_OF[annotation], key)
        if isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
            if isinstance(value, annotation):
                return value
            if hasattr(annotation, "shorthand") and not isinstance(value, Mapping):
                value = annotation.shorthand(value)
            return self.build(annotation, value, key, default)
        if origin in (tuple, list, Sequence):
            items = self._sequence(value, origin, arguments, key)
            return items if origin is list else tuple(items)
        if origin in (dict, Mapping):
            if not isinstance(value, Mapping):
                raise _Mismatch(f"{key} must be a mapping, not {_brief(value)}.")
            inner = arguments[1] if arguments else Any
            return {name: self.convert(v, inner, f"{key}.{name}") for name, v in value.items()}
        if annotation is Path and isinstance(value, str | os.PathLike):
            return (self.folders.get(key, Path.cwd()) / Path(value).expanduser()).resolve()
        return _scalar(value, annotation, key)

    def component(self, value: Any, kind: str, key: str) -> Any:
        """A plugin from its name, from `{name: ..., fields}`, or an object that already is one."""
        if isinstance(value, str):
            value = {"name": value}
        if not isinstance(value, Mapping):
            if not isinstance(value, type) and not missing_members(value, kind):
                return value
            raise _Mismatch(f"{key} must name a {kind}, not {_brief(value)}.")
        if not isinstance(value.get("name"), str):
            raise InputError(f"{key}.name is missing. {choices('', self.registry.names(kind))}")
        try:
            cls = self.registry.find(kind, value["name"])
        except InputError as error:
            raise type(error)(f"{key}: {error}") from error
        return self.build(cls, {k: v for k, v in value.items() if k != "name"}, key)

    def _objective(self, value: Any, key: str) -> Any:
        """Convert an objective. One that an algorithm passed to a baseline keeps its settings."""
        name = value.get("name") if isinstance(value, Mapping) else value
        if isinstance(name, ConfiguredObjective):
            changes = {k: v for k, v in value.items() if k != "name"} if value is not name else {}
            chosen = name.objective
            return self.build(type(chosen), changes, key, chosen) if changes else chosen
        if isinstance(value, str) and value.casefold() in self.registry.names("objective"):
            value = value.casefold()
        return self.component(value, "objective", key)

    def build(self, cls: type, value: Any, key: str, default: Any = None) -> Any:
        """A dataclass. Keys that are left out keep the values of `default`, if there is one."""
        if not isinstance(value, Mapping):
            raise _Mismatch(f"{key} must be a mapping of settings, not {_brief(value)}.")
        fields = {f.name: f for f in dataclasses.fields(cls) if f.init}
        prefix = f"{key}." if key else ""
        check_keys(value, list(fields), prefix)
        try:
            hints = get_type_hints(cls)
        except NameError as error:
            raise PluginError(f"The fields of {cls.__name__} cannot be read: {error}") from error
        arguments = {}
        for name, spec in fields.items():
            fallback = getattr(default, name) if isinstance(default, cls) else default_of(spec)
            if name in value:
                arguments[name] = self.convert(value[name], hints[name], prefix + name, fallback)
            elif fallback is dataclasses.MISSING:
                raise InputError(f"{prefix}{name} is required.")
            else:
                arguments[name] = fallback
        try:
            return cls(**arguments)
        except ValueError as error:
            raise InputError(f"{key}: {error}" if key else str(error)) from error

    def _union(self, value: Any, members: tuple[Any, ...], key: str, default: Any) -> Any:
        if value is None and NoneType in members:
            return None
        failures = []
        for member in (m for m in members if m is not NoneType):
            try:
                return self.convert(value, member, key, default)
            except _Mismatch as error:
                failures.append(error)
        raise failures[0]

    def _sequence(self, value: Any, origin: Any, arguments: tuple[Any, ...], key: str) -> list[Any]:
        if hasattr(value, "tolist"):
            value = value.tolist()
        fixed = origin is tuple and bool(arguments) and arguments[-1] is not Ellipsis
        if not isinstance(value, list | tuple):
            if fixed or value is None:
                raise _Mismatch(f"{key} must be a list, not {_brief(value)}.")
            return [self.convert(value, arguments[0] if arguments else Any, key)]
        types = arguments if fixed else [arguments[0] if arguments else Any] * len(value)
        if len(types) != len(value):
            raise _Mismatch(f"{key} must have {len(types)} entries, not {len(value)}.")
        pairs = enumerate(zip(value, types, strict=True))
        return [self.convert(item, inner, f"{key}.{index}") for index, (item, inner) in pairs]


def check_keys(values: Mapping[str, Any], known: Sequence[str], prefix: str = "") -> None:
    for name in values:
        if name not in known:
            raise InputError(f"Unknown key {prefix}{name}. {choices(name, known)}")


def default_of(spec: dataclasses.Field[Any]) -> Any:
    factory = spec.default_factory
    return spec.default if factory is dataclasses.MISSING else factory()


def _scalar(value: Any, annotation: Any, key: str) -> Any:
    text = value.strip() if isinstance(value, str) else None
    number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if annotation is str and (text is not None or number):
        return str(value)
    if annotation is bool and str(value).casefold() in _BOOLEANS:
        return _BOOLEANS[str(value).casefold()]
    if annotation in (int, float) and (text is not None or number):
        try:
            if annotation is int and str(value).strip().lstrip("+-").isdigit():
                return int(value)
            top, slash, bottom = (text or repr(float(value))).replace(".inf", "inf").partition("/")
            result = float(top) / float(bottom) if slash else float(top)
        except (ValueError, ZeroDivisionError):
            result = math.nan
        if annotation is float and not math.isnan(result):
            return result
        if result.is_integer():
            return int(result)
    elif isinstance(annotation, type) and isinstance(value, annotation) and annotation is not int:
        return value
    wanted = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
    name = wanted.get(annotation, f"a {getattr(annotation, '__name__', annotation)}")
    raise _Mismatch(f"{key} must be {name}, not {_brief(value)}.")


def _brief(value: Any) -> str:
    text = "null" if value is None else repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def dump(value: Any, registry: Registry) -> Any:
    """The value as JSON data that converts back to it. A Python object is only described."""
    if isinstance(value, ConfiguredObjective):
        dumped = dump(value.objective, registry)
        return str(value) if dumped == {"name": value} else dumped
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [entry.name for entry in registry.entries if entry.cls is type(value)]
        fields = (f.name for f in dataclasses.fields(value) if f.init)
        settings = {name: dump(getattr(value, name), registry) for name in fields}
        return {"name": names[0], **settings} if names else settings
    if isinstance(value, Mapping):
        return {str(name): dump(item, registry) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [dump(item, registry) for item in value]
    if isinstance(value, Path) or (isinstance(value, float) and not math.isfinite(value)):
        return str(value)
    if value is None or isinstance(value, str | int | float):
        return value
    return f"<{type(value).__name__}>"


def to_yaml(values: Mapping[str, Any]) -> str:
    return yaml.safe_dump(
        dict(values), sort_keys=False, allow_unicode=True, default_flow_style=None
    )
