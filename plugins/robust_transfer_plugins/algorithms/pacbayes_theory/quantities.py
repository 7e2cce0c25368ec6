"""The inputs of the PAC-Bayes guarantees, computed from the model that the user gets."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import ClassVar, Self

import torch
from torch import Tensor, nn

from robust_transfer.contracts import Enclosed, Quantity, RunView, Unavailable
from robust_transfer.nn import chain, unknown_layers
from robust_transfer.nn.enclosed_rows import EnclosedRows, head_weights
from robust_transfer.nn.gaussian_prior import DRAWS, SCALES, THRESHOLDS, GaussianPrior
from robust_transfer.nn.rounding import require_fine_inputs
from robust_transfer.randomness import stream
from robust_transfer.theory.pacbayes import deterministic_error_bound
from robust_transfer_plugins.quantities.table import Provider, Table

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
    def of(cls, run: RunView) -> Self:
        train, facts = run.train, run.outline.facts
        if train.classes is None or not run.get("fixed/representation").value:
            raise Unavailable("the model is not a classifier's head on a fixed representation")
        parts = run.model_parts
        assert parts.head is not None
        body, head = parts.features.cpu(), parts.head.cpu().double()
        transferred = None if facts.get("prior") == "zero" else run.source_parts
        prior = GaussianPrior.from_sources(transferred, *head.shape)
        spent = torch.zeros(len(train), dtype=torch.bool)
        if facts.get("prior_rows"):
            spent[facts["prior_rows"]] = True
            prior = replace(prior, mean=_stage_head(run, "prior"))
        seen = run.seen_before(train.select(spent))
        return cls(body, head, prior, int((~spent).sum()), (~spent & ~seen).nonzero()[:, 0])


def _stage_head(run: RunView, name: str) -> Tensor:
    if name not in run.stages:
        raise Unavailable(f"the {name} stage has not finished")
    return head_weights(chain(run.stages[name].stage.model)[-1])


def _mean_head(run: RunView) -> dict[str, Quantity]:
    """Choose s and τ on a few drawn heads, then measure the loss at that pair on fresh ones."""
    setting, threat = _Setting.of(run), run.outline.setup.threat
    if unknown_layers(setting.body) or not isinstance(threat, Enclosed):
        raise Unavailable("the representation's features cannot be enclosed under this threat")
    if not len(setting.fresh):
        raise Unavailable("every training row also occurs in the sources or the prior's rows")
    require_fine_inputs(threat, run.train)
    prior, delta = setting.prior, run.outline.delta
    rows = EnclosedRows.of(setting.body, run.train.select(setting.fresh), threat)
    deviation = rows.deviations(prior.covariance)[1]
    distance = float(prior.whiten(setting.head - prior.mean).norm())
    size = len(setting.head) * (len(rows) + setting.head.numel())
    draws = int(run.outline.facts.get("draws", DRAWS))

    def risks(scale: float, count: int, label: str) -> list[float]:
        generator, batch = stream(run.seed, "pacbayes", label), max(1, 2**18 // size)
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


def _drawn_head(run: RunView) -> dict[str, Quantity]:
    """The error is the rounded head's own. The distances allow for the draw before rounding."""
    scale = run.outline.facts.get("drawn_at_scale")
    if scale not in SCALES:
        raise Unavailable("no head has been drawn; that needs algorithm.single_draw=true")
    setting, report = _Setting.of(run), run.report("train")
    if report.certified_error is None:
        raise Unavailable("the certified error was not computed")
    prior, head = setting.prior, setting.head
    rounding = float(head.norm() / torch.linalg.svdvals(prior.root)[-1]) * 2**-23
    from_prior, from_posterior = (
        float(prior.whiten(head - centre).norm())
        for centre in (prior.mean, _stage_head(run, "target"))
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


def _part(work: Callable[[RunView], dict[str, Quantity]], name: str, run: RunView) -> Quantity:
    return run.shared(work)[name]


_BOTH = ("rows", "scale", "choices")
_MEAN = ("sampled_risk", "draws", "sampling_delta", "distance", "threshold")
_DRAWN = ("error", "prior_distance", "posterior_distance")
_PROVIDERS: dict[str, Provider] = {
    **{f"pacbayes/{n}": partial(_part, _mean_head, n) for n in (*_BOTH, *_MEAN)},
    **{f"pacbayes_single/{n}": partial(_part, _drawn_head, n) for n in (*_BOTH, *_DRAWN)},
}


class PacBayesInputs(Table):
    """The inputs of the PAC-Bayes guarantees, for the model that the user gets."""

    providers = _PROVIDERS
    example_config: ClassVar = {"algorithm": {"name": "pacbayes", "single_draw": True, "steps": 5}}


QUANTITIES = dict.fromkeys(_PROVIDERS, PacBayesInputs)
