"""Clean, attacked and certified performance of any model."""

from robust_transfer.evaluation.api import evaluate
from robust_transfer.evaluation.assess import Plan, assess
from robust_transfer.evaluation.report import Report

__all__ = ["Plan", "Report", "assess", "evaluate"]
