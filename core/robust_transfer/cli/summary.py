"""The closing table of a run, written for someone who has not seen one before."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from robust_transfer.bounds.records import EXCHANGEABLE
from robust_transfer.cli.attack_tables import print_attack_ranking, print_ranking_over_models
from robust_transfer.cli.verdicts import print_bounds
from robust_transfer.experiment import Result
from robust_transfer.tracking.location import how_to_see

_LEVELS = ("clean", "attacked", "certified")
_MAX_CLASSES = _MAX_SOURCES = 12


def print_result(result: Result) -> None:
    console, details = Console(markup=False, highlight=False, emoji=False), result.details
    console.print(
        f"\nTarget {details['task']}: {details['train_rows']:,} labels, "
        f"{details['test_rows']:,} test rows, {details['sources']} source "
        f"task{'' if details['sources'] == 1 else 's'}.\n"
        f"Threat: {details['threat']}.\n"
    )
    if (origin := details.get("evaluation_of")) and "outside_model" not in details:
        console.print(f"The model is that of run {origin}.\n")
    if outside := details.get("outside_model"):
        console.print(f"The model is {outside}, which was trained elsewhere.\n")
    if decision := details.get("decision"):
        console.print(_decision(decision) + "\n")
    if votes := details.get("smoothing"):
        count = f", as on {votes['abstained']:,} test rows," if details["test_rows"] else ""
        console.print(
            f"The model is smoothed: it predicts by a vote under noise. Abstaining{count} counts "
            f"as an error. Each certificate is false with a chance of at most "
            f"{votes['false_proof']:g}, which any bracket allows for.\n"
        )
    split, kind = ("test", "Test") if details["test_rows"] else ("cv", "Cross-validated")
    if f"target/{split}/clean_error" in result.metrics:
        within = f" (a miss by more than {details['tolerance']:g})" if details["tolerance"] else ""
        console.print(_table(result, "error", f"{kind} error{within}"))
    if details["kind"] == "regression":
        console.print(_table(result, "rmse", f"{kind} RMSE"))
        console.print(_table(result, "loss", f"{kind} loss ({details['loss']})"))
    console.print(
        "Lower is better. Attacked: at the worst inputs found. Certified: a proof shows that no "
        "attack can do worse on these rows.\n"
    )
    if details.get("attack_ranking") and details["attack_names"] != ["auto"]:
        print_attack_ranking(console, details["attack_ranking"])
    if "auto" not in (attacks := details["attack_names"]):
        console.print(_other_attacks(attacks, result.metrics, split) + "\n")
    if 1 < len(details["recall"]) <= _MAX_CLASSES:
        console.print(_recall(details["recall"]))
    if "target/test/clean_balanced_error" in result.metrics:
        console.print(_rare_classes(result.metrics))
    if details.get("curve"):
        console.print(_curve(details["curve"]))
    if ranking := details.get("facts", {}).get("ranking"):
        console.print(_ranking(ranking))
    console.print((_bracket if details["test_rows"] else _estimate)(result.metrics, details) + "\n")
    on_tasks = [b for b in result.bounds if EXCHANGEABLE in b["conditions"] and b["theoretical"]]
    for bound in on_tasks:
        console.print(_new_task(bound, result) + "\n")
    print_bounds(console, [bound for bound in result.bounds if bound not in on_tasks])
    where = how_to_see(details["link"], details.get("store"))
    console.print(f"Run {result.run_id}. {where}", soft_wrap=True)


def print_results(results: Sequence[Result]) -> None:
    """Several models under the same attacks."""
    console = Console(markup=False, highlight=False, emoji=False)
    console.print()
    print_ranking_over_models(console, results)
    console.print(f"Runs {', '.join(result.run_id for result in results)}.", soft_wrap=True)
    # A view shows the runs of one experiment.
    for last in {r.details["link"].partition("/runs/")[0]: r.details for r in results}.values():
        console.print(how_to_see(last["link"], last.get("store")), soft_wrap=True)


def _other_attacks(attacks: Sequence[str], metrics: Mapping[str, float], split: str) -> str:
    sentence = f"The attacks were: {', '.join(attacks) or 'none'}."
    certified = metrics.get(f"target/{split}/certified_error", math.inf)
    if metrics.get(f"target/{split}/attacked_error", 0) >= certified:
        return f"{sentence} They reach the certified error, so no attack can find more errors."
    return f"{sentence} The default, `auto`, may be much stronger."


def _blank_table(title: str, *extra: str, levels: Sequence[str] = _LEVELS) -> Table:
    table = Table(title, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, caption=" ")
    for name in (*extra, *levels):
        table.add_column(name, justify="right")
    return table


def _cell(value: float | None, share: bool) -> str:
    return "-" if value is None else f"{value:.1%}" if share else f"{value:.4g}"


def _table(result: Result, measure: str, title: str) -> Table:
    levels = _LEVELS[:2] if measure == "rmse" else _LEVELS  # no RMSE is certified
    table, share = _blank_table(title, levels=levels), measure == "error"
    split = "test" if result.details["test_rows"] else "cv"
    name = result.details.get("outside_model") or result.details["algorithm"]
    runs = {f"{name} (this run)": result.metrics}
    runs |= {label: baseline["metrics"] for label, baseline in result.baselines.items()}
    for index, (label, metrics) in enumerate(runs.items()):
        cells = (_cell(metrics.get(f"target/{split}/{level}_{measure}"), share) for level in levels)
        table.add_row(label, *cells, style=None if index else "bold")
    constant = _cell(result.metrics.get(f"constant/{split}/{measure}"), share)
    table.add_row("best constant", *[constant] * len(levels))
    return table


def _recall(recall: Mapping[str, Mapping[str, Any]]) -> Table:
    table = _blank_table("Recall of class (higher is better)", "rows")
    for name, figures in recall.items():
        table.add_row(
            name, f"{figures['rows']:,}", *(_cell(figures[level], True) for level in _LEVELS)
        )
    return table


def _rare_classes(metrics: Mapping[str, float]) -> Table:
    table = _blank_table("With the classes weighed equally")
    for name, title in (("balanced_error", "balanced error"), ("auc", "AUC (higher is better)")):
        if f"target/test/clean_{name}" in metrics:
            values = (metrics.get(f"target/test/{level}_{name}") for level in _LEVELS)
            table.add_row(title, *(_cell(value, True) for value in values))
    return table


def _decision(decision: Mapping[str, Any]) -> str:
    sentence = (
        f"A row is {decision['positive']!r} when its probability is above "
        f"{decision['threshold']:.4g}."
    )
    if decision["recall"]:
        sentence += (
            f" That was chosen on {decision['chosen_on']} for a recall of "
            f"{100 * decision['recall']:g}% without attack."
        )
    return f"{sentence} The errors, the bracket and the stored model follow this threshold."


def _curve(points: Sequence[Mapping[str, Any]]) -> Table:
    table = _blank_table("Test error at eps", levels=_LEVELS[1:])
    for point in points:
        table.add_row(
            f"{point['eps']:.4g}", *(_cell(point[f"{level}_error"], True) for level in _LEVELS[1:])
        )
    return table


def _ranking(entries: Sequence[Mapping[str, Any]]) -> Table:
    table = _blank_table("Sources, best first", levels=("loss", "gain", "diversity", "used"))
    for entry in entries[:_MAX_SOURCES]:
        figures = (f"{entry['loss']:.3f}", f"{entry['gain']:z.0%}", f"{entry['diversity']:.2f}")
        table.add_row(entry["name"], *figures, "yes" if entry["kept"] else "no")
    if len(entries) > _MAX_SOURCES:
        table.add_row(f"and {len(entries) - _MAX_SOURCES} more")
    table.caption = "Gain: held-out robust loss saved over a constant.\n"
    return table


def _estimate(metrics: Mapping[str, float], details: Mapping[str, Any]) -> str:
    sentence = "There are no test rows, so there is no bracket."
    if any(name.startswith("target/cv/") for name in metrics):
        sentence += (
            " The figures above are estimates, not guarantees: each label was tested on a model "
            "that learnt from four fifths of them, and the stored model learnt from all."
        )
    if (error := metrics.get("target/cv/certified_error")) is not None:
        rows = details["train_rows"]
        share = (error * rows + 2) / (rows + 4)  # so that no errors do not mean no doubt
        sentence += (
            f" The certified error is about {error:.0%}, with a standard error of at least "
            f"{100 * math.sqrt(share * (1 - share) / (rows + 4)):.0f} points."
        )
    return " ".join([sentence, *details["caveats"]])


def _new_task(bound: Mapping[str, Any], result: Result) -> str:
    """A bound over the draw of the task. Its assumption is not the bracket's."""
    details = result.details
    sentence = (
        f"Without any test row ({bound['name']}): with {100 * (1 - details['delta']):.10g}% "
        f"confidence, the {bound['quantity']} is at most "
        f"{math.ceil(1000 * bound['theoretical']) / 1000:.1%} when it is learnt from "
        f"{details['train_rows']:,} labels, as {details['held_out_tasks']} held-out source tasks "
        "were. That covers this model if each task's rows are independent, and the target is "
        "exchangeable with those tasks: drawn as they were, and not picked for being unusual."
    )
    if result.metrics.get("guarantee/robust_error_lower", 0) > bound["theoretical"]:
        sentence += " The test rows show a larger error, so this target is one of the exceptions."
    if not bound["guaranteed"]:
        tied = "The held-out tasks' rows hold copies, or are tied by group or time."
        sentence += " It is no guarantee here. " + " ".join(details["caveats"] or [tied])
    return sentence


def _bracket(metrics: Mapping[str, float], details: Mapping[str, Any]) -> str:
    if "guarantee/robust_error_upper" not in metrics:
        return "For a guarantee, set evaluation.tolerance to the largest miss that you accept."
    # Rounded outwards, so that the printed bracket still holds.
    lower = math.floor(1000 * metrics["guarantee/robust_error_lower"]) / 1000
    upper = math.ceil(1000 * metrics["guarantee/robust_error_upper"]) / 1000
    # With shots, the rows left for testing are no sample of the whole.
    mix = ", at the test rows' mix of classes," if details.get("sampling") == "shots" else ""
    sentence = (
        f"With {100 * (1 - details['delta']):.10g}% confidence, this model's true error under "
        f"the worst allowed change{mix} is between {lower:.1%} and {upper:.1%}, if the test rows "
        "are independent draws from the data that it will meet."
    )
    if "target/test/certified_error" not in metrics:
        sentence += " No certifier applied, so the upper end says nothing."
    elif upper - lower > 0.5 and details.get("trained_on_attacks"):
        sentence += " To narrow it, train each stage with `objective: certified`."
    if details["caveats"]:
        sentence += " That is in doubt here: " + " ".join(details["caveats"])
    if details.get("advice"):
        sentence += f"\n\n{details['advice']}"
    return sentence
