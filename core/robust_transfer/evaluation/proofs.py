"""Running certifiers, in double precision, on a copy of the model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from robust_transfer.attacking import unchanged
from robust_transfer.contracts import Certifier, CertifyProblem, Enclosed, Threat
from robust_transfer.errors import PluginError
from robust_transfer.evaluation.applicable import Applicable, OnGraph, in_double
from robust_transfer.evaluation.subject import Subject, outputs_of
from robust_transfer.nn.tracing import same_outputs
from robust_transfer.registry import Registry

# A proved margin must exceed this share of the size of the numbers that it came from. That is
# about a hundred times the rounding of single precision, in which the model itself runs.
ROUNDING = 1e-5
# It must also exceed this multiple of the rounding that the model's own margins are seen to have,
# which is the larger when big values cancel or the model runs in half precision.
OBSERVED_ROUNDING = 4.0
BATCH_VALUES = (
    2**18
)  # input values in one batch, as a double-precision convolution is memory-hungry


@dataclass(frozen=True, eq=False)
class Proofs:
    lower: Tensor
    """(rows, J) lower bounds on the scoring's specification."""
    certified: Tensor
    names: tuple[str, ...]
    exact_model: nn.Module
    graph: nn.Module | None = None
    """The traced graph, if that is what `exact_model` is a copy of."""


def usable(
    certifiers: Sequence[Certifier], subject: Subject, registry: Registry
) -> tuple[list[tuple[str, Certifier]], list[str]]:
    """The certifiers that apply, with `auto` expanded, and a warning for each that does not."""
    applicable, chosen, warnings = Applicable(subject, registry), [], []
    for entry in certifiers:
        stages, refusals = applicable.stages(entry)
        chosen += stages
        warnings += refusals
    return chosen, warnings


def prove(subject: Subject, certifiers: Sequence[tuple[str, Certifier]], clean: Tensor) -> Proofs:
    """Each certifier works on the rows that those before it left open.

    When a loss is asked for, the first one bounds every row, as does any that is cheap enough.
    """
    scoring, y = subject.scoring, subject.task.y
    graph = next((c.graph for _, c in certifiers if isinstance(c, OnGraph)), None)
    exact = in_double(subject.model if graph is None else graph)
    margins = scoring.margins(clean, y).double()
    margin = margins.amin(dim=1)
    width = scoring.specification(y[:1], clean.shape[1], torch.float64)[0].shape[1]
    lower = torch.full((len(y), width), -torch.inf, dtype=torch.float64)
    slack = ROUNDING * clean.abs().amax(dim=1).double()
    slack += OBSERVED_ROUNDING * _rounding(subject, exact, margins)
    right = ~scoring.wrong(margin)
    # The bound at which the test below starts to pass, and a little more.
    needed = (slack + ROUNDING * margin.abs()).where(right, -torch.inf)
    certified = torch.zeros_like(right)
    for position, (name, certifier) in enumerate(certifiers):
        model = exact
        if isinstance(certifier, OnGraph):
            certifier = certifier.certifier
        elif graph is not None:
            model = in_double(subject.model)
        cheap = position == 0 or getattr(certifier, "every_row", False)
        wanted = right & ~certified | (cheap and scoring.loss is not None)
        with unchanged(model, f"The certifier {name!r}"):
            for rows, x, labels in _batches(subject, wanted):
                known = (lower[rows].to(x.device), needed[rows].to(x.device))
                found = _bound(name, certifier, model, subject, x.double(), labels, *known)
                lower[rows] = lower[rows].maximum(found.cpu())
        proved = scoring.worst_margin(lower)
        certified = right & (proved > slack + ROUNDING * (margin - proved).abs())
    return Proofs(lower, certified, tuple(name for name, _ in certifiers), exact, graph)


def _batches(subject: Subject, wanted: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    size = min(subject.batch_size, max(1, BATCH_VALUES // subject.task.x[0].numel()))
    return replace(subject, batch_size=size).batches(wanted.nonzero()[:, 0])


@torch.no_grad()
def _rounding(subject: Subject, exact: nn.Module, margins: Tensor) -> Tensor:
    """How far each row's clean margins are from exact ones, and at least the typical distance."""
    gaps = torch.zeros_like(margins[:, 0])
    for rows, x, y in _batches(subject, torch.ones_like(gaps, dtype=torch.bool)):
        found = subject.scoring.margins(outputs_of(exact, x.double().clone()), y).cpu()
        gaps[rows] = (found - margins[rows]).abs().amax(dim=1)
    return gaps.maximum(gaps.nanmedian())


@torch.no_grad()
def _bound(
    name: str,
    certifier: Certifier,
    model: nn.Module,
    subject: Subject,
    x: Tensor,
    y: Tensor,
    known: Tensor,
    needed: Tensor,
) -> Tensor:
    scoring = subject.scoring
    outputs = outputs_of(model, x.clone())
    matrix, offset = scoring.specification(y, outputs.shape[1], x.dtype)
    goal = (needed[:, None] - (scoring.tolerance or 0.0)).expand_as(known)
    enough = (goal - offset).where(known <= goal, -torch.inf)
    if not scoring.has_errors:
        enough = torch.full_like(enough, torch.inf)
    elif scoring.two_sided and scoring.kind != "regression":
        enough[:, enough.shape[1] // 2 :] = -torch.inf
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
    for rows, x, y in _batches(subject, proofs.lower.isfinite().any(dim=1)):
        point = adversarial[rows].to(x)
        outputs = outputs_of(proofs.exact_model, _inside(subject.threat, x, point))
        matrix, offset = subject.scoring.specification(y, outputs.shape[1], torch.float64)
        beaten = _exceeds(proofs.lower[rows].to(x.device) - offset, matrix, outputs)
        if beaten.any():
            raise RuntimeError(
                f"An attack beat a certificate on row {int(rows[beaten.cpu()][0])}. This is a bug "
                f"in the threat or in a certifier ({', '.join(proofs.names)}); nothing is reported."
            )
        if proofs.graph is not None:
            both = [outputs_of(model, point.clone()) for model in (proofs.graph, subject.model)]
            if subject.scoring.kind == "multiclass":  # the graph may lack a final log-softmax
                size = both[1].abs().max()
                both = [values - values.mean(dim=1, keepdim=True) + size for values in both]
            if not same_outputs(*both):
                raise RuntimeError(
                    "The model and its traced graph differ on attacked inputs, so its "
                    "certificates are void and nothing is reported. Use certifiers=[]."
                )


def _inside(threat: Threat, x: Tensor, point: Tensor) -> Tensor:
    """The point in double precision, and in the set: single precision may sit an ulp outside."""
    x, point = x.double(), point.double().clone()
    if hasattr(threat, "project"):
        point = threat.project(x, point)
    elif isinstance(threat, Enclosed):
        point = point.clamp(*threat.enclosure(x))
    return point
