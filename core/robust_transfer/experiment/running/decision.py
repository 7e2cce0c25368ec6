"""Choosing a run's decision threshold. Test rows play no part in it."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from robust_transfer.attacking import at_rest
from robust_transfer.contracts import Scoring, Task
from robust_transfer.errors import require
from robust_transfer.evaluation.subject import Subject
from robust_transfer.experiment.prepare.job import Job
from robust_transfer.experiment.reuse.threshold import Decision
from robust_transfer.randomness import stream
from robust_transfer.solvers import deal_folds, out_of_fold

if TYPE_CHECKING:
    from robust_transfer.experiment.running.learning import Learner

FOLDS = 5
Refit = Callable[[Task, str], nn.Module]


def decide(learner: "Learner", model: nn.Module) -> tuple[nn.Module, Decision | None]:
    """The trained model with the config's threshold, if it sets one."""
    decision = settle(learner.job, model, learner.ledger.warnings, learner.refit)
    return (decision.applied_to(model) if decision else model), decision


def settle(
    job: Job, model: nn.Module, warnings: list[str], refit: Refit | None = None
) -> Decision | None:
    """A recall is measured on the validation rows, or else by cross-validation with `refit`.

    The model's own scores on its training rows would promise a recall that new rows do not get.
    """
    asked, classes = job.config.decision, job.tasks.train.classes
    if asked is None:
        return None
    positive = asked.positive_index(classes)
    assert classes
    if asked.threshold is not None:
        return Decision.at(asked.threshold, classes, positive)
    assert asked.recall
    rows = job.tasks.validation or job.tasks.train
    if job.tasks.validation:
        logits, chosen_on = _logits(job, model, rows), "validation rows"
    else:
        require(
            refit,
            "Choosing a recall for a stored model needs validation rows, and this run has none. "
            "Set decision.threshold, or run again with decision.recall.",
        )
        assert refit
        logits = _out_of_fold_logits(job, model, rows, refit)
        chosen_on = "training rows, cross-validated"
    scores, is_positive = logits if positive else -logits, rows.y == positive
    count, needed = int(is_positive.sum()), math.ceil(asked.recall / (1 - asked.recall) - 1e-9)
    if count < needed:
        warnings.append(
            f"decision.recall={asked.recall:g} needs at least {needed} rows of the class "
            f"{classes[positive]!r}, and there are {count} ({chosen_on}). The threshold finds all "
            f"of those, which promises a recall of only about {count / (count + 1):.0%}."
        )
    cut = cut_for_recall(scores, is_positive, asked.recall)
    threshold = float(torch.tensor(cut, dtype=torch.float64).sigmoid())
    shift = cut if positive else -cut
    return Decision(classes[positive], threshold, shift, asked.recall, f"{len(rows):,} {chosen_on}")


def cut_for_recall(scores: Tensor, is_positive: Tensor, recall: float) -> float:
    """A score that a new positive row exceeds with probability at least `recall`.

    A new row is equally likely to take any rank among n others, so it beats the k-th highest with
    probability k / (n + 1). The cut lies halfway from there to the next score, to avoid a tie.
    """
    positives = scores[is_positive].sort(descending=True).values
    rank = min(len(positives), math.ceil(recall * (len(positives) + 1) - 1e-9))
    last = positives[rank - 1]
    below = scores[scores < last - 1e-4 * (1 + last.abs())]
    return float((last + below.max()) / 2 if len(below) else last - 1e-3 * (1 + last.abs()))


def _logits(job: Job, model: nn.Module, task: Task) -> Tensor:
    size = job.config.evaluation.batch_size
    with at_rest(model):
        subject = Subject(model, task, job.config.threat, Scoring(task.kind), size)
        return subject.clean_outputs()[:, 0].double()


def _out_of_fold_logits(job: Job, model: nn.Module, task: Task, refit: Refit) -> Tensor:
    """Each row's logit under a model that did not see it, on the scale of `model`.

    A fold may choose another penalty, which shrinks or stretches all of its logits. So each fold's
    logits on the task's rows are given the mean and the deviation of the model's own.
    """
    deviation, mean = torch.std_mean(_logits(job, model, task))

    def held_out_logits(fold: int, held: Tensor) -> Tensor:
        found = _logits(job, refit(task.select(~held), f"decision/{fold}"), task)
        standard = (found - found.mean()) / found.std().clamp_min(1e-12)
        return mean + deviation * standard[held]

    folds = deal_folds(task, FOLDS, stream(job.config.seed, "decision folds"))
    return out_of_fold(folds, held_out_logits)
