"""Write the reference pages from the code. Run it with `make docs`."""

import ast
import dataclasses
import inspect
import json
import re
import textwrap
import typing
from collections.abc import Iterator
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import Any

import typer.main

from robust_transfer.cli.app import build
from robust_transfer.config.convert import default_of, dump
from robust_transfer.config.schema import Config
from robust_transfer.hooks import KINDS
from robust_transfer.registry import Registry, discover
from robust_transfer.studies.rates.design import Axis, Claim

NOTICE = "This page is generated from the code by `make docs`."
MODULES = {
    "python": ["robust_transfer"],
    "plugin-api": [
        f"robust_transfer.{name}" for name in ("contracts", "nn", "solvers", "solvers.heads")
    ],
}


def pages() -> dict[str, str]:
    """Each page's text, by its file name."""
    parts = {
        "commands": [
            "# Commands",
            NOTICE,
            *command(typer.main.get_command(build()), "robust-transfer"),
        ],
        "config": ["# Config keys", NOTICE, *Keys(discover()).sections()],
        "python": ["# Python API", NOTICE, *modules(MODULES["python"])],
        "plugin-api": ["# The API for plugins", NOTICE, *modules(MODULES["plugin-api"])],
    }
    return {f"{name}.md": "\n\n".join(filter(None, texts)) + "\n" for name, texts in parts.items()}


def command(entry: Any, name: str) -> Iterator[str]:
    rows = [
        (f"`{', '.join(p.opts) if p.opts[0][0] == '-' else p.metavar or p.name.upper()}`", p.help)
        for p in entry.params
        if not p.hidden
    ]
    yield from (f"## `{name}`", inspect.cleandoc(entry.help or ""))
    yield table(("Argument", "Meaning"), rows)
    for word, child in getattr(entry, "commands", {}).items():
        yield from command(child, f"{name} {word}")


class Keys:
    """The config's sections and the built-in plugins. Keys that several share are listed once."""

    def __init__(self, registry: Registry) -> None:
        self.registry = registry
        self.plugins = {e.cls: e for e in registry.entries if e.owner.name == "robust-transfer"}
        self.groups: list[type] = []

    def sections(self) -> Iterator[str]:
        yield "[Configuration](../configuration.md) explains how a config is read."
        yield from ("## The top level", *self.keys(Config))
        yield (
            "A config for the command `study` also has the section `study`, which takes the "
            f"{self.link(Axis)} and the {self.link(Claim)}."
        )
        for kind in (kind for kind in KINDS if kind not in ("layer", "quantity")):
            yield f"## Each {kind}"
            entries = [e for e in self.registry.entries if e.kind == kind and e.cls in self.plugins]
            for entry in sorted(entries, key=lambda entry: entry.name):
                yield from (f"### {kind} `{entry.name}`", doc(entry.cls), *self.keys(entry.cls))
        yield "## Groups of keys"
        for cls in self.groups:  # it grows as groups name other groups
            yield from (f"### {cls.__name__} keys", doc(cls), *self.keys(cls))

    def link(self, cls: type) -> str:
        if entry := self.plugins.get(cls):
            return f"[`{entry.name}`](#{entry.kind}-{entry.name})"
        self.groups += [cls] * (cls not in self.groups)
        return f"[{cls.__name__} keys](#{cls.__name__.lower()}-keys)"

    def keys(self, cls: type) -> Iterator[str]:
        hints, rows = typing.get_type_hints(cls), []
        own = with_private_bases(cls)
        meanings = {key: text for each in own[::-1] for key, text in attribute_docs(each).items()}
        for field in dataclasses.fields(cls):
            if field.init and any(field.name in inspect.get_annotations(each) for each in own):
                groups = [f"See {self.link(group)}." for group in dataclasses_in(hints[field.name])]
                meaning = " ".join([meanings.get(field.name, ""), *groups])
                rows.append((f"`{field.name}`", self.default(field), meaning))
        yield table(("Key", "Default", "Meaning"), rows)
        for base in (base for each in own for base in each.__bases__ if base not in own):
            if dataclasses.is_dataclass(base) and dataclasses.fields(base):
                yield f"It also takes the {'keys of ' * (base in self.plugins)}{self.link(base)}."

    def default(self, field: dataclasses.Field[Any]) -> str:
        """Of a group, only what differs from the group's own defaults."""
        if (default := default_of(field)) is dataclasses.MISSING:
            return ""
        value = dump(default, self.registry)
        if dataclasses.is_dataclass(default) and type(default) not in self.plugins:
            usual = {f.name: default_of(f) for f in dataclasses.fields(default)}
            value = {key: value[key] for key in value if getattr(default, key) != usual[key]}
        return f"`{value if isinstance(value, str) and value else json.dumps(value)}`"


def with_private_bases(cls: type) -> list[type]:
    """A private class gets no section, so each class that inherits its keys lists them."""
    private = (base for base in cls.__bases__ if base.__name__.startswith("_"))
    return [cls, *(each for base in private for each in with_private_bases(base))]


def dataclasses_in(hint: Any) -> list[type]:
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return [hint]
    return [found for part in typing.get_args(hint) for found in dataclasses_in(part)]


def modules(names: list[str]) -> Iterator[str]:
    for module in map(import_module, names):
        yield from (f"## `{module.__name__}`", doc(module))
        for name in module.__all__:
            value = getattr(module, name)
            if inspect.isfunction(value):
                yield from (f"### `{name}`", f"```python\n{signature(value)}\n```", doc(value))
            elif inspect.isclass(value):
                yield from (f"### `{name}`", doc(value), members(value))


def members(cls: type) -> str:
    """The public attributes and methods, those of the package's own base classes included."""
    rows = {}
    for base in (base for base in cls.__mro__[::-1] if base.__module__.startswith("robust_")):
        meanings = attribute_docs(base)
        rows |= {name: (f"`{name}`", meanings.get(name)) for name in inspect.get_annotations(base)}
        for name, member in vars(base).items():
            if isinstance(member, property):
                rows[name] = (f"`{name}`", doc(member))
            elif is_written(function := inspect.unwrap(getattr(member, "__func__", member))):
                call = signature(function, types=False).replace("__init__", cls.__name__)
                meaning = doc(function) or "The constructor." * (name == "__init__")
                rows[name.replace("__init__", "new")] = (f"`{call}`", meaning)
    return table(("Member", "Meaning"), [row for name, row in rows.items() if name[0] != "_"])


def is_written(function: Any) -> bool:
    """Whether it is a function of the package's source, and not one that a library made up."""
    return inspect.isfunction(function) and "robust_transfer" in function.__code__.co_filename


def signature(function: Any, types: bool = True) -> str:
    """As the source has it, so that it is the same under every version of the libraries."""
    node = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    assert isinstance(node, ast.FunctionDef)
    for argument in (each for each in ast.walk(node.args) if isinstance(each, ast.arg)):
        argument.annotation = None
    arguments = re.sub(r"^(self|cls)(, |$)", "", ast.unparse(node.args))
    returns = f" -> {ast.unparse(node.returns)}" if types and node.returns else ""
    text = f"{node.name}({arguments}){returns}"
    return textwrap.fill(text, 100, subsequent_indent="    ") if types else text


def doc(value: Any) -> str:
    """Its own docstring, with examples as code blocks and NumPy-style sections as tables."""
    text = inspect.cleandoc(value.__doc__ or "")
    if inspect.isclass(value) and text.startswith(f"{value.__name__}("):  # a dataclass made it up
        return ""
    text = re.sub(r"^(\w+)s\n-{3,}\n((?:.+\n)*.+)", section, text, flags=re.M)
    return re.sub(
        r"^>>> (?:.+\n?)+", lambda m: f"```pycon\n{m[0].rstrip()}\n```\n", text, flags=re.M
    )


def section(match: re.Match[str]) -> str:
    """Each entry is a line `name` or `name : type`, and then its indented meaning."""
    entries = re.findall(r"^(\w+)(?: : (.+))?((?:\n +.+)*)", match[2], flags=re.M)
    if any(kind for _, kind, _ in entries):
        return table((match[1], "Type", "Meaning"), [(f"`{n}`", *rest) for n, *rest in entries])
    return table((match[1], "Meaning"), [(f"`{name}`", meaning) for name, _, meaning in entries])


def attribute_docs(cls: type) -> dict[str, str]:
    """The strings that follow the attributes in a class's source."""
    node = ast.parse(textwrap.dedent(inspect.getsource(cls))).body[0]
    assert isinstance(node, ast.ClassDef)
    return {
        ast.unparse(attribute.target): str(following.value.value)
        for attribute, following in pairwise(node.body)
        if isinstance(attribute, ast.AnnAssign)
        and isinstance(following, ast.Expr)
        and isinstance(following.value, ast.Constant)
    }


def table(header: tuple[str, ...], rows: list[Any]) -> str:
    lines = [header, ["---"] * len(header), *rows] if rows else []
    cells = ([" ".join((cell or "").split()).replace("|", r"\|") for cell in row] for row in lines)
    return "\n".join(f"| {' | '.join(row)} |" for row in cells)


if __name__ == "__main__":
    for name, text in pages().items():
        Path(__file__).with_name(name).write_text(text, encoding="utf-8")
