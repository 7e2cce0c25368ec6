"""Backward linear bounds: CROWN (Zhang et al., 2018), with slopes as in Xu et al. (2021)."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn

from robust_transfer.contracts import Supported, Threat
from robust_transfer.nn import relaxations
from robust_transfer.nn.box import Box, flat
from robust_transfer.nn.cost import chunks, layer_cost
from robust_transfer.nn.graph import UnknownLayer, chain, leaves, rule_of, unknown_layers
from robust_transfer.nn.layers import Sum
from robust_transfer.nn.relaxations import Affine, Choices, Rows, Step, back, dot, selected
from robust_transfer.nn.windows import Windows

PASS_VALUES = 2**19  # slopes in the widest layer of one backward pass, to stay near the cache
TABLE_VALUES = 2**23


def unsupported_layers(model: nn.Module) -> list[str]:
    """The layers that have no linear relaxation."""
    return unknown_layers(model, lambda rule, _: rule.has_relaxation)


@dataclass(frozen=True, eq=False)
class Relaxation:
    """A model between linear functions, for each row, up to some layer."""

    threat: Threat
    start: Box
    box: Box
    """Holds the last layer's values."""
    path: list[Step]
    work: int = 0
    """Multiply-adds of one backward pass."""
    widest: int = 0
    weighted: int = 0
    """Layers so far that mix values. Intervals are tight until the second."""

    @classmethod
    def of(cls, model: nn.Module, x: Tensor, threat: Threat, budget: float = 0) -> "Relaxation":
        """Spend up to `budget` multiply-adds a row on tightening the ranges of hidden layers.

        With no budget they come from interval bounds alone, which is CROWN-IBP.
        """
        if unknown := unsupported_layers(model):
            raise UnknownLayer(f"Linear bounds have no rule for the layer {', '.join(unknown)}.")
        box = Box.around(x, threat)
        layers = sum(not rule_of(layer).affine for layer in leaves(model))
        allowance = _Allowance(x.new_full((len(x),), budget), layers)
        return cls(threat, box, box, [], widest=x[0].numel())._extended(model, allowance)

    def select(self, rows: Rows) -> Self:
        start, box = self.start.select(rows), self.box.select(rows)
        return replace(self, start=start, box=box, path=selected(self.path, rows))

    def unstable_units(self) -> Tensor:
        """How many ReLUs may change sign, for each row."""
        masks = (lines.free for lines in relaxations.adjustable(self.path))
        counts = (flat(mask).sum(dim=1) for mask in masks if mask is not None)
        return sum(counts, self.box.clean.new_zeros(len(self.box.clean)))

    def lower_bounds(self, directions: Tensor) -> Tensor:
        """Bounds (rows, J) on directions (rows, J, K) · output."""
        found = directions.new_empty(directions.shape[:2])
        for rows in chunks(len(found), found.shape[1] * self.widest, PASS_VALUES):
            part = self.select(rows)
            for some in chunks(found.shape[1], self.widest, PASS_VALUES):
                found[rows, some] = part._bounds(directions[rows, some], {})
        return found.maximum(self.box.smallest(directions))

    def optimised(self, direction: Tensor, enough: Tensor, steps: int) -> Tensor:
        """A bound (rows,) on one direction (rows, K) a row, with slopes tuned for it by Adam."""
        size = sum(lines.clean[0].numel() for lines in relaxations.adjustable(self.path))
        parts = chunks(len(direction), size + self.widest, PASS_VALUES)
        return torch.cat([self.select(p)._climb(direction[p], enough[p], steps) for p in parts])

    def _climb(self, direction: Tensor, enough: Tensor, steps: int) -> Tensor:
        best = torch.full_like(enough, -torch.inf)
        rows, part = torch.arange(len(best), device=best.device), self
        lines = relaxations.adjustable(self.path)
        if not lines:
            return best
        keys, values = [one.key for one in lines], [one.lower_slope for one in lines]
        means = squares = [torch.zeros_like(value) for value in values]
        pace = torch.zeros_like(best)
        for step in range(steps + 1):
            with torch.enable_grad():
                values = [value.detach().requires_grad_() for value in values]
                choices = dict(zip(keys, values, strict=True))
                bound = part._bounds(direction[rows, None], choices)[:, 0]
                gradients = torch.autograd.grad(bound.sum(), values, materialize_grads=True)
            before, goal = best[rows], enough[rows]
            best[rows] = now = before.fmax(bound.detach())
            if step:
                pace[rows] = (now - before).maximum(0.7 * pace[rows])
            # Gains shrink from step to step, so a row that is too slow now will not get there.
            late = (now + pace[rows] * (steps - step) < goal) & (goal < torch.inf) & (step >= 3)
            going = ~(now > goal) & ~late
            if not going.any():
                break
            # Adam by hand, as rows leave on the way. Both averages decay alike and start at zero.
            means = [m.lerp(g, 0.5)[going] for m, g in zip(means, gradients, strict=True)]
            squares = [s.lerp(g * g, 0.5)[going] for s, g in zip(squares, gradients, strict=True)]
            rate = 0.5 * 0.05 ** (step / steps)
            values = [
                (value.detach()[going] + rate * mean / (square.sqrt() + 1e-30)).clamp(0, 1)
                for value, mean, square in zip(values, means, squares, strict=True)
            ]
            if not going.all():
                rows, part = rows[going], part.select(going)
        return best

    def _bounds(self, directions: Tensor, choices: Choices) -> Tensor:
        slopes = directions.reshape(*directions.shape[:2], *self.box.clean.shape[1:])
        slopes, offset = back(self.path, slopes, choices)
        clean = dot(directions, self.box.clean) + offset
        if self.start.ball is not None and isinstance(self.threat, Supported):
            return clean - self.threat.support(self.start.clean, -slopes.flatten(2))
        return clean + self._least_change(slopes, self.start)

    @staticmethod
    def _least_change(slopes: Tensor, start: Box) -> Tensor:
        origin = torch.zeros_like(start.clean)
        changes = replace(start, clean=origin, centre=start.centre - start.clean)
        return changes.smallest(slopes.flatten(2))

    def _extended(self, model: nn.Module, allowance: "_Allowance") -> "Relaxation":
        result = self
        for layer in chain(model):
            if isinstance(layer, Sum):
                result = result._summed(layer, allowance)
            else:
                result = result._through(layer, allowance)
        return result

    def _through(self, layer: nn.Module, allowance: "_Allowance") -> "Relaxation":
        rule = rule_of(layer)
        box = self.box if rule.affine else self._tightened(layer, allowance)
        after = rule.interval(layer, box)
        if len(after.clean) != len(box.clean):
            raise UnknownLayer(f"The layer {type(layer).__name__} mixes rows.")
        sizes = box.clean[0].numel(), after.clean[0].numel()
        return replace(
            self,
            box=after,
            path=[*self.path, *rule.relax(layer, box)],
            work=self.work + layer_cost(layer, *sizes),
            widest=max(self.widest, *sizes),
            weighted=self.weighted + rule.mixes,
        )

    def _summed(self, layer: Sum, allowance: "_Allowance") -> "Relaxation":
        parts = [self._extended(branch, allowance) for branch in layer.branches]
        paths = [part.path[len(self.path) :] for part in parts]
        return replace(
            self,
            box=Box.weighted_sum(layer.weights, [part.box for part in parts]),
            path=[*self.path, relaxations.Branches(layer.weights, paths)],
            work=self.work + sum(part.work - self.work for part in parts),
            widest=max(part.widest for part in parts),
            weighted=self.weighted + 2,
        )

    def _tightened(self, layer: nn.Module, allowance: "_Allowance") -> Box:
        """Backward bounds for the units whose intervals cost the most, as the budget allows."""
        lower, upper = flat(self.box.lower), flat(self.box.upper)
        cost = rule_of(layer).looseness(lower, upper).nan_to_num(0.0)
        wanted = (cost > 0).sum(dim=1) * (self.weighted > 1)
        windows = Windows.of(self.path, self.box.clean.shape[1:])
        if windows and 2 * windows.work > self.work:
            windows = None
        counts = allowance.grant(wanted, 2 * (windows or self).work)
        if not counts.any():
            return self.box
        order = cost.argsort(dim=1, descending=True, stable=True)
        first = torch.arange(order.shape[1], device=order.device) < counts[:, None]
        chosen = torch.zeros_like(first).scatter(1, order, first)
        fall, rise = self._changes_in(windows, chosen) if windows else self._changes(chosen)
        clean, shape = flat(self.box.clean), self.box.clean.shape
        lower, upper = lower.fmax(clean + fall), upper.fmin(clean + rise)
        return Box.between(self.box.clean, lower.view(shape), upper.maximum(lower).view(shape))

    def _changes(self, chosen: Tensor) -> tuple[Tensor, Tensor]:
        """The least and the greatest change of the chosen units (rows, units). Others get NaN."""
        least = self.box.clean.new_full((2, *chosen.shape), torch.nan)
        counts, order = chosen.sum(dim=1), chosen.argsort(dim=1, descending=True, stable=True)
        queue = counts.argsort(descending=True)[: int((counts > 0).sum())]
        if not len(queue):
            return least[0], least[1]
        units = _Units.of(self, chosen.any(dim=0).nonzero()[:, 0])
        while len(queue):  # rows with like counts go together, so that little is padded
            most = int(counts[queue[0]])
            size = max(1, PASS_VALUES // (2 * most * self.widest))
            rows, queue = queue[:size], queue[size:]
            path, start = selected(units.path, rows), self.start.select(rows)
            for some in chunks(most, 2 * self.widest, PASS_VALUES):
                index = order[rows, :most][:, some]
                slopes = units.slopes(index)
                slopes, offset = back(path, torch.cat([slopes, -slopes], dim=1), {})
                found = offset + self._least_change(slopes, start)
                least[:, rows[:, None], index] = torch.stack(found.chunk(2, dim=1))
        least = least.where(chosen, torch.nan)
        return least[0], -least[1]

    def _changes_in(self, windows: Windows, chosen: Tensor) -> tuple[Tensor, Tensor]:
        """`_changes`, with each position of an image as a row."""
        channels, positions = self.box.clean.shape[1], self.box.clean.shape[2:].numel()
        parts = []
        for rows in chunks(len(chosen), positions * windows.widest, PASS_VALUES):
            part = self.select(rows)
            units = part.box.clean.flatten(2).mT.reshape(-1, channels, 1, 1)
            local = replace(
                part,
                start=windows.start(part.start),
                box=Box(units, units, units),  # only its shape is read
                path=windows.path(part.path, part.box.clean),
                widest=windows.widest,
            )
            wanted = chosen[rows].view(-1, channels, positions).mT.flatten(0, 1)
            parts.append(torch.stack(local._changes(wanted)).view(2, -1, positions, channels))
        fall, rise = torch.cat(parts, dim=1).mT.flatten(2)
        return fall, rise


@dataclass
class _Allowance:
    left: Tensor
    layers: int

    def grant(self, wanted: Tensor, price: int) -> Tensor:
        """How many units each row may tighten. Early layers matter most, so they may take half."""
        share = self.left / min(2, self.layers)
        counts = (share / max(price, 1)).floor().minimum(wanted.to(share.dtype)).long()
        self.left, self.layers = self.left - counts * price, self.layers - 1
        return counts


@dataclass(frozen=True, eq=False)
class _Units:
    """The slopes that pick out single units of a layer."""

    path: list[Step]
    clean: Tensor
    table: Tensor | None = None
    """Slopes already taken back through the last affine layers, which all rows have in common."""
    position: Tensor | None = None

    @classmethod
    def of(cls, relaxation: Relaxation, units: Tensor) -> "_Units":
        path, plain = relaxation.path, cls(relaxation.path, relaxation.box.clean)
        cut = max((i + 1 for i, step in enumerate(path) if not isinstance(step, Affine)), default=0)
        if cut == len(path) or len(units) * relaxation.widest > TABLE_VALUES:
            return plain
        parts = chunks(len(units), relaxation.widest, PASS_VALUES)
        table = [back(path[cut:], plain.slopes(units[None, part]), {})[0][0] for part in parts]
        position = units.new_zeros(plain.clean[0].numel())
        position[units] = torch.arange(len(units), device=units.device)
        return cls(path[:cut], plain.clean, torch.cat(table), position)

    def slopes(self, index: Tensor) -> Tensor:
        if self.table is not None and self.position is not None:
            return self.table[self.position[index]]
        blank = self.clean.new_zeros(*index.shape, self.clean[0].numel())
        return blank.scatter_(2, index[..., None], 1.0).view(*index.shape, *self.clean.shape[1:])
