"""The theorems as a calculator. It imports neither torch nor MLflow, so it answers at once."""

import inspect
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from robust_transfer.errors import InputError, choices, require
from robust_transfer.theory.conditions import ConditionViolated
from robust_transfer.theory.formulas import FORMULAS, SIZES, Formula, resized
from robust_transfer.theory.solve import LARGEST_SAMPLE_SIZE, smallest_sample_size
from robust_transfer.theory.terms import Terms

WORTH = {
    "proved": "proved, under its conditions",
    "unknown_constants": "no guarantee: its constants are unknown",
    "as_published": "no guarantee: its proof is not confirmed",
    "refuted": "no guarantee: it has a counterexample",
}
_DEFAULTS = {"delta": 0.05}
_FLAGS = {"true": True, "false": False}


@dataclass(frozen=True)
class Answer:
    name: str
    quantity: str
    validity: str
    mode: str
    value: float
    terms: Mapping[str, float]
    arguments: Mapping[str, Any]
    reach: float | None = None
    sample_size: int | None = None
    """The least that reaches it. With none, the value is that at the largest size tried."""
    varied: Sequence[str] = ()

    def to_json(self) -> str:
        arguments = {k: str(v) if v == math.inf else v for k, v in self.arguments.items()}
        return json.dumps({**asdict(self), "arguments": arguments}, indent=2)

    def to_text(self) -> str:
        lines = []
        if self.reach is not None and self.sample_size is None:
            lines.append(f"No size up to {LARGEST_SAMPLE_SIZE:.0e} reaches {self.reach:g}. There:")
        elif self.sample_size is not None:
            size = format(self.sample_size, "," if self.sample_size < 10**9 else ".3e")
            lines.append(f"{' = '.join(self.varied)} = {size} reaches {self.reach:g}. There:")
        lines.append(f"{self.quantity}: {self.value:.6g}")
        lines += [f"  {term}: {size:.6g}" for term, size in self.terms.items()]
        confidence = ", in expectation" if self.mode == "expectation" else ""
        if "delta" in self.arguments:
            confidence = f", at {100 * (1 - self.arguments['delta']):.10g}% confidence"
        return "\n".join([*lines, f"({WORTH[self.validity]}{confidence})"])


def catalogue() -> str:
    width = max(map(len, FORMULAS))
    return "\n".join(f"{n:{width}}  {f.validity:17}  {f.quantity}" for n, f in FORMULAS.items())


def manual(name: str) -> str:
    formula = _formula(name)
    keys = []
    for key, parameter in formula.parameters.items():
        one_pass = key == "steps" and "samples" in formula.parameters
        default = "samples" if one_pass else _DEFAULTS.get(key, parameter.default)
        shown = "optional" if default is None else f"default {str(default).lower()}"
        keys.append(f"  {key}" + ("" if default is parameter.empty else f" ({shown})"))
    heading = f"{name}: {formula.quantity} ({WORTH[formula.validity]})"
    text = re.sub(r"\n\n::|:(?=:$)|`", "", inspect.getdoc(formula.function) or "", flags=re.M)
    return "\n".join([heading, "", text, "", "Keys:", *keys])


def calculate(
    name: str, settings: Sequence[str], reach: float | None = None, vary: Sequence[str] = ()
) -> Answer:
    formula = _formula(name)
    given = {k: v for k, v in _DEFAULTS.items() if k in formula.parameters} | _parse(
        formula, settings
    )
    varied = _varied(name, reach, vary)
    needed = [key for key, p in formula.parameters.items() if p.default is p.empty]
    implied = ["steps"] if "steps" in needed and "samples" in needed else []
    missing = [key for key in needed if key not in (*given, *varied, *implied)]
    require(not missing, f"{name} also needs {', '.join(missing)}.")

    def at(size: int) -> dict[str, Any]:
        arguments = resized(given, dict.fromkeys(varied, size))
        return {"steps": arguments["samples"], **arguments} if implied else arguments

    try:
        size = None
        if reach is not None:
            size = smallest_sample_size(bound=lambda n: formula(**at(n)), target=reach)
        arguments = at(size or LARGEST_SAMPLE_SIZE)
        value = formula(**arguments)
    except ConditionViolated as error:
        raise InputError(f"{name} {error}.") from error
    except (OverflowError, ZeroDivisionError) as error:
        raise InputError(f"{name} cannot be evaluated at values this extreme.") from error
    require(math.isfinite(float(value)), f"{name} cannot be evaluated at values this extreme.")
    terms = value.parts if isinstance(value, Terms) else {}
    facts = (name, formula.quantity, formula.validity, formula.mode)
    return Answer(*facts, float(value), terms, arguments, reach, size, varied)


def _formula(name: str) -> Formula:
    require(name in FORMULAS, f"There is no formula named {name!r}. {choices(name, FORMULAS)}")
    return FORMULAS[name]


def _varied(name: str, reach: float | None, vary: Sequence[str]) -> list[str]:
    if reach is None:
        require(not vary, "--vary needs --reach.")
        return []
    sizes = [key for key in SIZES if key in FORMULAS[name].parameters]
    require(sizes, f"{name} does not depend on a sample size.")
    require("lower" not in FORMULAS[name].fixed.values(), "--reach needs an upper bound.")
    require(0 <= reach < math.inf, f"--reach must be finite and not negative, not {reach}.")
    for key in vary:
        require(
            key in sizes, f"--vary: {key} is not a sample size. Choose from: {', '.join(sizes)}."
        )
    return list(dict.fromkeys(vary)) or sizes


def _parse(formula: Formula, settings: Sequence[str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for setting in settings:
        key, equals, text = (part.strip() for part in setting.partition("="))
        require(equals, f"{setting!r} must be written key=value.")
        require(key in formula.parameters, f"Unknown key {key}. {choices(key, formula.parameters)}")
        kind = formula.parameters[key].annotation
        if kind is bool:
            require(text.lower() in _FLAGS, f"{key} must be true or false, not {text!r}.")
            values[key] = _FLAGS[text.lower()]
            continue
        values[key] = number = _number(key, text)
        if kind is int or key in SIZES:
            require(number.is_integer() and number >= 1, f"{key} must be a whole number above 0.")
            values[key] = int(number)
    return values


def _number(key: str, text: str) -> float:
    top, slash, bottom = text.partition("/")
    try:
        number = float(top) / float(bottom) if slash else float(top)
    except (ValueError, ZeroDivisionError):
        number = math.nan
    require(not math.isnan(number), f"{key} must be a number, not {text!r}.")
    return number
