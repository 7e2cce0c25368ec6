"""What happened to each test row, as a table that other runs can be paired with."""

import csv
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from robust_transfer.contracts import Tasks
from robust_transfer.evaluation import Report
from robust_transfer.text import csv_safe


def write_outcomes(path: Path, tasks: Tasks, report: Report) -> None:
    """One line a row. A column that was not computed is left out."""
    task, outputs = tasks.test, report.outputs
    columns: dict[str, list[object]] = {"row": list(range(len(task)))}
    if task.classes is None:
        columns |= {"label": task.y.tolist(), "prediction": outputs[:, 0].tolist()}
    else:
        names = [csv_safe(name) for name in task.classes]
        predicted = outputs.argmax(dim=1) if outputs.shape[1] > 1 else (outputs[:, 0] > 0).long()
        for column, indices in (("label", task.y), ("prediction", predicted)):
            columns[column] = [names[index] for index in indices.tolist()]
    if report.votes:
        for row in report.votes.abstained.nonzero()[:, 0].tolist():
            columns["prediction"][row] = ""
    for column, level in (("wrong", "clean"), ("broken", "attacked"), ("certified", "certified")):
        if getattr(report, f"{level}_error") is not None:
            columns[column] = getattr(report, column).int().tolist()
    columns |= {f"{level}_loss": values.tolist() for level, values in report.losses.items()}
    _write(path, columns | _whereabouts(tasks, "test"))


def write_split(path: Path, tasks: Tasks) -> None:
    """Which of the target's rows went to training, validation and testing, if the dataset says."""
    parts = [_whereabouts(tasks, use) for use in tasks.positions]
    if parts:
        _write(path, {name: [cell for part in parts for cell in part[name]] for name in parts[0]})


def _whereabouts(tasks: Tasks, use: str) -> dict[str, list[object]]:
    """Columns that join the rows of one part of the split back to the user's data."""
    if use not in tasks.positions:
        return {}
    at = tasks.positions[use].numpy()
    found = {name: np.asarray(values)[at] for name, values in tasks.origins.items()}
    columns: dict[str, list[object]] = {
        name: [csv_safe(str(cell)) for cell in cells.tolist()]
        for name, cells in (found or {"file_row": at}).items()
    }
    return columns | {"split": [use] * len(at)}


def _write(path: Path, columns: Mapping[str, list[object]]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])
