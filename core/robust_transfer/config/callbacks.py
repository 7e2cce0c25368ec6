"""From the entries of `trainer.callbacks` to Lightning callbacks."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pkgutil import resolve_name
from typing import Any, get_type_hints

import yaml

from robust_transfer.config.convert import Converter
from robust_transfer.errors import InputError, choices, require


def build_callbacks(entries: Sequence[Any], converter: Converter) -> list[Any]:
    """Build the callback of each entry.

    An entry is a class's name, `{name: ..., arguments}`, Lightning's own `{class_path: ...,
    init_args: ...}`, or a callback object.
    """
    built = []
    for index, entry in enumerate(entries):
        key = f"trainer.callbacks.{index}"
        if not isinstance(entry, str | Mapping):
            built.append(entry)
            continue
        arguments: dict[str, Any] = {"name": entry} if isinstance(entry, str) else dict(entry)
        name = arguments.pop("class_path", None) or arguments.pop("name", None)
        require(isinstance(name, str), f"{key}.name is missing.")
        arguments |= arguments.pop("init_args", None) or {}
        built.append(_built(_callback_class(name, key), arguments, converter, key))
    return built


def _callback_class(name: str, key: str) -> type:
    """One of Lightning's own by its bare name, or any by its import path."""
    from pytorch_lightning import callbacks

    if name.isidentifier():
        hint = choices(name, callbacks.__all__)
        require(name in callbacks.__all__, f"{key}: Lightning has no callback {name!r}. {hint}")
        name = f"{callbacks.__name__}.{name}"
    try:
        found: type = resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"{key}: {name} cannot be imported ({error}).") from error
    require(
        isinstance(found, type) and issubclass(found, callbacks.Callback),
        f"{key}: {name} is not a subclass of pytorch_lightning.Callback.",
    )
    return found


def _built(cls: type, arguments: Mapping[str, Any], converter: Converter, key: str) -> Any:
    hints: dict[str, Any] = {}
    with suppress(NameError):
        hints = get_type_hints(inspect.getattr_static(cls, "__init__"))
    typed = {name: _typed(value, hints.get(name), converter) for name, value in arguments.items()}
    try:
        return cls(**typed)
    except Exception as error:
        raise InputError(f"{key}: {error}") from error


def _typed(value: Any, annotation: Any, converter: Converter) -> Any:
    """Convert an argument from text to its annotated type, or without one as YAML would."""
    if annotation is not None and not isinstance(value, Mapping):
        with suppress(InputError):
            return converter.convert(value, annotation, "")
    if isinstance(value, Mapping):
        return {_typed(k, None, converter): _typed(v, None, converter) for k, v in value.items()}
    if isinstance(value, list):
        return [_typed(item, None, converter) for item in value]
    with suppress(yaml.YAMLError):
        if isinstance(value, str) and isinstance(guess := yaml.safe_load(value), int | float):
            return guess
    with suppress(InputError):
        return converter.convert(value, float, "") if isinstance(value, str) else value
    return value
