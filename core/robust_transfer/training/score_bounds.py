"""Differentiable bounds on a batch's scores, for the certified objective."""

import torch
from torch import Tensor, nn

from robust_transfer.contracts import Supported, Threat
from robust_transfer.nn import Box, MultiTask, enclose, interval_lower_bounds, is_affine
from robust_transfer.training.batches import Block


class ScoreBounds:
    """Clean outputs, and lower bounds on linear functions of them. The body is bounded once."""

    def __init__(self, model: nn.Module, x: Tensor, threat: Threat) -> None:
        self.model, self.x, self.threat = model, x, threat
        self.box = Box.around(x, threat)
        self.slope: Tensor | None = None
        if isinstance(model, MultiTask):
            self.box = enclose(model.body, self.box)
            mixes_inputs = any(True for _ in model.body.parameters())
            if mixes_inputs and is_affine(model.body) and isinstance(threat, Supported):
                basis = torch.eye(x[0].numel(), dtype=x.dtype, device=x.device).view(
                    -1, *x.shape[1:]
                )
                self.slope = (model.body(basis) - model.body(torch.zeros_like(x[:1]))).T

    def __call__(self, block: Block, matrix: Tensor) -> tuple[Tensor, Tensor]:
        if not isinstance(self.model, MultiTask):
            return interval_lower_bounds(self.model, self.box, matrix)
        heads = self.model.all_heads()[block.group]
        if block.outputs == 1 and self.slope is None and self.box.ball is None:
            centre = heads(self.box.centre, block.task, block.rows)
            radius = heads.spread(self.box.radius, block.task, block.rows)
            lower = matrix[..., 0] * centre - matrix[..., 0].abs() * radius
            return heads(self.box.clean, block.task, block.rows), lower
        parts = (self.box.clean, self.box.centre, self.box.radius)
        clean, centre, radius = (part.index_select(0, block.rows) for part in parts)
        folded = matrix @ heads.matrix().index_select(0, block.task)
        directions, bias = folded[..., :-1], folded[..., -1]
        if self.slope is not None and isinstance(
            self.threat, Supported
        ):  # exact, for a linear body
            drop = self.threat.support(self.x[block.rows], -directions @ self.slope)
            lower = (directions @ clean[..., None])[..., 0] - drop
        else:
            lower = Box(clean, centre, radius, self.box.ball).smallest(directions)
        return heads(clean, block.task), lower + bias
