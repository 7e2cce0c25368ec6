"""What threats share: the domain, each feature's share of a budget, and checks of inputs."""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache

import torch
import yaml
from torch import Tensor

from robust_transfer import InputError
from robust_transfer.contracts import Inputs, Task, Tasks
from robust_transfer.contracts.data import sampled
from robust_transfer.errors import choices, require

Domain = tuple[float, float] | tuple[tuple[float, float], ...] | None
TARGET_ROWS = "target's training rows"


def spread(values: Sequence[float], x: Tensor, what: str) -> Tensor:
    """One value, one a channel or one a feature, as a tensor that broadcasts against x."""
    return _spread(tuple(values), tuple(x.shape[1:]), x.dtype, x.device, what)


@lru_cache(maxsize=64)
def _spread(
    values: tuple[float, ...],
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    what: str,
) -> Tensor:
    with torch.inference_mode(False):
        tensor = torch.tensor(values, dtype=dtype, device=device)
        if len(values) in (1, shape[0]):
            return tensor.view(-1, *[1] * (len(shape) - 1))
        features = torch.Size(shape).numel()
        require(
            len(values) == features,
            f"threat.{what} has {len(values)} entries for {features} features.",
        )
        return tensor.view(shape)


def pairs(domain: Domain) -> tuple[tuple[float, float], ...]:
    if domain is None:
        return ((-torch.inf, torch.inf),)
    first = domain[0]
    return domain if isinstance(first, tuple | list) else ((first, domain[1]),)  # type: ignore[return-value]


def check_ends(domain: Domain) -> None:
    require(domain != (), "domain must be a pair, a pair for each feature, or null.")
    require(all(low <= high for low, high in pairs(domain)), "domain must be [lowest, highest].")


def image_size(x: Tensor, threat: str) -> tuple[int, int]:
    require(
        x.ndim in (3, 4),
        f"The threat {threat!r} needs images, shaped (height, width) or (channels, height, width), "
        f"but each input has shape {tuple(x.shape[1:])}.",
    )
    return x.shape[-2], x.shape[-1]


def nearest(options: Iterable[Tensor], candidate: Tensor) -> Tensor:
    """For each row, the option that is closest to the candidate."""
    rest = iter(options)
    best = next(rest)
    least = (best - candidate).flatten(1).norm(dim=1)
    for option in rest:
        distance = (option - candidate).flatten(1).norm(dim=1)
        best = option.where((distance < least).view(-1, *[1] * (best.ndim - 1)), best)
        least = least.minimum(distance)
    return best


def domain_box(domain: Domain, x: Tensor) -> tuple[Tensor, Tensor]:
    low, high = zip(*pairs(domain), strict=True)
    return spread(low, x, "domain"), spread(high, x, "domain")


def check_domain(domain: Domain, x: Tensor) -> None:
    """Refuse inputs that lie outside the domain by more than rounding."""
    low, high = domain_box(domain, x)
    least, most = x.amin(dim=0), x.amax(dim=0)
    slack = 1e-6 * torch.maximum(least.abs(), most.abs()).clamp_min(1)
    outside = ((least < low - slack) | (most > high + slack)).flatten()
    if not outside.any():
        return
    if len(pairs(domain)) == 1:
        what, found, allowed = "The inputs range", (least.min(), most.max()), pairs(domain)[0]
    else:
        index = int(outside.nonzero()[0])
        what, found = f"Feature {index} ranges", (least.flatten()[index], most.flatten()[index])
        ends = [float(end.expand_as(least).flatten()[index]) for end in (low, high)]
        allowed = (ends[0], ends[1])
    raise InputError(
        f"{what} over [{found[0]:.6g}, {found[1]:.6g}], outside threat.domain "
        f"[{allowed[0]:g}, {allowed[1]:g}]. Models take raw inputs: "
        "give the data's own range, or null."
    )


def feature_indices(features: Sequence[str], inputs: Inputs, key: str) -> list[list[int]]:
    """For each name, the position of that feature, or those of that column's categories.

    Features that have no names are given by number.
    """
    names = feature_names(inputs)
    positions: dict[str, list[int]] = {}
    for index in inputs.fixed:
        positions.setdefault(inputs.column(index).strip().casefold(), []).append(index)
    positions |= {name.strip().casefold(): [index] for index, name in enumerate(names)}
    for feature in features:
        known = feature.strip().casefold() in positions
        require(known, f"threat.{key}: there is no feature {feature!r}. {choices(feature, names)}")
    return [positions[feature.strip().casefold()] for feature in features]


def feature_names(inputs: Inputs) -> Sequence[str]:
    return inputs.names or [str(index) for index in range(torch.Size(inputs.shape).numel())]


def deviations(tasks: Tasks) -> tuple[Tensor, str]:
    """Each feature's standard deviation, and the rows that it was taken over."""
    rows = _flat_rows(tasks.sources or [tasks.train])
    whose = "source rows" if tasks.sources else "test rows" if tasks.test_only else TARGET_ROWS
    return rows.std(dim=0, correction=0).double(), f"the {len(rows):,} {whose}"


def without_spread(tasks: Tasks, free: Tensor) -> list[str]:
    """A warning for the `free` features that `units: std` gives no budget, or almost none."""
    deviation, origin = deviations(tasks)
    in_target = _flat_rows([tasks.train]).std(dim=0, correction=0)
    starved = free & (deviation <= 0.01 * in_target)
    inputs = tasks.described_inputs
    if not starved.any():
        return []
    names = [repr(feature_names(inputs)[index]) for index in starved.nonzero()[:, 0].tolist()]
    more = f" and {len(names) - 12:,} more" * (len(names) > 12)
    return [
        f"threat.units=std leaves no budget, or almost none, for the features that hardly vary in "
        f"{origin}: {', '.join(names[:12])}{more}. No figure covers a change in them. Give budgets "
        "in the features' own units, with threat.units=raw and threat.scale, or list them in "
        "threat.fixed if they cannot change."
    ]


def indicators(tasks: Tasks, free: Tensor, fixed: Sequence[int]) -> list[str]:
    """A warning for the `free` columns that hold only 0 and 1, which a threat makes fractions."""
    inputs = tasks.described_inputs
    if not inputs.names:
        return []
    rows = _flat_rows([*tasks.sources, tasks.train])
    zero, one = rows == 0, rows == 1
    found = (free & (zero | one).all(0) & zero.any(0) & one.any(0)).nonzero()[:, 0].tolist()
    if not found:
        return []
    columns = list(dict.fromkeys(map(inputs.column, found)))
    listed = yaml.safe_dump(
        list(dict.fromkeys([*map(inputs.column, fixed), *columns])),
        default_flow_style=True,
        allow_unicode=True,
        width=math.inf,
    )
    return [
        f"These columns hold only 0 and 1, yet the threat moves them by fractions: "
        f"{', '.join(map(repr, columns))}. If they cannot change, set "
        f"threat.fixed={listed.strip()}."
    ]


def _flat_rows(tasks: Iterable[Task]) -> Tensor:
    pools = sampled(list({id(task.x): task for task in tasks}.values()))
    return torch.cat([task.inputs().flatten(1) for task in pools])
