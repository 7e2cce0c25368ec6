"""What a run with no test rows can estimate: its errors by cross-validation."""

from collections import defaultdict

from robust_transfer.contracts import Scoring
from robust_transfer.errors import InputError
from robust_transfer.evaluation import assess
from robust_transfer.experiment.prepare.held_out_tasks import Episode
from robust_transfer.experiment.prepare.job import Job
from robust_transfer.experiment.results.constant import constant_metrics
from robust_transfer.experiment.results.measure import split_metrics
from robust_transfer.experiment.results.refits import episode_plan, learn_episode
from robust_transfer.experiment.running.learning import Learner
from robust_transfer.randomness import stream
from robust_transfer.solvers.folds import deal_folds, held_out

FOLDS = 5


def folds_of(job: Job) -> list[Episode]:
    rows, validation = job.tasks.train, job.tasks.validation
    masks = held_out(deal_folds(rows, FOLDS, stream(job.config.seed, "cross-validation")))
    places = [((~held).nonzero()[:, 0], held.nonzero()[:, 0]) for held in masks]
    return [Episode(rows.select(train), validation, rows.select(test)) for train, test in places]


def cross_validate(learner: Learner) -> tuple[dict[str, float], list[str]]:
    """The `target/cv/...` and `constant/cv/...` metrics, and warnings.

    Each training row is attacked and certified under a model that was adapted without it.
    """
    job, rows = learner.job, learner.job.tasks.train
    if len(rows) < 2:
        return {}, ["Cross-validation needs at least 2 rows, so the error is not estimated."]
    scoring = Scoring(rows.kind, job.config.loss, job.config.evaluation.tolerance)
    folds = folds_of(job)
    parts, warnings = defaultdict(list), list[str]()
    for index, fold in enumerate(folds):
        train, test = fold.train, fold.test
        try:
            model = learn_episode(learner, fold, f"cross-validation/{index}")
        except (InputError, FloatingPointError) as error:
            return {}, [f"A fold could not be learnt, so the error is not estimated: {error}"]
        report = assess(model, test, episode_plan(job, fold))
        figures = split_metrics("cv", report, test, model)
        for name, value in (figures | constant_metrics(train, test, scoring)).items():
            share = len(test) / len(rows)
            parts[name.replace("/test/", "/cv/")].append(share * value ** _power(name))
    if learner.ledger.facts.get("sources_chosen_by") == "training rows":
        warnings.append(
            "Every training row helped to choose the sources, so cross-validation is too hopeful. "
            "Set ranking.rows to keep that choice apart."
        )
    whole = {name: values for name, values in parts.items() if len(values) == len(folds)}
    return {name: sum(values) ** (1 / _power(name)) for name, values in whole.items()}, warnings


def _power(name: str) -> int:
    return 2 if name.endswith("rmse") else 1
