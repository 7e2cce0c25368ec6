"""PAC-Bayes-kl guarantees for a head on a frozen representation, from its training rows."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from robust_transfer.contracts import BoundValue, Quantity, RunOutline
from robust_transfer_plugins.bounds.training_rows import MEASURED, conditions_of, guarantee

_FIXED = ("fixed/threat", "fixed/representation")
_MEAN = {
    "sampled_risk": "pacbayes/sampled_risk",
    "draws": "pacbayes/draws",
    "distance": "pacbayes/distance",
    "prior_scale": "pacbayes/scale",
    "threshold": "pacbayes/threshold",
    "samples": "pacbayes/rows",
    "sampling_delta": "pacbayes/sampling_delta",
    "choices": "pacbayes/choices",
}
_DRAWN = {
    "empirical_error": "pacbayes_single/error",
    "prior_distance": "pacbayes_single/prior_distance",
    "posterior_distance": "pacbayes_single/posterior_distance",
    "prior_scale": "pacbayes_single/scale",
    "samples": "pacbayes_single/rows",
    "choices": "pacbayes_single/choices",
}


def _conditions(quantities: Mapping[str, Quantity], run: RunOutline) -> dict[str, bool]:
    return {
        **conditions_of(quantities, run),
        "classification": run.kind != "regression",
        "linear head on a representation that never saw the training rows": bool(
            quantities["fixed/representation"].value
        ),
    }


@dataclass(frozen=True)
class PacBayesMean:
    """The robust error of the trained head, through heads drawn around it."""

    needs = (*_FIXED, *_MEAN.values())
    measures = (MEASURED,)

    def applies(self, run: RunOutline) -> bool:
        return "pacbayes" in run.claims

    def evaluate(self, quantities: Mapping[str, Quantity], run: RunOutline) -> BoundValue:
        return guarantee("pacbayes", _MEAN, _conditions(quantities, run), quantities, run)


@dataclass(frozen=True)
class PacBayesSingle:
    """The robust error of the one head that was drawn from the posterior and returned."""

    needs = (*_FIXED, *_DRAWN.values())
    measures = (MEASURED,)
    example_config: ClassVar = {"algorithm": {"name": "pacbayes", "single_draw": True, "steps": 5}}

    def applies(self, run: RunOutline) -> bool:
        return "pacbayes_single" in run.claims

    def evaluate(self, quantities: Mapping[str, Quantity], run: RunOutline) -> BoundValue:
        return guarantee("pacbayes_single", _DRAWN, _conditions(quantities, run), quantities, run)


BOUNDS = {"pacbayes": PacBayesMean, "pacbayes_single": PacBayesSingle}
