"""Finding test rows that are copies of other rows, rather than equal to them by chance.

Independent rows coincide when their features take few values. Shuffling some columns destroys
copies and keeps such coincidences, so it shows how many to expect.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np
import torch

from robust_transfer.bounds.independence import row_keys
from robust_transfer.contracts import Inputs, Task, Tasks
from robust_transfer.experiment.prepare.screening_patterns import Array
from robust_transfer.theory.negligible import could_shift_bracket, could_widen_bracket

_PAID = ": too few to matter. The bracket is widened by their share."
_SURVIVING_COPIES = 0.1
_SAMPLED_VALUES = 1_000_000


def copies(tasks: Tasks) -> Iterator[tuple[str, float | None]]:
    """A message for each kind of copy, with its share of the test rows if it needs no caveat."""
    test, rows = tasks.test, len(tasks.test)
    sources = {id(task.x): task for task in tasks.sources if task.shape == test.shape}
    others = {
        "training": [tasks.train],
        "validation": [tasks.validation] if tasks.validation else [],
        "source": list(sources.values()),
    }
    parts = [test, *(task for group in others.values() for task in group)]
    uses = np.repeat(list(others), [sum(map(len, group)) for group in others.values()])
    if any(part.lazy and not part.lazy.surveyed for part in parts):
        return  # a caveat stands in for this check until every streamed row has been read
    decoded = len(test.shape) > 1 and any(part.lazy for part in parts)  # not to read them again
    hashes = torch.cat(list(map(row_keys, parts))).numpy() if decoded else _hashes(parts)
    seen, repeats = _coincidences(hashes, rows)
    if not seen and not repeats:
        return
    shuffled = _without_copies(parts, hashes, tasks.described_inputs)
    seen_by_chance, repeats_by_chance = (
        (0, 0) if shuffled is None else _coincidences(shuffled, rows)
    )
    advice = tasks.advice.get("copies", "If they are copies, remove them from the data.")
    if seen > 2 * seen_by_chance:
        where = " or ".join(dict.fromkeys(uses[np.isin(hashes[rows:], hashes[:rows])].tolist()))
        found = f"{_count(seen, rows)} also occur in the {where} data"
        if could_shift_bracket((seen - seen_by_chance) / rows, rows):
            yield f"{found}, which can make the test figures too hopeful. {advice}", None
            return
        yield f"{found}{_PAID}", (seen - seen_by_chance) / rows
    if repeats > 2 * repeats_by_chance and could_widen_bracket(repeats - repeats_by_chance, rows):
        found = f"{_count(repeats, rows)} repeat another test row"
        yield f"{found}, which can make the confidence intervals too narrow. {advice}", None
    elif repeats > 2 * repeats_by_chance:
        found = f"{_count(repeats, rows)} repeat another test row"
        yield f"{found}{_PAID}", (repeats - repeats_by_chance) / rows


def overlap(tasks: Sequence[Task], others: Sequence[Task], inputs: Inputs) -> bool:
    """Whether so many of the tasks' rows are copies from another task that it matters.

    The other task may be in either list.
    """
    ours, theirs = (list({id(t.x): t for t in group}.values()) for group in (tasks, others))
    parts, rows = [*ours, *theirs], sum(map(len, ours))
    if len(parts) < 2:
        return False
    owners = np.repeat(np.arange(len(parts)), [len(part) for part in parts])

    def elsewhere(hashes: Array) -> int:
        _, first, kinds = np.unique(hashes, return_index=True, return_inverse=True)
        return int(np.isin(kinds[:rows], kinds[owners != owners[first][kinds]]).sum())

    flat = len(inputs.shape) == 1
    hashes = _hashes(parts) if flat else torch.cat(list(map(row_keys, parts))).numpy()
    seen, shuffled = elsewhere(hashes), _without_copies(parts, hashes, inputs)
    by_chance = 0 if shuffled is None else elsewhere(shuffled)
    return seen > 2 * by_chance and could_shift_bracket((seen - by_chance) / rows, rows)


def equal_by_chance(test: Task, others: Task, inputs: Inputs) -> int:
    """About how many test rows equal one of the others without being its copy."""
    if len(inputs.shape) != 1:
        return 0
    hashes = _hashes([test, others])
    shuffled = _without_copies([test, others], hashes, inputs)
    if shuffled is None:
        return 0
    return min(_coincidences(each, len(test))[0] for each in (hashes, shuffled))


def _count(count: int, rows: int) -> str:
    share = f"{count / rows:.1%}" if count >= 0.001 * rows else "under 0.1%"
    return f"{count:,} of the {rows:,} test rows ({share})"


def _coincidences(hashes: Array, rows: int) -> tuple[int, int]:
    """How many of the first rows occur among the rest, and how many repeat one of the first."""
    return int(np.isin(hashes[:rows], hashes[rows:]).sum()), rows - len(np.unique(hashes[:rows]))


def _without_copies(parts: Sequence[Task], hashes: Array, inputs: Inputs) -> Array | None:
    """The hashes once the richest columns are shuffled within each part.

    None for inputs so rich that no two would be equal by chance.
    """
    if len(inputs.shape) != 1:
        return None
    columns: dict[str, list[int]] = {}
    for index in range(inputs.shape[0]):
        columns.setdefault(inputs.column(index), []).append(index)
    if len(columns) == 1:
        few_values = 10 * len(np.unique(hashes)) <= len(hashes)
        return hashes if few_values else None
    shuffled = _hashes(parts, _richest(parts[0], list(columns.values())))
    random, ends = np.random.default_rng(0), np.cumsum([len(part) for part in parts])
    moved = np.concatenate([random.permutation(part) for part in np.split(shuffled, ends[:-1])])
    return np.asarray(hashes - shuffled + moved)


def _richest(task: Task, columns: Sequence[list[int]]) -> list[int]:
    """The features of the most varied columns: as few as tell rows apart, and at most half."""
    sample = task.select(slice(None, None, -(-task.x.numel() // _SAMPLED_VALUES)))

    def agreement(features: list[int]) -> float:
        counts = np.unique(_hashes([sample], features), return_counts=True)[1]
        return float(((counts / len(sample)) ** 2).sum())

    chosen: list[int] = []
    for column in sorted(columns, key=agreement)[: min(len(columns) // 2, 50)]:
        chosen += column
        if agreement(chosen) <= _SURVIVING_COPIES:
            break
    return chosen


def _hashes(tasks: Sequence[Task], features: list[int] | None = None) -> Array:
    """64 bits for each row's float32 values: a sum with one term for each of the features."""
    width = max(1, torch.Size(tasks[0].shape).numel())
    chosen = slice(None) if features is None else features
    weights = _weights(width)[chosen]
    step = max(1, 2**18 // len(weights))
    hashes = [np.empty(0, np.uint64)]
    for task in tasks:
        for start in range(0, len(task), step):
            x = task.x[start : start + step].detach().cpu().reshape(-1, width)[:, chosen]
            x = x / 255 if x.dtype == torch.uint8 else x.float()
            bits = (x + 0.0).numpy().view(np.uint32)  # adding zero turns -0 into 0
            # Round numbers differ only in their high bits, which the product would shift out.
            hashes.append((bits ^ (bits >> 16)).astype(np.uint64) @ weights)
    return np.concatenate(hashes)


@lru_cache(maxsize=1)
def _weights(width: int) -> Array:
    return np.random.default_rng(0).integers(2**64, size=width, dtype=np.uint64)
