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

from robust_transfer.contracts import Fitted, Task
from robust_transfer.experiment.prepare import prepare
from robust_transfer.experiment.results.theory import _evaluate, _evidence
from robust_transfer.experiment.running.learning import Learner
from robust_transfer.randomness import stream
from robust_transfer.training.distributed import World
from robust_transfer.training.fitter import Fitter, Ledger

CLIP = 0.5
BLIND_DRAWS = 40
"""The variant that ignores the threat costs a second fit, and needs few draws to fail."""


class Square:
    """Inputs uniform on a square, so that A-RERM's constants are known before any row is seen."""

    side = 50.0
    target_head = np.array([0.08, 0.0])
    """The slopes of the log odds of the label 1."""
    auxiliary = np.array([0.06, 0.02, 0.0])
    """The auxiliary model's weights, with the bias last."""

    def draw(self, name, head, rows, generator):
        x = self.side * (2 * torch.rand(rows, 2, generator=generator) - 1)
        chance = torch.from_numpy(special.expit(x.numpy() @ head))
        return Task(name, x, torch.bernoulli(chance, generator=generator).long(), ("0", "1"))

    def quantities(self, model, train, eps):
        """The true gap, with the risk integrated over a grid, and the norm of the correction."""
        with torch.no_grad():
            outputs = model(torch.tensor([[0.0, 0], [1, 0], [0, 1]]))[:, 0].double().numpy()
        slopes, bias = outputs[1:] - outputs[0], outputs[0]

        def losses(x, sign):
            worst = np.clip(x - eps * sign * np.sign(slopes), -self.side, self.side)
            return np.logaddexp(0, -np.ravel(sign) * (worst @ slopes + bias))

        ticks = self.side * (np.arange(100) / 50 - 0.99)
        grid = np.stack(np.meshgrid(ticks, ticks), axis=-1).reshape(-1, 2)
        chance = special.expit(grid @ self.target_head)
        risk = np.mean(chance * losses(grid, 1) + (1 - chance) * losses(grid, -1))
        fitted = losses(train.x.double().numpy(), 2 * train.y.numpy()[:, None] - 1).mean()
        return {
            "robust generalisation gap": float(risk - fitted),
            "norm of the hypothesis": float(np.linalg.norm([*slopes, bias] - self.auxiliary)),
        }

    def config(self, bounds, rows):
        task = self.draw("target", self.target_head, rows + 200, stream(0, "square"))
        split = np.array(["train"] * rows + ["test"] * 200)
        model, weights = torch.nn.Linear(2, 1), torch.tensor(self.auxiliary)
        model.load_state_dict({"weight": weights[None, :2], "bias": weights[2:]})
        return {
            "data": {"name": "arrays", "x": task.x.numpy(), "y": task.y.numpy(), "split": split},
            "threat": {"name": "linf", "eps": 3, "domain": [-self.side, self.side]},
            "auxiliary": [model],
            "algorithm": {"name": "arerm", "lam": 50_000.0},
            "evaluation": {"attacks": [], "certifiers": []},
            "bounds": bounds,
            "baselines": {},
        }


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


_PACBAYES = {"name": "pacbayes", "prior_size": 30, "steps": 4, "learning_rate": 0.6, "draws": 300}
_MTRL = {"name": "mtrl", "target": {"objective": "standard", "lam": 0.2}}
_TUNED = {**_MTRL, "target": {"objective": "standard", "lam": "cv"}}
_TUNED |= {"lam_grid": [1, 0.1], "folds": 2}
_LOSSES = [{"name": name, "clip": CLIP} for name in ("holdout_loss", "holdout_loss_lower")]
_GAPS = ["htl_theorem_a1", "rerm_stability", "average_stability", "htl_theorem_2_1"]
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
    "margin": _config(_TUNED, ["margin"], 0.18, train_size=4000),
    "regression": _config(_MTRL, _LOSSES, 0.1, ["exact_linear"], kind="regression", train_size=20),
    "gap": Square().config([*_GAPS, "htl_lemma_a3"], rows=4000),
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


@dataclass(frozen=True)
class Claim:
    name: str
    value: float
    truth: float
    delta: float
    upper: bool = True
    vacuous: bool = False

    def broken(self, how, value):
        return replace(self, name=f"{self.name}, broken: {how}", value=value, vacuous=False)


def _claims(learner, model, eps):
    """The run's guarantees, each followed by broken variants that are made from its record."""
    job, delta = learner.job, learner.job.config.evaluation.delta
    evidence, truth = _evidence(learner, model, job.tasks.test, {}), job.tasks.truth
    if isinstance(truth, Square):
        truths = truth.quantities(model, job.tasks.train, eps)
    else:
        risk = true_risk(model, truth, eps)
        truths = defaultdict(lambda: risk)
    for record in _evaluate(learner, evidence)[0]:
        name, terms = record["name"], record["terms"]
        level = delta / 2 if name.startswith("holdout") else delta
        facts = (truths[record["quantity"]], level, record["side"] == "upper", record["vacuous"])
        claim = Claim(name, record["theoretical"], *facts)
        if record["validity"] == "refuted":
            yield claim.broken("as printed", claim.value)
            continue
        if not record["guaranteed"]:
            raise RuntimeError(f"{name} is not guaranteed: {record}")
        yield claim
        if name.startswith("holdout"):
            yield claim.broken("test mean", record["empirical"])
        if name == "holdout":
            lower = evidence.report("heldout").bracket(delta)[0]
            end = Claim("holdout's lower end", lower, claim.truth, level, False, lower <= 0)
            yield from (end, end.broken("test mean", record["empirical"]))
        elif name == "pacbayes_single":
            yield claim.broken("training error", record["arguments"]["empirical_error"])
        elif name in ("rerm_stability", "average_stability"):
            yield claim.broken("the mean gap alone", terms["stability"] + terms["optimization"])
        elif name == "htl_theorem_a1":
            yield claim.broken("its 1/n term alone", terms["confidence"])
        elif name == "htl_lemma_a3":
            yield claim.broken("no square root", claim.value**2)


class DirectFitter(Fitter):
    """Steps a solver in a bare loop. Starting Lightning would take longer than these solves."""

    def __call__(self, stage):
        steps, done = 0, False
        while not done and steps < stage.max_steps:
            (objective, done), steps = stage.step(), steps + 1
        fitted = self.ledger.fits[f"{self.path}/{stage.name}"] = Fitted(stage, objective, steps, 0)
        return fitted


def _draw(job, transferred, seed, blind):
    """The claims of one run on fresh rows. A blind run trains and certifies with no threat."""
    truth, threat = job.tasks.truth, job.config.threat.scaled(0.0 if blind else 1.0)
    train, test = (
        truth.draw("target", truth.target_head, len(task), stream(seed, "coverage", use))
        for use, task in (("train", job.tasks.train), ("test", job.tasks.test))
    )
    drawn = replace(
        job,
        config=replace(job.config, seed=seed, threat=threat),
        setup=replace(job.setup, threat=threat),
        tasks=replace(job.tasks, train=train, test=test),
    )
    learner = Learner(drawn, World(), Ledger(), transferred=transferred)
    fit = DirectFitter(drawn.setup, job.registry, seed, "adapt", World(), learner.ledger)
    model = job.config.algorithm.adapt(transferred, train, fit).eval()
    for claim in _claims(learner, model, job.config.threat.eps):
        if not blind:
            yield claim
        elif claim.upper and "broken" not in claim.name:
            yield claim.broken("clean inputs for the worst case", claim.value)


def simulate(scenario, draws, blind_draws=BLIND_DRAWS):
    """A tally for each guarantee of the scenario, and for each of its broken variants."""
    job = prepare(SCENARIOS[scenario])
    if scenario == "gap":  # ignoring the threat changes both sides of a gap alike
        job, blind_draws = replace(job, tasks=replace(job.tasks, truth=Square())), 0
    first, found = Learner(job, World(), Ledger()), defaultdict(list)
    first.pretrain()
    for seed in range(1, draws + 1):
        for blind in (False, True) if seed <= blind_draws else (False,):
            for claim in _draw(job, first.transferred, seed, blind):
                found[claim.name].append(claim)
    return {
        name: Tally(
            claims[0].delta,
            [claim.value for claim in claims],
            [claim.truth for claim in claims],
            sum(c.value < c.truth if c.upper else c.value > c.truth for c in claims),
            sum(claim.vacuous for claim in claims),
        )
        for name, claims in found.items()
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
                f"| {scenario} | {name} | {fmean(tally.bounds):.3g} | {fmean(tally.truths):.3g} | "
                f"{tally.vacuous} | {tally.failures} of {len(tally.bounds):,} | "
                f"{tally.delta:.1%} | {'caught' if tally.refuted else 'holds'} |",
                flush=True,
            )
        print(f"{scenario}: {time.process_time() - start:.0f} s", file=sys.stderr)
    return int(surprises > 0)


if __name__ == "__main__":
    sys.exit(main())
