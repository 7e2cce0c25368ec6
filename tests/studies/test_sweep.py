"""Sweeps in this process and on local workers."""

import csv
import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch

import robust_transfer
from robust_transfer.config.layers import read
from robust_transfer.studies.sweeps.grid import split_values, validate
from robust_transfer.studies.sweeps.workers import environments
from robust_transfer.tracking.store import PARENT, Store
from small import command, small, small_file
from trouble import IN_TARGET, assert_same, forget_stages, kill, runs_of, trapped, uri_of, weights

pytestmark = pytest.mark.usefixtures("no_pictures")
LAMS = "algorithm.target.lam=0.001,0.1"


@pytest.fixture
def sweep(capsys, store, tmp_path):
    """Give the command. Returns its exit code, its JSON and its stderr."""
    forget_stages(store)

    def give(*arguments):
        settings = [store, f"experiment={tmp_path.name}", "--json"]
        code, out, err = command(capsys, "sweep", *arguments, *settings)
        return code, out and json.loads(out), err

    return give


def test_a_grid_is_nested_summarised_and_shares_its_source_stages(sweep, store, tmp_path, capsys):
    uri, config = uri_of(store), small_file()
    code, result, err = sweep(config, LAMS, "seed=0,1")
    parent, *children = runs_of(uri, tmp_path.name)
    assert code == 0 and parent.info.run_id == result["run_id"]
    assert {run.info.status for run in (parent, *children)} == {"FINISHED"}
    assert {run.data.tags[PARENT] for run in children} == {parent.info.run_id}
    named = {run.info.run_name: run for run in children}
    for lam, group in zip(("0.001", "0.1"), result["summary"], strict=True):
        runs = [named[f"algorithm.target.lam={lam} seed={seed}"] for seed in (0, 1)]
        assert [run.data.params["algorithm.target.lam"] for run in runs] == [lam, lam]
        losses = [run.data.metrics["target/test/attacked_loss"] for run in runs]
        expected = {"mean": np.mean(losses), "std": np.std(losses, ddof=1), "runs": 2}
        assert group["metrics"]["target/test/attacked_loss"] == pytest.approx(expected)
        key = f"mean/target/test/attacked_loss/algorithm.target.lam {lam}"
        assert parent.data.metrics[key] == pytest.approx(expected["mean"])
    with Store(uri).artifact(parent.info.run_id, "summary.csv") as file:
        assert [row["finished"] for row in csv.DictReader(file.read_text().splitlines())] == [
            "2"
        ] * 2

    first, second = (named[f"algorithm.target.lam={lam} seed=1"] for lam in ("0.001", "0.1"))
    assert second.data.tags["reused.pretrain/source"] == first.info.run_id
    assert f"reusing pretrain/source from run {first.info.run_id}" in err
    assert sum("curves/source/objective" in run.data.metrics for run in children) == 2
    alone = robust_transfer.run(config, [store, "seed=1", "algorithm.target.lam=0.1"])
    assert_same(weights(second.info.run_id, uri), weights(alone.run_id, uri))

    code, grown, _ = sweep(config, LAMS, "seed=1,2")
    assert (code, grown["run_id"]) == (0, result["run_id"])
    assert [run["earlier"] for run in grown["runs"]] == [True, False, True, False]
    code, out, _ = command(
        capsys, "sweep", config, LAMS, "seed=0,1,2", store, f"experiment={tmp_path.name}"
    )
    assert code == 0 and out.count("3/3") == 2 and len(runs_of(uri, tmp_path.name)) == 7


@pytest.mark.parametrize(
    "axis",
    ["threat.eps=0.01,0.02", "algorithm.source.learning_rate=0.01,0.02", "data.sources=2,3"],
)
def test_a_source_stage_is_not_shared_when_its_training_differs(sweep, axis):
    code, result, _ = sweep(small_file(), axis)
    assert code == 0 and [run["reused"] for run in result["runs"]] == [{}, {}]


def test_an_edited_plugin_makes_every_point_and_its_source_stage_new(sweep):
    arguments = [*trapped(baselines={}), LAMS]
    _, before, _ = sweep(*arguments)
    Path("trap.py").write_text(Path("trap.py").read_text().replace("noise *", "-noise *"))
    _, after, _ = sweep(*arguments)
    first, second = after["runs"]
    assert not first["earlier"] and first["reused"] == {}
    assert second["reused"] == {"pretrain/source": first["run_id"]}
    assert first["metrics"] != before["runs"][0]["metrics"]


def test_a_points_identity_follows_content_and_not_place(monkeypatch):
    def key(**changes):
        return validate(read(small(**changes)), [{"seed": "0"}]).points[0].key

    models = [torch.nn.Linear(6, 1) for _ in range(2)]
    keys = [
        key(auxiliary=models[index], algorithm="arerm", representation="identity")
        for index in (0, 0, 1)
    ]
    assert keys[0] == keys[1] != keys[2]

    x = np.random.default_rng(0).normal(size=(90, 3)).astype("float32")
    keys.clear()
    for name, rows, eps in (("a", x, "1"), ("b", x, "1"), ("b", x, "2"), ("b", -x, "1")):
        np.savez(f"{name}.npz", x=rows, y=np.arange(90) % 2)
        monkeypatch.setenv("ROWS", f"{name}.npz")
        monkeypatch.setenv("EPS", eps)
        data = {"name": "arrays", "path": "${oc.env:ROWS}"}
        keys.append(key(data=data, threat={"eps": "${oc.env:EPS}"}, algorithm="scratch"))
    assert keys[0] == keys[1] and len(set(keys)) == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["threat.eps=0.1,-1", "seed=0,1"], "at threat.eps=-1 seed=0"),
        (["attack=pgd,pdg"], "Did you mean 'pgd'"),
        (["threat.eps=0.5,1/2"], "same run as threat.eps=0.5"),
        (["seed=0,", "1"], "empty value"),
        (["seed=0,1", "trainer={accelerator: gpu, devices: 99}"], "needs 99 GPU(s)"),
        (["seed=0"], "several values"),
        (["experiment=a,b"], "cannot be swept"),
        (["threat.domain=[0,1,[0,2]"], "do not match"),
        (["seed=0,1", "--slurm-option", "time=5"], "needs --slurm"),
    ],
)
def test_mistakes_are_found_before_there_is_a_store(capsys, arguments, message):
    code, _, err = command(capsys, "sweep", small_file(), *arguments)
    assert code == 2 and message in err and not Path("mlruns").exists()


def test_commas_in_brackets_and_quotes_do_not_split():
    text = "[0, 1],{name: pgd, steps: [1,2]},'a,b',it's"
    assert split_values(text) == ["[0, 1]", "{name: pgd, steps: [1,2]}", "'a,b'", "it's"]


@pytest.mark.parametrize(
    ("jobs", "failure", "message"),
    [
        (1, "1 / 0", "ZeroDivisionError"),
        pytest.param(2, kill("SIGKILL"), "ended by SIGKILL", marks=pytest.mark.slow),
    ],
)
def test_one_failure_spares_the_rest_and_the_same_command_resumes_it(
    sweep, store, tmp_path, monkeypatch, jobs, failure, message
):
    uri, (config, _, plugin) = uri_of(store), trapped(baselines={})
    arguments = [config, "--plugin", plugin, "threat.eps=0.01,0.02,0.03", "--jobs", jobs]
    note = "print(os.getpid(), file=open('workers', 'a'))"
    monkeypatch.setenv("TRAP", f"{IN_TARGET} 0 {note}; problem.threat.eps == 0.01 and ({failure})")
    code, result, err = sweep(*arguments)
    assert code == 1 and "error: threat.eps=0.01:" in err and message in err
    assert [bool(run["run_id"]) for run in result["runs"]] == [False, True, True]
    assert [group["finished"] for group in result["summary"]] == [0, 1, 1]
    stored = {run.info.run_name: run.info for run in runs_of(uri, tmp_path.name)}
    assert stored["sweep threat.eps"].status == "FAILED"
    assert stored["threat.eps=0.01"].status == ("FAILED" if jobs == 1 else "KILLED")
    assert (str(os.getpid()) in Path("workers").read_text().split()) == (jobs == 1)

    monkeypatch.delenv("TRAP")
    code, again, _ = sweep(*arguments)
    assert code == 0 and [run["earlier"] for run in again["runs"]] == [False, True, True]
    assert again["runs"][0]["run_id"] == stored["threat.eps=0.01"].run_id
    assert [run.info.status for run in runs_of(uri, tmp_path.name)] == ["FINISHED"] * 4
    alone = robust_transfer.run(config, [store, "threat.eps=0.01"], plugins=[plugin])
    assert_same(weights(again["runs"][0]["run_id"], uri), weights(alone.run_id, uri))


@pytest.mark.slow
def test_workers_last_for_many_points_and_train_a_shared_stage_once(sweep, monkeypatch):
    monkeypatch.setenv("TRAP", "1 0 print(os.getpid(), file=open('workers', 'a'))")
    lams = "algorithm.target.lam=0.001,0.01,0.1,1"
    code, result, _ = sweep(*trapped(baselines={}), lams, "--jobs", 2)
    assert code == 0 and sum(not run["reused"] for run in result["runs"]) == 1
    workers = Path("workers").read_text().split()
    assert (len(workers), len(set(workers))) == (4, 2)


@pytest.mark.slow
def test_a_signal_stops_the_workers_and_leaves_nothing_running(sweep, store, tmp_path, monkeypatch):
    stop = f"lambda eps=problem.threat.eps: eps == 0.01 and os.kill({os.getpid()}, signal.SIGTERM)"
    monkeypatch.setenv("TRAP", f"{IN_TARGET} 0 await_signal({stop})")
    arguments = [*trapped(baselines={}), "threat.eps=0.01,0.02", "--jobs", 2]
    assert sweep(*arguments)[0] == 143
    assert {run.info.status for run in runs_of(uri_of(store), tmp_path.name)} == {"KILLED"}
    monkeypatch.delenv("TRAP")
    assert sweep(*arguments)[0] == 0 and len(runs_of(uri_of(store), tmp_path.name)) == 3


def test_each_worker_gets_gpus_of_its_own(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,2,7,5,6")
    places = environments(jobs=8, gpus=5, each=2, threads=6)
    assert [place["CUDA_VISIBLE_DEVICES"] for place in places] == ["4,2", "7,5"]
    assert environments(jobs=2, gpus=0, each=1, threads=6) == [{"OMP_NUM_THREADS": "3"}] * 2
