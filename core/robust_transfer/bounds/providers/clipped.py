"""The held-out rows' losses, row by row, for bounds that clip them."""

from functools import partial

from robust_transfer.bounds.quantities import Provider, Quantities
from robust_transfer.contracts import Quantity, Unavailable
from robust_transfer.contracts.row_mean import RowMean


def _losses(level: str, known: Quantities) -> Quantity:
    each = known.evidence.report("heldout").losses.get(level)
    if each is None or each.isnan().any():
        raise Unavailable(f"the {level} loss was not computed")
    mean = float(each.double().mean())
    if level == "attacked":
        return RowMean(mean, "lower_bound", rows="heldout", optimistic=True, each=each)
    return RowMean(mean, "upper_bound", rows="heldout", each=each)


PROVIDERS: dict[str, Provider] = {
    f"heldout/{level}_row_losses": partial(_losses, level) for level in ("attacked", "certified")
}
