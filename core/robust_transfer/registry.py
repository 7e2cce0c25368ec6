"""Finding plugins: entry points and files, each loaded apart so that one cannot sink the rest."""

import dataclasses
import hashlib
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any

import pluggy

from robust_transfer import hooks, tracebacks
from robust_transfer.contracts import PROTOCOLS, FittableAttack
from robust_transfer.errors import InputError, PluginError, cause_of, choices
from robust_transfer.nn import rules


@dataclass(frozen=True)
class Owner:
    """Where plugins come from: an installed package, or a file."""

    name: str
    version: str
    """A package's version, or the SHA-256 of a file."""
    path: Path | None = None


@dataclass(frozen=True)
class Entry:
    kind: str
    name: str
    cls: type
    owner: Owner


@dataclass
class Registry:
    entries: list[Entry] = field(default_factory=list)
    owners: list[Owner] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """Plugins that could not be loaded, and names claimed twice."""

    def names(self, kind: str) -> list[str]:
        return sorted({entry.name for entry in self.entries if entry.kind == kind})

    def find(self, kind: str, name: str) -> type:
        found = [entry for entry in self.entries if (entry.kind, entry.name) == (kind, name)]
        if len(found) > 1:
            raise PluginError(_clash(found))
        if not found:
            hint = choices(name, self.names(kind))
            raise InputError(
                " ".join([f"There is no {kind} named {name!r}.", hint, *self.problems])
            )
        return found[0].cls

    def name_of(self, component: object) -> str:
        """The name that a component was registered under, or else its class's."""
        names = (entry.name for entry in self.entries if entry.cls is type(component))
        return next(names, type(component).__name__)

    def add(self, owner: Owner, load: Callable[[], object]) -> None:
        """Take a plugin's offers, or note why that failed."""
        try:
            entries = _offers(load(), owner)
            _register_layers(entries)
        except (Exception, SystemExit) as error:
            self.problems.append(f"The plugin {owner.name} was not loaded: {cause_of(error)}")
            return
        self.owners.append(owner)
        for entry in entries:
            self.entries.append(entry)
            tracebacks.watch_class(entry.cls, entry.kind, entry.name)
            same = [e for e in self.entries if (e.kind, e.name) == (entry.kind, entry.name)]
            if len(same) > 1:
                self.problems.append(_clash(same))


def discover(files: Iterable[str | Path] = ()) -> Registry:
    """The plugins of every installed package, then those of the given files."""
    registry = Registry()
    for point in metadata.entry_points(group=hooks.PROJECT):
        package = point.dist
        owner = Owner(package.name, package.version) if package else Owner(point.name, "unknown")
        if owner.name != "robust-transfer":  # a bug of our own should show its traceback
            tracebacks.watch_module(point.module, owner.name)
        registry.add(owner, point.load)
    for path in dict.fromkeys(Path(file).expanduser().resolve() for file in files):
        try:
            source = path.read_bytes()
        except OSError as error:
            raise InputError(f"Cannot read the plugin file {path}: {error.strerror}.") from error
        owner = Owner(path.name, hashlib.sha256(source).hexdigest(), path)
        registry.add(owner, lambda: _execute(owner, source))  # noqa: B023 (called at once)
    return registry


def _execute(owner: Owner, source: bytes) -> ModuleType:
    """Run the very bytes that were hashed."""
    module = ModuleType(f"robust_transfer_plugin_{owner.version[:16]}")
    module.__file__ = str(owner.path)
    sys.modules[module.__name__] = module  # dataclasses and type hints look their module up
    tracebacks.watch_module(module.__name__, owner.name)
    exec(compile(source, module.__file__, "exec", dont_inherit=True), vars(module))
    return module


def _offers(plugin: object, owner: Owner) -> list[Entry]:
    manager = pluggy.PluginManager(hooks.PROJECT)
    manager.add_hookspecs(hooks)
    manager.register(plugin, owner.name)
    implemented = [caller.name for caller in manager.get_hookcallers(plugin) or []]
    for hook in implemented:
        if hook not in hooks.KINDS.values():
            raise PluginError(f"{hook} is not a hook. {choices(hook, hooks.KINDS.values())}")
    for hook in hooks.KINDS.values():
        if hasattr(plugin, hook) and hook not in implemented:
            raise PluginError(f"{hook} needs the @hookimpl decorator.")
    if not implemented:
        raise PluginError("it has no hook, such as register_attacks under @hookimpl.")
    entries = []
    for kind, hook in hooks.KINDS.items():
        for offer in getattr(manager.hook, hook)():
            if not isinstance(offer, dict):
                raise PluginError(f"{hook} must return a dict of names and classes.")
            entries += [
                Entry(kind, name, _checked(kind, name, c), owner) for name, c in offer.items()
            ]
    return entries


def _register_layers(entries: list[Entry]) -> None:
    """Functions that are given only a model find its layers' rules in one table."""
    for entry in (entry for entry in entries if entry.kind == "layer"):
        owner = entry.owner
        origin = {"path": str(owner.path), "sha256": owner.version}
        rules.register(entry.name, entry.cls, origin if owner.path else {"package": owner.name})


def missing_members(plugin: object, kind: str) -> list[str]:
    """What a class or an object lacks, of all that a plugin of its kind must have."""
    if kind == "attack" and isinstance(plugin, FittableAttack):
        return []  # what it returns does the attacking
    required = (name for name in vars(PROTOCOLS.get(kind, object)) if not name.startswith("_"))
    return [name for name in required if not hasattr(plugin, name)]


def _checked(kind: str, name: str, cls: Any) -> type:
    if not (isinstance(name, str) and isinstance(cls, type) and dataclasses.is_dataclass(cls)):
        raise PluginError(f"the {kind} {name!r} must be a dataclass (the class, not an instance).")
    fields = {field.name for field in dataclasses.fields(cls)}
    if "name" in fields:
        raise PluginError(f"the {kind} {name!r} cannot have a field called 'name'.")
    if missing := [member for member in missing_members(cls, kind) if member not in fields]:
        raise PluginError(f"the {kind} {name!r} lacks {' and '.join(missing)}.")
    return cls


def _clash(entries: list[Entry]) -> str:
    owners = " and ".join(str(entry.owner.path or entry.owner.name) for entry in entries)
    return f"The {entries[0].kind} name {entries[0].name!r} is claimed by {owners}. Rename one."
