"""From a config to a checked job. Every mistake that can be found before training is found here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from robust_transfer.config.convert import Converter, check_keys
from robust_transfer.config.layers import ConfigSource, Layer, read
from robust_transfer.config.schema import Config
from robust_transfer.contracts import Dataset, RunOutline, Setup, Tasks, Threat
from robust_transfer.errors import InputError, require
from robust_transfer.experiment.checks import check_job, check_tasks
from robust_transfer.experiment.provenance import fingerprint
from robust_transfer.experiment.screening import screen
from robust_transfer.randomness import isolated, stream
from robust_transfer.registry import Registry, discover


@dataclass(frozen=True, eq=False)
class Job:
    """A run that is ready to start."""

    config: Config
    layer: Layer
    """The settings as the user gave them."""
    tasks: Tasks
    setup: Setup
    registry: Registry
    warnings: tuple[str, ...] = ()
    baselines: Mapping[str, "Job"] = field(default_factory=dict)

    def outline(self, facts: Mapping[str, Any] | None = None) -> RunOutline:
        return RunOutline(
            algorithm=self.registry.name_of(self.config.algorithm),
            setup=self.setup,
            kind=self.tasks.train.kind,
            sources=len(self.tasks.sources),
            delta=self.config.evaluation.delta,
            tolerance=self.config.evaluation.tolerance,
            sampling=self.tasks.sampling,
            facts=facts or {},
        )


def prepare(
    source: ConfigSource, overrides: Sequence[str] = (), plugins: Sequence[str | Path] = ()
) -> Job:
    return prepare_layer(read(source, overrides), discover(plugins))


def prepare_layer(layer: Layer, registry: Registry) -> Job:
    job = _job(layer, registry, _load_tasks(layer, registry))
    baselines = {
        label: _baseline(job, label, changes) for label, changes in _baseline_layers(job).items()
    }
    return replace(job, baselines=baselines)


def _load_tasks(layer: Layer, registry: Registry) -> Tasks:
    values, convert = layer.resolved(), Converter(registry, layer.folders).convert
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


def _defaults(tasks: Tasks, threat: Threat) -> dict[str, Any]:
    """The components that suit the data."""
    return {
        "representation": "cnn" if len(tasks.train.shape) == 3 else "mlp",
        "loss": "squared" if tasks.train.kind == "regression" else "logistic",
        "regularizer": "l2",
        "algorithm": "mtrl" if tasks.sources else "scratch",
        "attack": getattr(threat, "training_attack", "pgd"),
        "evaluation": {"attacks": ["auto"], "certifiers": ["auto"]},
    }


def _job(layer: Layer, registry: Registry, tasks: Tasks) -> Job:
    converter = Converter(registry, layer.folders)
    threat = converter.convert(layer.resolved()["threat"], Threat, "threat")
    given = Layer(
        {
            key: value
            for key, value in layer.values.items()
            if value not in (None, {}) or key == "baselines"
        }
    )
    config: Config = converter.build(
        Config, Layer(_defaults(tasks, threat)).under(given).resolved(), ""
    )
    if hasattr(threat, "for_tasks"):
        config = replace(config, threat=threat.for_tasks(tasks))
    setup = Setup(
        config.threat,
        config.attack,
        config.loss,
        config.representation,
        config.regularizer,
        config.head,
    )
    warnings = (*registry.problems, *tasks.warnings, *check_job(config, setup, tasks, registry))
    return Job(config, layer, tasks, setup, registry, tuple(dict.fromkeys(warnings)))


def _baseline_layers(job: Job) -> dict[str, Layer]:
    """The user's baselines, each on top of the algorithm's own of that label; else the latter."""
    algorithm, chosen = job.config.algorithm, job.config.baselines
    offered = (
        algorithm.baselines(job.tasks.sources, job.setup) if hasattr(algorithm, "baselines") else {}
    )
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
            layer = Layer.of(offered.get(label, {}))
            layers[label] = layer.under(Layer(changes, folders)) if changes else layer
            require(layers[label].values, f"baselines.{label} changes nothing.")
    return layers


def _baseline(job: Job, label: str, changes: Layer) -> Job:
    try:
        for key in ("threat", "seed", "baselines", "tracking", "experiment"):
            require(key not in changes.values, f"it must share the run's `{key}` to be comparable.")
        defaults = Layer(_defaults(job.tasks, job.config.threat))
        layer, tasks = (
            defaults.under(job.layer).under(changes).under(Layer({"baselines": {}})),
            job.tasks,
        )
        if "data" in changes.values:
            tasks = _load_tasks(layer, job.registry)
            require(
                fingerprint([tasks.train, tasks.test])
                == fingerprint([job.tasks.train, job.tasks.test]),
                "its `data` changes the target's rows, so it is not comparable.",
            )
        return _job(layer, job.registry, tasks)
    except InputError as error:
        raise type(error)(f"baselines.{label}: {error}") from error
