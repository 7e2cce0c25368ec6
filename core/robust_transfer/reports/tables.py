"""A comparison as CSV, Markdown, LaTeX or JSON. In each, users' text stays text."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from rich.cells import cell_len

from robust_transfer.reports import wording
from robust_transfer.reports.comparison import LEVELS, Comparison, Entry
from robust_transfer.text import csv_text

FORMAT = 1
_LATEX_WIDTH = 60
"""About how many characters fit across a page of the class `article`."""
_LATEX = str.maketrans(
    {
        **{c: f"\\{c}" for c in "&%$#_{}"},
        **{c: f"{{{c}}}" for c in "[]*-`',"},  # no optional argument, and no ligature
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        '"': r"\texttt{\char34}",
    }
)


def names(comparison: Comparison) -> list[list[str]]:
    """The left of the table, header first: what each row is."""
    lines = [["#", "method", *map(wording.one_line, comparison.shown)]]
    for entry in comparison.entries:
        own = entry.row.settings
        values = (wording.brief(own[k]) if k in own else wording.ABSENT for k in comparison.shown)
        lines.append([str(entry.number), wording.method(entry), *values])
    return lines


def settings(comparison: Comparison) -> list[list[str]]:
    """The settings as overrides, header first, for when their columns would be too wide."""
    return [["#", "settings that differ"]] + [
        [str(entry.number), "  ".join(wording.settings(comparison, entry))]
        for entry in comparison.entries
    ]


def figures(comparison: Comparison) -> list[list[str]]:
    """The right of the table, header first: how each row did."""
    lines = [["seeds", *LEVELS, "behind"]]
    for entry in comparison.entries:
        values = (entry.row.figure(level, comparison.measure) for level in LEVELS)
        cells = (wording.figure(value, comparison.measure) for value in values)
        lines.append([str(len(entry.row.runs)), *cells, wording.difference(comparison, entry)])
    return lines


def notes(comparison: Comparison) -> list[str]:
    verdicts = (" ".join(wording.verdict(comparison, winner)) for winner in comparison.winners)
    warnings = (f"Warning: {wording.one_line(warning)}" for warning in comparison.warnings)
    return [wording.legend(comparison), *verdicts, *warnings]


def to_markdown(comparison: Comparison) -> str:
    def escape(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$@]|:(?=\S)|(?<=www)\.", r"\\\g<0>", text)

    left, right = names(comparison), figures(comparison)
    cells = [[*map(escape, a), *b] for a, b in zip(left, right, strict=True)]
    cells.insert(1, ["---"] * len(left[0]) + ["--:"] * len(right[0]))
    table = "\n".join(f"| {' | '.join(line)} |" for line in cells)
    return "\n\n".join([table, *map(escape, notes(comparison))]) + "\n"


def width(lines: Sequence[Sequence[str]]) -> int:
    """In characters, with two between columns."""
    return sum(max(map(cell_len, column)) + 2 for column in zip(*lines, strict=True)) - 2


def to_latex(comparison: Comparison) -> str:
    """It needs no package. Settings that do not fit beside the figures get a table below them."""

    def number(text: str) -> str:
        text = re.sub(r"(?<!e)-", "$-$", text)
        return text.replace("±", r"$\pm$").replace(wording.ABSENT, "--")

    def name(text: str) -> str:
        pieces = re.findall(r".{0,11}?[.=/_, ]|.{1,12}", text) if wide else [text]
        escaped = r"\hspace{0pt}".join(piece.translate(_LATEX) for piece in pieces)
        return "--" if text == wording.ABSENT else escaped

    def tabular(columns: str, rows: Iterable[Sequence[str]]) -> list[str]:
        starts = {0, 1, *(entry.best for entry in comparison.entries)}
        lines = [rf"\begin{{tabular}}{{{columns}}}"]
        for index, cells in enumerate(rows):
            lines += [r"\hline"] * (index in starts) + [" & ".join(cells) + r" \\"]
        return [*lines, r"\hline", r"\end{tabular}"]

    left, right = names(comparison), figures(comparison)
    wide, numbers = width(left) + width(right) > _LATEX_WIDTH, "r" * len(right[0])
    left = [line[:2] for line in left] if wide else left
    rows = ([*map(name, a), *map(number, b)] for a, b in zip(left, right, strict=True))
    if wide:
        lines = [r"\begingroup\footnotesize\setlength{\tabcolsep}{2pt}\noindent"]
        lines += tabular(rf"lp{{0.17\linewidth}}{numbers}", rows)
        if comparison.shown:
            lines += [r"\par\medskip\noindent"]
            below = (map(name, line) for line in settings(comparison))
            lines += tabular(r"lp{0.9\linewidth}", map(list, below))
        lines += [r"\par\endgroup"]
    else:
        lines = tabular("l" * len(left[0]) + numbers, rows)
    return "\n".join([*lines, *(f"% {note}" for note in notes(comparison))]) + "\n"


def _entry(comparison: Comparison, entry: Entry) -> dict[str, Any]:
    row = entry.row
    return {
        "row": entry.number,
        "block": entry.block,
        "method": row.method,
        "repeat": row.repeat,
        "settings": {key: row.settings[key] for key in comparison.keys if key in row.settings},
        "seeds": row.seeds,
        "run_ids": [run.run_id for run in row.runs],
        "evaluations": [each for run in row.runs for each in run.evaluations],
        "metrics": {key: asdict(figure) for key, figure in row.metrics.items()},
        "bracket": row.bracket,
        "best_row": entry.best,
        "behind": {level: asdict(gap) for level, gap in entry.differences.items()},
        "warnings": list({warning: None for run in row.runs for warning in run.warnings}),
    }


def to_json(comparison: Comparison) -> str:
    winners = [
        {
            "row": winner.entry.number,
            "run_id": winner.run.run_id,
            "robust_error_lower": winner.lower,
            "robust_error_upper": winner.upper,
            "caveats": winner.run.details.get("caveats", []),
        }
        for winner in comparison.winners
    ]
    document = {
        "format": FORMAT,
        **{key: getattr(comparison, key) for key in ("measure", "by", "delta", "candidates")},
        "rows": [_entry(comparison, entry) for entry in comparison.entries],
        "winners": winners,
        "warnings": comparison.warnings,
    }
    return json.dumps(document, indent=2, default=str) + "\n"


def _csv_cells(comparison: Comparison, entry: Entry) -> dict[str, Any]:
    row = entry.row
    cells: dict[str, Any] = {"row": entry.number, "block": entry.block, "method": row.method}
    for key in comparison.keys:
        cells[key] = wording.spelt(row.settings[key]) if key in row.settings else None
    cells |= {"seeds": len(row.runs), "run_ids": " ".join(run.run_id for run in row.runs)}
    for key, figure in row.metrics.items():
        if key.startswith(f"target/{row.split}/"):
            cells |= {f"{key} {name}": value for name, value in asdict(figure).items()}
    if row.bracket:
        cells["bracket lower"], cells["bracket upper"] = row.bracket
    for level, gap in entry.differences.items():
        prefix = f"behind/{level}_{comparison.measure}"
        cells |= {f"{prefix} {name}": value for name, value in asdict(gap).items()}
    for winner in (winner for winner in comparison.winners if winner.entry is entry):
        cells["winner run_id"], cells["winner among"] = winner.run.run_id, comparison.candidates
        cells["winner lower"], cells["winner upper"] = winner.lower, winner.upper
    return cells


def to_csv(comparison: Comparison) -> str:
    """Figures in full precision, errors as fractions. An empty cell was not computed."""
    return csv_text(_csv_cells(comparison, entry) for entry in comparison.entries)


WRITERS: Mapping[str, Callable[[Comparison], str]] = {
    "csv": to_csv,
    "markdown": to_markdown,
    "latex": to_latex,
    "json": to_json,
}
