"""From a config to a checked job. Every mistake that can be found before training is found here."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from robust_transfer.auxiliary import Library, gather
from robust_transfer.config.auxiliary import AuxiliaryConfig
from robust_transfer.config.convert import Converter, check_keys
from robust_transfer.config.layers import ConfigSource, Layer, read
from robust_transfer.config.runtime import TrackingConfig
from robust_transfer.config.schema import Config
from robust_transfer.contracts import Algorithm, Dataset, Setup, Tasks, Threat
from robust_transfer.errors import InputError, require
from robust_transfer.experiment.prepare.checks import check_job, check_tasks
from robust_transfer.experiment.prepare.job import Job
from robust_transfer.experiment.prepare.provenance import fingerprint
from robust_transfer.experiment.prepare.ranking import check_ranking, settings_of
from robust_transfer.experiment.prepare.screening import screen
from robust_transfer.experiment.reuse.loading import stored_model
from robust_transfer.randomness import isolated, stream
from robust_transfer.registry import Registry, discover


def prepare(
    source: ConfigSource, overrides: Sequence[str] = (), plugins: Sequence[str | Path] = ()
) -> Job:
    return prepare_layer(read(source, overrides), discover(plugins))


def prepare_layer(layer: Layer, registry: Registry) -> Job:
    job = _job(layer, registry, load_tasks(layer, registry))
    baselines = {
        label: _baseline(job, label, changes) for label, changes in _baseline_layers(job).items()
    }
    return replace(job, baselines=baselines)


def load_tasks(layer: Layer, registry: Registry) -> Tasks:
    values, convert = layer.resolved(), Converter(registry, layer.folders).convert
    require("study" not in values, "This config is a study: give it to `robust-transfer study`.")
    check_keys(values, [f.name for f in fields(Config)])
    for key in ("data", "threat"):
        require(
            values.get(key) is not None,
            f"The config needs `{key}`. See `robust-transfer configs quickstart`.",
        )
    convert(values["threat"], Threat, "threat")  # fail before a long read
    seed, dataset = (
        convert(values.get("seed", 0), int, "seed"),
        convert(values["data"], Dataset, "data"),
    )
    with isolated(seed, "data"):
        tasks: Tasks = dataset.load(stream(seed, "data"))
    check_tasks(tasks, registry.name_of(dataset))
    return screen(tasks)


def _defaults(tasks: Tasks, threat: Threat, library: Library) -> dict[str, Any]:
    """The components that suit the data."""
    return {
        "representation": "cnn" if len(tasks.train.shape) == 3 else "mlp",
        "loss": "squared" if tasks.train.kind == "regression" else "logistic",
        "regularizer": "l2",
        "algorithm": "arerm" if library.models else "mtrl" if tasks.sources else "scratch",
        "attack": getattr(threat, "training_attack", "pgd"),
        "evaluation": {"attacks": ["auto"], "certifiers": ["auto"]},
    }


def _library(layer: Layer, registry: Registry, tasks: Tasks) -> Library:
    values, convert = layer.resolved(), Converter(registry, layer.folders).convert
    if values.get("auxiliary") in (None, {}):
        return Library()
    entries = convert(values["auxiliary"], tuple[AuxiliaryConfig, ...], "auxiliary")
    uri = convert(values.get("tracking") or {}, TrackingConfig, "tracking").uri
    plugins = [owner.path for owner in registry.owners if owner.path]
    folders = [path for key, path in layer.folders.items() if key.startswith("auxiliary")]
    return gather(
        entries, tasks, lambda run, store: stored_model(run, store or uri, plugins), folders
    )


def _job(layer: Layer, registry: Registry, tasks: Tasks, library: Library | None = None) -> Job:
    converter = Converter(registry, layer.folders)
    threat = converter.convert(layer.resolved()["threat"], Threat, "threat")
    library = library or _library(layer, registry, tasks)
    tasks = replace(tasks, caveats=tuple(dict.fromkeys([*tasks.caveats, *library.caveats])))
    given = Layer(
        {
            key: value
            for key, value in layer.values.items()
            if value not in (None, {}) or key == "baselines"
        }
    )
    defaults = _defaults(tasks, threat, library)
    chosen = Layer(defaults).under(given).resolved()["algorithm"]
    algorithm = converter.convert(chosen, Algorithm, "algorithm")
    if hasattr(algorithm, "defaults"):
        preferred = algorithm.defaults(tasks.train, threat, library.models)
        if "representation" in given.values:  # the attack was chosen for the other representation
            preferred.pop("attack", None)
        own = preferred.pop("algorithm", {})  # and these for the usual kind of representation
        if own and _name(given.values.get("representation")) in (None, defaults["representation"]):
            defaults["algorithm"] = {"name": registry.name_of(algorithm), **own}
        defaults |= preferred
    config: Config = converter.build(Config, Layer(defaults).under(given).resolved(), "")
    if hasattr(threat, "for_tasks"):
        config = replace(config, threat=threat.for_tasks(tasks))
    bind = getattr(config.representation, "for_auxiliary", None)
    if bind:
        config = replace(config, representation=bind(library.models))
    setup = Setup(
        config.threat,
        config.attack,
        config.loss,
        config.representation,
        config.regularizer,
        config.head,
        library.models,
    )
    warnings = [*registry.problems, *tasks.warnings, *library.warnings, *library.caveats]
    if library.models and not (bind or getattr(algorithm, "uses_auxiliary", False)):
        warnings.append(
            f"The algorithm {registry.name_of(algorithm)!r} does not use the auxiliary models. "
            "Use arerm, psat or finetune, or else representation=pretrained."
        )
    warnings += check_job(config, setup, tasks, registry)
    unique = tuple(dict.fromkeys(warnings))
    job = Job(config, layer, tasks, setup, registry, unique, library=library)
    check_ranking(job)
    return job


def _name(component: Any) -> Any:
    return component.get("name") if isinstance(component, Mapping) else component


def _baseline_layers(job: Job) -> dict[str, Layer]:
    """The user's baselines, each on top of the algorithm's own of that label; else the latter."""
    algorithm, chosen = job.config.algorithm, job.config.baselines
    offered = (
        algorithm.baselines(job.tasks.sources, job.setup) if hasattr(algorithm, "baselines") else {}
    )
    models = job.setup.auxiliary
    usable = models and all(model.head is not None for model in models)
    if usable and job.registry.name_of(algorithm) != "auxiliary":
        offered = {"auxiliary": {"algorithm": "auxiliary"}, **offered}
    if chosen is None:
        chosen = {label: {} for label in offered}
    layers = {}
    for label, changes in chosen.items():
        if changes is not None:
            prefix = f"baselines.{label}."
            folders = {
                k.removeprefix(prefix): v
                for k, v in job.layer.folders.items()
                if k.startswith(prefix)
            }
            offer = offered.get(label, {})
            if _name(changes.get("algorithm")) not in (None, _name(offer.get("algorithm"))):
                # The offer's other settings were chosen for its own algorithm.
                offer = {key: value for key, value in offer.items() if key == "auxiliary"}
            layer = Layer.of(offer)
            layers[label] = layer.under(Layer(changes, folders)) if changes else layer
            require(layers[label].values, f"baselines.{label} changes nothing.")
    return layers


def _inherited(job: Job, changes: Layer) -> Layer:
    """The run's settings, with the names of the components that a baseline changes spelt out."""
    own = dict(job.layer.values)
    ranking, algorithm = settings_of(job), job.registry.name_of(job.config.algorithm)
    alike = _name(changes.values.get("algorithm")) in (None, algorithm)
    if not (ranking and ranking.keep and alike) or {"auxiliary", "data"} & changes.values.keys():
        own.pop("ranking", None)
    if _name(changes.values.get("algorithm")) == "scratch":  # it must start from nothing
        own.pop("auxiliary", None)
        if hasattr(job.config.representation, "for_auxiliary"):
            own.pop("representation", None)
    names = {
        key: job.registry.name_of(getattr(job.config, key))
        for key in ("representation", "loss", "regularizer", "algorithm", "attack")
        if key == "algorithm" or key in changes.values
    }
    given = {key: value for key, value in own.items() if value not in (None, {})}
    return Layer(names).under(Layer(given, job.layer.folders))


def _baseline(job: Job, label: str, changes: Layer) -> Job:
    try:
        for key in ("threat", "seed", "baselines", "tracking", "experiment"):
            require(key not in changes.values, f"it must share the run's `{key}` to be comparable.")
        layer, tasks = _inherited(job, changes).under(changes), job.tasks
        layer = layer.under(Layer({"baselines": {}}))
        if "data" in changes.values:
            tasks = load_tasks(layer, job.registry)
            require(
                fingerprint([tasks.train, tasks.test])
                == fingerprint([job.tasks.train, job.tasks.test]),
                "its `data` changes the target's rows, so it is not comparable.",
            )
        same = "auxiliary" in layer.values and not {"auxiliary", "data"} & changes.values.keys()
        return _job(layer, job.registry, tasks, job.library if same else None)
    except InputError as error:
        raise type(error)(
            f"baselines.{label}: {error} To go without this baseline, set baselines.{label}=null."
        ) from error
