"""Task diversity against least-squares fits on representations that lose information."""

import math

import numpy as np
import pytest
from scipy import linalg

from robust_transfer.theory.conditions import ConditionViolated
from robust_transfer.theory.diversity import linear_diversity, pool_diversity, pool_slack


def excess_risks(features, kept, heads, target):
    """The mean source and the target excess risk of the representation ``features @ kept``."""
    outputs, inputs = features @ np.vstack([heads, target]).T, features @ kept
    errors = ((inputs @ np.linalg.lstsq(inputs, outputs)[0] - outputs) ** 2).mean(axis=0)
    return errors[:-1].mean(), errors[-1]


@pytest.mark.parametrize(("tasks", "ridge"), [(6, 0.0), (6, 0.1), (2, 0.1)])
def test_closed_form_holds_for_every_representation_tried(tasks, ridge):
    rng = np.random.default_rng(0)
    features, heads, target = (rng.normal(size=size) for size in [(50, 3), (tasks, 3), 3])
    pair = linear_diversity(
        source_heads=heads,
        target_head=target,
        feature_energy=(features**2).sum(axis=1).mean(),
        ridge=ridge,
    )
    source, target_excess = np.transpose(
        [excess_risks(features, rng.normal(size=(3, 2)), heads, target) for _ in range(300)]
    )
    pool = {"source_excess": source, "target_excess": target_excess}
    assert (target_excess <= source / pair.diversity + pair.slack).all()
    assert pool_slack(diversity=pair.diversity, **pool) <= pair.slack
    assert pool_diversity(slack=pair.slack, **pool) >= pair.diversity


def test_closed_form_is_attained_by_dropping_the_worst_direction():
    rng = np.random.default_rng(1)
    features, heads, target = (rng.normal(size=size) for size in [(50, 3), (6, 3), 3])
    kept = linalg.null_space([np.linalg.solve(heads.T @ heads, target)])
    source_excess, target_excess = excess_risks(features, kept, heads, target)
    pair = linear_diversity(source_heads=heads, target_head=target, feature_energy=3)
    assert source_excess / target_excess == pytest.approx(pair.diversity)


def test_without_a_ridge_the_target_must_lie_in_the_sources_span():
    case = {"source_heads": [[1, 1, 0], [2, 2, 0]], "feature_energy": 1}
    assert linear_diversity(target_head=[1, 1, 0], **case).diversity == pytest.approx(2.5)
    with pytest.raises(ConditionViolated, match="span"):
        linear_diversity(target_head=[1, 0, 0], **case)
    with pytest.raises(ConditionViolated, match="non-zero"):
        linear_diversity(target_head=[0, 0, 0], **case)


def test_closed_form_handles_image_sized_features():
    heads = np.eye(2, 150_528)
    pair = linear_diversity(source_heads=heads, target_head=heads[0], feature_energy=1)
    assert pair.diversity == pytest.approx(0.5)


def test_pool_estimates_by_hand():
    pool = {"source_excess": [0.1, 0.2, -0.01], "target_excess": [0.3, 0.2, 0.05]}
    assert pool_diversity(slack=0.1, **pool) == pytest.approx(0.5)
    assert pool_slack(diversity=0.5, **pool) == pytest.approx(0.1)
    assert pool_diversity(slack=0.3, **pool) == math.inf
    assert pool_diversity(slack=0, **pool) == 0
    with pytest.raises(ConditionViolated, match="non-empty"):
        pool_slack(source_excess=[], target_excess=[], diversity=1)
