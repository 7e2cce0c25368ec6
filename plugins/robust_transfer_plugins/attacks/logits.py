"""An attack problem in the form that other libraries' attacks take."""

import torch
from torch import Tensor, nn

from robust_transfer import AttackProblem


class Logits(nn.Module):
    """The problem's model as a module: a logit for each class, on a batch of any size."""

    def __init__(self, problem: AttackProblem) -> None:
        super().__init__()
        self.problem = problem

    def forward(self, x: Tensor) -> Tensor:
        problem = self.problem
        if len(x) != len(problem.x):
            problem = problem.select(torch.arange(len(x), device=x.device) % len(problem.x))
        outputs = problem.outputs(x)
        if x.requires_grad and not outputs.requires_grad:  # they need a gradient, if only zero
            outputs = outputs + 0 * x.sum()
        return torch.cat([-outputs, outputs], dim=1) / 2 if outputs.shape[1] == 1 else outputs
