"""Keeping the labelled rows out of the unlabelled ones, whichever dataset supplied them."""

from dataclasses import replace

import torch

from robust_transfer.bounds.independence import row_keys
from robust_transfer.contracts import Tasks
from robust_transfer.errors import require
from robust_transfer.experiment.prepare.screening_copies import equal_by_chance
from robust_transfer.theory.negligible import could_shift_bracket


def without_labelled_rows(tasks: Tasks) -> Tasks:
    """The tasks, less the unlabelled rows that equal a test, validation or training row.

    It reads every one of those rows, streamed ones too, since afterwards would be too late.
    """
    rows = tasks.unlabelled
    if rows is None:
        return tasks
    if rows.x.dtype == torch.uint8 and tasks.train.x.is_floating_point():
        low, high = map(float, tasks.train.extremes().aminmax())
        require(  # in other units, they would teach nonsense and hide copies of test rows
            low > -0.01 and high < 1.01,
            f"data.unlabelled holds bytes, which stand for x / 255, but the labelled rows run from "
            f"{low:g} to {high:g}. Give both as bytes, or both as floats in the same units.",
        )
    keys, kept, counts = row_keys(rows), torch.ones(len(rows), dtype=torch.bool), {}
    labelled = {"training": tasks.train, "validation": tasks.validation, "test": tasks.test}
    for use, task in labelled.items():
        if task and (use == "training" or task.x is not tasks.train.x):
            copies = torch.isin(keys, row_keys(task))
            counts[use], kept = int(copies.sum()), kept & ~copies
    found = ", ".join(f"{count:,} equal a {use} row" for use, count in counts.items() if count)
    require(kept.any(), f"data.unlabelled holds only copies of labelled rows: {found}.")
    note = f"There are {int(kept.sum()):,} unlabelled rows."
    if kept.all():
        return replace(tasks, notes=(*tasks.notes, f"{note} None equals a labelled row."))
    warning = f"{int((~kept).sum()):,} of the {len(rows):,} unlabelled rows are left out: {found}."
    tasks = replace(tasks, notes=(*tasks.notes, note), warnings=(*tasks.warnings, warning))
    return replace(_paid_for(tasks) if counts.get("test") else tasks, unlabelled=rows.select(kept))


def _paid_for(tasks: Tasks) -> Tasks:
    """Widen the bracket, or add a caveat, for test rows that equal unlabelled ones by chance.

    Leaving out a true copy restores independence. Leaving out a row that is equal by chance does
    the opposite, because the test rows then decide what the model learns from.
    """
    assert tasks.unlabelled is not None
    rows = len(tasks.test)
    count = equal_by_chance(tasks.test, tasks.unlabelled, tasks.described_inputs)
    if not could_shift_bracket(count / rows, rows):
        note = f"About {count} test rows equal an unlabelled row by chance, so the bracket is "
        notes = (*tasks.notes, *[f"{note}widened by their share."] * bool(count))
        return replace(tasks, notes=notes, doubtful_share=tasks.doubtful_share + count / rows)
    caveat = (
        f"About {count:,} of the {rows:,} test rows equal an unlabelled row by chance, as the "
        "features take few values. Leaving those unlabelled rows out makes training depend on "
        "the test rows, so the test figures may be biased and no bound is marked as guaranteed."
    )
    return replace(tasks, caveats=(*tasks.caveats, caveat), warnings=(*tasks.warnings, caveat))
