"""The guarantee from held-out tasks: its coverage, and what keeps those tasks like the target."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import beta

from robust_transfer.bounds.independence import row_keys
from robust_transfer.cli.calculator import calculate
from robust_transfer.contracts import Task, Tasks, Unavailable
from robust_transfer.errors import InputError
from robust_transfer.experiment.prepare import prepare
from robust_transfer.experiment.prepare.held_out_tasks import exchangeable_episodes, hold_out
from robust_transfer.experiment.prepare.screening_copies import overlap
from robust_transfer.experiment.results.refits import held_out_trials
from robust_transfer.theory.new_task import calibration
from robust_transfer_plugins.bounds.new_task import NewTaskQuantities
from small import command, learn, small, small_file
from with_bounds import bounds_of, records_of

FOUR = {"bounds": ["new_task"], "evaluation": {"delta": 0.25}}
DATA = {"sources": 7, "source_size": 80, "train_size": 20}


def failure_rate(world, rank, row_delta, draws=40_000, tasks=24):
    """How often a new task's true error exceeds the bound. Errors are known, and rows simulated."""
    random = np.random.default_rng(0)
    if world == "unlike tasks":
        rows, errors = 5000, random.uniform(0.05, 0.5, (draws, tasks + 1))
    else:
        rows, errors = 200, np.full((draws, tasks + 1), 0.2)
    counts = random.binomial(rows, errors[:, 1:])
    if world == "like tasks, same rows":
        counts[:] = counts[:, :1]
    deciding = np.sort(counts)[:, rank - 1]
    unique, places = np.unique(deciding, return_inverse=True)
    return np.mean(errors[:, 0] > beta.isf(row_delta, unique + 1, rows - unique)[places])


@pytest.mark.parametrize("tasks", [24, 49, 60])
def test_it_covers_almost_exactly_and_one_rank_less_does_not(tasks):
    split = calibration(tasks=tasks, delta=0.05, shared_inputs=False)
    assert 0.025 < failure_rate("unlike tasks", split.rank, split.row_delta, tasks=tasks) < 0.05
    assert failure_rate("unlike tasks", split.rank - 2, split.row_delta, tasks=tasks) > 0.055
    if tasks == 24:
        assert failure_rate("unlike tasks", split.rank - 1, split.row_delta) > 0.065


def test_tasks_that_are_tested_on_the_same_rows_need_the_smaller_row_delta():
    shared, own = (calibration(tasks=24, delta=0.05, shared_inputs=s) for s in (True, False))
    assert (shared.rank, shared.row_delta) == (24, pytest.approx(0.01))
    assert failure_rate("like tasks, same rows", shared.rank, shared.row_delta) < 0.05
    assert failure_rate("like tasks, same rows", own.rank, own.row_delta) > 0.15
    assert failure_rate("like tasks", own.rank, own.row_delta) < 0.05


@pytest.mark.parametrize("count", [24, 60])
def test_tightening_only_the_worst_tasks_gives_the_bound_of_tightening_all(count):
    random, calls = np.random.default_rng(count), []
    tight = random.uniform(0.1, 0.3, count)
    loose = tight + random.uniform(0, 0.05, count)

    def task(index):
        def certify(tighten):
            calls.append(tighten)
            end = (tight if tighten else loose)[index]
            return SimpleNamespace(bracket=lambda _: (0, end), certified_error=0, certified=[1])

        return SimpleNamespace(name="", shares_inputs=False, fresh=True, certify=certify)

    run = SimpleNamespace(outline=SimpleNamespace(delta=0.05), shared=lambda work: work(run))
    run.held_out_tasks = [task(index) for index in range(count)]
    expected = np.sort(tight)[int(np.ceil((count + 1) * 0.96 - 1e-9)) - 1]
    assert NewTaskQuantities().compute("new_task/bound", run).value == expected
    assert sum(calls) < count / 2


def test_the_record_follows_from_the_held_out_tasks_alone():
    learner, model = learn(small(data=DATA, **FOUR))
    tasks, record = learner.job.tasks, records_of(learner, model)["new_task"]
    assert (len(tasks.sources), len(tasks.held_out_tasks)) == (3, 4)
    assert not {t.name for t in tasks.sources} & {t.name for t in tasks.held_out_tasks}
    assert len(learner.ledger.fits["pretrain/source"].stage.tasks) == 3
    worst = max(int((~trial.certify().certified).sum()) for trial in held_out_trials(learner))
    assert record["theoretical"] == pytest.approx(beta.isf(0.2, worst + 1, 60 - worst))
    assert record["guaranteed"] and record["conditions"]["exchangeable tasks"] == "assumed"
    again = calculate("new_task", [f"{key}={v}" for key, v in record["arguments"].items()])
    assert again.value == pytest.approx(record["theoretical"])
    tasks.test.y.copy_(1 - tasks.test.y)
    assert records_of(learner, model)["new_task"]["theoretical"] == record["theoretical"]


def test_too_few_tasks_stay_sources_and_the_run_says_how_many_it_needs():
    learner, model = learn(small(data=DATA, bounds=["new_task"]))
    record = records_of(learner, model)["new_task"]
    assert len(learner.job.tasks.sources) == 7 and record["theoretical"] is None
    assert "needs 24 source tasks" in record["reason"] and "7 of the 7" in record["reason"]
    with pytest.raises(InputError, match="needs 24 held-out tasks"):
        prepare(small(bounds=[{"name": "new_task", "tasks": 10}]))


def test_sources_that_the_target_chose_withhold_it():
    record = bounds_of(small(data=DATA, ranking={"keep": 2}, **FOUR))["new_task"]
    assert record["theoretical"] is None and "fixed in advance" in record["reason"]


def sites(change, **data):
    """The trials of a table with a target of 12 rows, and five sources of 60 that are changed."""
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(312, 3)), columns=list("uvw"))
    frame = frame.assign(y=np.resize(list("abc"), 312), who=np.arange(312) + 1000)
    frame["site"] = ["t"] * 12 + list(np.repeat(list("ABCDE"), 60))
    frame = pd.concat([frame[:12], change(frame[12:].copy())], ignore_index=True)
    roles = {"label_column": "y", "task_column": "site", "target_task": "t", "group_column": "who"}
    data = {"name": "table", "frame": frame, "test_size": 0, **roles, **data}
    job = prepare({"data": data, "threat": {"name": "linf", "eps": 0.1}, "baselines": {}, **FOUR})
    return held_out_trials(SimpleNamespace(job=job))


def test_a_target_that_lacks_one_of_the_sources_classes_gets_no_number():
    def with_a_fourth_class(rows):
        return rows.assign(y=np.resize(list("abcd"), len(rows)))

    with pytest.raises(Unavailable, match="lacks 1 of the source tasks' classes, such as 'd'"):
        sites(with_a_fourth_class)
    assert len(sites(with_a_fourth_class, classes=list("abc"))) == 4


def test_groups_or_copies_within_a_held_out_task_are_no_fresh_rows():
    assert sites(lambda rows: rows)[0].fresh
    assert not sites(lambda rows: rows.assign(who=rows.who // 4))[0].fresh
    fourfold = np.arange(300) // 4 * 4
    assert not sites(lambda rows: rows.iloc[fourfold].assign(who=range(300)))[0].fresh


def keys(*tasks):
    return [set(row_keys(task).tolist()) for task in tasks]


def test_in_the_quickstart_held_out_tasks_learn_from_the_targets_images_and_meet_new_ones():
    job = prepare("quickstart")
    tasks, episodes = job.tasks, exchangeable_episodes(job.tasks, 0)
    assert (len(tasks.sources), len(tasks.sources[0]), len(episodes)) == (64, 1200, 24)
    assert all(torch.equal(each.train.x, tasks.train.x) for each in episodes)
    parts = keys(tasks.sources[0], tasks.train, tasks.test, episodes[0].test)
    assert len(set.union(*parts)) == sum(map(len, parts)) == 1797
    splits = {frozenset(t.classes) for t in (*tasks.sources, *tasks.held_out_tasks, tasks.train)}
    assert len(splits) == 89
    assert job.baselines["scratch"].config.bounds == ("auto",)


def one_pool(rows):
    x = torch.randn(rows + 10, 3, generator=torch.Generator().manual_seed(0))
    pool, sides = x[10:], ("a", "b")
    sources = tuple(Task(str(i), pool, (pool[:, 0] > i / 9).long(), sides) for i in range(6))
    target = Task("target", x[:10], (x[:10, 0] > 0).long(), sides)
    return hold_out(Tasks(sources, target, target), 0, 4)


def test_other_tasks_on_one_pool_get_disjoint_training_rows_that_pretraining_never_saw():
    tasks = one_pool(200)
    episodes = exchangeable_episodes(tasks, 0)
    parts = keys(tasks.sources[0], episodes[0].test, *(each.train for each in episodes))
    assert len(set.union(*parts)) == sum(map(len, parts)) == 200
    assert tasks.sources[0].x is tasks.sources[1].x
    for each in episodes:
        assert torch.equal(each.test.y, (each.test.x[:, 0] > int(each.test.name) / 9).long())
    with pytest.raises(Unavailable, match="label the same 50 inputs"):
        exchangeable_episodes(one_pool(100), 0)


def test_with_shots_an_episode_has_the_targets_ways_and_shots():
    y = torch.arange(6).repeat(12)
    source = Task("s", torch.stack([y, torch.arange(72)], 1).float(), y, tuple("abcdef"))
    target = Task("t", torch.zeros(6, 2), torch.arange(3).repeat(2), tuple("xyz"))
    tasks = Tasks((), target, target, sampling="shots", held_out_tasks=(source,))
    (episode,) = exchangeable_episodes(tasks, 0)
    assert episode.train.y.bincount().tolist() == [2] * 3
    assert episode.test.y.bincount().tolist() == [10] * 3
    assert not set.intersection(*keys(episode.train, episode.test))
    names = [episode.test.classes[label] for label in episode.test.y]
    assert names == ["abcdef"[int(value)] for value in episode.test.x[:, 0]]


def test_copies_across_tasks_are_told_from_coincidences():
    draw, inputs = torch.Generator().manual_seed(0), prepare(small()).tasks.described_inputs

    def task(x):
        return Task("t", x, torch.zeros(len(x)), None)

    coarse = [task(torch.randint(2, (200, 6), generator=draw).float()) for _ in range(3)]
    fine = [task(torch.randn(200, 6, generator=draw)) for _ in range(3)]
    assert not overlap(coarse, (), inputs) and not overlap(fine, (), inputs)
    partly = replace(fine[0], x=torch.cat([fine[0].x[:150], fine[1].x[:50]]))
    assert overlap([partly, *fine[1:]], (), inputs) and overlap([partly], fine[1:], inputs)


def test_the_first_papers_theorems_need_sources_that_share_no_inputs():
    digits = {"name": "digits", "sources": 2, "source_size": 30, "test_size": 20}
    config = small(data=digits, bounds=["mtrl_theorem_1"], evaluation={"attacks": []})
    record = bounds_of(config)["mtrl_theorem_1"]
    assert record["theoretical"] is None and record["conditions"]["independent rows"] == "violated"
    parts = keys(*prepare("quickstart-independent").tasks.sources)
    assert len(set.union(*parts)) == sum(map(len, parts)) == 1200


def test_the_terminal_keeps_it_apart_from_the_bracket_and_the_run_can_be_evaluated_again(
    capsys, store, no_pictures
):
    code, out, _ = command(capsys, "run", small_file(data=DATA, **FOUR), store)
    text = " ".join(out.split())
    assert code == 0 and "if the test rows are independent" in text
    assert "Without any test row (new_task)" in text and "exchangeable" in text
    run = text.split("Run ")[-1][:32]
    code, out, _ = command(capsys, "evaluate", run, "threat.eps=0.01", store, "--json")
    assert code == 0 and json.loads(out)["details"]["sources"] == 3
