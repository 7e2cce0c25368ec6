"""Which baselines a run has, and the settings of each."""

from typing import Any

from robust_transfer.config.convert import Converter
from robust_transfer.config.layers import Layer, merge
from robust_transfer.contracts import (
    Algorithm,
    BaselineCandidate,
    FromAuxiliary,
    FromScratch,
    Situation,
)
from robust_transfer.contracts.algorithm_abilities import HasBaselines
from robust_transfer.errors import require
from robust_transfer.experiment.prepare.defaults import algorithms, name_in, without_blanks
from robust_transfer.experiment.prepare.job import Job
from robust_transfer.experiment.prepare.ranking import settings_of


def baseline_changes(job: Job, situation: Situation) -> dict[str, Layer]:
    """What each baseline changes, by label.

    The algorithms offer default baselines. Those that the config lists replace them, and each
    starts from the default with the same label. A config that only drops some keeps the rest.
    """
    offered, listed = _offered(job, situation), job.config.baselines
    if listed is None or (listed and all(changes is None for changes in listed.values())):
        listed = {label: {} for label in offered if label not in (listed or {})}
    layers = {}
    for label, changes in listed.items():
        if changes is None:
            continue
        prefix = f"baselines.{label}."
        folders = {
            key.removeprefix(prefix): folder
            for key, folder in job.layer.folders.items()
            if key.startswith(prefix)
        }
        offer = offered.get(label, {})
        if name_in(changes.get("algorithm")) not in (None, name_in(offer.get("algorithm"))):
            # The offer's other settings were chosen for its own algorithm.
            offer = {key: value for key, value in offer.items() if key == "auxiliary"}
        layer = Layer.of(offer)
        layers[label] = layer.under(Layer(changes, folders)) if changes else layer
        require(layers[label].values, f"baselines.{label} changes nothing.")
    return layers


def _offered(job: Job, situation: Situation) -> dict[str, Any]:
    """The default baselines: other algorithms that volunteer, then this algorithm's own."""
    algorithm = job.config.algorithm
    offered: dict[str, Any] = {}
    for entry in () if isinstance(algorithm, BaselineCandidate) else algorithms(job.registry):
        if issubclass(entry.cls, BaselineCandidate):
            for label, changes in entry.cls.as_baselines(situation, job.setup).items():
                offered.setdefault(label, merge(dict(changes), {"algorithm": {"name": entry.name}}))
    if isinstance(algorithm, HasBaselines):
        offered |= algorithm.baselines(job.tasks.sources, job.setup)
    return offered


def baseline_settings(job: Job, changes: Layer) -> Layer:
    """The run's settings under a baseline's changes."""
    for key in ("threat", "seed", "baselines", "tracking", "experiment"):
        require(key not in changes.values, f"it must share the run's `{key}` to be comparable.")
    own = dict(job.layer.values)
    ranking, algorithm = settings_of(job), job.registry.name_of(job.config.algorithm)
    alike = name_in(changes.values.get("algorithm")) in (None, algorithm)
    if not (ranking and ranking.keep and alike) or {"auxiliary", "data"} & changes.values.keys():
        own.pop("ranking", None)
    names = {  # spelt out, so that the changes can set a key without naming its component
        key: job.registry.name_of(getattr(job.config, key))
        for key in ("representation", "loss", "regularizer", "algorithm", "attack")
        if key == "algorithm" or key in changes.values
    }
    inherited = Layer(names).under(without_blanks(Layer(own, job.layer.folders)))
    if _starts_from_nothing(job, inherited.under(changes)):
        own.pop("auxiliary", None)
        if isinstance(job.config.representation, FromAuxiliary):
            own.pop("representation", None)
        inherited = Layer(names).under(without_blanks(Layer(own, job.layer.folders)))
    return inherited.under(changes).under(Layer({"baselines": {}}))


def _starts_from_nothing(job: Job, settings: Layer) -> bool:
    converter = Converter(job.registry, settings.folders)
    algorithm = converter.convert(settings.resolved()["algorithm"], Algorithm, "algorithm")
    return isinstance(algorithm, FromScratch) and algorithm.from_scratch
