"""Writing a new plugin and its test from the templates."""

import keyword
import re
import sys
from importlib.util import find_spec
from pathlib import Path
from string import Template

from robust_transfer.errors import choices, require
from robust_transfer.hooks import KINDS
from robust_transfer.registry import discover

_TEMPLATES = Path(__file__).parent / "templates"
_USAGE = {
    "threat": "threat=$name attack=random evaluation.attacks=random",
    "attack": "evaluation.attacks=$name",
    "certifier": "evaluation.certifiers=$name",
    "bound": "bounds=$name",
    "quantity": "bounds=${name}_bound",
    "objective": "algorithm.target.objective=$name",
    "layer": "representation=${name}_network",
    "dataset": "data=$name representation=mlp",
}


def scaffold(kind: str, name: str, folder: Path) -> tuple[Path, Path, str]:
    """The plugin file, its test, and the overrides that use it."""
    require(kind in KINDS, f"There is no kind {kind!r}. {choices(kind, KINDS)}")
    require(
        re.fullmatch(r"[A-Za-z][\w-]*", name, re.ASCII) and not keyword.iskeyword(name.title()),
        f"{name!r} must start with a letter and hold only letters, digits, _ and -.",
    )
    require(name not in discover().names(kind), f"There is a {kind} named {name!r} already.")
    stem = name.replace("-", "_")
    files = (folder / f"{stem}.py", folder / f"test_{stem}.py")
    for file in files:
        require(not file.exists(), f"{file} exists already.")
    require(
        stem not in sys.stdlib_module_names and not find_spec(stem),
        f"{stem}.py would hide the Python module of that name. Choose another.",
    )
    words = {
        "name": name,
        "file": files[0].name,
        "Class": stem.title().replace("_", "") + kind.title(),
    }
    test = "test_attack" if kind == "attack" else "test"
    for file, template in zip(files, (kind, test), strict=True):
        text = (_TEMPLATES / f"{template}.txt").read_text(encoding="utf-8")
        file.write_text(Template(text).substitute(words), encoding="utf-8")
    return *files, Template(_USAGE.get(kind, f"{kind}=$name")).substitute(words)
