from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from robust_transfer.contracts import Inputs, Task, Tasks
from robust_transfer.experiment.prepare.screening import screen
from robust_transfer_plugins.datasets.arrays import Arrays
from robust_transfer_plugins.datasets.digits import Digits
from robust_transfer_plugins.datasets.synthetic import Synthetic
from robust_transfer_plugins.datasets.table import Table


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=seeded(seed))


def coin(rows, classes=2):
    return torch.randint(classes, (rows,), generator=seeded(99))


def screened(x, y, **settings):
    return screen(Arrays(x=x, y=y, **settings).load(seeded()))


@pytest.mark.parametrize(
    "dataset",
    [
        Digits(),
        Synthetic(),
        Synthetic(kind="regression"),
        Synthetic(kind="multiclass"),
        Synthetic(dimension=4, test_size=100),
    ],
)
def test_clean_data_pass_quietly(dataset):
    for seed in range(3):
        tasks = screen(dataset.load(seeded(seed)))
        assert (tasks.warnings, tasks.caveats) == ((), ())


def test_independent_rows_with_awkward_features_pass_quietly():
    for seed in range(20):
        z = noise(220, 40, seed=seed)
        x = torch.cat([z[:, :10].mul(3).exp(), z[:, 10:20].round(), z[:, 20:].gt(2).float()], 1)
        y = noise(220, seed=100 + seed)
        assert screened(x, y if seed % 2 else y > 0.8).warnings == ()


def test_overlap_matches_a_count_by_brute_force():
    x, y = noise(2500, 8)[coin(3000, 2500)], torch.arange(3000) % 2
    tasks = screened(x, y, task=torch.arange(3000) % 3, target_task="0", validation_size=50)
    others = [tasks.train, tasks.validation, *tasks.sources]
    known = {tuple(row) for task in others for row in task.x.tolist()}
    count = sum(tuple(row) in known for row in tasks.test.x.tolist())
    rows = len(tasks.test)
    assert 0 < count < rows
    assert tasks.caveats[0].startswith(f"{count} of the {rows} test rows ({count / rows:.1%})")
    assert set(tasks.caveats) <= set(tasks.warnings)
    assert screen(tasks).warnings == tasks.warnings


@pytest.mark.parametrize(("width", "levels"), [(1, 5), (3, 2), (10, 2), (16, 2), (4, 9)])
def test_rows_that_coincide_by_chance_are_no_copies(width, levels):
    x = torch.randint(levels, (2000, width), generator=seeded()).float()
    assert screened(x, coin(2000)).warnings == ()


def test_copies_are_found_among_indicators():
    x = torch.randint(2, (500, 16), generator=seeded()).float().repeat(2, 1)
    assert "also occur in the training" in screened(x, coin(500).repeat(2)).caveats[0]


def test_a_copy_is_a_caveat_only_where_it_could_move_the_bracket():
    def with_copies(count):
        x, task = noise(920, 5), torch.arange(920) // 460
        x[:count] = x[460 : 460 + count]
        return screened(x, coin(920), task=task, target_task="0", train_size=20)

    assert with_copies(1).warnings == ()
    assert "too few to matter" in with_copies(1).notes[-1]
    assert with_copies(20).caveats


@pytest.mark.parametrize("by", [["age"], ["ward", "age"], ["y"], ["y", "sex", "age"], ["score"]])
@pytest.mark.parametrize("classes", [True, False])
def test_a_sorted_table_is_quiet_unless_its_rows_are_dependent(by, classes):
    def table(shared):
        z = (noise(600, 4) + shared).numpy()
        age = (50 + 10 * z[:, 0]).round()
        frame = pd.DataFrame({"age": age, "score": z[:, 0] + z[:, 1], "other": z[:, 2]})
        frame = frame.assign(ward=np.array(list("abc"))[coin(600, 3)], sex=z[:, 1] > 0)
        y = z[:, 0] + z[:, 3]
        return frame.assign(y=y > 0 if classes else y).sort_values(by, ascending=classes)

    def caveats(frame):
        return screen(Table(path=frame, label_column="y").load(seeded())).caveats

    assert caveats(table(0)) == ()
    batches = noise(60, seed=5).repeat_interleave(10).numpy()
    (caveat,) = caveats(table(0).assign(other=lambda frame: frame.other + 2 * batches))
    assert "'other'" in caveat
    assert "data.time_column" not in caveat  # the table has no such column


@pytest.mark.parametrize(
    ("times", "advice"),
    [
        ({"year": np.arange(300) // 30}, "data.time_column='year'."),
        ({"on": pd.date_range("2024-01-01", periods=300)}, "data.time_column='on'."),
        ({"on": pd.date_range("2024", periods=300).strftime("%d/%m/%Y")}, "and data.time_format."),
    ],
)
def test_drift_comes_with_the_split_that_the_table_allows(times, advice):
    frame = pd.DataFrame(
        {"a": noise(300), **times, "y": noise(300, seed=1) + torch.arange(300) / 40}
    )
    (caveat,) = screen(Table(path=frame, label_column="y").load(seeded())).caveats
    assert caveat.endswith(advice)


def test_noisy_repeats_are_found_with_no_column_that_names_them():
    who = torch.randperm(400, generator=seeded()) % 40
    x = noise(40, 40, seed=1)[who] + 0.5 * noise(400, 40)
    assert "tight clusters" in screened(x, coin(40)[who]).caveats[0]


@pytest.mark.parametrize(
    ("file", "label", "task", "target", "doubt"),
    [
        *(("heart", "disease", "hospital", site, None) for site in ("Cleveland", "Hungary")),
        ("adult", "salary", "occupation", "Sales", None),
        ("bikes", "Rented Bike Count", "Seasons", "Winter", "'Date'"),
    ],
)
def test_real_tables(test_data, file, label, task, target, doubt):
    settings = {"label_column": label, "task_column": task, "target_task": target}
    table = Table(path=test_data / f"tables/{file}.csv", missing="impute", **settings)
    tasks = screen(table.load(seeded()))
    assert doubt in tasks.caveats[0] if doubt else tasks.caveats == ()


def test_overlap_sees_through_bytes_and_floats():
    pixels = torch.randint(256, (300, 1, 4, 4), generator=seeded(), dtype=torch.uint8)
    task = Task("t", pixels, coin(300), ("a", "b"))
    source = replace(task, x=pixels / 255).select(slice(270, None))
    tasks = screen(Tasks((source,), task.select(slice(100)), task.select(slice(100, None))))
    assert "30 of the 200 test rows (15.0%) also occur in the source data" in tasks.caveats[0]


@pytest.mark.parametrize("kind", ["regression", "threshold", "code", "one-hot"])
def test_a_leaking_feature_is_named(kind):
    x, y = noise(400, 4), coin(400, 4)
    if kind == "regression":
        y = -3 * x[:, 2] + 0.3 * noise(400, seed=1)
    elif kind == "threshold":
        y = x[:, 2] > 1
    else:
        x[:, 2] = torch.tensor([7, 1, 9, 3])[y] if kind == "code" else y == 1
    tasks = Arrays(x=x, y=y).load(seeded())
    tasks = screen(replace(tasks, inputs=Inputs((4,), ("a", "b", "c", "d"), fixed=(2,))))
    assert [c for c in tasks.cautions if "'c' all but equals the label" in c]


def test_drift_is_found_and_shuffling_hides_none_of_a_cluster():
    x, y = noise(600, 6), noise(600, seed=1).cumsum(0)
    assert "in the label" in screened(x, y).caveats[0]
    patients = noise(60, 6, seed=2).repeat_interleave(10, dim=0) + 0.05 * x
    assert "in the feature" in screened(patients, coin(600)).caveats[0]
    shuffled = patients[torch.randperm(600, generator=seeded())]
    assert "tight clusters" in screened(shuffled, coin(600)).caveats[0]


def test_order_is_found_in_large_data_and_in_images():
    frames = noise(3000, 1, 6, 6).repeat_interleave(3, dim=0) + noise(9000, 1, 6, 6, seed=1)
    assert "in their inputs" in screened(frames, coin(9000)).caveats[0]


def test_sorting_by_class_is_no_caveat():
    y = coin(400).sort().values
    tasks = screened(noise(400, 5) + y[:, None], y)
    assert tasks.caveats == ()
    assert tasks.warnings == ()
    assert "ordered by class" in tasks.notes[-1]


def test_classes_that_only_the_sources_can_teach_or_that_only_they_have():
    task = Task("t", noise(300, 3), torch.arange(300) % 3, ("a", "b", "c"))
    source = Task("s", noise(80, 3) + 9, torch.arange(80) % 4, ("a", "b", "c", "d"))
    tasks = screen(Tasks((source,), task.select(slice(2)), task.select(slice(10, None))))
    (caution,) = tasks.cautions
    assert "'c'" in caution and "only the sources can teach it" in caution
    assert "'d' has no row in the target at all, so the model never predicts it" in tasks.notes[0]


def test_rows_that_are_too_few_to_show_every_class_void_the_guarantees():
    names = tuple("abcdefghij")
    source = Task("s", noise(80, 3) + 9, torch.arange(80) % 10, names)
    few = Task("t", noise(8, 3), torch.tensor([0, 1, 2, 0, 3, 4, 1, 5]), names[:6])
    (caveat,) = screen(Tasks((source,), few, few.without_rows())).caveats
    assert "4 of them stand alone in their class" in caveat
    assert not screen(Tasks((), few, few.without_rows())).caveats


def test_missing_classes_and_a_tiny_test_set():
    task = Task("t", noise(30, 3), torch.arange(30) % 3, ("a", "b", "c"))
    tasks = screen(Tasks((), task.select(slice(2)), task.select(slice(10, None))))
    assert "The class 'c' has no training example" in tasks.cautions[0]
    assert "with 20 rows" in tasks.cautions[1]
    assert "16.8%" in tasks.cautions[1]  # the tabulated Clopper-Pearson limit for 0 of 20
    assert tasks.caveats == ()  # a wide bracket is still a true one
