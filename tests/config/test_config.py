from pathlib import Path

import pytest
from omegaconf import OmegaConf

from robust_transfer import InputError
from robust_transfer.config.convert import to_yaml
from robust_transfer.config.layers import read, shipped
from robust_transfer.experiment.prepare import prepare
from robust_transfer.experiment.prepare.provenance import resolved_config
from small import small


def config_of(*overrides, **changes):
    return prepare(small(**changes), overrides).config


@pytest.mark.parametrize(("text", "value"), [("8/255", 8 / 255), ("1e-5", 1e-5), ("0", 0.0)])
def test_eps_is_parsed_as_people_write_it(text, value):
    assert config_of(f"threat.eps={text}").threat.eps == value


@pytest.mark.parametrize("text", ["8/0", "nan", "-1", "inf", "2**3", "__import__('os')", "", "[1]"])
def test_a_bad_eps_is_refused(text):
    with pytest.raises(InputError, match="eps"):
        config_of(f"threat.eps={text}")


def test_an_eps_in_grey_levels_gets_a_hint():
    with pytest.raises(InputError, match="8/255"):
        prepare("quickstart", ["threat.eps=8"])


def test_data_outside_the_domain_is_refused_with_its_range():
    with pytest.raises(InputError, match=r"range over \[-\d.*outside threat.domain \[0, 1\]"):
        config_of("threat.domain=[0,1]")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("sede=1", "Unknown key sede.*'seed'"),
        ("algorithm.source.epoch=1", "algorithm.source.epoch.*'epochs'"),
        ("attack=pdg", "no attack named 'pdg'.*'pgd'"),
        ("algorithm.target.objective=certifed", "'certified'"),
        ("seed", "key=value"),
        ("seed=1.5", "seed must be a whole number"),
        ("attack.steps=0", "attack: steps"),
        ("evaluation.delta=2", "delta"),
        ("threat.domain=[0,1", "not valid YAML"),
        ("evaluation.tolerance=1", "regression"),
        ("data.sources=0", "needs source tasks"),
        ("representation=cnn", "needs images"),
        ("baselines.weak.threat.eps=0", "baselines.weak.*threat"),
        ("baselines.other.data.train_size=50", "not comparable"),
        ("baselines.typo.attack.step=3", "baselines.typo.*attack.step"),
        ("seed=${missing}", "missing"),
    ],
)
def test_a_mistake_is_named(override, message):
    with pytest.raises(InputError, match=message):
        config_of(override)


def test_a_loss_must_suit_the_task():
    with pytest.raises(InputError, match="'hinge' does not suit the regression task"):
        config_of("data.kind=regression", "loss=hinge")


@pytest.mark.parametrize("name", ["no", "on", "010", "1.10", "1e3", "2026-01-01"])
def test_names_that_yaml_would_retype_stay_text(name):
    Path("c.yaml").write_text(to_yaml(small()) + f"experiment: {name}\n")
    assert prepare("c.yaml").config.experiment == name
    assert config_of(f"experiment={name}").experiment == name


def test_a_new_name_drops_the_old_fields_and_the_same_name_keeps_them():
    assert config_of("attack=pgd").attack.steps == 2
    assert config_of("attack.name=fgsm", "attack=pgd").attack.steps == 10


def test_a_nested_setting_keeps_its_neighbours_own_defaults():
    defaults = type(config_of().algorithm)()
    assert defaults.source.learning_rate != defaults.target.learning_rate
    assert config_of().algorithm.target.learning_rate == defaults.target.learning_rate


def test_defaults_suit_the_data():
    def names(data):
        job = prepare({"data": data, "threat": {"name": "l2", "eps": 0.1}})
        parts = (job.config.representation, job.config.loss, job.config.algorithm)
        return [*map(job.registry.name_of, parts), *job.baselines]

    assert names("digits") == ["cnn", "logistic", "mtrl", "scratch"]
    alone = {"name": "synthetic", "kind": "regression", "sources": 0}
    assert names(alone) == ["mlp", "squared", "scratch"]


def test_paths_are_relative_to_the_file_that_holds_them(tmp_path):
    (tmp_path / "a" / "b").mkdir(parents=True)
    (tmp_path / "a" / "base.yaml").write_text(
        "data: {name: arrays, path: x.npz}\nthreat: {name: l2, eps: 1}"
    )
    (tmp_path / "a" / "b" / "child.yaml").write_text("extends: ../base.yaml\nseed: 3")
    with pytest.raises(InputError, match=str(tmp_path / "a" / "x.npz")):
        prepare("a/b/child.yaml")
    with pytest.raises(InputError, match=str(tmp_path / "y.npz")):
        prepare("a/b/child.yaml", ["data.path=y.npz"])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_file_from_windows_reads_the_same(encoding):
    Path("c.yaml").write_bytes("experiment: café\r\nseed: 4\r\n".encode(encoding))
    assert read("c.yaml").values == {"experiment": "café", "seed": "4"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends: c.yaml", "extends itself"),
        ("seed: 1\nseed: 2", "appears twice"),
        ("data:\n\tname: digits", "line 2.*tabs"),
        ("", "must hold settings"),
        ("seed: 1", "needs `data`"),
        ("a: " + "[" * 50 + "]" * 50, "nested"),
        ("seed: !!python/object/apply:os.getpid []", "not valid YAML"),
    ],
)
def test_a_broken_file_is_explained(text, message):
    Path("c.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        prepare("c.yaml")


def test_an_omegaconf_config_with_interpolation_is_accepted():
    config = OmegaConf.create(small(seed=7, experiment="try-${seed}"))
    assert prepare(config).config.experiment == "try-7"


def test_the_resolved_config_reads_back_as_the_same_config():
    job = prepare("quickstart", ["threat.eps=8/255"])
    Path("again.yaml").write_text(to_yaml(resolved_config(job.config, job.layer, job.registry)))
    again = prepare("again.yaml")
    assert again.config.algorithm == job.config.algorithm
    assert again.config.threat == job.config.threat
    assert {k: b.config.algorithm for k, b in again.baselines.items()} == {
        k: b.config.algorithm for k, b in job.baselines.items()
    }


def test_every_shipped_config_opens_with_a_summary():
    assert "quickstart" in shipped()
    assert all(path.read_text().startswith("# ") for path in shipped().values())


def test_the_quickstart_takes_another_algorithm():
    job = prepare("quickstart", ["algorithm=scratch"])
    assert job.baselines["non_robust"].config.algorithm.source.min_steps == 300


def test_baselines_can_be_dropped_one_by_one_or_together():
    assert list(prepare("quickstart", ["baselines.non_robust=null"]).baselines) == ["scratch"]
    assert not prepare("quickstart", ["baselines={}"]).baselines
