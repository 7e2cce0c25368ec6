"""Which algorithm and which baselines a config gets without naming them."""

import pytest

from robust_transfer.errors import InputError
from robust_transfer.experiment.prepare import prepare
from small import plugin_file, small

EAGER = """
width: int = 1

@classmethod
def default_priority(cls, situation):
    return 100

def pretrain(self, sources, fit): ...

def adapt(self, transferred, target_train, fit): ...
"""
RIVAL = """
@classmethod
def as_baselines(cls, situation, setup):
    return {"rival": {"loss": "hinge"}}

def pretrain(self, sources, fit): ...

def adapt(self, transferred, target_train, fit): ...
"""


def unnamed(*overrides, body=EAGER):
    config = {key: value for key, value in small().items() if key not in ("algorithm", "baselines")}
    return prepare(config, overrides, [plugin_file(body, "register_algorithms")])


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], "mine"),
        (["algorithm.width=2"], "mine"),
        (["algorithm.source.epochs=2"], "mtrl"),
        (["ranking=true"], "mtrl"),
        (["baselines.plain.algorithm.source.objective=standard"], "mtrl"),
        (["algorithm=scratch"], "scratch"),
    ],
)
def test_the_default_is_the_best_candidate_that_accepts_the_config(overrides, expected):
    job = unnamed(*overrides)
    assert job.registry.name_of(job.config.algorithm) == expected


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("algorithm.width=wide", "algorithm.width must be a whole number"),
        ("algorithm.source.epoch=2", "Unknown key algorithm.source.epoch"),
    ],
)
def test_a_mistake_is_reported_for_the_algorithm_that_was_meant(override, message):
    with pytest.raises(InputError, match=message):
        unnamed(override)


@pytest.mark.parametrize(
    ("overrides", "labels"),
    [
        ([], ["rival", "scratch"]),
        (["baselines.scratch=null"], ["rival"]),
        (["baselines.rival=null"], ["scratch"]),
        (["baselines.scratch=null", "baselines.rival=null"], []),
        (["baselines={}"], []),
        (["baselines.scratch=null", "baselines.other.loss=hinge"], ["other"]),
    ],
)
def test_null_drops_one_baseline(overrides, labels):
    job = unnamed(*overrides, body=RIVAL)
    assert list(job.baselines) == labels
    if "rival" in labels:
        assert job.registry.name_of(job.baselines["rival"].config.algorithm) == "mine"
