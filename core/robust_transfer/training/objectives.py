"""The loss of one batch under each objective."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from robust_transfer.attacking import at_rest, perturb
from robust_transfer.contracts import Attack, Loss, Scoring, Supported, Threat, Training
from robust_transfer.errors import InputError
from robust_transfer.nn import Box, MultiTask, enclose, interval_lower_bounds, is_affine
from robust_transfer.training.batches import Batch, Block
from robust_transfer.training.trades import Divergence, Plain, divergence


@dataclass(frozen=True, eq=False)
class Objective:
    model: nn.Module
    training: Training
    loss: Loss
    attack: Attack
    attack_name: str

    def __call__(self, batch: Batch, threat: Threat, generator: torch.Generator) -> Tensor:
        """The weighted sum of the batch's losses."""
        mix = self.training.clean_weight
        match self.training.objective:
            case "standard":
                losses = self._losses(batch)
            case "certified":
                with torch.autocast(batch.x.device.type, enabled=False):
                    losses = self._certified(batch, threat)
            case "adversarial":
                losses = self._losses(self._attacked(batch, threat, generator))
                if mix:
                    losses = [
                        a.lerp(c, mix) for a, c in zip(losses, self._losses(batch), strict=True)
                    ]
            case "trades":
                losses = self._trades(batch, threat, generator)
        return torch.stack(
            [(b.weight * v).sum() for b, v in zip(batch.blocks, losses, strict=True)]
        ).sum()

    def _outputs(self, batch: Batch) -> list[Tensor]:
        """Each block's outputs, from one pass through the shared body."""
        if isinstance(self.model, MultiTask):
            features, heads = self.model.body(batch.x), self.model.all_heads()
            outputs = [
                heads[b.group](features.index_select(0, b.rows), b.task) for b in batch.blocks
            ]
        else:
            outputs = [self.model(batch.x).reshape(len(batch.x), -1)]
        return [part.to(batch.x.dtype) for part in outputs]

    def _losses(self, batch: Batch) -> list[Tensor]:
        pairs = zip(batch.blocks, self._outputs(batch), strict=True)
        return [Scoring(block.kind, self.loss).losses(outputs, block.y) for block, outputs in pairs]

    def _attacked(self, batch: Batch, threat: Threat, generator: torch.Generator) -> Batch:
        x = batch.x.clone()
        for block in batch.blocks:
            x[block.rows] = self._attack(batch.x[block.rows], block, threat, generator)
        return replace(batch, x=x)

    def _attack(
        self, x: Tensor, block: Block, threat: Threat, generator: torch.Generator
    ) -> Tensor:
        scoring: Scoring = Scoring(block.kind, self.loss)

        def forward(candidates: Tensor, rows: Tensor) -> Tensor:
            if isinstance(scoring, Divergence):
                scoring.rows[:] = [rows]
            if isinstance(self.model, MultiTask):
                heads = self.model.heads[block.group]
                outputs: Tensor = heads(self.model.body(candidates), block.task[rows])
            else:
                outputs = self.model(candidates).reshape(len(rows), -1)
            return outputs.to(x.dtype)

        if self.training.objective == "trades":
            # The divergence has no gradient at the reference itself, so that is moved a little.
            nearby = x.lerp(threat.sample(x, generator), 1e-2)
            with torch.no_grad(), at_rest(self.model):
                reference = forward(nearby, torch.arange(len(x), device=x.device))
            scoring = Divergence(block.kind, Plain(), reference=reference)
        return perturb(
            self.attack,
            self.attack_name,
            model=self.model,
            forward=forward,
            x=x,
            y=block.y,
            threat=threat,
            scoring=scoring,
            generator=generator,
        )

    def _trades(self, batch: Batch, threat: Threat, generator: torch.Generator) -> list[Tensor]:
        """Clean loss + weight · divergence of the attacked prediction (Zhang et al., 2019)."""
        attacked = self._outputs(self._attacked(batch, threat, generator))
        return [
            Scoring(block.kind, self.loss).losses(clean, block.y)
            + self.training.trades_weight * divergence(clean, moved, block.kind)
            for block, clean, moved in zip(
                batch.blocks, self._outputs(batch), attacked, strict=True
            )
        ]

    def _certified(self, batch: Batch, threat: Threat) -> list[Tensor]:
        bound = _ScoreBounds(self.model, batch.x, threat)
        losses = []
        for block in batch.blocks:
            scoring = Scoring(block.kind, self.loss)
            matrix, offset = scoring.specification(block.y, block.outputs, batch.x.dtype)
            clean, lower = bound(block, matrix)
            worst = scoring.worst_losses(lower + offset)
            if worst is None:
                raise InputError(
                    "The certified objective needs a decreasing loss, or one with `worst`."
                )
            mix = self.training.clean_weight
            losses.append(worst.lerp(scoring.losses(clean, block.y), mix) if mix else worst)
        return losses


class _ScoreBounds:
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
