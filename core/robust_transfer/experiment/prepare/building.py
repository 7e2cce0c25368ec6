"""From a config to a checked job. Every mistake that can be found before training is found here."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import get_type_hints

from robust_transfer.auxiliary import Library, gather
from robust_transfer.config.auxiliary import AuxiliaryConfig
from robust_transfer.config.convert import Converter, check_keys
from robust_transfer.config.evaluation import EvaluationConfig
from robust_transfer.config.layers import ConfigSource, Layer, read
from robust_transfer.config.runtime import TrackingConfig, TrainerConfig
from robust_transfer.config.schema import Config
from robust_transfer.contracts import (
    Dataset,
    FromAuxiliary,
    NeedsHeldOutTasks,
    Setup,
    Situation,
    Tasks,
    Threat,
)
from robust_transfer.contracts.algorithm_abilities import uses_auxiliary, uses_unlabelled
from robust_transfer.errors import InputError, require
from robust_transfer.experiment.prepare.baselines import baseline_changes, baseline_settings
from robust_transfer.experiment.prepare.checks import check_job, check_tasks
from robust_transfer.experiment.prepare.defaults import (
    algorithms,
    default_algorithms,
    known_keys,
    name_in,
    with_defaults,
    without_blanks,
)
from robust_transfer.experiment.prepare.held_out_tasks import hold_out, load_holding_out
from robust_transfer.experiment.prepare.job import Job
from robust_transfer.experiment.prepare.provenance import fingerprint
from robust_transfer.experiment.prepare.ranking import check_ranking
from robust_transfer.experiment.prepare.screening import screen
from robust_transfer.experiment.prepare.streamed import with_streaming_notes
from robust_transfer.experiment.prepare.teachers import (
    advice_on_teachers,
    builds_on_auxiliary,
    require_gradients,
)
from robust_transfer.experiment.prepare.threats import (
    fit_threat,
    threat_advice,
    with_rounding_doubts,
)
from robust_transfer.experiment.prepare.units import bytes_fit_domain, with_bytes_as_they_are
from robust_transfer.experiment.prepare.unlabelled import without_labelled_rows
from robust_transfer.experiment.reuse.loading import stored_model
from robust_transfer.lazy.workers import default_workers
from robust_transfer.registry import Registry, discover


def prepare(
    source: ConfigSource, overrides: Sequence[str] = (), plugins: Sequence[str | Path] = ()
) -> Job:
    return prepare_layer(read(source, overrides), discover(plugins))


def prepare_layer(layer: Layer, registry: Registry) -> Job:
    return prepare_tasks(layer, registry, load_tasks(layer, registry))


def prepare_tasks(layer: Layer, registry: Registry, tasks: Tasks) -> Job:
    """The job for tasks that are already loaded.

    A config that names no algorithm gets the most suitable one that accepts all of its settings.
    """
    try:
        return _default_job(layer, registry, tasks)
    except InputError as error:
        if "shape" not in tasks.advice or "shape" not in str(error):
            raise
        raise type(error)(f"{error} {tasks.advice['shape']}") from error


def _default_job(layer: Layer, registry: Registry, tasks: Tasks) -> Job:
    library = library_of(layer, registry, tasks)
    situation, settings = (
        situation_of(layer, registry, tasks, library),
        layer.values.get("algorithm"),
    )

    def with_baselines(algorithm_name: str | None) -> Job:
        job = _job(layer, registry, tasks, library, algorithm_name)
        changes = baseline_changes(job, situation)
        baselines = {label: _baseline(job, label, each) for label, each in changes.items()}
        return replace(job, baselines=baselines, warnings=(*job.warnings, *advice_on_teachers(job)))

    refusals = []
    for entry in default_algorithms(situation, registry) if name_in(settings) is None else ():
        try:
            return with_baselines(entry.name)
        except InputError as error:
            refusals.append((len(list(known_keys(settings, entry.cls))), error))
    if refusals:  # that of the algorithm that the settings were most likely meant for
        raise max(reversed(refusals), key=lambda refusal: refusal[0])[1]
    return with_baselines(None)


def load_tasks(
    layer: Layer, registry: Registry, bytes_as_is: bool | None = None, held_out: int | None = None
) -> Tasks:
    """`bytes_as_is` keeps the units of a stored model. None leaves them to the threat's domain.

    `held_out` is the number of source tasks to hold out. None: as many as the bounds need.
    """
    values, convert = layer.resolved(), Converter(registry, layer.folders).convert
    require("study" not in values, "This config is a study: give it to `robust-transfer study`.")
    check_keys(values, [f.name for f in fields(Config)])
    for key in ("data", "threat"):
        require(
            values.get(key) is not None,
            f"The config needs `{key}`. See `robust-transfer configs quickstart`.",
        )
    threat = convert(values["threat"], Threat, "threat")  # fail before a long read
    seed, dataset = (
        convert(values.get("seed", 0), int, "seed"),
        convert(values["data"], Dataset, "data"),
    )
    held_out = _tasks_for_bounds(layer, registry) if held_out is None else held_out
    tasks = load_holding_out(dataset, seed, held_out)
    check_tasks(tasks, registry.name_of(dataset))
    if held_out:
        tasks = hold_out(tasks, seed, held_out, auxiliary_sources(layer, registry))
    trainer = convert(values.get("trainer") or {}, TrainerConfig, "trainer")
    workers = default_workers(trainer.devices) if trainer.workers is None else trainer.workers
    tasks = without_labelled_rows(with_streaming_notes(screen(tasks), workers))
    as_is = bytes_fit_domain(tasks, threat) if bytes_as_is is None else bytes_as_is
    return with_bytes_as_they_are(tasks) if as_is else tasks


def auxiliary_sources(layer: Layer, registry: Registry) -> list[str]:
    """The source tasks that auxiliary models are to be trained on."""
    convert, given = Converter(registry, layer.folders).convert, layer.resolved().get("auxiliary")
    entries = convert(given or [], tuple[AuxiliaryConfig, ...], "auxiliary")
    return [name for entry in entries for name in entry.sources or ()]


def _tasks_for_bounds(layer: Layer, registry: Registry) -> int:
    values, convert = layer.resolved(), Converter(registry, layer.folders).convert
    bounds = convert(values.get("bounds") or [], get_type_hints(Config)["bounds"], "bounds")
    needy = [bound for bound in bounds if isinstance(bound, NeedsHeldOutTasks)]
    if not needy:
        return 0
    given = values.get("evaluation")
    own = {k: v for k, v in given.items() if k == "delta"} if isinstance(given, Mapping) else {}
    evaluation = convert({"attacks": [], "certifiers": [], **own}, EvaluationConfig, "evaluation")
    return max(bound.held_out_tasks(evaluation.delta) for bound in needy)


def library_of(layer: Layer, registry: Registry, tasks: Tasks) -> Library:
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


def situation_of(layer: Layer, registry: Registry, tasks: Tasks, library: Library) -> Situation:
    convert = Converter(registry, layer.folders).convert
    threat = convert(layer.resolved()["threat"], Threat, "threat")
    given = frozenset(without_blanks(layer).values)
    inputs = tasks.described_inputs
    return Situation(
        tasks.sources, tasks.train, inputs, threat, library.models, given, tasks.unlabelled
    )


def _job(
    layer: Layer,
    registry: Registry,
    tasks: Tasks,
    library: Library,
    algorithm_name: str | None = None,
) -> Job:
    converter, situation = (
        Converter(registry, layer.folders),
        situation_of(layer, registry, tasks, library),
    )
    tasks = replace(tasks, caveats=tuple(dict.fromkeys([*tasks.caveats, *library.caveats])))
    settings = with_defaults(layer, situation, converter, algorithm_name)
    config: Config = converter.build(Config, settings.resolved(), "")
    algorithm, threat = config.algorithm, config.threat
    fitted = fit_threat(threat, tasks)
    config = replace(config, threat=fitted.threat)
    if kept := builds_on_auxiliary(algorithm, config.representation):
        require_gradients(library.models, registry)
    if bound := isinstance(config.representation, FromAuxiliary):
        config = replace(config, representation=config.representation.for_auxiliary(library.models))
    setup = Setup(
        config.threat,
        config.attack,
        config.loss,
        config.representation,
        config.regularizer,
        config.head,
        library.models,
        {entry.name: entry.cls for entry in registry.entries if entry.kind == "objective"},
        tasks.unlabelled if uses_unlabelled(algorithm) else None,
    )
    warnings = [*registry.problems, *tasks.warnings, *library.warnings, *library.caveats]
    warnings += library.if_kept if kept else ()
    if library.models and not (bound or uses_auxiliary(algorithm)):
        warnings.append(
            f"The algorithm {registry.name_of(algorithm)!r} does not use the auxiliary models. "
            f"Use {_users_of_auxiliary(registry)}, or a representation that is built from them."
        )
    warnings += check_job(config, setup, tasks, registry)
    tasks = with_rounding_doubts(config.threat, tasks)
    unique = tuple(dict.fromkeys([*warnings, *tasks.warnings, *threat_advice(threat, tasks)]))
    job = Job(config, layer, tasks, setup, registry, unique, {}, library, fitted.saw_target)
    check_ranking(job)
    return job


def _users_of_auxiliary(registry: Registry) -> str:
    entries = algorithms(registry)
    return ", ".join(e.name for e in entries if getattr(e.cls, "uses_auxiliary", False))


def _baseline(job: Job, label: str, changes: Layer) -> Job:
    try:
        layer, tasks = baseline_settings(job, changes), job.tasks
        if "data" in changes.values:
            tasks = load_tasks(layer, job.registry, held_out=len(tasks.held_out_tasks))
            require(
                fingerprint([tasks.train, tasks.test or tasks.train])
                == fingerprint([job.tasks.train, job.tasks.test or job.tasks.train]),
                "its `data` changes the target's rows, so it is not comparable.",
            )
        same = "auxiliary" in layer.values and not {"auxiliary", "data"} & changes.values.keys()
        library = job.library if same else library_of(layer, job.registry, tasks)
        other = _job(layer, job.registry, tasks, library)
        # A baseline learns every held-out task again only if its own settings ask for that.
        cheap = tuple(b for b in other.config.bounds if not isinstance(b, NeedsHeldOutTasks))
        bounds = other.config.bounds if "bounds" in changes.values else cheap
        return replace(other, config=replace(other.config, bounds=bounds))
    except InputError as error:
        raise type(error)(
            f"baselines.{label}: {error} To go without this baseline, set baselines.{label}=null."
        ) from error
