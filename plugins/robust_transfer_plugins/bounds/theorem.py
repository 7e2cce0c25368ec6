"""What the papers' bounds share: a formula of `theory.formulas`, fed with a run's quantities."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from robust_transfer.contracts import (
    BoundValue,
    Condition,
    LossConstants,
    Quantity,
    RunOutline,
    Unavailable,
)
from robust_transfer.solvers.declarations import confirmed_constants
from robust_transfer.theory.conditions import ConditionViolated
from robust_transfer.theory.formulas import FORMULAS, Validity
from robust_transfer.theory.terms import Terms

Quantities = Mapping[str, Quantity]
FROZEN = "a representation that stays frozen on the target"


def checked(holds: object) -> Condition:
    return "met" if holds else "violated"


def loss_family(run: RunOutline) -> LossConstants:
    """Which constants the loss has over a bounded range of outputs."""
    return confirmed_constants(run.setup.loss, 1.0, run.kind)


def from_host(run: RunOutline, *names: str) -> dict[str, Condition]:
    return {name: run.checks.get(name, "assumed") for name in names}


@dataclass(frozen=True)
class Theorem:
    """A paper's result as a bound. A field that the user sets replaces that input's estimate."""

    formula: ClassVar[str]
    inputs: ClassVar[Mapping[str, str]]
    """For each argument of the formula, the quantity that supplies it."""
    measured: ClassVar[str]
    """The quantity that the formula bounds."""
    ceiling: ClassVar[tuple[float, str] | None] = None
    """The bound is vacuous from this multiple of this quantity on."""

    @property
    def needs(self) -> tuple[str, ...]:
        return tuple(name for key, name in self.inputs.items() if key not in self._settings)

    @property
    def measures(self) -> tuple[str, ...]:
        return (self.measured, *(self.ceiling or ())[1:])

    @property
    def _settings(self) -> dict[str, Any]:
        return {key: value for key, value in dataclasses.asdict(self).items() if value is not None}

    def conditions(self, run: RunOutline) -> dict[str, Condition]:
        return {"one real output": checked(run.kind != "multiclass"), "independent rows": "assumed"}

    def validity(self, run: RunOutline) -> Validity:
        return FORMULAS[self.formula].validity

    def arguments(self, quantities: Quantities, run: RunOutline) -> dict[str, Any]:
        names = {key: name for key, name in self.inputs.items() if key not in self._settings}
        values = {key: quantities[name].value for key, name in names.items()} | self._settings
        return values | (
            {"delta": run.delta} if "delta" in FORMULAS[self.formula].parameters else {}
        )

    def further_terms(self, arguments: Mapping[str, Any]) -> dict[str, float]:
        """Figures worth logging on the way to the bound, which are not its summands."""
        return {}

    def evaluate(self, quantities: Quantities, run: RunOutline) -> BoundValue:
        formula, conditions = FORMULAS[self.formula], self.conditions(run)
        blank = BoundValue(
            formula.quantity, None, None, self.validity(run), formula.mode, math.inf, conditions
        )
        if "violated" in conditions.values():
            return blank
        try:
            arguments = self.arguments(quantities, run)
            value = formula(**arguments)
            terms = dict(value.parts) if isinstance(value, Terms) else {}
            terms |= self.further_terms(arguments)
        except ConditionViolated as error:
            return replace(blank, conditions={**conditions, error.condition: "violated"})
        except Unavailable as error:
            return replace(blank, reason=str(error))
        measurement, reason = _read(quantities, self.measured)
        ceiling = self.ceiling and _read(quantities, self.ceiling[1])[0]
        return replace(
            blank,
            theoretical=float(value),
            empirical=measurement.value if measurement else None,
            trivial=self.ceiling[0] * ceiling.value if self.ceiling and ceiling else math.inf,
            terms=terms,
            reason=reason,
            settings={k: v for k, v in self._settings.items() if not isinstance(v, bool)},
            measurement=measurement,
            arguments=arguments,
        )


def _read(quantities: Quantities, name: str) -> tuple[Quantity | None, str | None]:
    try:
        return quantities[name], None
    except (Unavailable, ConditionViolated) as error:
        return None, str(error)
