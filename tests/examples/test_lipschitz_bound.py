import pytest
import torch
from scipy import stats

import robust_transfer
from robust_transfer.conformance.suite import check_plugins
from robust_transfer.experiment.prepare import prepare
from small import ROOT, small

PLUGIN = ROOT / "examples" / "lipschitz_bound.py"


def test_the_bound_is_about_the_stored_model_and_is_exact_for_a_linear_one(store, no_pictures):
    assert [outcome.status for outcome in check_plugins(PLUGIN)] == ["ok", "ok"]
    config = small(bounds=["lipschitz_margin"], threat={"name": "l2", "eps": 0.05})
    config["representation"] = "identity"
    result = robust_transfer.run(config, [store], plugins=[PLUGIN])
    (record,) = result.bounds

    model = robust_transfer.load(result.run_id, tracking_uri=store.partition("=")[2])
    test = prepare(config, plugins=[PLUGIN]).tasks.test
    slope = torch.autograd.functional.jacobian(model, test.x[:1]).norm()
    errors = int(((2 * test.y - 1) * model(test.x)[:, 0] <= 0.05 * slope).sum())
    assert 0 < errors < 60
    assert record["theoretical"] == pytest.approx(stats.beta.ppf(0.95, errors + 1, 100 - errors))
    assert result.metrics["bound/lipschitz_margin/theoretical"] == record["theoretical"]
    assert record["guaranteed"] and record["empirical"] <= errors / 100
    assert record["inputs"]["heldout/narrow_margins"]["rows"] == "heldout"
