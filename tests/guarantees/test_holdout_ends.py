import json
import math
from dataclasses import replace

import pytest
from scipy import special, stats

from robust_transfer import InputError

TRAINING = {"objective": "standard", "epochs": 5, "learning_rate": 0.3}
CONFIG = {"algorithm": {"name": "scratch", "target": TRAINING}}
ENDS = [{"name": name, "clip": 0.3} for name in ("holdout_loss", "holdout_loss_lower")]
REGRESSION = ["data.kind=regression", "representation=mlp", "algorithm.target.learning_rate=0.01"]


def test_each_end_of_the_clipped_loss_has_its_own_rows_and_half_of_delta(untracked):
    run = untracked(CONFIG | {"bounds": ENDS}, [*REGRESSION, "evaluation.attacks=[fgsm]"])
    for name, level in (("holdout_loss", "certified"), ("holdout_loss_lower", "attacked")):
        record, losses = run.bounds[name], run.test.losses[level].double()
        assert losses.min() < 0.3 < losses.max()
        assert record["empirical"] == pytest.approx(float(losses.clamp(max=0.3).mean()))
        mean, end = record["empirical"] / 0.3, record["theoretical"] / 0.3
        divergence = special.rel_entr(mean, end) + special.rel_entr(1 - mean, 1 - end)
        assert divergence == pytest.approx(math.log(2 / 0.05) / 200)
        assert (end > mean) == (level == "certified")
        assert record["guaranteed"]
        json.dumps(record)


def test_an_attack_never_stands_in_for_a_certificate(untracked):
    overrides = [*REGRESSION, "evaluation.attacks=[fgsm]", "evaluation.certifiers=[]"]
    bounds = untracked(CONFIG | {"bounds": ENDS}, overrides).bounds
    assert bounds["holdout_loss"]["theoretical"] is None
    assert bounds["holdout_loss_lower"]["theoretical"] > 0


@pytest.mark.parametrize("clip", [{}, {"clip": 0}, {"clip": "inf"}])
def test_the_clip_has_to_be_declared(untracked, clip):
    with pytest.raises(InputError, match="clip"):
        untracked(CONFIG | {"bounds": [{"name": "holdout_loss", **clip}]})


def test_the_error_s_upper_end_is_the_bracket_s_and_names_the_mix_under_shots(untracked):
    run = untracked(CONFIG | {"bounds": ["holdout"]}, change=lambda t: replace(t, sampling="shots"))
    record = run.bounds["holdout"]
    errors = int((~run.test.certified).sum())
    assert stats.binom.cdf(errors, 200, record["theoretical"]) == pytest.approx(0.025)
    assert record["theoretical"] == pytest.approx(run.test.bracket(0.05)[1])
    assert "mix of classes" in record["quantity"]
