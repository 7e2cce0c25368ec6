"""Figures and findings in words, the same in every format."""

import hashlib
import json
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from decimal import ROUND_CEILING, ROUND_FLOOR, Decimal
from typing import Any

from robust_transfer.reports.comparison import Comparison, Entry, Winner
from robust_transfer.reports.rows import Figure

ABSENT = "–"
_LONGEST_VALUE = 60


def one_line(text: str) -> str:
    """Line breaks and control characters are spelt out, so that none acts on what shows it."""
    hidden = ("Cc", "Cs", "Zl", "Zp")
    return "".join(repr(c)[1:-1] if unicodedata.category(c) in hidden else c for c in text)


def spelt(value: Any) -> str:
    """A setting as it would be written in an override."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def brief(value: Any) -> str:
    """Long values are cut in the middle, with a hash so that different ones still differ."""
    text = one_line(spelt(value))
    if len(text) <= _LONGEST_VALUE:
        return text
    return f"{text[:24]}...{text[-24:]} #{hashlib.sha256(text.encode()).hexdigest()[:6]}"


def method(entry: Entry) -> str:
    repeat = f" (repeat {entry.row.repeat})" if entry.row.repeat > 1 else ""
    count = max(len(run.evaluations) for run in entry.row.runs)
    return brief(entry.row.method) + repeat + f" (worst of {count})" * (count > 1)


def settings(comparison: Comparison, entry: Entry) -> list[str]:
    """Those that differ, as overrides, but for an algorithm that the method is named after."""
    own = dict(entry.row.settings)
    if own.get("algorithm.name") == entry.row.method:
        del own["algorithm.name"]
    return [f"{one_line(key)}={brief(own[key])}" for key in comparison.shown if key in own]


def figure(value: Figure | None, measure: str) -> str:
    """Errors are in percent, without the sign."""
    if value is None:
        return ABSENT
    parts = (part for part in (value.mean, value.std) if part is not None)
    return " ± ".join(f"{100 * p:.1f}" if measure == "error" else f"{p:.4g}" for p in parts)


def percent(value: float, *, up: bool) -> str:
    """An end of an interval, rounded outwards so that what is printed still holds."""
    rounding = ROUND_CEILING if up else ROUND_FLOOR
    return str((100 * Decimal(repr(value))).quantize(Decimal("0.1"), rounding) + 0)


def bracket(ends: tuple[float, float] | None) -> str:
    return f"{percent(ends[0], up=False)} to {percent(ends[1], up=True)}" if ends else ABSENT


def difference(comparison: Comparison, entry: Entry) -> str:
    if entry.number == entry.best:
        rivals = any(e.best == entry.best and e is not entry for e in comparison.entries)
        ranked = entry.row.figure(comparison.by, comparison.measure)
        return "best" if rivals and ranked and entry.ranked else ABSENT
    if (gap := entry.differences.get(comparison.by)) is None:
        return ABSENT
    if comparison.measure != "error":
        return f"{gap.mean:+.3g} [{gap.lower:.3g}, {gap.upper:.3g}]"
    ends = f"{percent(gap.lower, up=False)}, {percent(gap.upper, up=True)}"
    return f"{round(100 * gap.mean, 1) + 0:+.1f} [{ends}]"


def confidence(delta: float) -> str:
    return f"{100 * (1 - delta):.10g}%"


def listed(noun: str, numbers: Iterable[int]) -> str:
    names = [str(number) for number in numbers]
    return f"{noun}{'s' * (len(names) > 1)} {', '.join(names)}"


def legend(comparison: Comparison) -> str:
    """What the columns hold."""
    entries, measure = comparison.entries, comparison.measure
    untested = [entry.number for entry in entries if entry.row.split == "cv"]
    kind = "Cross-validated" if len(untested) == len(entries) else "Test"
    sentences = [f"{kind} {measure}{' in %' * (measure == 'error')}; lower is better."]
    if untested:
        sentences.append(
            f"There are no test rows in {listed('row', untested)}, so those figures are estimates "
            "from cross-validation."
        )
    if any(len(entry.row.runs) > 1 for entry in entries):
        sentences.append("The mean over seeds ± the standard deviation.")
    sentences.append(
        "Attacked: at the worst inputs found. Certified: no attack can do worse on these rows."
    )
    if any(run.evaluations for entry in entries for run in entry.row.runs):
        sentences.append(
            "Worst of N: a model that was evaluated N times, with every row broken that any of "
            "them broke."
        )
    if unranked := [entry.number for entry in entries if not entry.ranked]:
        sentences.append(
            f"There is no winner among {listed('row', unranked)}, since they faced different "
            "attacks. Evaluate them under the same ones."
        )
    if any(entry.differences for entry in entries):
        sentences.append(
            f"Behind: the {comparison.by} {measure} minus that of the best comparable row, with a "
            f"paired {confidence(comparison.delta)} interval."
        )
    return " ".join(sentences)


def verdict(comparison: Comparison, winner: Winner) -> tuple[str, str]:
    """Who won and how clearly; then what can be promised of the winning run."""
    entry, run, by = winner.entry, winner.run, comparison.by
    rivals = [e for e in comparison.entries if e.best == entry.number and e is not entry]
    name = f"row {entry.number}, {method(entry)}"
    under = f"Under {one_line(run.details['threat'])}"
    if not rivals:
        standing = f"{under}, the only method is {name}."
    else:
        standing = f"{under}, the lowest {by} {comparison.measure} is in {name}."
        paired = [e for e in rivals if by in e.differences]
        if close := [e.number for e in paired if e.differences[by].lower <= 0]:
            standing += f" Its lead over {listed('row', close)} could be chance."
        elif len(paired) == len(rivals):
            standing += " Its lead is clear"
            single = any(e.differences[by].pairs == 1 for e in rivals)
            standing += ", though on one seed only." if single else "."
        if unpaired := [e.number for e in rivals if by not in e.differences]:
            standing += f" It could not be paired with {listed('row', unpaired)}."
    ours, constant = (
        entry.row.figure(by, comparison.measure),
        entry.row.constant(comparison.measure),
    )
    if ours and constant and constant.mean <= ours.mean:
        standing += " A constant predictor does at least as well."
    promise = f"Its {'best ' * (len(entry.row.runs) > 1)}run is {run.run_id} (seed {run.seed})."
    if run.split == "cv":
        return standing, f"{promise} With no test rows, it has no bracket."
    if winner.lower is None:
        return standing, f"{promise} A guarantee needs evaluation.tolerance."
    promise += (
        f" Allowing for the pick among {comparison.candidates} runs, with "
        f"{confidence(comparison.delta)} confidence, that model's true robust error is "
    )
    lower = percent(winner.lower, up=False)
    if winner.upper is None:
        promise += f"at least {lower}%. No certifier applied, so there is no upper end."
    else:
        promise += f"between {lower}% and {percent(winner.upper, up=True)}%."
    if caveats := run.details.get("caveats"):
        promise += " That needs independent test rows, which is in doubt: " + " ".join(caveats)
    return standing, one_line(promise)


def run_warnings(comparison: Comparison) -> list[str]:
    """Each warning of the runs themselves once, with the rows that it is about."""
    rows: dict[str, dict[int, None]] = defaultdict(dict)
    for entry in comparison.entries:
        for run in entry.row.runs:
            caveats = (c for c in run.details.get("caveats", ()) if c not in run.warnings)
            for warning in (*run.warnings, *(f"The bracket is in doubt. {c}" for c in caveats)):
                rows[warning][entry.number] = None
    if len(comparison.entries) == 1:
        return list(rows)
    return [f"{listed('Row', numbers)}: {warning}" for warning, numbers in rows.items()]
