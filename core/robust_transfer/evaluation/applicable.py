"""Deciding which certifiers apply, to the model or its graph and to the threat or its pieces."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from robust_transfer.adapter import Adapted, fixed_rows, private_copy, set_eval
from robust_transfer.adapter.calling import without_ties
from robust_transfer.attacking import refusal
from robust_transfer.contracts import Certifier, CertifyProblem, StagedCertifier, Threat
from robust_transfer.contracts.threat import Piecewise
from robust_transfer.evaluation.rounding import coarsest, with_rounding
from robust_transfer.evaluation.subject import Subject, outputs_of
from robust_transfer.nn import unknown_layers
from robust_transfer.nn.capture.entries import MIXES_ROWS, Unconfirmed
from robust_transfer.nn.capture.state import global_hooks
from robust_transfer.nn.tracing import (
    Capture,
    capture,
    close,
    run_graph,
    tolerance,
    without_log_softmax,
)
from robust_transfer.randomness import stream
from robust_transfer.registry import Registry

FEW_PIECES = 8  # with more, a row that fails on one piece is not bounded on the others


def in_double(model: nn.Module) -> nn.Module:
    """A private copy in double precision and evaluation mode."""
    copied = set_eval(private_copy(model).double())
    for weight in copied.parameters():
        weight.requires_grad = False
    return copied


@dataclass(frozen=True, eq=False)
class Prepared:
    """A certifier, and what was confirmed about the model that it will work on."""

    certifier: Certifier
    graph: nn.Module | None
    """What it is given in place of the model."""
    precision: torch.dtype
    input_precision: torch.dtype


@dataclass(frozen=True, eq=False)
class ByPiece:
    """A certifier for a threat made of pieces, such as the places of a patch.

    Each piece gets the best bound of its own certifiers. The result is the least of those bounds.
    """

    pieces: Sequence[tuple[Threat, Sequence[Certifier]]]
    input_precision: torch.dtype
    every_row = True

    def lower_bounds(self, problem: CertifyProblem) -> Tensor:
        least, enough = torch.full_like(problem.enough, torch.inf), problem.enough
        for piece, certifiers in self.pieces:
            threat = with_rounding(piece, problem.x, self.input_precision)
            failed = ~(least > enough).all(dim=1) & (enough < torch.inf).all(dim=1)
            rows = ~failed | (len(self.pieces) <= FEW_PIECES)
            best = torch.full_like(least, -torch.inf)
            for certifier in certifiers:
                if rows.any():
                    wanted = enough.where(~(best > enough) & ~failed[:, None], -torch.inf)
                    part = replace(problem, threat=threat, enough=wanted).select(rows)
                    found = certifier.lower_bounds(part)
                    best[rows] = best[rows].maximum(found.where(found.isfinite(), -torch.inf))
                if len(self.pieces) > FEW_PIECES:
                    rows = rows & ~(best > enough).all(dim=1)
            least = least.minimum(best)
        return least


class Applicable:
    def __init__(self, subject: Subject, registry: Registry) -> None:
        self.subject, self.registry = subject, registry
        self.x = next(subject.batches(torch.arange(min(len(subject.task), 2))))[1]
        self.hooked = any(hooks for name, hooks in global_hooks().items() if "forward" in name)
        self.plain = not (self.hooked or unknown_layers(subject.model))

    def stages(self, entry: Certifier) -> tuple[list[tuple[str, Prepared]], list[str]]:
        """The certifiers to run for one entry of the config, and a warning for each refusal."""
        model, threat, found = self.subject.model, self.subject.threat, self._capture
        if isinstance(found, Unconfirmed):
            return [], [
                f"Nothing is certified, as the model may not be one fixed function: {found}."
            ]
        graph, (chosen, refused) = None, self._resolve(entry, model, threat)
        failure = self._why_not_a_copy if chosen and not self.plain else None
        if found.graph is not None and (refused or failure):
            by_margins = self.subject.scoring.kind == "multiclass"
            graph = without_log_softmax(found.graph) if by_margins else found.graph
            chosen, refused = self._resolve(entry, graph, threat)
        elif failure:
            chosen, refused = [], [(name, failure) for name, _ in chosen]
        elif found.obstacle:
            why = f"the model is not a graph of known layers, as {found.obstacle}"
            refused = [(name, self._worded(reason, why)) for name, reason in refused]
        precisions = (found.precision, self._input_precision)
        return (
            [(name, Prepared(certifier, graph, *precisions)) for name, certifier in chosen],
            [f"The certifier {name!r} certifies nothing here: {why}." for name, why in refused],
        )

    def _worded(self, reason: str, why: str) -> str:
        """A refusal's reason, without the name of the adapter's wrapper, which users never see."""
        wrapped = isinstance(self.subject.model, Adapted) and Adapted.__name__ in reason
        if why.endswith(f" in {Adapted.__name__}"):  # where probabilities are turned into logits
            why = "the model's probabilities do not come straight from a sigmoid or a softmax"
        return why if wrapped else f"{reason} ({why})"

    def _resolve(
        self, entry: Certifier, model: nn.Module, threat: Threat
    ) -> tuple[list[tuple[str, Certifier]], list[tuple[str, str]]]:
        chosen, refused = [], []
        stages = entry.stages(model, threat) if isinstance(entry, StagedCertifier) else [entry]
        for certifier in stages:
            name = self.registry.name_of(certifier)
            if reason := refusal(certifier, model, threat):
                refused.append((name, reason))
            else:
                chosen.append((name, certifier))
        if chosen or not isinstance(threat, Piecewise):
            return chosen, refused
        pieces, names = [], []
        for piece in threat.pieces(self.x):
            chosen, refused = self._resolve(entry, model, piece)
            if not chosen:
                return [], refused
            pieces.append((piece, [certifier for _, certifier in chosen]))
            names += [part for name, _ in chosen for part in name.split("+")]
        return [("+".join(dict.fromkeys(names)), ByPiece(pieces, self._input_precision))], []

    @cached_property
    def _input_precision(self) -> torch.dtype:
        assert isinstance(self._capture, Capture)
        return coarsest(self._capture.input_precision, self.subject.task.inputs(slice(1)).dtype)

    @cached_property
    def _capture(self) -> Capture | Unconfirmed:
        """Capture a model with unknown layers, and check the graph on clean and moved inputs."""
        subject, model = self.subject, without_ties(self.subject.model)
        if self.plain:
            return Capture(None, "", self.x.dtype, self.x.dtype)
        size = min(len(subject.task), subject.batch_size)
        _, x, _ = next(subject.batches(torch.linspace(0, len(subject.task) - 1, size).long()))
        moved = subject.threat.sample(x, stream(0, "capture", device=x.device))
        try:
            found = capture(model, torch.cat([x, moved]), fixed_rows(model))
        except Unconfirmed as error:
            return error
        with torch.no_grad():
            for rows in (x, moved):
                outputs = outputs_of(model, rows)
                limit = tolerance(found.graph, rows, outputs, found.precision)
                parts = rows.split(len(rows) // 3 + 1) if found.graph is None else ()
                if parts and not close(_in_parts(model, parts), outputs, limit):
                    return Unconfirmed(MIXES_ROWS)
                graph = found.graph
                if graph is not None and not close(run_graph(graph, rows.double()), outputs, limit):
                    return Unconfirmed("it does not always run the operations that it was seen to")
        return found

    @cached_property
    def _why_not_a_copy(self) -> str | None:
        """Why a certifier cannot be given a copy of the model itself."""
        model = self.subject.model
        if self.hooked:
            return "a global forward hook changes every module"
        if any(part._backward_hooks or part._backward_pre_hooks for part in model.modules()):
            assert isinstance(self._capture, Capture)
            if self._capture.graph is not None:
                return "a backward hook changes its gradients"
        try:
            with torch.no_grad():
                outputs_of(in_double(model), self.x.double())
        except Exception as error:  # a forward is the user's code
            return f"the model cannot be copied and run in double precision ({error})"
        return None


def _in_parts(model: nn.Module, parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([outputs_of(model, part) for part in parts])
