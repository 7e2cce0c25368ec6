"""The columns and charts of a view in the MLflow UI, chosen from the metrics that its runs have.

MLflow does not document this state. tests/cli/test_ui.py holds it to the real UI.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from robust_transfer.tracking.headline import BRACKET, ERRORS, LOSSES, ORIGINALS, RMSES, headline

_SHOWN = re.compile(r"bound/.+/(theoretical|empirical)|attacks/.+/(error|loss)")
_CERTIFIES = "useful certificates"
"""Stands among the metrics if some run's certified error beats a constant predictor."""
_MOST_BOUNDS, _MOST_ATTACKS = 30, 12  # a tag holds 20,000 characters
_ATTRIBUTES = [f"attributes.`{name}`" for name in ("Dataset", "Source", "Models", "Description")]
_GRID = {"columns": 2, "cardHeight": 300}
Chart = dict[str, Any]


def shown(metrics: Mapping[str, float]) -> set[str]:
    """Of a run's metrics, those that decide the layout."""
    keys = {*headline(metrics), *filter(_SHOWN.fullmatch, metrics)}
    useful = metrics.get(ERRORS["certified error"], 1) < metrics.get("constant/test/error", 0)
    return keys | {_CERTIFIES} if useful else keys


def layout(metrics: Collection[str], condition: str = "") -> dict[str, Any]:
    """`condition` picks the runs. If they rank several attacks, those come first."""

    def present(keys: Iterable[str]) -> list[str]:
        return [key for key in keys if key in metrics]

    measure = "error" if _names(metrics, "attacks/", "/error") else "loss"
    attacks = _names(metrics, "attacks/", f"/{measure}")[:_MOST_ATTACKS]
    attacks = attacks if len(attacks) > 1 else []
    sections = {
        "Attacks": [
            _bars(f"attacks/{name}/{figure}" for name in attacks)
            for figure in (measure, "rows_only_it_broke", "total_passes", "total_seconds")
        ],
        "On the test rows": [_bars(present(keys)) for keys in (ERRORS, BRACKET, RMSES, LOSSES)],
        "Bounds and measurements": list(_bounds(metrics)),
    }
    order = present(["attacked error", "attacked RMSE", "clean error", "clean RMSE"])
    if _CERTIFIES in metrics and not condition:  # all runs: a weak attack must not win among them
        order = ["certified error"]
    return {
        "searchFilter": condition,
        **({"orderByKey": f"metrics.`{ORIGINALS[order[0]]}`", "orderByAsc": True} if order else {}),
        **_table([*(f"attacks/{name}/{measure}" for name in attacks), *present(ORIGINALS)]),
        **_charts(sections),
    }


def _names(metrics: Collection[str], prefix: str, suffix: str) -> list[str]:
    keys = (key for key in metrics if key.startswith(prefix) and key.endswith(suffix))
    return sorted(key[len(prefix) : -len(suffix)] for key in keys)


def _table(metrics: list[str]) -> dict[str, Any]:
    widths = {f"metrics.`{key}`": max(7 * len(key) + 14, 62) for key in metrics}
    widths |= {key: width + 12 for key, width in widths.items() if "RMSE" in key}  # wide letters
    name, created = "attributes.`Run Name`", "runDateAndNestInfo"
    return {
        "selectedColumns": [*widths, *_ATTRIBUTES],
        "columnOrder": [name, created, *widths, *_ATTRIBUTES],
        "columnWidths": {name: 220, created: 70, "attributes.`Source`": 170, **widths},
    }


def _bars(keys: Iterable[str]) -> Chart:
    return {"type": "BAR", "selectedMetricKeys": list(keys)}


def _bounds(metrics: Collection[str]) -> Iterator[Chart]:
    """Those with a measurement first. Only line charts have a log axis."""
    names = _names(metrics, "bound/", "/theoretical")
    names.sort(key=lambda name: f"bound/{name}/empirical" not in metrics)
    for name in names[:_MOST_BOUNDS]:
        yield {
            "type": "LINE",
            "selectedMetricKeys": [f"bound/{name}/{s}" for s in ("theoretical", "empirical")],
            "scaleType": "log",
            "xAxisKey": "step",
            "lineSmoothness": 0,
        }


def _charts(sections: dict[str, list[Chart]]) -> dict[str, Any]:
    """The UI adds its own chart of every other metric after these."""
    charts: list[Chart] = []
    heads = []
    for index, (title, candidates) in enumerate(sections.items()):
        if own := [chart for chart in candidates if chart["selectedMetricKeys"]]:
            heads.append({"uuid": f"s{index}", "name": title, "display": True} | _GRID)
        for chart in own:
            place = {"uuid": f"c{len(charts)}", "metricSectionId": f"s{index}"}
            charts.append({**chart, **place, "metricKey": chart["selectedMetricKeys"][0]})
    return {"compareRunCharts": charts, "compareRunSections": heads, "isAccordionReordered": True}
