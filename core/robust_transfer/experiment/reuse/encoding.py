"""`encoding.json`: how to feed an exported model and read its outputs, without this package."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from robust_transfer.contracts import ExplainsEncoding
from robust_transfer.experiment.reuse.new_rows import reader_of
from robust_transfer.experiment.reuse.predictor import Predictor

FORMAT = 1


def describe_encoding(predictor: Predictor, dtype: torch.dtype) -> dict[str, Any]:
    description, inputs = predictor.description, predictor.inputs
    columns = inputs.encoding.get("columns")
    features = [{"column": name} for name in inputs.names or ()]
    return {
        "format": FORMAT,
        "input": {
            "name": "x",
            "type": str(dtype).removeprefix("torch."),
            "shape": ["rows", *inputs.shape],
        },
        "steps": [*_steps(predictor), "Do not standardise the values: the model does that."],
        "features": [each for c in columns for each in _features(c)] if columns else features,
        "settings": {key: value for key, value in inputs.encoding.items() if key != "columns"},
        "training_range": description.get("range"),
        "outputs": _outputs(predictor),
        "labels": description.get("labels") or description["classes"],
        "decision": description.get("decision"),
        "threat": description["threat"],
    }


def _steps(predictor: Predictor) -> Sequence[str]:
    inputs = predictor.inputs
    reader = reader_of(predictor.description["dataset"], predictor.registry)
    if isinstance(reader, ExplainsEncoding):
        return reader.explain_encoding(inputs)
    if "columns" in inputs.encoding:
        case = "matters" if inputs.encoding["match_case"] else "and a final full stop do not matter"
        return [
            "Each entry of `features` gives one number of the input, in order.",
            "An entry without `equals` is the number in that column.",
            "An entry with `equals` is 1 if the column holds that category, and 0 otherwise. So a "
            "new category is 0 in all of its column's entries.",
            f"In a category, letter case {case}. Spare spaces are dropped, TRUE is the same as 1, "
            "FALSE as 0, and 5.0 as 5.",
            "If the cell is empty, or among `settings.missing_values`, use the entry's "
            "`if_missing`. Where that is null, the model cannot take the row.",
        ]
    steps = ["Give each row as the run's data held it, arranged to `input.shape`."]
    if inputs.encoding.get("layout") == "channels_last":
        steps.append("The run's images had their channels last. Move them first.")
    if inputs.encoding.get("bytes") is True:
        steps.append("Divide bytes by 255.")
    return steps


def _features(column: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    name, fill = column["name"], column["fill"]
    if column["categories"] is None:
        yield {"column": name, "if_missing": fill}
    for index, category in enumerate(column["categories"] or ()):
        filled = None if fill is None else int(index == fill)
        yield {"column": name, "equals": category, "if_missing": filled}


def _outputs(predictor: Predictor) -> dict[str, str]:
    if not predictor.classes:
        return {"prediction": "(rows, 1): the predicted value, in the label's units."}
    scores = "(rows, classes): the logits."
    if len(predictor.classes) == 2:
        scores = "(rows, 1): above 0 for the second label. Any decision threshold is included."
    return {
        "scores": scores,
        "probabilities": "(rows, classes): in the order of `labels`. No threshold changes them.",
        "class_index": "(rows,): the predicted class, as a position in `labels`, counted from 0.",
    }
