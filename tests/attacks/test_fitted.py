"""An attack that is fitted first learns from training rows, and from no others."""

from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from torch import nn

import robust_transfer
from attacks.toys import LINF, inputs, network, predictions
from oracle import rows
from robust_transfer import InputError, PluginError, evaluate
from robust_transfer.conformance.suite import check_plugins
from robust_transfer.experiment.reuse.reevaluation import reevaluate
from small import ROOT
from transfer import quick

UNIVERSAL = ROOT / "examples" / "universal_attack.py"
X, MODEL = inputs(30), network()
Y = predictions(MODEL, X)
SPY = """
from dataclasses import dataclass
from robust_transfer import hookimpl

class Still:
    def perturb(self, problem):
        return problem.x

@dataclass(frozen=True)
class Spy:
    def fitted_on(self, problem):
        with open("seen.txt", "a") as file:
            print(*problem.x[:, 0].tolist(), file=file)
        return Still()

@hookimpl
def register_attacks():
    return {"spy": Spy}
"""


@dataclass(frozen=True)
class Learner:
    """Its fit returns itself, so a host that fitted twice would show it the evaluated rows."""

    seen: list = field(default_factory=list)

    def fitted_on(self, problem):
        problem.outputs(problem.x)
        self.seen.append(problem.x)
        return self

    def perturb(self, problem):
        return problem.x


def test_evaluate_fits_once_on_the_given_rows_and_counts_the_queries():
    attack = Learner()
    report = evaluate(
        MODEL, X[:10], Y[:10], threat=LINF, attacks=[attack], loss="hinge", train=(X[10:], Y[10:])
    )
    assert len(attack.seen) == 1 and torch.equal(attack.seen[0], X[10:])
    assert report.loss_attacks[0].forward_passes == 20


def test_without_training_rows_it_is_refused():
    attack = Learner()
    with pytest.raises(InputError, match=r"fitted on training rows first.*train=\(x, y\)"):
        evaluate(MODEL, X, Y, threat=LINF, attacks=[attack])
    union = {"name": "union", "threats": [LINF]}
    with pytest.raises(InputError, match="fitted first"):
        evaluate(MODEL, X, Y, threat=union, attacks=[{"name": "union", "attacks": [attack]}])
    assert not attack.seen


def test_a_fit_is_guarded_like_an_attack():
    model = network()

    class Vandal(Learner):
        def fitted_on(self, problem):
            model[-1].bias.data += 1
            return self

    class Forgetful(Learner):
        def fitted_on(self, problem):
            pass

    for attack, message in (
        (Vandal(), "changed the model"),
        (Forgetful(), "must return an attack"),
    ):
        with pytest.raises(PluginError, match=message):
            evaluate(model, X, Y, threat=LINF, attacks=[attack], train=(X, Y))
    assert torch.equal(model(X), MODEL(X))


def test_a_run_and_its_second_evaluation_fit_on_training_rows_alone(store, tmp_path, no_pictures):
    x, y = rows("binary", 60)
    np.savez("rows.npz", x=x, y=y, split=["train"] * 20 + ["validation"] * 10 + ["test"] * 30)
    (plugin := tmp_path / "spy.py").write_text(SPY)
    training = set(torch.tensor(x[:20, 0]).float().tolist())

    def seen():
        values = set(map(float, (tmp_path / "seen.txt").read_text().split()))
        (tmp_path / "seen.txt").unlink()
        return values

    config = quick(store, data={"name": "arrays", "path": "rows.npz"}, attack="spy")
    config |= {
        "threat": {"name": "linf", "eps": 0.05},
        "algorithm": {"name": "scratch", "target": {"epochs": 1}},
    }
    result = robust_transfer.run(config, ["evaluation.attacks=spy"], plugins=[plugin])
    assert seen() == training
    reevaluate(result.run_id, [store, "threat.eps=0.1"])
    assert seen() == training


def test_the_example_finds_the_best_shared_change_of_a_linear_model():
    assert [outcome.status for outcome in check_plugins(UNIVERSAL)] == ["ok"]
    model, x = nn.Linear(4, 1), torch.rand(40, 4, generator=torch.Generator().manual_seed(0))
    model.weight.data = torch.tensor([[1.0, -2.0, 3.0, -0.5]])
    y, threat = torch.ones(20).long(), {"name": "linf", "eps": 0.1}
    settings = {"attacks": ["universal"], "plugins": [UNIVERSAL], "train": (x[20:], y)}
    report = evaluate(model, x[:20], y, threat=threat, **settings)
    torch.testing.assert_close(report.adversarial, x[:20] - 0.1 * model.weight.sign())
