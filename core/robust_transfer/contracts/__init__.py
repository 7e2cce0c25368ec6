"""What plugins implement and what the host hands them: protocols and plain values."""

from robust_transfer.contracts.algorithm import (
    Algorithm,
    Auxiliary,
    Fit,
    Fitted,
    Head,
    Regularizer,
    Representation,
    Setup,
    SolverStage,
    Stage,
    Training,
)
from robust_transfer.contracts.attack import Attack, AttackProblem, AttackSetting
from robust_transfer.contracts.bound import (
    Bound,
    BoundValue,
    Condition,
    Quantity,
    RunOutline,
    Unavailable,
)
from robust_transfer.contracts.certifier import Certifier, CertifyProblem
from robust_transfer.contracts.data import Dataset, Inputs, Task, TaskKind, Tasks
from robust_transfer.contracts.loss import Loss, LossConstants, Scoring
from robust_transfer.contracts.threat import (
    Ball,
    Covered,
    Enclosed,
    Enumerable,
    Piecewise,
    Projectable,
    Scalable,
    Supported,
    Threat,
)

PROTOCOLS: dict[str, type] = {
    "threat": Threat,
    "attack": Attack,
    "certifier": Certifier,
    "representation": Representation,
    "loss": Loss,
    "regularizer": Regularizer,
    "algorithm": Algorithm,
    "bound": Bound,
    "dataset": Dataset,
}

__all__ = [
    "PROTOCOLS",
    "Algorithm",
    "Attack",
    "AttackProblem",
    "AttackSetting",
    "Auxiliary",
    "Ball",
    "Bound",
    "BoundValue",
    "Certifier",
    "CertifyProblem",
    "Condition",
    "Covered",
    "Dataset",
    "Enclosed",
    "Enumerable",
    "Fit",
    "Fitted",
    "Head",
    "Inputs",
    "Loss",
    "LossConstants",
    "Piecewise",
    "Projectable",
    "Quantity",
    "Regularizer",
    "Representation",
    "RunOutline",
    "Scalable",
    "Scoring",
    "Setup",
    "SolverStage",
    "Stage",
    "Supported",
    "Task",
    "TaskKind",
    "Tasks",
    "Threat",
    "Training",
    "Unavailable",
]
