"""Reading and merging the layers of a config, before any value has a type.

Scalars stay text until a field's type says what they are. YAML's own guesses would turn the task
`no` into False and the label `010` into 8.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from robust_transfer.errors import InputError, choices, require
from robust_transfer.text import read_text

MAX_BYTES = 10_000_000
MAX_DEPTH = 20
MAX_VALUES = 500_000
_PACKAGE = Path(__file__).parents[1]

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]


class _TextLoader(yaml.SafeLoader):
    """Resolves only nulls and merge keys, and refuses a key given twice."""

    yaml_implicit_resolvers = {  # noqa: RUF012 (PyYAML's own class attribute)
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key.value, str):
                require(key.value not in seen, f"the key {key.value!r} appears twice")
                seen.add(key.value)
        return super().construct_mapping(node, deep)


@dataclass(frozen=True)
class Layer:
    """Untyped settings, and for each dotted key the folder that its relative paths start from."""

    values: Mapping[str, Any] = field(default_factory=dict)
    folders: Mapping[str, Path] = field(default_factory=dict)
    file: Path | None = None
    """The config file that the user named."""

    @classmethod
    def of(cls, values: Mapping[str, Any], folder: Path | None = None) -> "Layer":
        values = _plain(values, 0, [MAX_VALUES])
        return cls(values, {key: folder or Path.cwd() for key, _ in walk(values)})

    def under(self, other: "Layer") -> "Layer":
        """This layer, overridden by the other."""
        folders = {**self.folders, **other.folders}
        return Layer(merge(self.values, other.values), folders, other.file or self.file)

    def resolved(self) -> dict[str, Any]:
        """The values with `${...}` interpolations filled in by OmegaConf."""
        wanted = {
            key for key, value in walk(self.values) if isinstance(value, str) and "${" in value
        }
        if not wanted:
            return dict(self.values)
        try:
            tree = OmegaConf.create(dict(self.values), flags={"allow_objects": True})
            return _plain(OmegaConf.to_container(tree, resolve=True), 0, [MAX_VALUES])  # type: ignore[no-any-return]
        except OmegaConfBaseException as error:
            raise InputError(f"{error.full_key}: {str(error).splitlines()[0]}") from error


def walk(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Every leaf with its dotted key."""
    if isinstance(value, Mapping | list) and value:
        for name, child in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from walk(child, f"{key}.{name}" if key else str(name))
    else:
        yield key, value


def merge(old: Any, new: Any) -> Any:
    """Merge mappings and replace other values. `{}` or a new `name` drops the old keys."""
    if isinstance(new, str) and isinstance(old, Mapping) and "name" in old:
        new = {"name": new}
    if not isinstance(new, Mapping) or not new:
        return new
    if isinstance(old, str):
        old = {"name": old}
    if isinstance(old, list) and all(key.isdigit() and int(key) < len(old) for key in new):
        return [merge(item, new[str(i)]) if str(i) in new else item for i, item in enumerate(old)]
    if not isinstance(old, Mapping) or (
        "name" in old and new.get("name", old["name"]) != old["name"]
    ):
        return new
    return {**old, **{key: merge(old.get(key), value) for key, value in new.items()}}


def shipped() -> dict[str, Path]:
    """The named configs, from the installed package or else the checkout."""
    installed = _PACKAGE / "_configs"
    folder = installed if installed.is_dir() else _PACKAGE.parents[1] / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def read(source: ConfigSource, overrides: Sequence[str] = ()) -> Layer:
    """Read a shipped name, a file or a mapping, with the config it extends and the overrides."""
    require(not isinstance(overrides, str), "Give overrides as a list, such as ['seed=1'].")
    layer = _with_parents(source, Path.cwd(), ())
    for override in overrides:
        layer = layer.under(parse_override(override))
    return layer


def parse_override(override: str) -> Layer:
    key, equals, text = override.partition("=")
    require(
        equals and re.fullmatch(r"[^.=\s][^=]*", key.strip()),
        f"The override {override!r} must have the form key=value, such as threat.eps=0.1.",
    )
    value: Any = text if text.startswith("${") else _parse(text, f"The override {override!r}")
    for part in reversed(key.strip().split(".")):
        value = {part: value}
    return Layer.of(value)


def _with_parents(source: ConfigSource, folder: Path, seen: tuple[Path, ...]) -> Layer:
    if isinstance(source, Mapping):
        values, title = dict(source), {}
    else:
        path = _locate(source, folder)
        require(path not in seen, f"{path} extends itself.")
        require(len(seen) < MAX_DEPTH, f"{path}: more than {MAX_DEPTH} configs extend each other.")
        values = _parse(read_text(path, max_bytes=MAX_BYTES), str(path))
        require(isinstance(values, dict), f"{path} must hold settings such as `data: digits`.")
        folder, seen, title = path.parent, (*seen, path), {"experiment": path.stem}
    parent = values.pop("extends", None)
    require(isinstance(parent, str | os.PathLike | None), "extends must name one config.")
    base = Layer.of(title) if parent is None else _with_parents(parent, folder, seen)
    layer = base.under(Layer.of(values, folder)) if values else base
    return replace(layer, file=seen[0]) if seen else layer


def _locate(source: str | os.PathLike[str], folder: Path) -> Path:
    path = folder / Path(source).expanduser()
    if path.is_file():
        return path.resolve()
    name = os.fspath(source)
    require(
        name in shipped(),
        f"{name!r} is neither a file nor a shipped config. {choices(name, shipped())}",
    )
    return shipped()[name]


def _parse(text: str, where: str) -> Any:
    try:
        return yaml.load(text, _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        raise InputError(f"{where}{line}: not valid YAML ({error.problem}).{hint}") from error
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{where}: not valid YAML ({error}).") from error
    except RecursionError as error:
        raise InputError(f"{where} is nested more than {MAX_DEPTH} deep.") from error


def _plain(value: Any, depth: int, budget: list[int]) -> Any:
    """Copy into dicts and lists. The budget of values stops YAML aliases from expanding forever."""
    budget[0] -= 1
    require(depth <= MAX_DEPTH, f"The config is nested more than {MAX_DEPTH} deep.")
    require(budget[0] >= 0, f"The config has more than {MAX_VALUES:,} values.")
    if isinstance(value, DictConfig | ListConfig):
        value = OmegaConf.to_container(value)
    if isinstance(value, Mapping):
        return {str(key).strip(): _plain(child, depth + 1, budget) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(child, depth + 1, budget) for child in value]
    return value
