"""The adversarial Rademacher margin bound for linear models, from their training rows."""

from collections.abc import Mapping
from dataclasses import dataclass

from robust_transfer.contracts import BoundValue, InBall, Quantity, RunOutline
from robust_transfer.nn import is_affine
from robust_transfer.randomness import isolated
from robust_transfer_plugins.bounds.training_rows import MEASURED, conditions_of, guarantee

_ARGUMENTS = {
    "ramp_risk": "margin/ramp_risk",
    "complexity": "margin/complexity",
    "margin_scale": "margin/scale",
    "samples": "train/rows",
    "choices": "margin/choices",
}


@dataclass(frozen=True)
class Margin:
    """The robust error of a linear classifier, by how far it lies from the transferred weights."""

    needs = ("fixed/threat", "margin/linear", *_ARGUMENTS.values())
    measures = (MEASURED,)

    def applies(self, run: RunOutline) -> bool:
        setup = run.setup
        if run.kind != "binary" or not isinstance(setup.threat, InBall):
            return False
        if run.checks:
            return run.checks["a linear model"] == "met"
        # There is no model yet, so a dry run goes by what it will be built from.
        bodies = [model.body for model in setup.auxiliary if model.body is not None]
        with isolated(0):
            return all(map(is_affine, [*bodies, setup.representation.build(run.shape)]))

    def evaluate(self, quantities: Mapping[str, Quantity], run: RunOutline) -> BoundValue:
        holds = {
            **conditions_of(quantities, run),
            "two classes": run.kind == "binary",
            "linear model": bool(quantities["margin/linear"].value),
            "threat within a norm ball": isinstance(run.setup.threat, InBall),
        }
        return guarantee("margin", _ARGUMENTS, holds, quantities, run)


OFFERS = {"margin": Margin}
