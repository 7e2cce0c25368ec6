"""From `key=a,b,c` arguments to points that are all checked before any of them runs."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from robust_transfer.config.layers import Layer, parse_override
from robust_transfer.contracts.algorithm_abilities import TrainsOnSources
from robust_transfer.errors import InputError, require
from robust_transfer.experiment.prepare import Job, prepare_layer
from robust_transfer.experiment.prepare.provenance import code_digest, fingerprint
from robust_transfer.experiment.running.saved_job import input_digests
from robust_transfer.registry import discover
from robust_transfer.tracking.location import redact
from robust_transfer.training.digest import digest

MAX_POINTS = 10_000
_SHARED_KEYS = ("experiment", "tracking")
_REPORTED_MISTAKES = 5


@dataclass(frozen=True)
class Point:
    """One checked run. It holds no data, so that it can be sent to another process."""

    settings: Mapping[str, str]
    """What sets it apart from the others, as the user typed it."""
    layer: Layer
    plugins: tuple[Path, ...]
    key: str
    """A hash of its settings, data, auxiliary models and code."""
    kin: str
    """A value shared by points that are likely to have the same source stage."""
    devices: int
    gpu: bool
    """Whether it would use a GPU that it found."""

    @property
    def name(self) -> str:
        return redact(" ".join(f"{key}={value}" for key, value in self.settings.items()))


@dataclass(frozen=True)
class Grid:
    points: tuple[Point, ...]
    experiment: str
    tracking_uri: str | None
    run_name: str | None
    wants_gpu: bool
    warnings: tuple[str, ...]


def split_values(text: str) -> list[str]:
    """Split at commas, but for those inside brackets or quotes."""
    values, depth, quote = [""], 0, ""
    for character in text:
        if quote:
            quote = "" if character == quote else quote
        elif character in "'\"" and values[-1].rstrip()[-1:] in "[{:,":
            quote = character
        elif character == "," and not depth:
            values.append("")
            continue
        else:
            depth += (character in "[{(") - (character in "]})")
        values[-1] += character
    require(not depth and not quote, f"The brackets or quotes of {text!r} do not match.")
    return [value.strip() for value in values]


def split_arguments(arguments: Sequence[str]) -> tuple[list[str], dict[str, list[str]]]:
    """The overrides that have one value, and the values of each key that has several."""
    fixed, axes, seen = [], {}, set()
    for argument in arguments:
        key, equals, text = (part.strip() for part in argument.partition("="))
        require(equals and key, f"{argument!r} must have the form key=a,b,c, such as seed=0,1,2.")
        require(key not in seen, f"{key} is given twice.")
        seen.add(key)
        if len(values := split_values(text)) == 1:
            fixed.append(argument)
            continue
        require(all(values), f"{key} has an empty value in {text!r}. Put no space after a comma.")
        require(
            key.partition(".")[0] not in _SHARED_KEYS,
            f"{key} cannot be swept: a sweep's runs share one store and one experiment.",
        )
        axes[key] = values
    return fixed, axes


def combinations(axes: Mapping[str, Sequence[str]]) -> list[dict[str, str]]:
    product = itertools.product(*axes.values())
    rows = [dict(zip(axes, row, strict=True)) for row in itertools.islice(product, MAX_POINTS + 1)]
    require(len(rows) <= MAX_POINTS, f"The sweep has more than {MAX_POINTS:,} points.")
    return rows


def validate(
    base: Layer,
    rows: Iterable[Mapping[str, str]],
    plugins: Sequence[str | Path] = (),
    fixed: Sequence[str] = (),
) -> Grid:
    """Prepare each row of settings on top of the base, and name every kind of mistake at once.

    The `fixed` overrides join each row's own. Shorter keys go first, so that `attack.steps`
    reaches whichever `attack` a row names.
    """
    registry = discover(plugins)
    files = tuple(owner.path for owner in registry.owners if owner.path)
    points: dict[str, Point] = {}
    mistakes: dict[str, str] = {}
    warnings: dict[str, None] = {}
    gpu = False
    for settings in rows:
        swept = [f"{key}={value}" for key, value in settings.items()]
        try:
            layer = base
            for override in sorted([*fixed, *swept], key=_depth):
                layer = layer.under(parse_override(override))
            job = prepare_layer(layer, registry)
            trainer = job.config.trainer
            require(trainer.num_nodes == 1, "Each run of a sweep stays on one node.")
            hardware = (trainer.devices, trainer.accelerator != "cpu")
            point = Point(settings, layer, files, job_key(job), _kin(job), *hardware)
            if twin := points.get(point.key):
                raise InputError(f"It is the same run as {twin.name}.")
        except InputError as error:
            mistakes.setdefault(str(error), " ".join(swept) or "the config")
            continue
        points[point.key], gpu = point, gpu or trainer.accelerator in ("gpu", "cuda")
        warnings.update(dict.fromkeys(job.warnings))
    lines = [f"at {where}: {mistake}" for mistake, where in mistakes.items()]
    require(not lines, "Nothing was run.\n  " + "\n  ".join(lines[:_REPORTED_MISTAKES]))
    require(points, "There is nothing to run.")
    config = job.config
    return Grid(
        tuple(points.values()),
        *(config.experiment, config.tracking.uri, config.tracking.run_name, gpu, tuple(warnings)),
    )


def _depth(override: str) -> int:
    """`attack`, then `attack.name`, then `attack.steps`."""
    key = override.partition("=")[0].strip()
    return 2 * key.count(".") - key.endswith(".name")


def job_key(job: Job) -> str:
    return digest((input_digests(job), code_digest(job.registry)))[:32]


def _kin(job: Job) -> str:
    config = job.config
    source = config.algorithm.source if isinstance(config.algorithm, TrainsOnSources) else None
    parts = (config.seed, config.threat, config.representation, config.loss, source)
    return digest((parts, fingerprint(job.tasks.sources)))
