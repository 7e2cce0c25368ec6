"""Fitting a linear head on fixed features, by the quickest solver that the problem allows.

    solver = head_solver(body, task, training, fit)
    folds = deal_folds(task, 5, fit.generator("folds"))
    losses = solver.held_out_losses([Penalty(0.1), Penalty(0.01)], folds, fit)
    model = solver.fit("target", Penalty(0.01), fit).model

`predictor_solver` does the same for a head that is added to auxiliary models, or whose penalty is
centred on given weights (`Predictor.centred`).
"""

from robust_transfer.solvers.heads.choice import head_solver, predictor_solver
from robust_transfer.solvers.heads.convex import as_convex
from robust_transfer.solvers.heads.gradient import GradientSolver, Trainable
from robust_transfer.solvers.heads.multitask import MultiTaskSolver, train_heads
from robust_transfer.solvers.heads.objective import counted, robust_losses, row_weights
from robust_transfer.solvers.heads.predictor import (
    HeadSolver,
    Penalty,
    Predictor,
    PredictorSolver,
    Solution,
)

__all__ = [
    "GradientSolver",
    "HeadSolver",
    "MultiTaskSolver",
    "Penalty",
    "Predictor",
    "PredictorSolver",
    "Solution",
    "Trainable",
    "as_convex",
    "counted",
    "head_solver",
    "predictor_solver",
    "robust_losses",
    "row_weights",
    "train_heads",
]
