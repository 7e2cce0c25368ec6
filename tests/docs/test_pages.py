"""The manual is up to date with the code, and its links lead somewhere."""

import doctest
import re
import runpy
from importlib import import_module

import pytest
from markdown_it import MarkdownIt

from small import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
WITH_EXAMPLES = [
    ".".join(file.relative_to(ROOT / folder).with_suffix("").parts).removesuffix(".__init__")
    for folder in ("core", "plugins")
    for file in sorted(ROOT.glob(f"{folder}/**/*.py"))
    if ">>> " in file.read_text(encoding="utf-8")
]


@pytest.mark.parametrize("module", WITH_EXAMPLES)
def test_the_examples_in_docstrings_give_what_they_show(module):
    failed, tried = doctest.testmod(import_module(module))
    assert tried and not failed


def test_the_reference_is_what_the_code_generates():
    folder = ROOT / "docs" / "reference"
    for name, text in runpy.run_path(str(folder / "generate.py"))["pages"]().items():
        assert (folder / name).read_text(encoding="utf-8") == text, "Run `make docs`."


def test_every_link_leads_to_a_file_and_a_heading():
    anchors, links = {}, []
    for page in PAGES:
        tokens = MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))
        titles = (tokens[at + 1].content for at, t in enumerate(tokens) if t.type == "heading_open")
        anchors[page] = {
            re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles
        }
        inline = [child for token in tokens for child in token.children or ()]
        links += [(page, t.attrs[key]) for t in inline for key in ("href", "src") if key in t.attrs]
    broken = []
    for page, link in links:
        path, _, anchor = link.partition("#")
        target = (page.parent / path).resolve() if path else page
        found = target.exists() and (not anchor or anchor in anchors.get(target, ()))
        broken += [f"{page.relative_to(ROOT)}: {link}"] * (not found and "://" not in link)
    assert links and not broken, "\n".join(broken)
