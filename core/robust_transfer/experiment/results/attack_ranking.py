"""The listed attacks side by side: what each one found alone, and what that cost."""

import csv
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from numpy.typing import NDArray

from robust_transfer.evaluation import Report
from robust_transfer.text import csv_safe

_TIE = 1e-4
"""A loss must exceed the others by this share to count as higher."""


def rank_attacks(
    artifacts: Path, report: Report, earlier: Sequence[Mapping[str, NDArray[np.float64]]] = ()
) -> dict[str, Any]:
    """Write `attacks.csv` and `attacks.png`, and return the ranking as a result's detail.

    `earlier` holds the outcomes by row of other evaluations of this model under this threat.
    They count towards the best known result. Without errors, attacks are ranked by their loss.
    """
    if not report.standings:
        return {}
    measure = "loss" if report.clean_error is None else "error"
    damage = np.stack([standing.damage.double().numpy() for standing in report.standings])
    clean = (report.losses["clean"] if measure == "loss" else report.wrong).double().numpy()
    known = [rows[key] for rows in earlier if (key := f"attacked_{measure}") in rows]
    if measure == "error":  # it includes the counterexamples that certifiers found
        known.append(report.broken.double().numpy())
    best = float(np.max([*damage, *known], axis=0).mean())
    certified = getattr(report, f"certified_{measure}")
    ranking: list[dict[str, Any]] = []
    for index, standing in enumerate(report.standings):
        value = float(damage[index].mean())
        others = np.max([clean, *np.delete(damage, index, axis=0)], axis=0)
        alone = int((damage[index] > others * (1 + _TIE)).sum())
        ranking.append(
            {
                "name": standing.name,
                measure: value,
                "rows_only_it_broke": alone if len(damage) > 1 else None,
                "gap_to_best": best - value,
                "gap_to_certificate": None if certified is None else certified - value,
                "total_passes": standing.passes,
                "total_seconds": standing.seconds,
            }
        )
    ranking.sort(key=lambda entry: (-entry[measure], entry["total_passes"]))
    with (artifacts / "attacks.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(ranking[0]))
        writer.writeheader()
        writer.writerows(entry | {"name": csv_safe(entry["name"])} for entry in ranking)
    levels = {"clean": float(clean.mean()), "best known": best, "certified": certified}
    _draw(artifacts / "attacks.png", ranking, measure, levels)
    return {"attack_ranking": ranking}


def _draw(
    path: Path,
    ranking: Sequence[Mapping[str, Any]],
    measure: str,
    levels: Mapping[str, float | None],
) -> None:
    figure = Figure(figsize=(8, 1.6 + 0.4 * len(ranking)), layout="constrained")
    found, cost = figure.subplots(1, 2, width_ratios=(2, 1))
    places, shown = range(len(ranking)), "{:.1%}" if measure == "error" else "{:.4g}"
    bars = found.barh(places, [entry[measure] for entry in ranking], color="#9ecae1")
    found.bar_label(bars, fmt=shown, label_type="center")
    styles = (("0.4", ":"), ("tab:red", "--"), ("tab:green", "-"))
    for (name, value), (colour, line) in zip(levels.items(), styles, strict=True):
        if value is not None:
            found.axvline(
                value, color=colour, linestyle=line, label=f"{name} {shown.format(value)}"
            )
    found.set_yticks(places, [entry["name"] for entry in ranking], parse_math=False)
    found.set_xlabel(f"Test {measure} under the attack (higher is a stronger attack)")
    if measure == "error":
        found.xaxis.set_major_formatter(PercentFormatter(1))
    bars = cost.barh(places, [entry["total_passes"] for entry in ranking], color="0.75")
    cost.bar_label(bars, fmt="{:,.0f}", padding=3)
    cost.set(xlabel="Passes through the model", xticks=[], yticks=[], xmargin=0.5)
    for axes in (found, cost):
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=100)
