"""Pairing the columns that a scikit-learn pipeline was fitted on with the target's inputs."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from robust_transfer.contracts import Inputs
from robust_transfer.errors import require

Array = NDArray[Any]


@dataclass(frozen=True, eq=False)
class Column:
    """One of the pipeline's columns, and where the target's encoded rows hold it."""

    name: str
    places: list[int]
    is_categorical: bool = False
    """Whether the target has an indicator for each category, rather than one number."""
    values: Sequence[Any] = ()
    """The categories as the pipeline spells them, or the two values that it allows a number."""

    @property
    def is_continuous(self) -> bool:
        return not (self.is_categorical or self.values)

    def decoded(self, x: Array) -> Any:
        """The column's values in these rows. No indicator stands for a category never seen."""
        if self.is_continuous:
            return x[:, self.places[0]]
        if not self.is_categorical:
            spelling = {float(value): value for value in self.values}
            return [spelling.get(number, number) for number in x[:, self.places[0]]]
        texts = any(isinstance(value, str) for value in self.values)
        values = [*self.values, "\N{REPLACEMENT CHARACTER}" if texts else np.nan]
        return [values[row.argmax() if row.any() else -1] for row in x[:, self.places]]

    def step(self, base: Array, spread: Array) -> float:
        """A change of this number that the pipeline accepts."""
        place = self.places[0]
        changes = [float(value) - base[place] for value in self.values]
        return float(max(changes, key=abs) if changes else spread[place])


def paired_columns(
    estimator: Any, inputs: Inputs, by_position: bool
) -> tuple[list[Column], list[str]]:
    """The columns to give the estimator, and warnings that complete "The model ..."."""
    count, own = estimator.n_features_in_, getattr(estimator, "feature_names_in_", None)
    wanted = [f"x{index}" for index in range(count)] if own is None else list(map(str, own))
    encoded = [
        Column(name, [place]) for place, name in enumerate(inputs.names or [""] * inputs.shape[0])
    ]
    table = list(_table_columns(inputs)) or encoded
    if own is None or by_position or not inputs.names:
        offered = table if len(table) == count else encoded
        require(
            len(offered) == count,
            f"{type(estimator).__name__} takes inputs of shape ({count},), but the target gives "
            f"({len(table)},). Fit it on a DataFrame, so that columns can be paired by name.",
        )
        found = dict(zip(wanted, offered, strict=True))
    else:
        exact = {column.name: column for column in (*encoded, *table)}
        folded = {name.strip().casefold(): column for name, column in exact.items()}
        pairs = ((name, exact.get(name) or folded.get(name.strip().casefold())) for name in wanted)
        found = {name: column for name, column in pairs if column}
    used = dict(_uses(estimator, wanted))
    lacking = [name for name in wanted if name not in found and name in used]
    require(
        not lacking,
        f"It needs the features {', '.join(map(repr, lacking[:10]))}, which the target lacks. "
        "If only the names differ, set match: position.",
    )
    columns, doubts = [], []
    for name, column in found.items():
        column, new = _spelt(replace(column, name=name), used.get(name))
        columns.append(column)
        if new:
            doubts.append(f"was not fitted on the categories {new[:5]} of the column {name!r}.")
    return columns, doubts


def _table_columns(inputs: Inputs) -> Iterator[Column]:
    start = 0
    for column in inputs.encoding.get("columns", ()):
        categories = column["categories"]
        places = list(range(start, start + (1 if categories is None else len(categories))))
        start += len(places)
        yield Column(column["name"], places, categories is not None, categories or ())


def _spelt(column: Column, known: Array | None) -> tuple[Column, list[str]]:
    """The column with the pipeline's own values, and the target's categories that it lacks."""
    values = [] if known is None else [v for v in known.tolist() if v == v and v is not None]
    if not column.is_categorical:
        require(
            known is None or (len(values) <= 2 and not any(isinstance(v, str) for v in values)),
            f"It encodes {column.name!r} as categories, but the target reads that column as "
            "numbers. List it in data.categorical.",
        )
        return replace(column, values=values if len(values) == 2 else ()), []
    spelling = {_key(value): value for value in values} | {str(value): value for value in values}
    texts = any(isinstance(value, str) for value in values or map(_key, column.values))
    spelt = [
        spelling.get(name, spelling.get(_key(name), name if texts else _key(name)))
        for name in column.values
    ]
    new = [name for name, value in zip(column.values, spelt, strict=True) if value not in values]
    return replace(column, values=spelt), [] if known is None else new


def _key(value: Any) -> Any:
    """The same for TRUE, True, 1 and 1.0, and for texts that differ only in case."""
    text = str(value).strip().casefold()
    with suppress(ValueError):
        return float({"true": "1", "false": "0"}.get(text, text))
    return text


def _uses(step: Any, names: Sequence[str]) -> Iterator[tuple[str, Array | None]]:
    """Each column that is not dropped, and then each that is encoded, with its categories."""
    step = getattr(step, "best_estimator_", step)
    if hasattr(step, "steps"):
        parts = [part for _, part in step.steps if part not in (None, "passthrough")]
        for index, part in enumerate(parts):
            yield from (use for use in _uses(part, names) if not index or use[1] is not None)
            with suppress(AttributeError, ValueError):
                names = list(part.get_feature_names_out(names))
    elif hasattr(step, "transformers_"):
        uses: list[tuple[str, Array | None]] = []
        for _, part, chosen in step.transformers_:
            if part != "drop":
                uses += _uses(part, _selected(names, chosen))
        yield from sorted(uses, key=lambda use: use[1] is not None)
    else:
        categories = getattr(step, "categories_", [None] * len(names))
        for name, known in zip(names, categories, strict=False):
            yield name, known
            if known is not None:  # an earlier ColumnTransformer puts its own name in front
                yield name.rpartition("__")[2], known


def _selected(names: Sequence[str], chosen: Any) -> list[str]:
    """The names that a ColumnTransformer's selection stands for: names, positions or a mask."""
    import pandas as pd  # slow to import

    series = pd.Series(list(names), index=list(names))
    parts = [chosen.start, chosen.stop] if isinstance(chosen, slice) else np.ravel(chosen)
    by_name = any(isinstance(part, str) for part in parts)
    selection = chosen if isinstance(chosen, slice) else list(parts)
    return list((series.loc if by_name else series.iloc)[selection])
