"""The inputs of the PAC-Bayes guarantees, computed from the model that the user gets."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Self

import torch
from torch import Tensor, nn

from robust_transfer.bounds.evidence import Evidence
from robust_transfer.bounds.independence import fixed_body, repeated_rows, threat_is_fixed
from robust_transfer.bounds.quantities import Provider, Quantities
from robust_transfer.contracts import Enclosed, Quantity, Unavailable
from robust_transfer.nn import chain, unknown_layers
from robust_transfer.nn.enclosed_rows import EnclosedRows, head_weights
from robust_transfer.nn.gaussian_prior import DRAWS, SCALES, THRESHOLDS, GaussianPrior
from robust_transfer.randomness import stream
from robust_transfer.theory.pacbayes import deterministic_error_bound

SAMPLING_SHARE = 0.1
"""The share of delta that is spent on averaging over drawn heads."""
ROUNDING = 1e-3
"""A margin within so many deviations of zero counts as an error, to allow for single precision."""


@dataclass(frozen=True, eq=False)
class _Setting:
    body: nn.Module
    head: Tensor
    prior: GaussianPrior
    rows: int
    """The training rows that did not move the prior."""
    fresh: Tensor
    """The indices of those that nothing has seen before. The others count as errors."""

    @classmethod
    def of(cls, evidence: Evidence) -> Self:
        body, train, facts = fixed_body(evidence), evidence.train, evidence.outline.facts
        if body is None or train.classes is None:
            raise Unavailable("the model is not a classifier's head on a fixed representation")
        head = head_weights(chain(evidence.model)[-1])
        transferred = None if facts.get("prior") == "zero" else evidence.transferred
        prior = GaussianPrior.from_sources(transferred, *head.shape)
        spent = torch.zeros(len(train), dtype=torch.bool)
        if facts.get("prior_rows"):
            spent[facts["prior_rows"]] = True
            prior = replace(prior, mean=_stage_head(evidence, "prior"))
        seen = repeated_rows(train, [*evidence.sources, train.select(spent)])
        return cls(body, head, prior, int((~spent).sum()), (~spent & ~seen).nonzero()[:, 0])


def _stage_head(evidence: Evidence, name: str) -> Tensor:
    if f"adapt/{name}" not in evidence.fits:
        raise Unavailable(f"the {name} stage has not finished")
    return head_weights(chain(evidence.fits[f"adapt/{name}"].stage.model)[-1])


def _mean_head(known: Quantities) -> dict[str, Quantity]:
    """Choose s and τ on a few drawn heads, then measure the loss at that pair on fresh ones."""
    evidence = known.evidence
    setting, threat = _Setting.of(evidence), evidence.plan.threat
    if unknown_layers(setting.body) or not isinstance(threat, Enclosed):
        raise Unavailable("the representation's features cannot be enclosed under this threat")
    if not len(setting.fresh):
        raise Unavailable("every training row also occurs in the sources or the prior's rows")
    prior, delta = setting.prior, evidence.outline.delta
    rows = EnclosedRows.of(setting.body, evidence.train.select(setting.fresh), threat)
    deviation = rows.deviations(prior.covariance)[1]
    distance = float(prior.whiten(setting.head - prior.mean).norm())
    size = len(setting.head) * (len(rows) + setting.head.numel())
    draws = int(evidence.outline.facts.get("draws", DRAWS))

    def risks(scale: float, count: int, label: str) -> list[float]:
        generator, batch = stream(evidence.plan.seed, "pacbayes", label), max(1, 2**18 // size)
        cleared = torch.zeros(len(THRESHOLDS), dtype=torch.long)
        for start in range(0, count, batch):
            heads = setting.head + scale * prior.noise(min(batch, count - start), generator)
            least = rows.margins(heads).amin(dim=1) / (scale * deviation)
            cleared += torch.stack([(least > threshold).sum() for threshold in THRESHOLDS])
        return [1 - total / (count * setting.rows) for total in cleared.tolist()]

    pilot = {scale: risks(scale, max(draws // 100, 20), "pilot") for scale in SCALES}
    choices = len(SCALES) * len(THRESHOLDS)

    def promise(pair: tuple[float, int]) -> float:
        return deterministic_error_bound(
            sampled_risk=pilot[pair[0]][pair[1]],
            draws=draws,
            distance=distance,
            prior_scale=pair[0],
            threshold=THRESHOLDS[pair[1]],
            samples=setting.rows,
            delta=delta,
            sampling_delta=SAMPLING_SHARE * delta,
            choices=choices,
        )

    scale, index = min(product(SCALES, range(len(THRESHOLDS))), key=promise)
    return {
        "rows": Quantity(setting.rows, "exact", rows="train"),
        "sampled_risk": Quantity(risks(scale, draws, "fresh")[index], "upper_bound", rows="train"),
        "draws": Quantity(draws, "exact"),
        "sampling_delta": Quantity(SAMPLING_SHARE * delta, "exact"),
        "distance": Quantity(distance, "exact"),
        "scale": Quantity(scale, "exact"),
        "threshold": Quantity(THRESHOLDS[index] - ROUNDING, "exact"),
        "choices": Quantity(choices, "exact"),
    }


def _drawn_head(known: Quantities) -> dict[str, Quantity]:
    """The error is the rounded head's own. The distances allow for the draw before rounding."""
    evidence = known.evidence
    scale = evidence.outline.facts.get("drawn_at_scale")
    if scale not in SCALES:
        raise Unavailable("no head has been drawn; that needs algorithm.single_draw=true")
    setting, report = _Setting.of(evidence), evidence.report("train")
    if report.certified_error is None:
        raise Unavailable("the certified error was not computed")
    prior, head = setting.prior, setting.head
    rounding = float(head.norm() / torch.linalg.svdvals(prior.root)[-1]) * 2**-23
    from_prior, from_posterior = (
        float(prior.whiten(head - centre).norm())
        for centre in (prior.mean, _stage_head(evidence, "target"))
    )
    error = 1 - int(report.certified[setting.fresh].sum()) / setting.rows
    return {
        "rows": Quantity(setting.rows, "exact", rows="train"),
        "error": Quantity(error, "upper_bound", rows="train"),
        "prior_distance": Quantity(from_prior + rounding, "upper_bound"),
        "posterior_distance": Quantity(max(from_posterior - rounding, 0.0), "lower_bound"),
        "scale": Quantity(scale, "exact"),
        "choices": Quantity(len(SCALES), "exact"),
    }


def _part(
    work: Callable[[Quantities], dict[str, Quantity]], name: str, known: Quantities
) -> Quantity:
    return known.shared(work)[name]


_BOTH = ("rows", "scale", "choices")
_MEAN = ("sampled_risk", "draws", "sampling_delta", "distance", "threshold")
_DRAWN = ("error", "prior_distance", "posterior_distance")
PROVIDERS: dict[str, Provider] = {
    "fixed/representation": lambda known: Quantity(
        float(fixed_body(known.evidence) is not None), "exact"
    ),
    "fixed/threat": lambda known: Quantity(float(threat_is_fixed(known.evidence)), "exact"),
    **{f"pacbayes/{n}": partial(_part, _mean_head, n) for n in (*_BOTH, *_MEAN)},
    **{f"pacbayes_single/{n}": partial(_part, _drawn_head, n) for n in (*_BOTH, *_DRAWN)},
}
