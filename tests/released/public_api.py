"""The public names, signatures, commands and config keys of the installed version, as JSON."""

import ast
import dataclasses
import inspect
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules
from typing import Literal, get_args, get_origin, get_type_hints

import typer

import robust_transfer_plugins
from robust_transfer import theory
from robust_transfer.cli.app import build
from robust_transfer.config.layers import shipped
from robust_transfer.config.schema import Config
from robust_transfer.registry import discover


def parameters(function):
    """For each parameter: its name, how it is passed, and whether it is required."""
    try:
        found = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    return [
        [p.name, p.kind.name, p.default is p.empty and not p.kind.name.startswith("VAR")]
        for p in found
    ]


def public_names():
    """As `module:name`. Whatever a built-in imports is public, since users copy built-ins."""
    packages = ["", ".contracts", ".nn", ".solvers", ".experiment"]
    for package in (import_module(f"robust_transfer{name}") for name in packages):
        yield from (f"{package.__name__}:{name}" for name in package.__all__)
    modules = [f"theory.{module.name}" for module in iter_modules(theory.__path__)]
    for name in (f"robust_transfer.{name}" for name in [*modules, "errors", "text", "randomness"]):
        for key, value in vars(import_module(name)).items():
            if not key.startswith("_") and getattr(value, "__module__", None) == name:
                yield f"{name}:{key}"
    for file in Path(robust_transfer_plugins.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("robust_transfer."):
                yield from (f"{node.module}:{alias.name}" for alias in node.names)


def find(name):
    module, _, path = name.partition(":")
    first, *rest = path.split(".")
    value = getattr(__import__(module, fromlist=[first]), first)
    for part in rest:
        value = getattr(value, part)
    return value


def signatures():
    found = {}
    for name in sorted(set(public_names())):
        value = find(name)
        found[name] = parameters(value)
        members = vars(value) if inspect.isclass(value) else ()
        for member in (m for m in members if not m.startswith("_")):
            method = getattr(value, member)
            if inspect.isroutine(method) or isinstance(method, property):
                found[f"{name}.{member}"] = parameters(method)
    return found


def commands(command=None, words="robust-transfer"):
    """The flags of each command, with its positional arguments by their place."""
    command = command or typer.main.get_command(build())
    flags = [flag for p in command.params for flag in (*p.opts, *p.secondary_opts)]
    positional = [flag for flag in flags if not flag.startswith("-")]
    flags = [f"argument {positional.index(f) + 1}" if f in positional else f for f in flags]
    found = {words: flags}
    for name, inner in getattr(command, "commands", {}).items():
        found |= commands(inner, f"{words} {name}")
    return found


def _members(annotation):
    yield annotation
    for argument in get_args(annotation):
        yield from _members(argument)


def annotations(cls, prefix):
    """The type of each key of a dataclass, nested ones included."""
    hints = get_type_hints(cls)
    for name in (field.name for field in dataclasses.fields(cls) if field.init):
        yield prefix + name, hints[name]
        for member in _members(hints[name]):
            if inspect.isclass(member) and dataclasses.is_dataclass(member) and member is not cls:
                yield from annotations(member, f"{prefix}{name}.")


def key_types():
    found = dict(annotations(Config, ""))
    for entry in discover().entries:
        name = f"{entry.kind} {entry.name}"
        found |= {name: None, **dict(annotations(entry.cls, f"{name}: "))}
    return found


def snapshot():
    def words(annotation):
        return [w for m in _members(annotation) if get_origin(m) is Literal for w in get_args(m)]

    return {
        "signatures": signatures(),
        "commands": commands(),
        "keys": {key: words(annotation) for key, annotation in key_types().items()},
        "configs": sorted(shipped()),
    }
