"""The theorems' conditions that only the host can check, since it sees the model and its stages."""

from robust_transfer.bounds.quantities import Quantities
from robust_transfer.contracts import Condition, Stage


def check_run(known: Quantities) -> dict[str, Condition]:
    evidence = known.evidence
    stages = [fitted.stage for fitted in evidence.fits.values()]
    objectives = {stage.training.objective for stage in stages if isinstance(stage, Stage)}
    robust = objectives <= {"adversarial", "certified"}
    one_kind = all(task.kind == evidence.train.kind for task in evidence.sources)
    return {
        "every stage minimises the robust loss": "assumed" if robust else "violated",
        "sources of the target's kind": "met" if one_kind else "violated",
    }
