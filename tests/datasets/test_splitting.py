import numpy as np
import pytest
import torch

from robust_transfer import InputError

ROWS = np.arange(120)


@pytest.fixture
def split(load):
    """Each row's input is its own number."""
    return lambda **settings: load("arrays", **{"x": ROWS, "y": ROWS % 4, **settings})


def rows(task):
    return set(task.x.flatten().int().tolist())


@pytest.mark.parametrize(
    ("settings", "sizes"),
    [
        ({}, (60, 0, 60)),
        ({"train_size": 10, "validation_size": 5}, (10, 5, 105)),
        ({"train_fraction": 0.25, "test_size": 20}, (30, 0, 20)),
        ({"shots": 3}, (12, 0, 108)),
        ({"split": ["Train", "val", "TEST"] * 40}, (40, 40, 40)),
        ({"split": ["train", "test"] * 60, "validation_size": 10}, (50, 10, 60)),
        ({"split": ["train", "train", "val"] * 40}, (80, 0, 40)),
        ({"split": ["train", "test"] * 60, "train_size": 7}, (7, 0, 60)),
    ],
)
def test_parts_have_their_sizes_and_never_meet(split, settings, sizes):
    tasks = split(**settings)
    parts = [rows(part) if part else set() for part in (tasks.train, tasks.validation, tasks.test)]
    assert tuple(map(len, parts)) == sizes
    assert len(set.union(*parts)) == sum(sizes)
    assert tasks.test.y.tolist() == (tasks.positions["test"] % 4).tolist()
    assert f"{sizes[0]} train" in tasks.notes[-1]
    if "split" in settings:
        assert {settings["split"][row].lower() for row in parts[0]} == {"train"}
        assert {settings["split"][row].lower() for row in parts[2]} in ({"test"}, {"val"})


def test_shots_are_per_class_and_say_so(split):
    tasks = split(shots=3)
    assert (tasks.train.y.bincount().tolist(), tasks.sampling) == ([3] * 4, "shots")


def test_the_seed_decides_and_sizes_nest(split):
    state = torch.get_rng_state()
    small, large = split(train_size=10, test_size=30), split(train_size=40, test_size=30)
    assert rows(small.train) < rows(large.train)
    assert rows(small.test) == rows(large.test)
    assert rows(split(train_size=10, seed=1).train) != rows(small.train)
    assert torch.equal(state, torch.get_rng_state())


def test_sources_and_the_target_do_not_move_each_other(split):
    common = {"task": ROWS // 40, "target_task": 0}
    one, other = (split(**common, source_size=20, train_size=n) for n in (5, 9))
    assert [rows(task) for task in one.sources] == [rows(task) for task in other.sources]
    fewer = split(**common, source_tasks=[2], train_size=5)
    assert rows(fewer.train) == rows(one.train)
    assert [task.name for task in fewer.sources] == ["2"]


def test_a_group_stays_on_one_side(split):
    for seed in range(5):
        tasks = split(group=ROWS // 7, train_size=30, validation_size=10, seed=seed)
        groups = [
            {row // 7 for row in rows(p)} for p in (tasks.train, tasks.validation, tasks.test)
        ]
        assert len(set.union(*groups)) == sum(map(len, groups))
        assert len(tasks.train) == 30
        assert f"only {len(groups[2])} groups" in tasks.caveats[0]


def test_test_rows_are_strictly_later(split):
    time = (ROWS * 37 % 120) // 4
    tasks = split(time=time, train_size=30)
    assert time[list(rows(tasks.train))].max() == 7
    assert rows(tasks.test) == set(np.flatnonzero(time > 7))
    assert "2 unused" in tasks.notes[-1]


def test_tasks_from_groups_of_classes(split):
    groups = {"low": [0, 1], "parity": [[0, 2], [1, 3]], "high": [2, 3]}
    tasks = split(class_groups=groups, target_task="high")
    parity = tasks.sources[1]
    assert (parity.classes, tasks.train.classes) == (("0+2", "1+3"), ("2", "3"))
    assert parity.y.tolist() == (parity.x.flatten() % 2).tolist()
    assert len(parity) == 90
    assert not rows(parity) & (rows(tasks.train) | rows(tasks.test))


def test_marked_source_rows_are_held_out(split):
    tasks = split(task=ROWS // 60, target_task=1, split=["train", "train", "test"] * 40)
    assert rows(tasks.source_tests[0]) == set(range(2, 60, 3))
    assert rows(tasks.sources[0]) == set(range(60)) - set(range(2, 60, 3))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train_size": 120, "test_size": 5}, "only 0 rows are left"),
        ({"train_size": 121}, "only 120 rows"),
        ({"shots": 31}, "only 30 rows"),
        ({"shots": 1, "train_size": 4}, "only one of"),
        ({"test_size": 61}, "only 60 rows"),
        ({"split": ["train", "tset"] * 60}, "'tset'"),
        ({"y": ["a"] * 120}, "only one class"),
        ({"task": ["north", "south"] * 60}, "target_task is required"),
        ({"task": ["north", "south"] * 60, "target_task": "nroth"}, "Did you mean 'north'"),
        ({"target_task": "north"}, "name no tasks"),
        ({"classes": [1, 7]}, "no class '7'"),
        ({"train_sise": 4}, "Did you mean 'train_size'"),
    ],
)
def test_mistakes_are_named(split, settings, message):
    with pytest.raises(InputError, match=message):
        split(**settings)


def test_test_groups_in_the_sources_are_a_caveat(split):
    settings = {"task": ROWS // 60, "target_task": "0", "train_size": 20}
    tasks = split(group=np.where(ROWS < 90, ROWS % 60, ROWS), **settings)
    shared = sum(row < 30 for row in rows(tasks.test))
    assert tasks.caveats[0].startswith(f"{shared} of the 40 test rows ({2.5 * shared:g}%) have")
    assert not split(group=ROWS, **settings).caveats
