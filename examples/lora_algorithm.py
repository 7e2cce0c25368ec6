"""Low-rank adaptation (LoRA; Hu et al., 2022) of a representation that the sources trained.

    robust-transfer run quickstart --plugin examples/lora_algorithm.py algorithm=lora

`LowRank` needs no layer rule. Its forward is captured as linear layers and a sum, which are then
stored and certified.
"""

import copy
from dataclasses import dataclass

from torch import nn

from robust_transfer import hookimpl
from robust_transfer.contracts import Stage, Training
from robust_transfer.nn import Frozen, MultiTask


class LowRank(nn.Module):
    """A frozen linear layer plus a trained update of low rank, which starts at zero."""

    def __init__(self, base, rank):
        super().__init__()
        self.base = Frozen(base)
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


@dataclass(frozen=True)
class LoRA:
    """Train on the sources; then train only a head and a low-rank update of each linear layer."""

    rank: int = 2
    source: Training = Training(ramp=0.5)  # noqa: RUF009 (it is frozen)
    target: Training = Training(min_steps=100)  # noqa: RUF009

    def pretrain(self, sources, fit):
        model = MultiTask(fit.body(sources), sources, fit.setup.head)
        fit(Stage("source", model, sources, self.source))
        return model.body

    def adapt(self, transferred, target_train, fit):
        body = copy.deepcopy(transferred).requires_grad_(False)
        for name, layer in list(body.named_modules()):
            if isinstance(layer, nn.Linear):
                body.set_submodule(name, LowRank(layer, self.rank))
        model = MultiTask(body, [target_train], fit.setup.head)
        fit(Stage("target", model, [target_train], self.target))
        return model.task_model(0)


@hookimpl
def register_algorithms():
    return {"lora": LoRA}
