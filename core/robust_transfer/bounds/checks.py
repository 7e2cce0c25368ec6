"""The theorems' conditions that only the host can check, since it sees the model and its stages."""

from collections.abc import Callable, Iterator, Mapping
from typing import ClassVar

from robust_transfer.bounds.evidence import Evidence
from robust_transfer.bounds.independence import repeated_rows, threat_is_fixed
from robust_transfer.bounds.parts import features_are_fixed
from robust_transfer.contracts import Condition, ModelParts, Stage, Training
from robust_transfer.nn import is_affine
from robust_transfer.randomness import isolated


class Checks(Mapping[str, Condition]):
    """`RunOutline.checks`. Each condition is checked when a bound first reads it."""

    def __init__(self, evidence: Evidence, parts: Callable[[], ModelParts | None]) -> None:
        self._evidence, self._parts, self._found = evidence, parts, dict[str, Condition]()

    def __getitem__(self, name: str) -> Condition:
        if name not in self._found:
            with isolated(self._evidence.plan.seed, "checks"):
                self._found[name] = self._ALL[name](self)
        return self._found[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._ALL)

    def __len__(self) -> int:
        return len(self._ALL)

    def _robust_stages(self, phase: str = "") -> Condition:
        """A solver's stage carries no settings, so those of the model's parts stand in for them."""
        fits, parts = self._evidence.fits.items(), self._parts()
        stages = (fitted.stage for path, fitted in fits if path.startswith(phase))
        trainings = [stage.training for stage in stages if isinstance(stage, Stage)]
        trainings += [parts.training] if parts and parts.training else []
        return "assumed" if all(map(self._is_robust, trainings)) else "violated"

    def _is_robust(self, training: Training) -> bool:
        plain = training.class_weight == "none" and training.clean_weight < 1
        traits = self._evidence.outline.setup.objective_traits(training.objective)
        return (
            plain and not training.weight_decay and traits.plain_loss in ("attacked", "certified")
        )

    def _minimiser(self) -> Condition:
        """Only for an affine model is the solver's objective the exact robust loss."""
        if self._robust_stages("adapt/") == "violated":
            return "violated"
        parts = self._parts()
        solved = parts and parts.training and parts.suboptimality is not None
        return "met" if solved and is_affine(self._evidence.model) else "assumed"

    def _sources_alike(self) -> Condition:
        kind = self._evidence.train.kind
        return "met" if all(task.kind == kind for task in self._evidence.sources) else "violated"

    def _sources_apart(self) -> Condition:
        """Tasks that label the same inputs add labels, but no independent rows."""
        return "violated" if self._evidence.sources_overlap() else "met"

    def _unseen_by_sources(self) -> Condition:
        """Equal rows may be copies or may be chance, so they leave the condition open."""
        evidence = self._evidence
        learnt = any(path.startswith("pretrain/") for path in evidence.fits)
        learnt |= any(model.source for model in evidence.outline.setup.auxiliary)
        learnt |= bool(getattr(evidence.source_parts, "heads", True))
        repeats = learnt and repeated_rows(evidence.train, evidence.sources).any()
        return "assumed" if repeats else "met"

    def _linear(self) -> Condition:
        return "met" if is_affine(self._evidence.model) else "violated"

    def _threat_fixed(self) -> Condition:
        return "met" if threat_is_fixed(self._evidence) else "violated"

    def _features_fixed(self) -> Condition:
        parts = self._parts()
        fixed = parts and features_are_fixed(self._evidence, parts)
        return "assumed" if fixed is None else "met" if fixed else "violated"

    _ALL: ClassVar[dict[str, Callable[["Checks"], Condition]]] = {
        "every stage minimises the robust loss": _robust_stages,
        "h minimises the robust loss plus the penalty": _minimiser,
        "sources of the target's kind": _sources_alike,
        "source tasks that share no inputs": _sources_apart,
        "no training row among the auxiliary models' sources": _unseen_by_sources,
        "a linear model": _linear,
        "a threat fixed in advance": _threat_fixed,
        "a representation that stays frozen on the target": _features_fixed,
    }
