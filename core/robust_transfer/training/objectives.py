"""The loss of one batch under each objective."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from robust_transfer.attacking import at_rest, perturb
from robust_transfer.contracts import Attack, Loss, Scoring, Threat, Training
from robust_transfer.errors import InputError
from robust_transfer.nn import MultiTask
from robust_transfer.training.batches import Batch, Block
from robust_transfer.training.score_bounds import ScoreBounds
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
            outputs = [heads[b.group](features, b.task, b.rows) for b in batch.blocks]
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
        bound = ScoreBounds(self.model, batch.x, threat)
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
