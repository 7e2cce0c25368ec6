"""The theorems' conditions that only the host can check, since it sees the model and its stages."""

from robust_transfer.bounds.quantities import Quantities
from robust_transfer.contracts import Condition, Stage
from robust_transfer.nn import is_affine

_ROBUST = {"adversarial", "certified"}


def check_run(known: Quantities) -> dict[str, Condition]:
    evidence, setup = known.evidence, known.evidence.outline.setup
    stages = [fitted.stage for fitted in evidence.fits.values()]
    trainings = [stage.training for stage in stages if isinstance(stage, Stage)]
    robust = all(t.objective in _ROBUST and t.class_weight == "none" for t in trainings)
    robust = robust and _minimiser(known) != "violated"  # a solver's stage does not show these
    one_kind = all(task.kind == evidence.train.kind for task in evidence.sources)
    own = all(model.source for model in setup.auxiliary)
    sized_on_target = "target" in (getattr(setup.threat, "scale_origin", None) or "")
    return {
        "every stage minimises the robust loss": "assumed" if robust else "violated",
        "sources of the target's kind": "met" if one_kind else "violated",
        "auxiliary models that never saw the rows": "met" if own else "assumed",
        "a threat fixed in advance": "violated" if sized_on_target else "met",
        "h minimises the robust loss plus the penalty": _minimiser(known),
    }


def _minimiser(known: Quantities) -> Condition:
    """Only for an affine model is the solver's objective the exact robust loss."""
    evidence, facts = known.evidence, known.evidence.outline.facts
    weighted = (
        getattr(getattr(evidence.algorithm, "target", None), "class_weight", "none") != "none"
    )
    if weighted or facts.get("objective", "adversarial") not in _ROBUST:
        return "violated"
    solved = facts.get("suboptimality") is not None and is_affine(evidence.model)
    return "met" if solved else "assumed"
