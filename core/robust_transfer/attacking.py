"""Running an attack plugin without trusting it. Training and evaluation both come through here."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from robust_transfer.contracts import Attack, AttackProblem, AttackSetting, Scoring, Threat
from robust_transfer.errors import InputError, PluginError
from robust_transfer.nn.input_gradients import quick_input_gradients
from robust_transfer.randomness import isolated


@dataclass
class Queries:
    """Rows passed through the model, and how many of them were set up for a gradient."""

    forward: int = 0
    gradient: int = 0


@contextmanager
def at_rest(model: nn.Module) -> Iterator[None]:
    """Evaluation mode with no parameter gradients. Every mode and flag is put back afterwards."""
    modes = [(module, module.training) for module in model.modules()]
    flags = [(p, p.requires_grad, p.grad) for p in model.parameters()]
    try:
        model.eval()
        for parameter, _, _ in flags:
            parameter.requires_grad = False
        yield
    finally:
        for module, mode in modes:
            module.training = mode
        for parameter, flag, gradient in flags:
            parameter.requires_grad, parameter.grad = flag, gradient


@contextmanager
def unchanged(model: nn.Module, culprit: str) -> Iterator[None]:
    """Undo any change to the model's weights or buffers, and refuse the plugin that made it."""
    before = {name: t.detach().clone() for name, t in _tensors(model)}
    try:
        yield
    finally:
        changed = [(name, t) for name, t in _tensors(model) if not _same(t, before.get(name, t))]
        for name, tensor in changed:
            tensor.data = before[name]
    if changed:
        raise PluginError(f"{culprit} changed the model ({changed[0][0]}).")


def _tensors(model: nn.Module) -> list[tuple[str, Tensor]]:
    return [*model.named_parameters(), *model.named_buffers()]


def _same(a: Tensor, b: Tensor) -> bool:
    return torch.equal(a, b) or (a.shape == b.shape and torch.allclose(a, b, 0, 0, equal_nan=True))


def refusal(plugin: object, *arguments: object) -> str | None:
    """Why the plugin's optional `supports` turns these arguments down, or None if it accepts."""
    verdict = plugin.supports(*arguments) if hasattr(plugin, "supports") else True
    if isinstance(verdict, str):
        return verdict
    return None if verdict else "it does not support this threat, task or model"


def check_attack(attack: Attack, name: str, setting: AttackSetting) -> list[str]:
    """Refuse an attack that cannot work in this setting; else return its warnings."""
    if reason := refusal(attack, setting):
        raise InputError(f"The attack {name!r} cannot be used here: {reason}.")
    advice = attack.advice(setting) if hasattr(attack, "advice") else ()
    return [f"The attack {name!r}: {line}" for line in advice]


def perturb(
    attack: Attack,
    name: str,
    *,
    model: nn.Module,
    forward: Callable[[Tensor, Tensor], Tensor],
    x: Tensor,
    y: Tensor,
    threat: Threat,
    scoring: Scoring,
    generator: torch.Generator,
    queries: Queries | None = None,
    incumbent: Tensor | None = None,
    batch_size: int | None = None,
) -> Tensor:
    """The attack's answer for each row, detached and checked.

    `forward(candidates, rows)` gives the model's outputs, where `rows` index into `x`.
    """
    culprit, tally = f"The attack {name!r}", queries or Queries()

    def counted(candidates: Tensor, rows: Tensor) -> Tensor:
        if len(candidates) != len(rows):
            raise PluginError(
                f"{culprit} passed {len(candidates)} inputs to a problem of {len(rows)} rows. "
                "Use problem.select(rows) to work on some of them."
            )
        tally.forward += len(rows)
        tally.gradient += len(rows) * (candidates.requires_grad and torch.is_grad_enabled())
        return forward(candidates, rows)

    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        isolated(generator.initial_seed(), name),
        at_rest(model),
        unchanged(model, culprit),
        quick_input_gradients(model),
    ):
        rows = torch.arange(len(x), device=x.device)
        problem = AttackProblem(
            x.detach().clone(),
            y.clone(),
            copy.copy(threat),  # the result is checked against the original
            generator,
            scoring,
            counted,
            rows,
            incumbent,
            batch_size,
        )
        found = attack.perturb(problem)
    return _checked(found, x, threat, culprit)


def _checked(found: object, x: Tensor, threat: Threat, culprit: str) -> Tensor:
    if not isinstance(found, Tensor) or found.shape != x.shape:
        got = f"shape {tuple(found.shape)}" if isinstance(found, Tensor) else type(found).__name__
        raise PluginError(f"{culprit} must return a tensor of shape {tuple(x.shape)}, not {got}.")
    found = found.detach().to(x)
    if not (found.sum().isfinite() or found.isfinite().all()):  # the sum is the quicker test
        raise PluginError(f"{culprit} returned values that are not finite (NaN or infinity).")
    if outside := int((~threat.contains(x, found)).sum()):
        raise PluginError(f"{culprit} left the threat set on {outside} of {len(x)} rows.")
    return found
