"""`robust_transfer.evaluate`: any model and any arrays, with no run and no store."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import torch
from torch import nn

from robust_transfer.adapter import full_precision
from robust_transfer.adapter.logits import linked
from robust_transfer.adapter.modules import unwrapped
from robust_transfer.adapter.precision import reduced_precision
from robust_transfer.adapter.probabilities import Returns
from robust_transfer.attacking import at_rest
from robust_transfer.config.convert import Converter
from robust_transfer.contracts import Attack, Certifier, Loss, Threat, kinds_of
from robust_transfer.errors import require
from robust_transfer.evaluation.arguments import read_arguments
from robust_transfer.evaluation.assess import Plan, assess
from robust_transfer.evaluation.report import Report
from robust_transfer.evaluation.streamed import streamed
from robust_transfer.evaluation.subject import placement
from robust_transfer.evaluation.voting import Smoothed
from robust_transfer.randomness import isolated
from robust_transfer.registry import discover

Spec = str | Mapping[str, Any]


def evaluate(
    model: nn.Module,
    x: Any,
    y: Any = None,
    *,
    threat: Spec | Threat,
    attacks: Sequence[Spec | Attack] = ("auto",),
    certifiers: Sequence[Spec | Certifier] = ("auto",),
    loss: Spec | Loss | None = None,
    tolerance: float | None = None,
    curve: bool | Sequence[float | str] = False,
    batch_size: int = 256,
    seed: int = 0,
    plugins: Sequence[str | Path] = (),
    returns: Returns = "auto",
    train: tuple[Any, Any] | None = None,
    keep_adversarial: bool = False,
) -> Report:
    """Attack and certify a model on labelled rows. It needs no run and no store.

    Threats, attacks, certifiers and losses are given as in a config: a name, a dict with a `name`,
    or an object.

    Parameters
    ----------
    model
        An `nn.Module` on raw inputs. It returns a logit for each class, one logit for two classes,
        or one number for regression.
    x
        The inputs as a tensor or an array, or a torch Dataset or DataLoader of (x, y). A Dataset is
        streamed, and so is a memory map of over 1 GiB.
    y
        Class indices, or floats for regression. With one logit, the labels may also be −1 and 1.
        Leave it out for a Dataset.
    threat
        The allowed changes, such as `{"name": "linf", "eps": 0.1, "domain": [0, 1]}`.
    attacks
        The attacks to run. A row is broken if any of them breaks it.
    certifiers
        The certifiers to run. A row is certified if any of them proves it.
    loss
        The loss to report beside the errors. A regression defaults to `squared`.
    tolerance
        In regression, a miss by more than this is an error.
    curve
        A list of other values of eps at which to measure the errors, or True for seven from 0 to
        twice the threat's.
    batch_size
        How many rows are evaluated at once. Lower it to use less memory.
    seed
        The seed of the attacks' random choices.
    plugins
        Plugin files to load.
    returns
        Whether the model returns `"logits"` or `"probabilities"`. `"auto"` finds out by running it.
    train
        A pair (x, y) of other rows, for attacks that have to be fitted first.
    keep_adversarial
        Keep an adversarial input for every streamed row, and not only for a sample.
    """
    model = unwrapped(model)
    if isinstance(model, Smoothed):  # from `load`; no other certifier applies to it
        certifiers, model = [model.certifier], model.base
    require(
        isinstance(model, nn.Module), f"model must be an nn.Module, not {type(model).__name__}."
    )
    require(batch_size > 0, "batch_size must be positive.")
    require(tolerance is None or tolerance > 0, "tolerance must be positive.")
    require(returns in get_args(Returns), f"returns must be one of {get_args(Returns)}.")
    registry = discover(plugins)
    convert = Converter(registry).convert
    threat_object: Threat = convert(threat, Threat, "threat")
    x, y, warnings = streamed(x, y, seed)
    with torch.inference_mode(False), isolated(0), at_rest(model), full_precision():
        given = read_arguments(
            model, (x, y), train, threat_object, tolerance is not None, returns, batch_size
        )
    task = given.task
    plan = Plan(
        threat_object,
        convert(attacks, tuple[Attack, ...], "attacks"),
        convert(certifiers, tuple[Certifier, ...], "certifiers"),
        registry,
        convert(loss or ("squared" if task.kind == "regression" else None), Loss | None, "loss"),
        tolerance,
        batch_size,
        seed,
        curve=convert(curve, tuple[float, ...] | bool, "curve"),
        train=given.train,
        keep_adversarial=keep_adversarial,
    )
    require(
        plan.loss is None or task.kind in kinds_of(plan.loss),
        f"The loss {loss!r} does not suit a {task.kind} task.",
    )
    report = assess(given.model, task, plan)
    warnings += given.warnings
    if setting := reduced_precision(placement(model, task.x)[0]):
        warnings.append(
            f"The model was evaluated with {setting} turned off. Deploy it in the same way: with "
            f"{setting} it rounds differently, and these figures and certificates may not hold."
        )
    if (link := given.link) and not report.votes:
        report = replace(report, outputs=linked(report.outputs, link))
    codes = ("probability_outputs",) * given.probabilities
    return replace(
        report, warnings=(*warnings, *report.warnings), diagnostics=(*codes, *report.diagnostics)
    )
