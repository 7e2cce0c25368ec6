"""Attacks ranked in the terminal, on one model or over several."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from robust_transfer.experiment import Result

Entry = Mapping[str, Any]


def print_attack_ranking(console: Console, ranking: Sequence[Entry]) -> None:
    measure = _measure(ranking[0])
    headers = (measure, "only it", "to best known", "to certificate", "passes", "seconds")
    table = _table("Attack", *headers)
    for entry in ranking:
        alone = entry["rows_only_it_broke"]
        table.add_row(
            entry["name"],
            _figure(entry[measure], measure),
            "-" if alone is None else f"{alone:,}",
            _figure(entry["gap_to_best"], measure),
            _figure(entry["gap_to_certificate"], measure),
            f"{entry['total_passes']:,}",
            f"{entry['total_seconds']:.2f}",
        )
    console.print(table)
    alone = "broke" if measure == "error" else "pushed as far"
    console.print(
        f"The strongest attack is first. Only it: rows that no other listed attack {alone}. The "
        "best known result joins every stored evaluation of this model under this threat.\n"
    )


def print_ranking_over_models(console: Console, results: Sequence[Result]) -> None:
    """Each model's figure under each attack, then the attacks' totals if all are errors."""
    rankings = [result.details.get("attack_ranking", ()) for result in results]
    by_name = [{entry["name"]: entry for entry in ranking} for ranking in rankings]
    names = [name for name in by_name[0] if all(name in entries for entries in by_name)]
    comparable = bool(names) and all(_measure(ranking[0]) == "error" for ranking in rankings)
    if comparable:
        names.sort(key=lambda name: -fmean(entries[name]["error"] for entries in by_name))
    table = _table("Model", "clean", *names, "best known", "certified")
    for result, ranking, entries in zip(results, rankings, by_name, strict=True):
        measure = "error" if "target/test/clean_error" in result.metrics else "loss"
        values = (
            result.metrics[f"target/test/clean_{measure}"],
            *(entries[name][measure] for name in names),
            ranking[0][measure] + ranking[0]["gap_to_best"] if ranking else None,
            result.metrics.get(f"target/test/certified_{measure}"),
        )
        model = result.details.get("evaluation_of", result.run_id)[:8]
        method = result.details.get("outside_model") or result.details["algorithm"]
        label = f"{model} {method}{' (loss)' * (measure == 'loss')}"
        table.add_row(label, *(_figure(value, measure) for value in values))
    console.print(table)
    if comparable:
        console.print(f"Over the {len(results)} models, with mean errors and total costs:\n")
        print_attack_ranking(
            console, [_overall([each[name] for each in by_name]) for name in names]
        )


def _overall(entries: Sequence[Entry]) -> Entry:
    overall = {"name": entries[0]["name"]}
    for key in entries[0].keys() - overall.keys():
        values = [entry[key] for entry in entries]
        join = sum if key.startswith(("rows", "total")) else fmean
        overall[key] = None if None in values else join(values)
    return overall


def _measure(entry: Entry) -> str:
    return "error" if "error" in entry else "loss"


def _figure(value: float | None, measure: str) -> str:
    return "-" if value is None else f"{value:z.1%}" if measure == "error" else f"{value:z.4g}"


def _table(title: str, *columns: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, caption=" ")
    table.add_column(title, overflow="fold")
    for name in columns:
        table.add_column(name, justify="right", overflow="fold")
    return table
