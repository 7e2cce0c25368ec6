"""Each format is read back by a program that is not ours."""

import csv
import io
import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from made_up import lam, record
from robust_transfer.cli.ranking import print_comparison
from robust_transfer.reports import tables
from robust_transfer.reports.comparison import compare
from robust_transfer.reports.page import render
from robust_transfer.reports.records import Selection, StudyRecord

AWKWARD = [
    "=SUM(A1:A9)",
    "a|b \\| *c* _d_ `e` [f](g) ~~h~~ &amp; www.x.org a://b",
    "<b id=mine>bold</b><script>document.title=1</script>",
    '50% of $5 & {x}_1^^41 #2 ~ \\end{tabular} -- "q", [r]',
    "two\nlines \x1b[31m",
    "Zoë $\\oops$",
]
SHOWN = [text.replace("\n", "\\n").replace("\x1b", "\\x1b") for text in AWKWARD]


@pytest.fixture(scope="module")
def awkward():
    """Awkward text as each method, setting, warning and caveat. Row 2 has no certifier."""
    point = {"eps": 0.1, "attacked_error": 0.2, "certified_error": None}
    details = {"threat": AWKWARD[2], "task": AWKWARD[2], "caveats": AWKWARD, "curve": [point]}
    return compare(
        [
            record(
                20 + 10 * k,
                **{"method": text, "config": lam(text), "warnings": (text,), "details": details},
                certified=k != 1,
            )
            for k, text in enumerate(AWKWARD)
        ]
    )


def test_csv(awkward):
    rows = list(csv.DictReader(io.StringIO(tables.to_csv(awkward), newline="")))
    for column in ("method", "algorithm.lam"):
        assert [row[column] for row in rows] == ["'" + AWKWARD[0], *AWKWARD[1:]]
    assert [row["target/test/certified_error mean"] for row in rows[:2]] == ["0.15", ""]
    assert [row["behind/attacked_error mean"] for row in rows[:2]] == ["", "0.05"]
    assert rows[0]["target/test/attacked_error std"] == "" and rows[0]["winner among"] == "6"


def test_json(awkward):
    document = json.loads(tables.to_json(awkward))
    assert [row["settings"]["algorithm.lam"] for row in document["rows"]] == AWKWARD
    second = document["rows"][1]
    assert "target/test/certified_error" not in second["metrics"]
    assert set(second["behind"]) == {"clean", "attacked"}
    assert document["winners"][0]["robust_error_upper"] > document["rows"][0]["bracket"][1]


def test_markdown(awkward):
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(tables.to_markdown(awkward))
    inline = [token for token in tokens if token.type == "inline"]
    assert {child.type for token in inline for child in token.children} == {"text"}
    cells = ["".join(child.content for child in token.children) for token in inline]
    width = cells.index("behind") + 1
    rows = [dict(zip(cells, cells[k * width :][:width], strict=False)) for k in range(1, 7)]
    assert [row["method"] for row in rows] == [row["algorithm.lam"] for row in rows] == SHOWN
    assert (rows[1]["attacked"], rows[1]["certified"]) == ("15.0", "–")


def test_latex_keeps_its_columns_and_runs_no_command_of_the_users(awkward):
    found = re.findall(r"begin{tabular}.*\n((?s:.*?))\\end{tabular}", tables.to_latex(awkward))
    assert len(found) == 2
    for text in found:
        lines = [line for line in text.splitlines() if line != r"\hline"]
        bare = [re.sub(r"\\[&%$#_{}]|\$-\$|\\hspace{0pt}", "", line) for line in lines]
        assert len(lines) == 7 and len({line.count("&") for line in bare}) == 1
        assert not set("%$#_^~") & set("".join(bare))
        commands = set(re.findall(r"\\([a-z]+)", "".join(bare)))
        assert all(name.startswith("text") or name == "char" for name in commands)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
@pytest.mark.parametrize("seeds", [0, 1, 3])
def test_latex_compiles_and_fits_a_page(awkward, seeds):
    def config(size):
        return {"algorithm": {"name": "mtrl", **{f"some_long_key_{k}": size for k in range(9)}}}

    runs = [
        record(50 * size + 9 * seed, seed=seed, config=config(size), method="non_robust_source")
        for size in (1, 3)
        for seed in range(seeds)
    ]
    body = tables.to_latex(compare(runs) if runs else awkward)
    source = f"\\documentclass{{article}}\\begin{{document}}\n{body}\\end{{document}}\n"
    Path("table.tex").write_text(source, encoding="utf-8")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "table.tex"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0 and "Overfull" not in done.stdout, done.stdout


def test_terminal(awkward, capsys):
    print_comparison(awkward, [])
    out = capsys.readouterr().out
    assert "\x1b" not in out and max(map(len, out.splitlines())) <= 80
    assert "+5.0 [1.6, 8.3]" in out


def bound(name, **changes):
    return {
        **{"name": name, "quantity": "risk", "theoretical": 0.31234, "empirical": 0.25},
        **{"guaranteed": False, "vacuous": False, "validity": "proved", "trivial": 1.0},
        **{"mode": "high_probability", "inputs": {}, "conditions": {}, "reason": None},
        **changes,
    }


def test_html(awkward, page):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    study = StudyRecord(AWKWARD[2], AWKWARD[2], AWKWARD[2], None, (AWKWARD[2],))
    page.set_viewport_size({"width": 440, "height": 800})
    page.set_content(render(AWKWARD[2], Selection(studies=[study]), awkward))
    assert page.title() == AWKWARD[2] and page.locator("script, #mine").count() == 0
    assert page.locator("#runs .method b").all_inner_texts() == SHOWN
    assert page.locator("tr.figures").nth(1).locator("td").nth(4).inner_text().strip() == "–"
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True]
    assert all(url.startswith("data:") for url in requests)
    cut_off = "[document.documentElement, ...document.querySelectorAll('.wide')]"
    assert not page.evaluate(f"{cut_off}.some(box => box.scrollWidth > box.clientWidth)")

    run = awkward.entries[0].row.runs[0]
    track, bar = (page.locator(name).first.bounding_box() for name in (".track", ".bar .outer"))
    ends = [(x - track["x"]) / track["width"] for x in (bar["x"], bar["x"] + bar["width"])]
    expected = [run.metrics[f"guarantee/robust_error_{end}"] for end in ("lower", "upper")]
    assert ends == pytest.approx(expected, abs=0.005)

    bounds = (
        bound("withheld", theoretical=None, empirical=None, reason="violated: convex loss"),
        bound("loose", theoretical=7.0, vacuous=True, validity="refuted"),
        bound("hopeful", conditions={"diverse tasks": "assumed"}, mode="expectation"),
        bound("sound", guaranteed=True, side="lower"),
    )
    page.set_content(render("bounds", Selection(), compare([record(20, bounds=bounds)])))
    lines = [" ".join(t.split()) for t in page.locator(".bounds tbody").all_inner_texts()]
    assert lines == [
        "sound risk ≥ 0.312 0.25 guarantee proved, if the rows are independent",
        "hopeful risk ≤ 0.313 0.25 no guarantee proved; it holds only on average over samples; "
        "assumes: diverse tasks",
        "loose risk ≤ 7 0.25 vacuous ≤ 1 holds anyway; it has a counterexample",
        "withheld risk – – no number violated: convex loss",
    ]
