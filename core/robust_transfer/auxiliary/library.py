"""From the config's entries to auxiliary models that fit the target."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import nn

from robust_transfer.adapter import Adapted, full_precision
from robust_transfer.auxiliary.anatomy import divide
from robust_transfer.auxiliary.calling import callable_on
from robust_transfer.auxiliary.classes import Mismatch, guessed_order, narrowing, output_map
from robust_transfer.auxiliary.inputs import input_layers
from robust_transfer.auxiliary.origins import Found, OpenRun, find
from robust_transfer.auxiliary.overlap import SeenRows, overlap_caveat, reordered_features
from robust_transfer.config.auxiliary import AuxiliaryConfig
from robust_transfer.contracts import Auxiliary, Tasks
from robust_transfer.errors import InputError, choices, require
from robust_transfer.nn import unknown_layers
from robust_transfer.nn.affine import linear_layer
from robust_transfer.randomness import isolated

_PROBED_ROWS = 8
_LARGE_INPUT = 2**15  # values; a model of such images is slow, so it is tried on fewer


@dataclass(frozen=True, eq=False)
class Library:
    models: tuple[Auxiliary, ...] = ()
    warnings: tuple[str, ...] = ()
    caveats: tuple[str, ...] = ()
    seen: SeenRows = field(default_factory=SeenRows)
    """The rows that the models are known to have been trained on."""
    narrowings: tuple[str, ...] = ()
    """For each model that has more classes than the target, a sentence that says so."""
    if_kept: tuple[str, ...] = ()
    """Warnings that matter only if the models become part of the run's model."""


def gather(
    entries: Sequence[AuxiliaryConfig], tasks: Tasks, open_run: OpenRun, folders: Sequence[Path]
) -> Library:
    """Load every entry, and try it on some of the target's training rows."""
    models: list[Auxiliary] = []
    warnings: list[str] = []
    caveats, narrowings, if_kept, seen = [], [], [], SeenRows()
    for index, entry in enumerate(entries):
        key = f"auxiliary.{index}" if len(entries) > 1 else "auxiliary"
        try:
            with isolated(0, key), torch.inference_mode(False), full_precision():
                if entry.sources is not None:
                    models += _to_be_trained(entry, tasks, key)
                    continue
                found = _with_history(find(entry, open_run, folders, tasks), entry, tasks)
                model, doubts, narrowed, later = _fitted_to_target(entry, found, tasks, key)
        except InputError as error:
            raise InputError(f"{key}: {error}") from error
        models.append(model)
        narrowings += [narrowed] if narrowed else []
        warnings += [f"{key} ({found.name}) {doubt}" for doubt in doubts]
        if_kept += [f"{key} ({found.name}) {doubt}" for doubt in later]
        if found.seen is not None:
            seen += found.seen
            caveats.append(overlap_caveat(found.name, found.seen, tasks))
    return Library(
        tuple(models),
        tuple(warnings),
        tuple(filter(None, caveats)),
        seen,
        tuple(narrowings),
        tuple(if_kept),
    )


def _with_history(found: Found, entry: AuxiliaryConfig, tasks: Tasks) -> Found:
    """A model from `load` carries the names of its features and the rows that it learnt from."""
    if found.seen is not None:
        return found
    models = [model for model in (found.module, entry.model) if isinstance(model, nn.Module)]
    return replace(
        found,
        features=found.features or reordered_features(found.module, tasks.described_inputs),
        seen=sum(map(SeenRows.carried_by, models), SeenRows()),
    )


def _to_be_trained(entry: AuxiliaryConfig, tasks: Tasks, key: str) -> list[Auxiliary]:
    by_name = {task.name: task for task in tasks.sources}
    require(by_name, "it is to be trained on source tasks, but the data has none.")
    names = list(by_name) if entry.sources == ("all",) else list(entry.sources or ())
    require(names, "sources is empty.")
    models = []
    for name in names:
        require(name in by_name, f"there is no source task {name!r}. {choices(name, by_name)}")
        task, head, mismatch = by_name[name], None, None
        try:
            regression = task.classes is None
            matrix = output_map(entry, task.outputs, task.classes, regression, tasks.train)
            head = linear_layer(matrix, torch.zeros(len(matrix)))
        except Mismatch as error:
            mismatch = f"{key} (the source {name!r}): {error}"
        models.append(Auxiliary(name, nn.Sequential(), None, head, name, mismatch))
    return models


@torch.no_grad()
def _fitted_to_target(
    entry: AuxiliaryConfig, found: Found, tasks: Tasks, key: str
) -> tuple[Auxiliary, list[str], str | None, list[str]]:
    """The model, its doubts, its narrowing, and the doubts that matter only if a run keeps it."""
    inputs, doubts = input_layers(entry, found, tasks)
    x = inputs(tasks.train.inputs(torch.linspace(0, len(tasks.train) - 1, _PROBED_ROWS).long()))
    x = x[::4] if x[0].numel() > _LARGE_INPUT else x
    found = found if found.no_gradient else callable_on(found, x, entry, tasks.train)
    module, outputs = found.module, found.module(x.clone()).reshape(len(x), -1)
    body, last, obstacle = divide(module, x, found.recipe)
    if found.check and isinstance(module, Adapted) and module.calling.link:
        found.check(Adapted(module.model, replace(module.calling, link=None)), x)
    elif found.check:
        found.check(nn.Sequential(body, last), x)
    head, mismatch, narrowed = None, None, None
    try:
        if found.returns == "features":
            raise Mismatch("it is a feature extractor, with no classes of its own.")
        matrix = output_map(entry, outputs.shape[1], found.classes, found.regression, tasks.train)
        bias = torch.zeros(outputs.shape[1]) if last.bias is None else last.bias
        head = linear_layer(matrix @ last.weight, matrix @ bias)
        narrowed = narrowing(found.name, matrix)
    except Mismatch as error:
        mismatch = f"{key} ({found.name}): {error}"

    doubts += found.doubts
    if head is not None and (guess := guessed_order(entry, found.classes, tasks.train)):
        doubts.append(guess)
    if entry.factory and entry.weights is None and entry.model is None:
        doubts.append("has no `weights` file, so it keeps whatever weights its factory gives it.")
    if_kept = []
    if found.recipe is not None and (unknown := unknown_layers(body)):
        loading = {
            "live": "Nothing can build it again, so the run's model will not load: "
            "give `factory: module:callable` beside it.",
            "factory": "Loading the run's model will need its factory.",
            "timm": "Loading the run's model will need timm.",
            "huggingface": "Loading the run's model will need transformers.",
            "onnx": "It is attacked all the same.",
        }[next(iter(found.recipe))]
        if_kept.append(
            f"cannot be read as known layers ({obstacle or ', '.join(unknown)}), so the built-in "
            f"certifiers may certify nothing. {loading}"
        )
    no_gradient = found.no_gradient and f"{key}: {found.no_gradient}"
    model = Auxiliary(found.name, inputs, body, head, None, mismatch, no_gradient)
    return model, doubts, narrowed, if_kept
