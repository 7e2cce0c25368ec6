"""What happened to each test row, as a table that other runs can be paired with."""

import csv
from pathlib import Path

from robust_transfer.contracts import Task
from robust_transfer.evaluation import Report
from robust_transfer.text import csv_safe


def write_outcomes(path: Path, task: Task, report: Report) -> None:
    """One line a row. A column that was not computed is left out."""
    outputs = report.outputs
    columns: dict[str, list[object]] = {"row": list(range(len(task)))}
    if task.classes is None:
        columns |= {"label": task.y.tolist(), "prediction": outputs[:, 0].tolist()}
    else:
        names = [csv_safe(name) for name in task.classes]
        predicted = outputs.argmax(dim=1) if outputs.shape[1] > 1 else (outputs[:, 0] > 0).long()
        for column, indices in (("label", task.y), ("prediction", predicted)):
            columns[column] = [names[index] for index in indices.tolist()]
    for column, level in (("wrong", "clean"), ("broken", "attacked"), ("certified", "certified")):
        if getattr(report, f"{level}_error") is not None:
            columns[column] = getattr(report, column).int().tolist()
    columns |= {f"{level}_loss": values.tolist() for level, values in report.losses.items()}
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])
