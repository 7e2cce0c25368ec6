"""Transfer between tasks that share their labels, on a table.

It joins the two papers. One robust predictor is learnt from all sources, as in MTRL but with heads
that differ only by small offsets. The target's head on its features is then fitted by A-RERM,
under a penalty that is centred on the pooled head.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from robust_transfer.contracts import (
    Auxiliary,
    Fit,
    Head,
    ModelParts,
    Setup,
    Situation,
    SolverStage,
    SourceParts,
    Task,
    Threat,
    Training,
    Unavailable,
)
from robust_transfer.errors import require
from robust_transfer.nn import Frozen
from robust_transfer.nn.parts import split_head
from robust_transfer.solvers.heads import Penalty, Predictor, predictor_solver
from robust_transfer_plugins.algorithms.arerm import CONVEX_RESULTS
from robust_transfer_plugins.algorithms.pooling.labels import relabelled_head, share_labels
from robust_transfer_plugins.algorithms.pooling.network import assembled, refusal
from robust_transfer_plugins.algorithms.pooling.parts import assembled_parts, pretrained_parts
from robust_transfer_plugins.algorithms.pooling.penalties import corrected_head
from robust_transfer_plugins.algorithms.pooling.pretrained import Pretrained, pretrained

_UNUSED_KEYS = frozenset({"representation", "head", "regularizer", "attack"})


@dataclass(frozen=True)
class Weighting:
    """How the classes are weighted in the loss."""

    class_weight: Literal["none", "balanced"] = "none"
    """`balanced` gives every class the same weight, in the sources too."""


@dataclass(frozen=True)
class Pooled:
    """Learn one robust predictor from all sources, and correct it on the target."""

    width: int = 32
    """The number of hidden units in each of the three networks. 0 leaves the networks out."""
    steps: int = 500
    """The most gradient steps on the sources. Small tables take fewer."""
    episodes: int = 16
    """How many times a held-out source stands in for the target, to compare the penalties."""
    lam: float | None = None
    """With a number, the correction is plain A-RERM under this one penalty, which the A-RERM bounds
    need. With null, several penalties are weighed by how well they do on held-out rows."""
    target: Weighting = field(default_factory=Weighting)
    """How the classes are weighted."""

    example_config = {"representation": "identity"}  # noqa: RUF012 (never changed)

    @property
    def claims(self) -> tuple[str, ...]:
        """The results about classes of models. The second paper's need one fixed penalty."""
        about_classes = tuple(f"mtrl_theorem_{number}" for number in (3, 6, 7, 8))
        return about_classes if self.lam is None else (*about_classes, *CONVEX_RESULTS)

    @property
    def _training(self) -> Training:
        return Training("certified", class_weight=self.target.class_weight)

    def __post_init__(self) -> None:
        require(min(self.width, self.episodes) >= 0, "width and episodes cannot be negative.")
        require(self.steps > 0, "steps must be positive.")
        require(self.lam is None or 0 < self.lam < math.inf, "lam must be positive and finite.")

    @classmethod
    def default_priority(cls, situation: Situation) -> float | None:
        plain = not situation.auxiliary and not situation.given & _UNUSED_KEYS
        sources = situation.sources
        suits = not sources or share_labels(sources, situation.target_train)
        return 20 if situation.is_table and plain and suits else None

    def defaults(self, target: Task, threat: Threat, models: Sequence[Auxiliary]) -> dict[str, Any]:
        return {"representation": "identity"}

    def check(self, sources: Sequence[Task], target_train: Task, setup: Setup) -> None:
        reason = refusal([target_train, *sources], setup)
        require(not reason, f"This algorithm {reason}. Use algorithm=mtrl.")
        require(
            not sources or share_labels(sources, target_train),
            "This algorithm needs sources that have the target's labels. Use algorithm=mtrl.",
        )
        require(sources or self.lam is None, "algorithm.lam needs source tasks.")
        with torch.random.fork_rng(devices=[]):
            body = setup.representation.build(target_train.shape)
        require(
            not list(body.parameters()) and setup.head == Head(),
            "This algorithm builds its own features and head. Leave out `representation` and "
            "`head`, or use algorithm=mtrl.",
        )

    def pretrain(self, sources: Sequence[Task], fit: Fit) -> Pretrained | None:
        return self._pooled(sources, fit) if sources else None

    def _pooled(self, tasks: Sequence[Task], fit: Fit) -> Pretrained:
        return pretrained(tasks, self.width, self.steps, self.target.class_weight, fit)

    def adapt(self, transferred: Pretrained | None, target_train: Task, fit: Fit) -> nn.Module:
        """With no sources the target takes their place, and needs no correction."""
        source = transferred or self._pooled([target_train], fit.at("alone"))
        pooled = relabelled_head(source.head, source.classes, target_train.classes)
        model = assembled(
            source.ramp_layers(), source.hidden.joined(), source.in_label_units(pooled)
        )
        fit.record({"model_shares": source.shares})
        if transferred is None:
            return model
        if self.lam is not None:
            return self._arerm(source, source.in_label_units(pooled), self.lam, target_train, fit)

        def correct() -> tuple[float, bool]:
            head, loss = corrected_head(source, pooled, target_train, self.episodes, fit)
            fitted = assembled(
                source.ramp_layers(), source.hidden.joined(), source.in_label_units(head)
            )
            model.load_state_dict(fitted.state_dict())
            return loss, True

        fit(SolverStage("target", model, [target_train], correct, 1))
        return model

    def _arerm(
        self, source: Pretrained, centre: Tensor, lam: float, task: Task, fit: Fit
    ) -> nn.Module:
        """The head with the least certified loss + lam · Ω(head − centre)."""
        identity = torch.eye(centre.shape[1] - 1, centre.shape[1])
        features = Frozen(assembled(source.ramp_layers(), source.hidden.joined(), identity))
        predictor = Predictor.centred(features, centre, task.shape)
        solver = predictor_solver(predictor, task, self._training, fit.setup)
        solution = solver.fit("target", Penalty(lam, (1.0,)), fit)
        fit.record({"hypothesis": "linear", "lam": lam, "suboptimality": solution.suboptimality})
        fit.record({"lam_chosen_by": "fixed", "beta_chosen_by": "fixed", "solver": solver.name})
        fit.record({"auxiliary_loss": solver.auxiliary_loss((1.0,))})
        return solution.model

    def source_parts(self, transferred: Pretrained | None) -> SourceParts:
        if transferred is None:
            return SourceParts()
        parts, head = pretrained_parts(transferred), transferred.in_label_units(transferred.head)
        pooled = assembled(transferred.ramp_layers(), transferred.hidden.joined(), head)
        return parts if self.lam is None else replace(parts, auxiliary=(pooled,))

    def model_parts(
        self, transferred: Pretrained | None, model: nn.Module, facts: Mapping[str, Any]
    ) -> ModelParts:
        if transferred is None or self.lam is None:
            return assembled_parts(model)
        whole, centre = split_head(model), transferred.in_label_units(transferred.head)
        if whole.weights.shape != centre.shape:
            raise Unavailable("the target does not have the same classes as the sources")
        own, gap = whole.weights - centre, facts.get("suboptimality")
        return ModelParts(whole.features, own, (1.0,), centre, None, self._training, gap)


OFFERS = {"pooled": Pooled}
