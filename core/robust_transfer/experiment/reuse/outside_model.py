"""Evaluating a model that was trained elsewhere, as a tracked run with no training."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from torch import nn

from robust_transfer.auxiliary import Library
from robust_transfer.config.convert import Converter
from robust_transfer.config.layers import ConfigSource, Layer, read
from robust_transfer.config.schema import Config
from robust_transfer.contracts import Dataset
from robust_transfer.errors import InputError, require
from robust_transfer.experiment.prepare import Job, load_tasks
from robust_transfer.experiment.prepare.building import library_of, situation_of
from robust_transfer.experiment.prepare.defaults import with_defaults, without_blanks
from robust_transfer.experiment.prepare.streamed import fully_checked
from robust_transfer.experiment.prepare.teachers import require_gradients
from robust_transfer.experiment.results.result import Result
from robust_transfer.experiment.reuse.reevaluation import evaluation_job, track_evaluation
from robust_transfer.experiment.running.decision import settle
from robust_transfer.experiment.running.saving import store_model
from robust_transfer.nn import is_affine
from robust_transfer.registry import Registry, discover

_TRAINING_KEYS = (
    *("algorithm", "representation", "regularizer", "head", "attack"),
    *("ranking", "bounds", "baselines"),
)
_UNKNOWN_HISTORY = (
    "Nothing is known of the rows that the model was trained or tuned on. If some of them are "
    "among the test rows, the figures are too good."
)
_ALL_CLASSES = "If the data lack some of the model's classes, list all of those in data.classes."


def evaluate_config(
    config: ConfigSource,
    overrides: Sequence[str] = (),
    *,
    plugins: Sequence[str | Path] = (),
    progress: bool = False,
) -> Result:
    """Attack and certify the config's `model` on its data. The run holds a copy of the model."""
    job, model = _prepared(read(config, overrides), discover(plugins))
    doubts: list[str] = []
    decision = settle(job, model, doubts)
    model = decision.applied_to(model) if decision else model
    job = replace(job, warnings=(*job.warnings, *doubts))
    from robust_transfer.tracking.store import Store  # slow to import, so mistakes come first

    def write_model(folder: Path) -> None:
        store_model(folder, job, model, decision, trained=False)

    store, origin = Store(job.config.tracking.uri), job.library.models[0].name
    name, links = f"{origin} evaluation", {"outside_model": origin}
    return track_evaluation(
        store, job, model, decision, name, links, write_model, progress, job.tasks.notes
    )


def _prepared(given: Layer, registry: Registry) -> tuple[Job, nn.Module]:
    layer = _for_evaluation(without_blanks(given), registry)
    tasks = fully_checked(load_tasks(layer, registry))
    require(len(tasks.test), "`evaluate` needs test rows, and the data's split leaves none.")
    library = library_of(layer, registry, tasks)
    require_gradients(library.models, registry)
    model = _only_model(library)
    known = len(library.seen.digests) > 0
    caveats = (*library.caveats, *library.narrowings, *[_UNKNOWN_HISTORY] * (not known))
    tasks = replace(tasks, caveats=(*tasks.caveats, *caveats))
    if names := tasks.described_inputs.names:
        order = f"A model with no names for its features gets them as {', '.join(names[:30])}"
        tasks = replace(tasks, notes=(*tasks.notes, order + ("." if len(names) <= 30 else ", ...")))

    converter = Converter(registry, layer.folders)
    situation = situation_of(layer, registry, tasks, library)
    settings = with_defaults(layer, situation, converter, "auxiliary")
    config: Config = converter.build(Config, settings.resolved(), "")
    job = evaluation_job(config, layer, tasks, registry, is_affine(model))
    warnings = [*job.warnings, *library.warnings, *library.caveats]
    warnings += [f"{narrowing} {_ALL_CLASSES}" for narrowing in library.narrowings]
    warnings += library.if_kept
    if ignored := [key for key in _TRAINING_KEYS if given.values.get(key)]:
        hint = " The attacks are those of evaluation.attacks." * ("attack" in ignored)
        warnings.append(f"Nothing is trained, so {', '.join(ignored)} had no effect.{hint}")
    if config.trainer.ranks > 1:
        warnings.append("`evaluate` uses one device, whatever trainer.devices says.")
    return replace(job, warnings=tuple(warnings), library=library), model


def _for_evaluation(given: Layer, registry: Registry) -> Layer:
    """Without what only training uses, and with `model` read as the one auxiliary model."""
    require(
        len({"model", "auxiliary"} & given.values.keys()) == 1,
        "`evaluate` needs one model in the config, such as `model: {onnx: net.onnx}` or "
        "`model: {factory: 'nets:build', weights: net.pt}`. It may be called `auxiliary` instead.",
    )

    def renamed(key: str) -> str:
        return f"auxiliary{key[5:]}" if key.partition(".")[0] == "model" else key

    values = {renamed(k): v for k, v in given.values.items() if k not in _TRAINING_KEYS}
    layer = Layer(values, {renamed(key): folder for key, folder in given.folders.items()})
    layer = layer.under(Layer({"bounds": [], "baselines": {}}))
    if "data" in values:
        data = Converter(registry, layer.folders).convert(layer.resolved()["data"], Dataset, "data")
        if hasattr(data, "test_only"):
            layer = Layer({"data": {"name": registry.name_of(data), "test_only": True}}).under(
                layer
            )
    return layer


def _only_model(library: Library) -> nn.Module:
    require(len(library.models) == 1, f"`evaluate` takes one model, not {len(library.models)}.")
    model = library.models[0]
    if model.body is None:
        raise InputError("`evaluate` needs a trained model. To train one on sources, use `run`.")
    if model.head is None:
        raise InputError(f"{model.mismatch} {_ALL_CLASSES} To train a new head, use `run`.")
    return nn.Sequential(model.inputs, model.body, model.head).eval().requires_grad_(False)
