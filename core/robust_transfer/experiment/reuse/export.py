"""A stored model as ONNX, with its encoding described beside it."""

import json
import logging
import shutil
import tempfile
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robust_transfer.adapter import full_precision
from robust_transfer.contracts import Task
from robust_transfer.errors import InputError, require
from robust_transfer.evaluation.subject import placement
from robust_transfer.experiment.reuse.encoding import describe_encoding
from robust_transfer.experiment.reuse.loading import model_folder
from robust_transfer.experiment.reuse.plugin_files import Plugins
from robust_transfer.experiment.reuse.predictor import Predictor
from robust_transfer.nn import Normalize, chain

CHECKED_ROWS = 65
TOLERANCE = 1e-4
"""The largest difference allowed, as a share of the largest output (or of 1, if that is more)."""


def export(
    source: str | Path,
    target: Path,
    *,
    rows: Any = None,
    tracking_uri: str | None = None,
    plugins: Plugins = (),
) -> dict[str, Any]:
    """Write `model.onnx`, `encoding.json` and the model's own files. Returns what was checked.

    onnxruntime must agree with the model on `rows`, or else on random rows in the training
    range. Otherwise nothing is written.
    """
    absent = [name for name in ("onnx", "onnxscript", "onnxruntime") if not find_spec(name)]
    require(not absent, f"export needs {', '.join(absent)}: pip install 'robust-transfer[onnx]'")
    require(
        not target.exists() or (target.is_dir() and not any(target.iterdir())),
        f"{target} already exists. Name a new or an empty folder.",
    )
    with (
        model_folder(source, tracking_uri, plugins) as (folder, trusted),
        tempfile.TemporaryDirectory() as scratch,
    ):
        predictor = Predictor.open(folder, plugins, trusted)
        require(
            not predictor.description.get("smoothed"),
            "A smoothed model cannot be exported: it draws noise and stops by a statistical test, "
            "and its certificates do not hold for the network alone. Serve it with `predict` or "
            "MLflow. For the network alone, export the run of "
            "`evaluate RUN_ID evaluation.certifiers=[auto]`.",
        )
        x = _random_rows(predictor) if rows is None else predictor.read(rows).x
        x = Task("check", x, x, None).inputs().to(placement(predictor.model, x)[1])
        # The digests of the training rows stay behind, since an export is made to be handed on.
        left = shutil.ignore_patterns("rows.safetensors", "model.onnx*")
        staged = shutil.copytree(folder, Path(scratch, "model"), ignore=left)
        _write_onnx(predictor, x, staged / "model.onnx")
        check = {
            "rows": len(x),
            "largest_difference": _compare(predictor, x, staged / "model.onnx"),
        }
        document = {**describe_encoding(predictor, x.dtype), "check": check}
        text = json.dumps(document, indent=1, ensure_ascii=False)
        (staged / "encoding.json").write_text(text, encoding="utf-8")
        shutil.copytree(staged, target, dirs_exist_ok=True)
    return check


class _Outputs(nn.Module):
    """The model, followed by what `predict` does with its outputs."""

    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        self.model, self.classes = predictor.model, len(predictor.classes or ())
        self.shift = predictor.decision.shift if predictor.decision else 0.0

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        scores = self.model(x).reshape(x.shape[0], -1)
        if not self.classes:
            return (scores,)
        if self.classes > 2:
            return scores, scores.softmax(dim=1), scores.argmax(dim=1)
        logits = torch.cat([torch.zeros_like(scores), scores + self.shift], dim=1)
        return scores, logits.softmax(dim=1), (scores[:, 0] > 0).long()


def _write_onnx(predictor: Predictor, x: Tensor, path: Path) -> None:
    names = ["scores", "probabilities", "class_index"] if predictor.classes else ["prediction"]
    log = logging.getLogger("torch.onnx")
    level = log.level
    try:
        log.setLevel(logging.ERROR)  # it lists every optional package that is not installed
        with warnings.catch_warnings(action="ignore"), full_precision():
            torch.onnx.export(
                _captured(_Outputs(predictor).eval(), torch.cat([x[:1]] * 3)),
                f=path,
                input_names=["x"],
                output_names=names,
                dynamic_shapes=({0: "rows"},),
                dynamo=True,
                external_data=False,
                verbose=False,
            )
    except Exception as error:  # it runs the code of any layer that a user brought
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(f"torch cannot turn this model into ONNX: {cause}") from error
    finally:
        log.setLevel(level)


def _captured(model: nn.Module, x: Tensor) -> "torch.export.ExportedProgram":
    """The model for any number of rows. Only the slower, strict capture sees through `len(x)`."""
    any_rows = ({0: torch.export.Dim("rows")},)
    try:
        return torch.export.export(model, (x,), dynamic_shapes=any_rows, strict=False)
    except RuntimeError:
        return torch.export.export(model, (x,), dynamic_shapes=any_rows, strict=True)


def _compare(predictor: Predictor, x: Tensor, path: Path) -> float:
    """The largest difference from the model, on one row alone and then on batches."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    try:
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        parts = [session.run(None, {"x": b.numpy()}) for b in (x[:1], *x[1:].split(256)) if len(b)]
    except Exception as error:  # onnxruntime's errors share no other base class
        raise InputError(f"onnxruntime cannot run the exported model: {error}") from error
    scores, *rest = (np.concatenate(output) for output in zip(*parts, strict=True))
    expected = predictor.outputs(x)
    difference = float(np.abs(scores - expected).max())
    allowed = TOLERANCE * max(1.0, float(np.abs(expected).max()))
    agree = difference <= allowed
    if rest:
        agree = agree and np.abs(rest[0] - predictor.probabilities(x)).max() <= allowed
    require(
        agree,
        f"The ONNX model differs from the stored one (its outputs by up to {difference:.3g}), so "
        "nothing was written.",
    )
    return difference


def _random_rows(predictor: Predictor) -> Tensor:
    """Uniform in the training range. For a model that stored none, around its inputs' mean."""
    ends, first = predictor.description.get("range"), chain(predictor.model)[0]
    if ends:
        low, high = torch.tensor(ends)
    elif isinstance(first, Normalize):
        low, high = first.mean - 2 * first.deviation, first.mean + 2 * first.deviation
    else:
        low, high = torch.zeros(1), torch.ones(1)
    generator = torch.Generator().manual_seed(0)
    shares = torch.rand(CHECKED_ROWS, *predictor.inputs.shape, generator=generator)
    rows: Tensor = low + (high - low) * shares
    return rows
