"""The theorems' conditions that only the host can check, since it sees the model and its stages."""

from robust_transfer.bounds.evidence import Evidence
from robust_transfer.bounds.independence import repeated_rows, threat_is_fixed
from robust_transfer.bounds.quantities import Quantities
from robust_transfer.contracts import Condition, Stage, Training
from robust_transfer.nn import is_affine

_ROBUST = {"adversarial", "certified"}


def check_run(known: Quantities) -> dict[str, Condition]:
    evidence = known.evidence
    # A solver's stage carries no settings, but the algorithm has them under the stage's name.
    trainings = (
        stage.training
        if isinstance(stage, Stage)
        else getattr(evidence.algorithm, stage.name, None)
        for stage in (fitted.stage for fitted in evidence.fits.values())
    )
    robust = all(map(_is_robust, trainings))
    one_kind = all(task.kind == evidence.train.kind for task in evidence.sources)
    return {
        "every stage minimises the robust loss": "assumed" if robust else "violated",
        "sources of the target's kind": "met" if one_kind else "violated",
        "no training row among the auxiliary models' sources": _unseen_by_auxiliary(evidence),
        "a threat fixed in advance": "met" if threat_is_fixed(evidence) else "violated",
        "h minimises the robust loss plus the penalty": _minimiser(evidence),
    }


def _is_robust(training: object) -> bool:
    if not isinstance(training, Training):
        return True
    plain = training.class_weight == "none" and training.clean_weight < 1
    return plain and training.objective in _ROBUST


def _unseen_by_auxiliary(evidence: Evidence) -> Condition:
    """Equal rows may be copies or may be chance, so they leave the condition open."""
    trained_here = any(model.source for model in evidence.outline.setup.auxiliary)
    repeats = trained_here and repeated_rows(evidence.train, evidence.sources).any()
    return "assumed" if repeats else "met"


def _minimiser(evidence: Evidence) -> Condition:
    """Only for an affine model is the solver's objective the exact robust loss."""
    if not _is_robust(getattr(evidence.algorithm, "target", None)):
        return "violated"
    solved = evidence.outline.facts.get("suboptimality") is not None and is_affine(evidence.model)
    return "met" if solved else "assumed"
