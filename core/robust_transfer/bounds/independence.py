"""What in a run owes nothing to the target's training rows. Guarantees on those rows need it."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from robust_transfer.bounds.evidence import Evidence
from robust_transfer.contracts import Condition, Quantity, Task
from robust_transfer.nn import Frozen, chain


def fixed_body(evidence: Evidence) -> nn.Module | None:
    """The model's representation, if it is a linear head on exactly what was transferred."""
    model = evidence.model
    if type(model) is not nn.Sequential or len(model) != 2 or type(model[0]) is not Frozen:
        return None
    body, head = model
    if type(head) is not nn.Linear or head.bias is None:
        return None
    original = getattr(evidence.transferred, "body", None)
    if not isinstance(original, nn.Module):
        representation = evidence.outline.setup.representation
        if not getattr(representation, "frozen", False):
            return None
        original = representation.build(evidence.train.shape)
    ours, theirs = ([*module.state_dict().values()] for module in (body, original))
    same = (
        [type(layer) for layer in chain(body)] == [type(layer) for layer in chain(original)]
        and len(ours) == len(theirs)
        and all(
            torch.equal(a.cpu(), b.cpu().to(a.dtype)) for a, b in zip(ours, theirs, strict=True)
        )
    )
    return body if same else None


def threat_is_fixed(evidence: Evidence) -> bool:
    """False when the threat's size was measured on the target's rows."""
    return "target" not in (getattr(evidence.outline.setup.threat, "scale_origin", None) or "")


def choice_of_sources(evidence: Evidence, inputs: Mapping[str, Quantity]) -> dict[str, Condition]:
    """What keeping the best sources does to a bound with these inputs.

    The choice read every source's rows, and the training rows unless others were set aside.
    """
    by, conditions = evidence.outline.facts.get("sources_chosen_by"), dict[str, Condition]()
    if by and any(quantity.rows == "train" for quantity in inputs.values()):
        unseen = by == "rows set aside"
        conditions["sources chosen without the training rows"] = "met" if unseen else "violated"
    if by and any(name.startswith("source/") for name in inputs):
        conditions["source tasks fixed in advance"] = "violated"
    return conditions


def repeated_rows(task: Task, earlier: Sequence[Task]) -> Tensor:
    """Which of the task's inputs also occur in the earlier tasks: (rows,) booleans.

    A guarantee counts them as errors. That is valid both for a copy, which must not count, and
    for a coincidence, which must not be dropped.
    """
    ours = list(_keys(task))
    shared = {id(other.x): other for other in earlier if other.shape == task.shape}
    seen = set(ours).intersection(key for other in shared.values() for key in _keys(other))
    return torch.tensor([key in seen for key in ours], dtype=torch.bool)


def _keys(task: Task) -> Iterator[int]:
    for start in range(0, len(task), 1024):
        x = task.inputs(slice(start, start + 1024)).float().flatten(1) + 0.0  # turns -0 into 0
        yield from (hash(row.tobytes()) for row in x.cpu().numpy())
