"""What the guarantees that count the target's training rows have in common."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from robust_transfer.contracts import BoundValue, Condition, Quantity, RunOutline, Unavailable
from robust_transfer.theory.formulas import FORMULAS
from robust_transfer.theory.terms import Terms

MEASURED = "heldout/certified_error"
_NOTE = "the share of held-out rows with no certificate"


def conditions_of(quantities: Mapping[str, Quantity], run: RunOutline) -> dict[str, bool]:
    return {
        "training rows not drawn by shots a class": run.sampling == "independent",
        "threat sized without the training rows": bool(quantities["fixed/threat"].value),
    }


def guarantee(
    formula: str,
    sources: Mapping[str, str],
    holds: Mapping[str, bool],
    quantities: Mapping[str, Quantity],
    run: RunOutline,
) -> BoundValue:
    """A bound on the robust error. `sources` names the quantity behind each of its arguments.

    None of them is computed unless every condition holds.
    """
    conditions: dict[str, Condition] = {"independent rows": "assumed"}
    conditions |= {name: "met" if met else "violated" for name, met in holds.items()}
    value, arguments = None, {}
    if all(holds.values()):
        arguments = {key: quantities[name].value for key, name in sources.items()}
        arguments["delta"] = run.delta
        value = FORMULAS[formula](**arguments)
    measured = None
    with suppress(Unavailable):
        measured = replace(quantities[MEASURED], errs="up", note=_NOTE)
    return BoundValue(
        quantity="robust error",
        theoretical=None if value is None else float(value),
        empirical=None if measured is None else measured.value,
        measurement=measured,
        validity="proved",
        mode="high_probability",
        trivial=1.0,
        conditions=conditions,
        terms=value.parts if isinstance(value, Terms) else {},
        reason="no held-out rows were certified" if measured is None else None,
        arguments=arguments,
    )
