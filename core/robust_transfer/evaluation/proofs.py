"""Running certifiers, in double precision, on a copy of the model."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from robust_transfer.attacking import refusal, unchanged
from robust_transfer.contracts import Certifier, CertifyProblem, Projectable
from robust_transfer.errors import PluginError
from robust_transfer.evaluation.subject import Subject, outputs_of
from robust_transfer.registry import Registry

# A proved margin must exceed this share of the size of the numbers that it came from. That is
# about a hundred times the rounding of single precision, in which the model itself runs.
ROUNDING = 1e-5


@dataclass(frozen=True, eq=False)
class Proofs:
    lower: Tensor
    """(rows, J) lower bounds on the scoring's specification."""
    certified: Tensor
    names: tuple[str, ...]
    exact_model: nn.Module


def usable(
    certifiers: Sequence[Certifier], subject: Subject, registry: Registry
) -> tuple[list[tuple[str, Certifier]], list[str]]:
    """The certifiers that apply, with `auto` expanded, and a warning for each that does not."""
    chosen, warnings = [], []
    for entry in certifiers:
        stages = getattr(entry, "stages", None)
        for certifier in stages(subject.model, subject.threat) if stages else [entry]:
            name = registry.name_of(certifier)
            if reason := refusal(certifier, subject.model, subject.threat):
                warnings.append(f"The certifier {name!r} certifies nothing here: {reason}.")
            else:
                chosen.append((name, certifier))
    return chosen, warnings


def prove(subject: Subject, certifiers: Sequence[tuple[str, Certifier]], clean: Tensor) -> Proofs:
    """Each certifier works on the rows that those before it left open.

    When a loss is asked for, the first one bounds every row.
    """
    scoring, y = subject.scoring, subject.task.y
    model = copy.deepcopy(subject.model).double()
    margin = scoring.margins(clean, y).amin(dim=1).double()
    width = scoring.specification(y[:1], clean.shape[1], torch.float64)[0].shape[1]
    lower = torch.full((len(y), width), -torch.inf, dtype=torch.float64)
    slack = ROUNDING * clean.abs().amax(dim=1).double()
    right = ~scoring.wrong(margin)
    certified = torch.zeros_like(right)
    for position, (name, certifier) in enumerate(certifiers):
        wanted = right & ~certified | (position == 0 and scoring.loss is not None)
        with unchanged(model, f"The certifier {name!r}"):
            for rows, x, labels in subject.batches(wanted.nonzero()[:, 0]):
                needed = (slack[rows] + ROUNDING * margin[rows].abs()).to(x.device)
                found = _bound(name, certifier, model, subject, x.double(), labels, needed)
                lower[rows] = lower[rows].maximum(found.cpu())
        proved = scoring.worst_margin(lower)
        certified = right & (proved > slack + ROUNDING * (margin - proved).abs())
    return Proofs(lower, certified, tuple(name for name, _ in certifiers), model)


def _bound(
    name: str,
    certifier: Certifier,
    model: nn.Module,
    subject: Subject,
    x: Tensor,
    y: Tensor,
    needed: Tensor,
) -> Tensor:
    scoring = subject.scoring
    with torch.no_grad():
        outputs = outputs_of(model, x)
    matrix, offset = scoring.specification(y, outputs.shape[1], x.dtype)
    enough = needed[:, None] - offset - (scoring.tolerance or 0.0)
    if scoring.two_sided and scoring.kind != "regression":
        enough[:, enough.shape[1] // 2 :] = -torch.inf
    with torch.no_grad():
        found = certifier.lower_bounds(
            CertifyProblem(model, x.clone(), subject.threat, matrix.clone(), enough)
        )
    if not isinstance(found, Tensor) or found.shape != offset.shape:
        raise PluginError(
            f"The certifier {name!r} must return bounds of shape {tuple(offset.shape)}."
        )
    found = found.detach().double()
    found = found.where(found.isfinite(), -torch.inf)
    if _exceeds(found, matrix, outputs).any():
        raise PluginError(f"The certifier {name!r} is unsound: the clean input beats its bound.")
    return found + offset


def _exceeds(bounds: Tensor, matrix: Tensor, outputs: Tensor) -> Tensor:
    """Which rows have a claimed lower bound above a value that the model really takes."""
    actual = (matrix @ outputs[..., None])[..., 0]
    return (bounds > actual + 1e-6 * (1e-3 + outputs.abs().amax(dim=1, keepdim=True))).any(dim=1)


@torch.no_grad()
def audit(subject: Subject, proofs: Proofs, adversarial: Tensor) -> None:
    """Stop if an attacked input contradicts a certificate by more than rounding can explain."""
    for rows, x, y in subject.batches(proofs.lower.isfinite().any(dim=1).nonzero()[:, 0]):
        point = adversarial[rows].to(x.device).double()
        if isinstance(subject.threat, Projectable):  # single precision may sit an ulp outside
            point = subject.threat.project(x.double(), point)
        outputs = outputs_of(proofs.exact_model, point)
        matrix, offset = subject.scoring.specification(y, outputs.shape[1], torch.float64)
        beaten = _exceeds(proofs.lower[rows].to(x.device) - offset, matrix, outputs)
        if beaten.any():
            raise RuntimeError(
                f"An attack beat a certificate on row {int(rows[beaten.cpu()][0])}. This is a bug "
                f"in the threat or in a certifier ({', '.join(proofs.names)}); nothing is reported."
            )
