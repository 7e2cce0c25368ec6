"""Running an attack plugin without trusting it. Training and evaluation both come through here."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from robust_transfer.adapter import set_eval
from robust_transfer.adapter.snapshot import Snapshot
from robust_transfer.adapter.snapshot import unchanged as unchanged
from robust_transfer.contracts import (
    AdvisingAttack,
    Attack,
    AttackProblem,
    AttackSetting,
    FittableAttack,
    Scoring,
    SelectiveAttack,
    SelectiveCertifier,
    Threat,
)
from robust_transfer.errors import InputError, PluginError
from robust_transfer.nn.input_gradients import quick_input_gradients
from robust_transfer.randomness import isolated

Forward = Callable[[Tensor, Tensor], Tensor]
"""From candidates, and the index of the row that each one stands for, to the model's outputs."""


@dataclass
class Queries:
    """Rows passed through the model, and how many of them were set up for a gradient."""

    forward: int = 0
    gradient: int = 0


@contextmanager
def at_rest(model: nn.Module) -> Iterator[None]:
    """Evaluation mode with no parameter gradients. Every mode and flag is put back afterwards."""
    # A frozen TorchScript module has no mode.
    modes = [(module, getattr(module, "training", False)) for module in model.modules()]
    flags = [(p, p.requires_grad, p.grad) for p in model.parameters()]
    try:
        set_eval(model)
        for parameter, _, _ in flags:
            parameter.requires_grad = False
        yield
    finally:
        for module, mode in modes:
            module.training = mode
        for parameter, flag, gradient in flags:
            parameter.requires_grad, parameter.grad = flag, gradient


def refusal(plugin: object, *arguments: object) -> str | None:
    """Why an attack's or a certifier's `supports` turns these arguments down, or None."""
    if not isinstance(plugin, SelectiveAttack | SelectiveCertifier):
        return None
    supports: Callable[..., bool | str] = plugin.supports
    if isinstance(verdict := supports(*arguments), str):
        return verdict
    return None if verdict else "it does not support this threat, task or model"


def check_attack(attack: Attack, name: str, setting: AttackSetting) -> list[str]:
    """Refuse an attack that cannot work in this setting; else return its warnings."""
    if reason := refusal(attack, setting):
        raise InputError(f"The attack {name!r} cannot be used here: {reason}.")
    advice = attack.advice(setting) if isinstance(attack, AdvisingAttack) else ()
    return [f"The attack {name!r}: {line}" for line in advice]


def perturb(
    attack: Attack,
    name: str,
    *,
    model: nn.Module,
    forward: Forward,
    x: Tensor,
    y: Tensor,
    threat: Threat,
    scoring: Scoring,
    generator: torch.Generator,
    queries: Queries | None = None,
    incumbent: Tensor | None = None,
    batch_size: int | None = None,
    fitted: bool = False,
) -> Tensor:
    """The attack's answer for each row, detached and checked.

    An attack that learns from training rows is first fitted on `x`, unless it is `fitted` already.
    All the checks together wait for the device once.
    """
    culprit = f"The attack {name!r}"
    snapshot = Snapshot(model, culprit)
    try:
        with _guarded(model, name, generator):
            rows = _Rows(culprit, forward, x, y, threat, scoring, generator, queries, batch_size)
            if not fitted and isinstance(attack, FittableAttack):
                attack = _fit(attack, rows)
            found = attack.perturb(rows.problem(incumbent))
        if not isinstance(found, Tensor) or found.shape != x.shape:
            got = (
                f"shape {tuple(found.shape)}" if isinstance(found, Tensor) else type(found).__name__
            )
            raise PluginError(
                f"{culprit} must return a tensor of shape {tuple(x.shape)}, not {got}."
            )
        found = found.detach().to(x)
        finite = (found * 0).sum() == 0  # quicker than isfinite, and it cannot overflow
        inside = threat.contains(x, found)
    except BaseException:
        snapshot.restore()
        raise
    changed = snapshot.differs(x.device)
    if finite & inside.all() & ~changed:
        return found
    if changed:
        raise snapshot.restore()
    if not finite:
        raise PluginError(f"{culprit} returned values that are not finite (NaN or infinity).")
    raise PluginError(f"{culprit} left the threat set on {int((~inside).sum())} of {len(x)} rows.")


def fit_attack(
    attack: FittableAttack,
    name: str,
    *,
    model: nn.Module,
    forward: Forward,
    x: Tensor,
    y: Tensor,
    threat: Threat,
    scoring: Scoring,
    generator: torch.Generator,
    queries: Queries,
    batch_size: int,
) -> Attack:
    """What the attack learns from these training rows, under the same guard as `perturb`."""
    culprit = f"The attack {name!r}"
    with unchanged(model, culprit), _guarded(model, name, generator):
        rows = _Rows(culprit, forward, x, y, threat, scoring, generator, queries, batch_size)
        return _fit(attack, rows)


@contextmanager
def _guarded(model: nn.Module, name: str, generator: torch.Generator) -> Iterator[None]:
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        isolated(generator.initial_seed(), name),
        at_rest(model),
        quick_input_gradients(model),
    ):
        yield


@dataclass(frozen=True, eq=False)
class _Rows:
    """The host's own side of a problem. The attack gets copies, and its queries are counted."""

    culprit: str
    forward: Forward
    x: Tensor
    y: Tensor
    threat: Threat
    scoring: Scoring
    generator: torch.Generator
    queries: Queries | None
    batch_size: int | None

    def problem(self, incumbent: Tensor | None = None) -> AttackProblem:
        return AttackProblem(
            self.x.detach().clone(),
            self.y.clone(),
            copy.copy(self.threat),
            self.generator,
            self.scoring,
            self._counted,
            torch.arange(len(self.x), device=self.x.device),
            incumbent,
            self.batch_size,
        )

    def _counted(self, candidates: Tensor, rows: Tensor) -> Tensor:
        if len(candidates) != len(rows):
            raise PluginError(
                f"{self.culprit} passed {len(candidates)} inputs to a problem of {len(rows)} rows. "
                "Use problem.select(rows) to work on some of them."
            )
        if self.queries:
            self.queries.forward += len(rows)
            if candidates.requires_grad and torch.is_grad_enabled():
                self.queries.gradient += len(rows)
        return self.forward(candidates, rows)


def _fit(attack: FittableAttack, rows: _Rows) -> Attack:
    fitted = attack.fitted_on(rows.problem())
    if not callable(getattr(fitted, "perturb", None)):
        raise PluginError(
            f"{rows.culprit} must return an attack from fitted_on, not {type(fitted).__name__}."
        )
    return fitted
