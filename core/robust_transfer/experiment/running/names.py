"""Names of runs. The MLflow UI cuts a long name short, so what differs comes first."""

from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from robust_transfer.config.layers import Layer, walk
from robust_transfer.contracts import HasEps
from robust_transfer.experiment.prepare.checks import trainings_of
from robust_transfer.experiment.prepare.job import Job
from robust_transfer.experiment.prepare.provenance import as_params, resolved_config
from robust_transfer.tracking.location import as_text

if TYPE_CHECKING:
    from robust_transfer.tracking.store import Store

_UNNAMED = ("experiment", "tracking", "baselines")
_MOST_SETTINGS, _LONGEST_VALUE = 3, 40


def _main_settings(job: Job) -> str:
    """The name of a run that has no other to differ from."""
    config, name_of = job.config, job.registry.name_of
    eps = config.threat.eps if isinstance(config.threat, HasEps) else None
    threat = name_of(config.threat) + (f"={eps:.3g}" if isinstance(eps, float) else "")
    stages = trainings_of(config.algorithm)
    objectives = {str(stage.objective) for stage in stages}
    traits = [job.setup.objective_traits(stage.objective) for stage in stages]
    plain_attack = any(each.plain_loss == "attacked" for each in traits)
    training = (
        objectives.pop() if len(objectives) == 1 and not plain_attack else name_of(config.attack)
    )
    attacks = "+".join(map(name_of, config.evaluation.attacks))
    parts = [name_of(config.representation), training, threat, f"seed={config.seed}"]
    parts += [f"attacks={attacks or 'none'}"] * (attacks != "auto")
    return " ".join((name_of(config.algorithm), *parts))


def name_in_experiment(job: Job, store: "Store") -> str:
    """How the job differs from the experiment's latest run and from its first, then its method."""
    own = as_params(resolved_config(job.config, job.layer, job.registry))
    given, keys = as_params(job.layer.values), list[str]()
    for other in store.latest_and_first(job.config.experiment):
        differing = _differing(own, other.data.params)
        asked = [key for key in differing if key in given or key.removesuffix(".name") in given]
        keys += asked or differing
    if not keys:
        return _main_settings(job)
    method = job.registry.name_of(job.config.algorithm)
    settings = {k: given.get(k, own[k]) for k in keys if k != "algorithm.name"}
    words = [*_words(settings), method]
    return " ".join([method, *words[:-1]] if "algorithm.name" in keys else words)


def evaluation_name(changes: Iterable[Layer], origin: str) -> str:
    settings = {key: value for each in changes for key, value in as_params(each.values).items()}
    return " ".join([*_words(settings), f"evaluation of {origin}"])


def _differing(own: Mapping[str, Any], theirs: Mapping[str, str]) -> list[str]:
    """Where a component differs, its name says so, and its settings are left out."""
    keys = [k for k, v in own.items() if k in theirs and as_text(v, 6000) != theirs[k]]
    replaced = tuple(key.removesuffix("name") for key in keys if key.endswith(".name"))
    keys = [key for key in keys if key.endswith(".name") or not key.startswith(replaced)]
    return [key for key in keys if not key.startswith(_UNNAMED)]


def _words(settings: Mapping[str, Any]) -> list[str]:
    """Such as `eps=0.1` for `threat.eps`, or `attacks=mine+pgd`."""
    words = []
    for key, value in settings.items():
        if not key.startswith(_UNNAMED):
            section, _, rest = key.removesuffix(".name").partition(".")
            text = PurePath(str(value)).name if rest == "path" else _brief(value)
            words.append(f"{rest or section}={text[:_LONGEST_VALUE]}")
    return words[:_MOST_SETTINGS]


def _brief(value: Any) -> str:
    if isinstance(value, list):
        return "+".join(map(_brief, value)) or "none"
    if isinstance(value, Mapping):
        return " ".join(str(v) if k == "name" else f"{k}={v}" for k, v in walk(value))
    return str(value)
