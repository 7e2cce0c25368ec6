"""The manual's tables name real functions and tests, with the validity that the code gives."""

import re
from importlib import import_module
from pathlib import Path

from robust_transfer.theory.formulas import FORMULAS

ROOT = Path(__file__).parents[2]
PAGES = "\n".join(
    (ROOT / "docs" / name).read_text(encoding="utf-8")
    for name in ("theory.md", "errata.md", "guarantees.md")
)


def test_every_formula_has_a_row_with_its_validity_and_function():
    rows = re.findall(r"^\|[^|]+\| `(\w+)` \|[^|]+\| `(\w+)` \| `(\w+)\.(\w+)` \|", PAGES, re.M)
    assert {row[0]: row[1] for row in rows} == {name: f.validity for name, f in FORMULAS.items()}
    for _, _, module, function in rows:
        assert callable(getattr(import_module(f"robust_transfer.theory.{module}"), function))


def test_every_test_that_is_cited_exists():
    sources = "".join(file.read_text(encoding="utf-8") for file in ROOT.glob("tests/*/test_*.py"))
    assert set(re.findall(r"`(test_\w+)`", PAGES)) <= set(re.findall(r"def (test_\w+)", sources))
