"""Merging the reports on parts of the rows. Part r of n has the rows r, r + n, r + 2n, ..."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor

from robust_transfer.evaluation.report import Report

_ADDED = ("seconds",)
"""Fractional fields that add up over shards. Other fractions are means over rows."""


def merge_reports(shards: Sequence[Report]) -> Report:
    """The report on all rows, in their order. What any shard could not compute is left out."""
    sample: dict[str, Any] = {}
    if shards[0].adversarial_rows is not None:
        rows = (shard.kept_rows * len(shards) + part for part, shard in enumerate(shards))
        sample["adversarial_rows"] = torch.cat(list(rows))
        sample["adversarial"] = torch.cat([shard.adversarial for shard in shards])
        shards = [replace(shard, **dict.fromkeys(sample)) for shard in shards]  # type: ignore[arg-type]
    merged: Report = _merge("report", shards, [len(shard.wrong) for shard in shards])
    # Shards give the same warning with figures of their own. Rank 0's stands for all.
    kinds: dict[str, str] = {}
    for warning in merged.warnings:
        kinds.setdefault(re.sub(r"\b\d+\b", "", warning), warning)
    merged = replace(merged, warnings=tuple(kinds.values()), **sample)
    if merged.certified_error is None:
        return replace(merged, certified=torch.zeros_like(merged.certified), certifiers=())
    return merged


def _merge(name: str, parts: Sequence[Any], rows: Sequence[int]) -> Any:
    first = parts[0]
    if any(part is None for part in parts):
        return None
    if isinstance(first, Tensor):
        whole = first.new_empty((sum(rows), *first.shape[1:]))
        for rank, part in enumerate(parts):
            whole[rank :: len(parts)] = part
        return whole
    if is_dataclass(first) and not isinstance(first, type):
        columns = {f.name: [getattr(part, f.name) for part in parts] for f in fields(first)}
        return replace(first, **{key: _merge(key, v, rows) for key, v in columns.items()})
    if isinstance(first, Mapping):
        shared = (key for key in first if all(key in part for part in parts))
        return {key: _merge(key, [part[key] for part in parts], rows) for key in shared}
    if isinstance(first, tuple | list):
        return type(first)(_merge_entries(name, parts, rows))
    if isinstance(first, bool | str):
        return all(parts) if isinstance(first, bool) else first
    if isinstance(first, int) or name in _ADDED:
        return sum(parts)
    totals = [part * count for part, count in zip(parts, rows, strict=True)]
    if name.endswith("_error"):  # a count of rows, exactly
        return sum(map(round, totals)) / sum(rows)
    return first if len(set(parts)) == 1 else sum(totals) / sum(rows)


def _merge_entries(name: str, parts: Sequence[Sequence[Any]], rows: Sequence[int]) -> list[Any]:
    """Entries are matched by name and order, since a shard may skip one, such as an attack."""
    matched: dict[tuple[Any, int], list[tuple[Any, int]]] = {}
    for part, count in zip(parts, rows, strict=True):
        seen: Counter[Any] = Counter()
        for entry in part:
            label = entry if isinstance(entry, str) else getattr(entry, "name", None)
            seen[label] += 1
            matched.setdefault((label, seen[label]), []).append((entry, count))
    return [_merge(name, *zip(*pairs, strict=True)) for pairs in matched.values()]
