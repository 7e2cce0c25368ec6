"""A module that has moved is the same module under its earlier name."""

from importlib import import_module

from robust_transfer.moved import HOMES
from small import ROOT


def test_every_earlier_name_gives_the_module_itself():
    assert all(import_module(old) is import_module(new) for old, new in HOMES.items())


def test_no_earlier_name_hides_a_file():
    paths = [ROOT / root / old.replace(".", "/") for old in HOMES for root in ("core", "plugins")]
    assert not [p for p in paths if p.with_suffix(".py").exists() or (p / "__init__.py").exists()]
