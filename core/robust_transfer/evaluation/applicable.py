"""Which certifiers apply: to the model or to its traced graph, to the threat or to its pieces."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from robust_transfer.attacking import refusal
from robust_transfer.contracts import Certifier, CertifyProblem, Threat
from robust_transfer.contracts.threat import Piecewise
from robust_transfer.evaluation.subject import Subject, outputs_of
from robust_transfer.nn import UnknownLayer, unknown_layers
from robust_transfer.nn.tracing import same_outputs, trace
from robust_transfer.registry import Registry

FEW_PIECES = 8  # with more, a row that fails on one piece is not bounded on the others


def in_double(model: nn.Module) -> nn.Module:
    """A private copy in double precision and evaluation mode."""
    return copy.deepcopy(model).double().eval().requires_grad_(False)


@dataclass(frozen=True, eq=False)
class OnGraph:
    """A certifier that is to be given the model's traced graph."""

    certifier: Certifier
    graph: nn.Module

    def lower_bounds(self, problem: CertifyProblem) -> Tensor:
        return self.certifier.lower_bounds(replace(problem, model=in_double(self.graph)))


@dataclass(frozen=True, eq=False)
class ByPiece:
    """The least, over the threat's pieces, of the best bound that a piece's certifiers give."""

    pieces: Sequence[tuple[Threat, Sequence[Certifier]]]
    every_row = True

    def lower_bounds(self, problem: CertifyProblem) -> Tensor:
        least, enough = torch.full_like(problem.enough, torch.inf), problem.enough
        for threat, certifiers in self.pieces:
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

    def stages(self, entry: Certifier) -> tuple[list[tuple[str, Certifier]], list[str]]:
        """The named certifiers to run for one entry of the config, and a warning a refusal."""
        subject = self.subject
        chosen, refused = self._resolve(entry, subject.model, subject.threat)
        aside, graph = "", None
        if refused and unknown_layers(subject.model):
            if isinstance(self._graph, str):
                aside = f" (the model is not a graph of known layers: {self._graph})"
            else:
                graph = self._graph
                chosen, refused = self._resolve(entry, graph, subject.threat)
        if chosen and graph is None and (failure := self._fails_in_double):
            chosen, refused = [], [(name, failure) for name, _ in chosen]
        return (
            [(name, c if graph is None else OnGraph(c, graph)) for name, c in chosen],
            [f"The certifier {n!r} certifies nothing here: {why}{aside}." for n, why in refused],
        )

    def _resolve(
        self, entry: Certifier, model: nn.Module, threat: Threat
    ) -> tuple[list[tuple[str, Certifier]], list[tuple[str, str]]]:
        chosen, refused = [], []
        for certifier in entry.stages(model, threat) if hasattr(entry, "stages") else [entry]:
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
        return [("+".join(dict.fromkeys(names)), ByPiece(pieces))], []

    @cached_property
    def _graph(self) -> nn.Module | str:
        """The traced model, checked on every row; or else why there is none."""
        subject = self.subject
        try:
            graph = trace(subject.model, self.x)
            for _, x, _ in subject.batches(torch.arange(len(subject.task))):
                if not agree(graph, subject.model, x):
                    return "its traced graph gives other outputs"
        except UnknownLayer as error:
            return str(error)
        # A final log-softmax shifts all of a row's outputs alike, which no margin can see.
        last = graph[-1] if len(graph) else None
        shifts = type(last) is nn.LogSoftmax and last.dim in (1, -1)
        plain = shifts and unknown_layers(graph[-1]) == ["LogSoftmax"]
        return graph[:-1] if plain and subject.scoring.kind == "multiclass" else graph

    @cached_property
    def _fails_in_double(self) -> str | None:
        if not unknown_layers(self.subject.model):
            return None
        try:
            with torch.no_grad():
                in_double(self.subject.model)(self.x.double())
        except (RuntimeError, TypeError) as error:
            return f"the model cannot be copied and run in double precision ({error})"
        return None


@torch.no_grad()
def agree(graph: nn.Module, model: nn.Module, x: Tensor) -> bool:
    """Whether both give the same outputs, but for rounding."""
    try:
        return same_outputs(outputs_of(graph, x.clone()), outputs_of(model, x.clone()))
    except RuntimeError:
        return False
