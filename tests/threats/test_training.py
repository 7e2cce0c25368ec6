"""Training against a threat makes a model more robust to it than standard training does."""

import numpy as np
import pytest

import robust_transfer
from robust_transfer import InputError
from robust_transfer.evaluation import assess
from robust_transfer.experiment.results.measure import plan_of
from small import learn

SLOW = pytest.mark.slow
LINF = {"name": "linf", "eps": 0.1, "domain": [0, 1]}
THREATS = [
    pytest.param({"name": "transformations", "shift": 1, "angles": [-10, 10]}, marks=SLOW),
    pytest.param({"name": "patch", "size": 1}, marks=SLOW),
    pytest.param({"name": "sphere", "eps": 0.3}, marks=SLOW),
    pytest.param({"name": "l1", "eps": 1, "fixed": ["0", "1"]}, marks=SLOW),
    {"name": "union", "threats": [LINF, {"name": "patch", "size": 1}]},
]


def config(threat, objective):
    """The label shows strongly but noisily in two rows, and faintly but exactly in three."""
    random = np.random.default_rng(0)
    y = random.integers(2, size=300)
    x = (0.3 + 0.4 * y[:, None, None, None] + random.normal(0, 0.15, (300, 1, 5, 5))).clip(0, 1)
    x[:, 0, ::2] = 0.45 + 0.1 * y[:, None, None]
    np.savez("rows.npz", x=x.astype("float32"), y=y, split=["train"] * 200 + ["test"] * 100)
    training = {"objective": objective, "min_steps": 60, "learning_rate": 0.02, "ramp": 0.3}
    return {
        "data": {"name": "arrays", "path": "rows.npz"},
        "threat": threat,
        "representation": {"name": "mlp", "hidden": [], "features": 16},
        "algorithm": {"name": "scratch", "target": training},
        "baselines": {},
    }


@pytest.mark.parametrize("threat", THREATS, ids=lambda threat: threat["name"])
def test_each_threat_trains_with_its_own_attack(threat):
    def report(objective):
        learner, model = learn(config(threat, objective))
        return assess(model, learner.job.tasks.test, plan_of(learner.job))

    robust, standard = report("adversarial"), report("standard")
    assert robust.attacked_loss < 0.8 * standard.attacked_loss
    assert robust.attacked_error <= robust.certified_error < 0.3


def test_a_pairing_that_cannot_work_is_refused_before_a_run_exists(tmp_path):
    with pytest.raises(InputError, match="'pgd' cannot be used"):
        robust_transfer.run(config({"name": "patch", "size": 1}, "adversarial"), ["attack=pgd"])
    assert not (tmp_path / "mlruns").exists()
