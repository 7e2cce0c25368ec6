"""Running certifiers, in double precision, on a copy of the model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from robust_transfer.attacking import unchanged
from robust_transfer.contracts import (
    Certifier,
    CertifyProblem,
    CheapCertifier,
    Enclosed,
    RefutingCertifier,
    Scoring,
    Threat,
)
from robust_transfer.errors import PluginError
from robust_transfer.evaluation.applicable import Applicable, Prepared, in_double
from robust_transfer.evaluation.rivals import (
    RIVALS,
    box_margins,
    closest_first,
    has_many_rivals,
    margin_matrix,
)
from robust_transfer.evaluation.rounding import (
    OBSERVED_ROUNDING,
    ROUNDING,
    observed_rounding,
    tie_width,
    with_rounding,
)
from robust_transfer.evaluation.subject import Subject, outputs_of
from robust_transfer.nn.tracing import close, run_graph, tolerance, without_global_hooks
from robust_transfer.registry import Registry

__all__ = ["OBSERVED_ROUNDING", "ROUNDING", "Proofs", "audit", "prove", "usable"]
# Input values in one batch, as a double-precision convolution takes much memory.
BATCH_VALUES = 2**18
# Values in one batch's specification, which grows with the square of the number of classes.
SPECIFICATION_VALUES = 2**21


@dataclass(frozen=True, eq=False)
class Proofs:
    lower: Tensor
    """(rows, J) lower bounds on the scoring's specification."""
    certified: Tensor
    names: tuple[str, ...]
    exact_model: nn.Module
    safe: Tensor
    """`lower` less the allowance for rounding: it holds for the model as it really runs."""
    captured: torch.dtype | None = None
    """The precision of the model, if `exact_model` is not a copy of it but its captured graph."""
    points: Tensor | None = None
    """The worst input that the certifiers offer for each row. Nothing about it is checked yet."""


def usable(
    certifiers: Sequence[Certifier], subject: Subject, registry: Registry
) -> tuple[list[tuple[str, Prepared]], list[str]]:
    """The certifiers that apply, with `auto` expanded, and a warning for each that does not."""
    applicable, chosen, warnings = Applicable(subject.with_float64, registry), [], []
    for entry in certifiers:
        stages, refusals = applicable.stages(entry)
        chosen += stages
        warnings += refusals
    return chosen, warnings


def prove(subject: Subject, certifiers: Sequence[tuple[str, Prepared]], clean: Tensor) -> Proofs:
    """Each certifier works on the rows that those before it left open.

    When a loss is asked for, the first one bounds every row, as does any that is cheap enough.
    """
    subject = subject.with_float64
    scoring, y = subject.scoring, subject.task.y
    graph = next((c.graph for _, c in certifiers if c.graph is not None), None)
    exact, precision = (
        in_double(subject.model if graph is None else graph),
        certifiers[0][1].precision,
    )
    margin = scoring.margins(clean, y).double().amin(dim=1)
    scores = _specified(scoring, clean, y).double()
    lower = torch.full_like(scores, -torch.inf)
    share = max(ROUNDING, 2 * torch.finfo(precision).eps)
    slack = share * clean.abs().amax(dim=1).double()
    slack += tie_width(subject.model, precision)
    everything = _batches(subject, torch.ones_like(margin, dtype=torch.bool))
    slack += OBSERVED_ROUNDING * observed_rounding(subject, exact, clean, everything)
    right = ~scoring.wrong(margin)
    # The bound at which the test below starts to pass, and a little more.
    needed = (slack + share * margin.abs()).where(right, -torch.inf)
    certified, points = torch.zeros_like(right), None
    for position, (name, stage) in enumerate(certifiers):
        model = exact if graph is None or stage.graph is not None else in_double(subject.model)
        own = stage.certifier
        cheap = position == 0 or (isinstance(own, CheapCertifier) and own.every_row)
        wanted = right & ~certified | (cheap and scoring.loss is not None)
        many = has_many_rivals(model, subject.threat, scoring, clean.shape[1])
        bound, lines = (_bound_closest, RIVALS) if many else (_bound, lower.shape[1])
        with unchanged(model, f"The certifier {name!r}"), without_global_hooks():
            for rows, x, labels in _batches(subject, wanted, lines * clean.shape[1]):
                known = (lower[rows].to(x.device), needed[rows].to(x.device))
                found, offered = bound(name, stage, model, subject, x.double(), labels, *known)
                lower[rows] = lower[rows].maximum(found.cpu())
                if (moved := (offered != x).flatten(1).any(dim=1).cpu()).any():
                    if points is None:
                        points = subject.task.inputs().to(x.dtype, copy=True)
                    points[rows[moved]] = offered.cpu().to(points)[moved]
        proved = scoring.worst_margin(lower)
        certified = right & (proved > slack + share * (margin - proved).abs())
    safe = (lower - slack[:, None] - share * (scores - lower).abs()).nan_to_num(
        -torch.inf, None, -torch.inf
    )
    names = tuple(name for name, _ in certifiers)
    return Proofs(
        lower, certified, names, exact, safe, None if graph is None else precision, points
    )


def _specified(scoring: Scoring, outputs: Tensor, y: Tensor) -> Tensor:
    """The values (rows, J) of the scoring's specification, without building its matrix."""
    scores = scoring.scores(outputs, y)
    return torch.cat([scores, -scores], dim=1) if scoring.two_sided else scores


def _batches(
    subject: Subject, wanted: Tensor, specified: int = 1
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """`specified` is the number of values in one row's specification, if that is to be built."""
    fitting = min(BATCH_VALUES // subject.task.x[0].numel(), SPECIFICATION_VALUES // specified)
    size = min(subject.batch_size, max(1, fitting))
    return replace(subject, batch_size=size).batches(wanted.nonzero()[:, 0])


@torch.no_grad()
def _bound_closest(
    name: str,
    stage: Prepared,
    model: nn.Module,
    subject: Subject,
    x: Tensor,
    y: Tensor,
    known: Tensor,
    needed: Tensor,
) -> tuple[Tensor, Tensor]:
    """`_bound`, for a model with very many classes."""
    threat = with_rounding(subject.threat, x, stage.input_precision)
    known = known.maximum(box_margins(model, x, y, threat, subject.scoring))
    points = x.clone()

    def bound(rows: Tensor, slots: Tensor) -> Tensor:
        part = (x[rows], y[rows], known[rows].gather(1, slots), needed[rows], slots)
        found, points[rows] = _bound(name, stage, model, subject, *part)
        return found

    return closest_first(known, needed[:, None], bound), points


@torch.no_grad()
def _bound(
    name: str,
    stage: Prepared,
    model: nn.Module,
    subject: Subject,
    x: Tensor,
    y: Tensor,
    known: Tensor,
    needed: Tensor,
    slots: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """One certifier's bounds on the specification (or each row's `slots` of it), and its points."""
    scoring = subject.scoring
    outputs = outputs_of(model, x.clone())
    actual = _specified(scoring, outputs, y)
    if slots is None:
        matrix, offset = scoring.specification(y, outputs.shape[1], x.dtype)
    else:
        matrix, actual = margin_matrix(y, slots, outputs), actual.gather(1, slots)
        offset = torch.zeros_like(actual)
    goal = (needed[:, None] - (scoring.tolerance or 0.0)).expand_as(known)
    enough = (goal - offset).where(known <= goal, -torch.inf)
    if not scoring.has_errors:
        enough = torch.full_like(enough, torch.inf)
    elif scoring.two_sided and scoring.kind != "regression":
        enough[:, enough.shape[1] // 2 :] = -torch.inf
    threat = with_rounding(subject.threat, x, stage.input_precision)
    problem = CertifyProblem(model, x.clone(), threat, matrix, enough)
    if isinstance(stage.certifier, RefutingCertifier):
        found, points = stage.certifier.bounds_and_points(problem)
    else:
        found, points = stage.certifier.lower_bounds(problem), x
    if not isinstance(points, Tensor) or points.shape != x.shape:
        raise PluginError(f"The certifier {name!r} must return points of shape {tuple(x.shape)}.")
    if not isinstance(found, Tensor) or found.shape != offset.shape:
        raise PluginError(
            f"The certifier {name!r} must return bounds of shape {tuple(offset.shape)}."
        )
    found = found.detach().double()
    found = found.where(found.isfinite(), -torch.inf)
    if _exceeds(found + offset, actual, outputs).any():
        raise PluginError(f"The certifier {name!r} is unsound: the clean input beats its bound.")
    return found + offset, points.detach().to(x)


def _exceeds(bounds: Tensor, actual: Tensor, outputs: Tensor) -> Tensor:
    """Which rows have a claimed lower bound above a value that the model really takes."""
    return (bounds > actual + 1e-6 * (1e-3 + outputs.abs().amax(dim=1, keepdim=True))).any(dim=1)


@torch.no_grad()
def audit(subject: Subject, proofs: Proofs, adversarial: Tensor) -> None:
    """Stop if an attacked input contradicts a certificate by more than rounding can explain."""
    subject = subject.with_float64
    for rows, x, y in _batches(subject, proofs.lower.isfinite().any(dim=1)):
        point = adversarial[rows].to(x)
        with without_global_hooks():
            outputs = outputs_of(proofs.exact_model, _inside(subject.threat, x, point))
        actual = _specified(subject.scoring, outputs, y)
        beaten = _exceeds(proofs.lower[rows].to(x.device), actual, outputs)
        if beaten.any():
            raise RuntimeError(
                f"An attack beat a certificate on row {int(rows[beaten.cpu()][0])}. This is a bug "
                f"in the threat or in a certifier ({', '.join(proofs.names)}); nothing is reported."
            )
        if proofs.captured:
            own, graph = subject.own_outputs(point), proofs.exact_model
            limit = 2 * tolerance(graph, point, own, proofs.captured)
            limit += tie_width(subject.model, proofs.captured)
            true = subject.scoring.scores(run_graph(graph, point.double()).reshape(own.shape), y)
            if not close(true, subject.scoring.scores(own.double(), y), limit):
                raise RuntimeError(
                    "The model and its captured graph differ on attacked inputs, so its "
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
