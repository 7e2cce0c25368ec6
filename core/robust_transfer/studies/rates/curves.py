"""From each point's replicates to a curve with its verdict, and the result of a study."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from statistics import fmean
from typing import Any

import numpy as np

from robust_transfer.config.layers import walk
from robust_transfer.errors import require
from robust_transfer.studies.rates.design import Axis, Claim, Series
from robust_transfer.studies.rates.measures import MEASURES
from robust_transfer.studies.rates.replicates import Sample
from robust_transfer.studies.rates.slopes import (
    Slope,
    Verdict,
    as_control,
    judge,
    log_slope,
    ratio_replicates,
)
from robust_transfer.theory.estimate import mean_of

FORMAT = 1


@dataclass(frozen=True)
class CurvePoint:
    value: str
    """Of the varied key."""
    x: float
    mean: float
    interval: tuple[float, float]
    bound: float | None
    replicates: list[float]
    reference: list[float] | None = None
    """For a ratio: `mean` is the mean of `replicates` over the mean of these."""


@dataclass(frozen=True)
class Curve:
    label: str
    claim: Claim
    points: list[CurvePoint]
    slope: Slope | None
    predicted_slope: float | None
    bound_slope: float | None
    bound_validity: str | None
    verdict: Verdict
    reason: str


@dataclass(frozen=True)
class Study:
    vary: str
    replicates: int
    verdict: Verdict
    summary: str
    series: list[Curve]
    warnings: list[str]
    failures: list[str]
    """The tracked runs that failed. Their seeds are left out at every point."""
    settings: dict[str, Any] = field(default_factory=dict)
    disagreement: float | None = None
    """The largest relative difference in outputs between a replicate and its single run."""
    run_id: str = ""
    link: str = ""
    store: str = ""

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, **asdict(self)}, indent=2, default=str)


def title_of(name: str) -> str:
    return MEASURES[name].title if name in MEASURES else name


def measured_title(claim: Claim) -> str:
    reference = ", ".join(f"{key}={value}" for key, value in walk(claim.relative_to))
    return title_of(claim.measure) + (f", over that at {reference}" if claim.relative_to else "")


def _mean_bound(sample: Sample, name: str | None) -> dict[str, Any]:
    """A bound's record with its mean value, or the record of a replicate that has no value."""
    records = [record for record in sample.bounds if record["name"] == name]
    blank = [record for record in records if record["theoretical"] is None]
    if blank or not records:
        return blank[0] if blank else {}
    return {**records[0], "theoretical": fmean(record["theoretical"] for record in records)}


def curve_of(
    series: Series, axis: Axis, sampled: Mapping[str, Sequence[Sample]]
) -> tuple[Curve, list[str]]:
    """The curve, and warnings about its bound. `sampled` has the points of each `Series.key`."""
    claim, samples = series.claim, sampled[series.key]

    def table(name: str, of: Series = series) -> Any:
        values = np.array([sample.values[name] for sample in sampled[of.key]])
        require(np.isfinite(values).all(), f"{name} is not finite in every replicate.")
        return values

    y = measured = table(claim.measure)
    references = [None] * len(y)
    if series.reference:
        below = table(claim.measure, series.reference)
        require(
            all(mean_of(row).interval[0] > 0 for row in below),
            f"The series {series.label} has no ratio: under relative_to, the mean of "
            f"{claim.measure} is not clearly above zero. More replicates may show that it is.",
        )
        y, references = ratio_replicates(measured, below), below.tolist()
    x = table(claim.against) if claim.against else np.array(series.numbers)[:, None]
    records = [_mean_bound(sample, claim.bound) for sample in samples]
    bounds = [record.get("theoretical") for record in records]
    if claim.bound in MEASURES:
        bounds = table(claim.bound).mean(axis=1).tolist()
    points = [
        CurvePoint(value, float(at.mean()), found.value, found.interval, bound, row, reference)
        for value, at, found, bound, row, reference in zip(
            axis.values, x, map(mean_of, y), bounds, measured.tolist(), references, strict=True
        )
    ]
    bound_slope, places = None, x.mean(axis=1)
    if all(bound and bound > 0 for bound in bounds) and places.min() > 0 and np.ptp(places):
        bound_slope = float(log_slope(places, np.array(bounds)))
    predicted = bound_slope if claim.slope is None else claim.slope
    found = judge(x, y, predicted, claim.towards, claim.tolerance)
    found = as_control(found) if claim.control else found
    validity = next((record["validity"] for record in records if record.get("validity")), None)
    warnings = [
        f"The bound {claim.bound} has no value at {axis.vary}={point.value}: {record['reason']}."
        for point, record in zip(points, records, strict=True)
        if record and point.bound is None
    ]
    if above := [p.value for p in points if p.bound is not None and p.interval[0] > p.bound]:
        where = f"{axis.vary}={','.join(above)}"
        warnings.append(f"The mean of {claim.measure} exceeds the bound {claim.bound} at {where}.")
    slopes = (found.slope, predicted, bound_slope)
    curve = Curve(series.label, claim, points, *slopes, validity, found.verdict, found.reason)
    return curve, warnings
