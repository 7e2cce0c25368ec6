"""How often each guarantee fails, on synthetic tasks whose true robust risk is known.

    python benchmarks/coverage.py [--draws 1000] [SCENARIO ...]

Every draw takes fresh target rows and a fresh seed, adapts, evaluates and computes the bounds
with the code that a run uses. Only the source phase is shared. Broken variants face the same
test, to show that it can fail. The exit status is 1 if a verdict is not the expected one.
"""

import argparse
import sys
import time
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache
from statistics import fmean

import numpy as np
import torch
from scipy import special, stats

from robust_transfer.experiment.learning import Learner
from robust_transfer.experiment.prepare import prepare
from robust_transfer.experiment.theory import _evaluate, _evidence
from robust_transfer.randomness import stream
from robust_transfer.training.devices import World
from robust_transfer.training.fitter import Ledger

CLIP = 0.5
BLIND_DRAWS = 40
"""The variant that ignores the threat costs a second fit, and needs few draws to fail."""


def _config(algorithm, bounds, eps, attacks=(), **data):
    source = {"objective": "standard", "epochs": 30, "learning_rate": 0.1}
    sizes = {"dimension": 4, "features": 2, "sources": 4, "source_size": 100, "test_size": 200}
    return {
        "data": {"name": "synthetic", "noise": 0.05, **sizes, **data},
        "threat": {"name": "linf", "eps": eps},
        "representation": {"name": "linear", "features": 2},
        "algorithm": {"source": source, **algorithm},
        "evaluation": {"attacks": list(attacks), "batch_size": 20_000},
        "bounds": bounds,
        "baselines": {},
    }


_PACBAYES = {"name": "pacbayes", "prior_size": 30, "steps": 6, "learning_rate": 0.45, "draws": 1000}
_HEAD = {"objective": "standard", "epochs": 2, "batch_size": 20_000, "learning_rate": 0.2}
_SGD = {
    "name": "mtrl",
    "target": {**_HEAD, "optimizer": "sgd", "learning_rate": 1.0},
    "solver": "gradient",
}
_LOSSES = [{"name": name, "clip": CLIP} for name in ("holdout_loss", "holdout_loss_lower")]
SCENARIOS = {
    "mean": _config(_PACBAYES, ["pacbayes"], 0.14, train_size=400),
    "drawn": _config(
        {**_PACBAYES, "single_draw": True, "prior_size": 0, "learning_rate": 0.25},
        ["pacbayes_single", "holdout"],
        0.12,
        ["exact_linear"],
        train_size=200,
    ),
    "multiclass": _config(_PACBAYES, ["pacbayes"], 0.13, kind="multiclass", train_size=400),
    "margin": _config(_SGD, ["margin"], 0.18, train_size=4000),
    "regression": _config(_SGD, _LOSSES, 0.05, ["exact_linear"], kind="regression", train_size=20),
}


def true_risk(model, truth, eps):
    """The robust error of a linear model under linf changes, or its clipped squared loss."""
    settings = truth.settings
    size = settings.dimension
    with torch.no_grad():
        outputs = model(torch.cat([torch.zeros(1, size), torch.eye(size)])).double().numpy()
    bias, weights = outputs[0], (outputs[1:] - outputs[0]).T
    if settings.kind == "multiclass":
        x, y = _population(truth)
        scores = x @ weights.T + bias
        reach = eps * np.abs(weights[:, None] - weights).sum(2) - np.eye(len(bias))
        margins = np.take_along_axis(scores, y[:, None], 1) - scores - reach[y]
        return float((margins <= 0).any(1).mean())
    # The model's output is slope · z + bias, and the label's signal is signal · z, for normal z.
    slope, signal = weights[0] / size**0.5, (truth.target_head @ truth.basis)[0].double().numpy()
    reach = eps * np.abs(weights).sum()
    if settings.kind == "regression":
        spread = np.hypot(np.linalg.norm(slope - signal), settings.noise)
        residuals = bias[0] + spread * _normal_quantiles()
        return float(np.minimum((np.abs(residuals) + reach) ** 2, CLIP).mean())
    spread = np.linalg.norm(slope)
    correlation = slope @ signal / spread / np.hypot(1, settings.noise)
    skew = correlation / np.sqrt(1 - correlation**2)
    ends = (reach + np.array([bias[0], -bias[0]])) / spread
    return float((special.ndtr(ends) / 2 - special.owens_t(ends, skew)).sum())


@cache
def _normal_quantiles():
    return special.ndtri((np.arange(20_000) + 0.5) / 20_000)


@cache
def _population(truth):
    """Several classes have no closed form here. This many rows give the risk within 0.005."""
    task = truth.draw("target", truth.target_head, 50_000, stream(0, "population"))
    return task.x.double().numpy(), task.y.numpy()


@dataclass(frozen=True)
class Tally:
    """One claim over many draws."""

    delta: float
    bounds: list
    truths: list
    failures: int
    vacuous: int

    @property
    def refuted(self):
        """Whether it fails more often than delta allows, beyond a 1 in 1,000 doubt."""
        return stats.binom.sf(self.failures - 1, len(self.bounds), self.delta) < 1e-3


def _claims(learner, model, blind):
    """Each claim's name, whether it is an upper one, its value and its delta."""
    job, delta = learner.job, learner.job.config.evaluation.delta
    evidence = _evidence(learner, model, job.tasks.test, {})
    for record in _evaluate(learner, evidence)[0]:
        name, value = record["name"], record["theoretical"]
        if not record["guaranteed"]:
            raise RuntimeError(f"{name} is not guaranteed: {record}")
        upper, held_out = not name.endswith("lower"), name.startswith("holdout")
        level = delta / 2 if held_out else delta
        if blind:
            if upper:
                yield f"{name}, broken: clean inputs for the worst case", upper, value, level
            continue
        yield name, upper, value, level
        if name == "holdout":
            yield "holdout's lower end", False, evidence.report("heldout").bracket(delta)[0], level
            yield "holdout's lower end, broken: test mean", False, record["empirical"], level
        if held_out:
            yield f"{name}, broken: test mean", upper, record["empirical"], level
        if name == "pacbayes_single":
            error = record["inputs"]["pacbayes_single/error"]["value"]
            yield f"{name}, broken: training error", upper, error, level


def simulate(scenario, draws, blind_draws=BLIND_DRAWS):
    """A tally for each guarantee of the scenario, and for each of its broken variants."""
    job = prepare(SCENARIOS[scenario])
    first = Learner(job, World(), Ledger())
    first.learn()
    truth, found = job.tasks.truth, defaultdict(list)
    for seed in range(1, draws + 1):
        train, test = (
            truth.draw("target", truth.target_head, len(task), stream(seed, scenario, use))
            for use, task in (("train", job.tasks.train), ("test", job.tasks.test))
        )
        for blind in (False, True) if seed <= blind_draws else (False,):
            threat = job.config.threat.scaled(0.0 if blind else 1.0)
            drawn = replace(
                job,
                config=replace(job.config, seed=seed, threat=threat),
                setup=replace(job.setup, threat=threat),
                tasks=replace(job.tasks, train=train, test=test),
            )
            learner = Learner(drawn, World(), Ledger(), transferred=first.transferred)
            model = learner._adapt(train, "adapt")
            risk = true_risk(model, truth, job.config.threat.eps)
            for name, upper, value, delta in _claims(learner, model, blind):
                found[name, upper, delta].append((value, risk))
    largest = CLIP if job.tasks.train.kind == "regression" else 1
    return {
        name: Tally(
            delta,
            [value for value, _ in pairs],
            [risk for _, risk in pairs],
            sum(value < risk if upper else value > risk for value, risk in pairs),
            sum(value >= largest if upper else value <= 0 for value, _ in pairs),
        )
        for (name, upper, delta), pairs in found.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scenarios", nargs="*", help=", ".join(SCENARIOS))
    parser.add_argument("--draws", type=int, default=1000)
    arguments = parser.parse_args()
    if unknown := set(arguments.scenarios) - set(SCENARIOS):
        parser.error(f"no such scenario: {', '.join(sorted(unknown))}")
    torch.set_num_threads(1)
    print("| Scenario | Claim | Mean bound | Mean truth | Vacuous | Failures | Allowed | Verdict |")
    print("|---" * 8 + "|")
    surprises = 0
    for scenario in arguments.scenarios or SCENARIOS:
        start = time.process_time()
        for name, tally in sorted(simulate(scenario, arguments.draws).items()):
            surprises += tally.refuted != ("broken" in name)
            print(
                f"| {scenario} | {name} | {fmean(tally.bounds):.3f} | {fmean(tally.truths):.3f} | "
                f"{tally.vacuous} | {tally.failures} of {len(tally.bounds):,} | "
                f"{tally.delta:.1%} | {'caught' if tally.refuted else 'holds'} |",
                flush=True,
            )
        print(f"{scenario}: {time.process_time() - start:.0f} s", file=sys.stderr)
    return int(surprises > 0)


if __name__ == "__main__":
    sys.exit(main())
