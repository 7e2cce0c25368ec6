"""The few settings that a reader needs in order to tell the rows of a table apart."""

from collections import defaultdict
from collections.abc import Sequence

from robust_transfer.reports.rows import Row
from robust_transfer.reports.settings import differing, identity


def telling(rows: Sequence[Row], keys: Sequence[str]) -> list[str]:
    """Of the keys that differ, those that the user set or that differ within one method.

    The others follow from the method: they are an algorithm's defaults, or a baseline's.
    """
    given = {key for row in rows for run in row.runs for key in run.given}
    own = [row.settings for row in rows if not row.runs[0].is_baseline]
    shown = {
        key
        for key in differing(own)
        if not key.startswith("algorithm.") and key.rpartition(".")[2] == "name"
    }
    shown |= {key for key in differing(own) if _was_given(key, given)}
    by_method: dict[tuple[object, bool], list[Row]] = defaultdict(list)
    for row in rows:
        label = row.method if row.runs[0].is_baseline else row.settings.get("algorithm.name")
        by_method[label, row.runs[0].is_baseline].append(row)
    for (method, is_baseline), same in sorted(by_method.items(), key=lambda pair: pair[0][1]):
        shown |= {key for key in keys if _was_given(f"baselines.{method}.{key}", given)}
        looks = {identity([row.settings.get(key) for key in sorted(shown)]) for row in same}
        if len(looks) < len(same) or not is_baseline:
            shown |= set(differing([row.settings for row in same]))
    # What a figure means is always shown.
    meaning = ("threat", "data", "trained_under", "evaluation.attacks", "evaluation.tolerance")
    return [key for key in keys if key in shown or key.startswith(meaning)]


def _was_given(key: str, given: set[str]) -> bool:
    return key in given or key.removesuffix(".name") in given
