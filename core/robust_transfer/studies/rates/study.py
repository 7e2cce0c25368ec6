"""One quantity varied over a grid, with replicates: their rate, held against theory's."""

import logging
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from robust_transfer.config.layers import ConfigSource, Layer, walk
from robust_transfer.errors import InputError, choices, require
from robust_transfer.experiment import Result
from robust_transfer.experiment.prepare import Job, prepare_layer
from robust_transfer.experiment.running.lifecycle import ending, interruptible
from robust_transfer.experiment.running.progress import showing
from robust_transfer.files import write_atomically
from robust_transfer.reports import store_page
from robust_transfer.studies.rates.curves import Study, curve_of
from robust_transfer.studies.rates.design import Design, Series, read_design
from robust_transfer.studies.rates.figure import draw_rates
from robust_transfer.studies.rates.replicates import Sample, Sampler
from robust_transfer.studies.rates.slopes import overall
from robust_transfer.studies.sweeps.grid import Grid, validate
from robust_transfer.studies.sweeps.nested import Placement, nested_runs
from robust_transfer.tracking.location import redact
from robust_transfer.tracking.run import TrackedRun
from robust_transfer.tracking.store import Store
from robust_transfer.training.digest import digest

Samples = dict[str, list[Sample]]
"""For each `Series.key`, a sample at each value."""
_MOST_WARNINGS = 10
_NOT_THE_RUNS = ("trainer.", "study.replicates", "study.slope", "study.tolerance", "study.towards")
"""Settings that may change while a study keeps the runs that it has."""
_log = logging.getLogger("robust_transfer")


def study(
    config: ConfigSource,
    overrides: Sequence[str] = (),
    *,
    plugins: Sequence[str | Path] = (),
    placement: Placement | None = None,
    progress: bool = False,
) -> Study:
    """Measure the curves that the config's `study` describes, and log them on a parent run."""
    design, placement = read_design(config, overrides, plugins), placement or Placement()
    if design.tracked:
        result = _of_runs(design, plugins, placement, progress)
    else:
        require(
            placement == Placement(),
            "--jobs and --slurm are for studies of a run's metric. Measures take one process.",
        )
        result = _of_measures(design, progress)
    for warning in result.warnings:
        _log.warning("%s", warning)
    return result


def _job(design: Design, series: Series, index: int) -> Job:
    layer = series.layers[index]
    if not design.tracked:
        layer = layer.under(Layer({"baselines": {}}))
    try:
        return prepare_layer(layer, design.registry)
    except InputError as error:
        point = " ".join(f"{key}={value}" for key, value in series.settings[index].items())
        raise type(error)(f"at {point}: {error}") from error


def _sharing(design: Design) -> list[list[Series]]:
    """The series and those that they divide by, grouped by their settings."""
    groups: dict[str, list[Series]] = {}
    references = [series.reference for series in design.series if series.reference]
    for series in (*design.series, *references):
        groups.setdefault(series.key, []).append(series)
    return list(groups.values())


def _of_measures(design: Design, progress: bool) -> Study:
    """The parent run is made last, since some mistakes show only in a trained model."""
    axis, groups = design.axis, _sharing(design)
    places = [(group, index) for group in groups for index in range(len(axis.values))]
    doubts = []
    for group, index in places:
        job = _job(design, group[0], index)
        doubts += _doubts(job)
        require(
            job.config.trainer.precision == "32-true",
            "Measures train in single precision. For trainer.precision, study a run's metric.",
        )
    if job.library.models:  # a model that saw none of one split's test rows may have seen another's
        reseeded = job.layer.under(Layer({"seed": job.config.seed + 1}))
        doubts += _doubts(prepare_layer(reseeded, design.registry))
    store, samples = Store(job.config.tracking.uri), Samples()
    with interruptible():
        with showing(progress) as shown, tempfile.TemporaryDirectory() as cache:
            sampler = Sampler(axis.replicates, Path(cache))
            for group, index in places:
                labels, value = ", ".join(each.label for each in group), axis.values[index]
                shown.show(f"{labels}: {axis.replicates} replicates at {axis.vary}={value}")
                measures = list({name: None for each in group for name in each.claim.quantities})
                bounds = [each.claim.bound for each in group if each.claim.bound]
                data_only = all(key.startswith("data.") for key in group[0].settings[index])
                learning = labels if data_only else f"{labels} {value}"
                sample = sampler.sample(_job(design, group[0], index), measures, bounds, learning)
                samples.setdefault(group[0].key, []).append(sample)
        result = _conclude(design, samples, doubts, [])
        given = job.config.tracking.run_name
        parent = store.start(job.config.experiment, given or design.name, {}, exact=bool(given))
        with ending(parent):
            result = _publish(parent, result)
            if parent.flush():
                store_page(store, parent.id)
    return result


def _doubts(job: Job) -> list[str]:
    """Generated rows are fresh and independent, and may be too few to test on by design."""
    harmless = job.tasks.warnings if job.tasks.truth is not None else ()
    return [warning for warning in job.warnings if warning not in harmless]


def _of_runs(
    design: Design, plugins: Sequence[str | Path], placement: Placement, progress: bool
) -> Study:
    """Every replicate is a nested run. Given again, the study does only what is missing."""
    axis, groups = design.axis, _sharing(design)
    job = _job(design, groups[0][0], 0)
    seeds = [str(job.config.seed + offset) for offset in range(axis.replicates)]
    grids = [
        validate(lead.base, [{**at, "seed": s} for at in lead.settings for s in seeds], plugins)
        for lead, *_ in groups
    ]
    points = tuple(
        replace(point, settings={"series": group[0].label, **point.settings})
        if groups[1:]
        else point
        for group, grid in zip(groups, grids, strict=True)
        for point in grid.points
    )
    require(
        len({point.key for point in points}) == len(points),
        "Two series have a run in common, but not all. Give them the same `set` and `scale`, or "
        "make them differ at every point.",
    )
    kept = [(k, v) for k, v in _settings(design).items() if not k.startswith(_NOT_THE_RUNS)]
    identity, name = digest(sorted(kept))[:32], job.config.tracking.run_name or design.name
    points = tuple(replace(each, settings={**each.settings, "study": name}) for each in points)
    grid: Grid = replace(grids[0], points=points)
    # Which metrics a run has is known only afterwards, so one run goes ahead of the others.
    first = replace(grid, points=points[:1], warnings=())
    with nested_runs(first, name, identity, placement, progress=progress) as (_, (outcome,)):
        if outcome.result:
            _sample_of([outcome.result], groups[0])
    with nested_runs(grid, name, identity, placement, progress=progress) as (parent, outcomes):
        failed = [outcome for outcome in outcomes if outcome.result is None]
        failures = [f"{outcome.point.name}: {outcome.error}" for outcome in failed]
        lost = {outcome.point.settings["seed"] for outcome in failed}
        if len(seeds) - len(lost) < 3:
            raise ChildProcessError(f"Fewer than 3 replicates finished. {failures[0]}")
        results = [o.result for o in outcomes if o.result and o.point.settings["seed"] not in lost]
        count, samples = len(seeds) - len(lost), Samples()
        for place, start in enumerate(range(0, len(results), count)):
            group = groups[place // len(axis.values)]
            sample = _sample_of(results[start : start + count], group)
            samples.setdefault(group[0].key, []).append(sample)
        result = _conclude(design, samples, [], failures)
        result = _publish(parent, result)
    return result


def _sample_of(results: Sequence[Result], group: Sequence[Series]) -> Sample:
    sample = Sample({}, warnings=[warning for result in results for warning in result.warnings])
    for name in (name for each in group for name in each.claim.quantities):
        for result in results:
            require(
                result.metrics.get(name) is not None,
                f"The run {result.run_id} has no metric {name}. {choices(name, result.metrics)}",
            )
        sample.values[name] = [result.metrics[name] for result in results]
    sample.bounds = [record for result in results for record in result.bounds]
    return sample


def _settings(design: Design) -> dict[str, Any]:
    """As the user gave them, so values from the environment stay references."""
    leaves = walk(design.layer.values)
    return {key: redact(str(value)) for key, value in leaves if not key.startswith("tracking.")}


def _conclude(
    design: Design, samples: Mapping[str, list[Sample]], doubts: list[str], failures: list[str]
) -> Study:
    found = [curve_of(series, design.axis, samples) for series in design.series]
    curves, every = [curve for curve, _ in found], [s for each in samples.values() for s in each]
    others = list(dict.fromkeys([*doubts, *(text for each in every for text in each.warnings)]))
    warnings = [*(warning for _, own in found for warning in own), *others[:_MOST_WARNINGS]]
    if rest := others[_MOST_WARNINGS:]:
        warnings.append(f"The replicates gave {len(rest)} more warnings.")
    checked = [sample.disagreement for sample in every if sample.disagreement is not None]
    return Study(
        vary=design.axis.vary,
        replicates=len(curves[0].points[0].replicates),
        verdict=overall(curve.verdict for curve in curves),
        summary=" ".join(f"{curve.label}: {curve.verdict}; {curve.reason}." for curve in curves),
        series=curves,
        warnings=list(dict.fromkeys(warnings)),
        failures=failures,
        settings=_settings(design),
        disagreement=max(checked, default=None),
    )


def _publish(parent: TrackedRun, result: Study) -> Study:
    """A metric's step is its point's place on the grid."""
    result = replace(result, run_id=parent.id, link=parent.link, store=parent.store)
    parent.describe(result.summary)
    parent.set_tags({"verdict": result.verdict, "summary": result.summary})
    parent.log_params({k: v for k, v in result.settings.items() if k not in _NOT_THE_RUNS})
    for curve in result.series:
        prefix = f"study/{curve.label.replace('/', ' ')}"
        for step, point in enumerate(curve.points):
            lower, upper = point.interval
            figures = {"x": point.x, "mean": point.mean, "lower": lower, "upper": upper}
            figures |= {} if point.bound is None else {"bound": point.bound}
            parent.log_metrics({f"{prefix}/{k}": v for k, v in figures.items()}, step)
        slopes = {"predicted_slope": curve.predicted_slope, "bound_slope": curve.bound_slope}
        if curve.slope:
            slopes["slope"] = curve.slope.value
            slopes["slope_lower"], slopes["slope_upper"] = curve.slope.interval
        parent.log_metrics({f"{prefix}/{k}": v for k, v in slopes.items() if v is not None})
    write_atomically(parent.artifacts / "study.json", result.to_json())
    draw_rates(parent.artifacts / "rate.png", result)
    return result
