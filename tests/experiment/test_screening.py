from dataclasses import replace

import pytest
import torch

from robust_transfer.contracts import Inputs, Task, Tasks
from robust_transfer.experiment.prepare.screening import screen
from robust_transfer_plugins.datasets.arrays import Arrays
from robust_transfer_plugins.datasets.digits import Digits
from robust_transfer_plugins.datasets.synthetic import Synthetic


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
    x, y = noise(3000, 8).round().clamp(-1, 1), coin(3000)
    tasks = screened(x, y, task=coin(3000, 3), target_task="0", validation_size=50)
    others = [tasks.train, tasks.validation, *tasks.sources]
    known = {tuple(row) for task in others for row in task.x.tolist()}
    count = sum(tuple(row) in known for row in tasks.test.x.tolist())
    rows = len(tasks.test)
    assert 0 < count < rows
    assert tasks.caveats[0].startswith(f"{count} of the {rows} test rows ({count / rows:.1%})")
    assert set(tasks.caveats) <= set(tasks.warnings)
    assert screen(tasks).warnings == tasks.warnings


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
    assert "ordered by class" in tasks.warnings[0]


def test_missing_classes_and_a_tiny_test_set():
    task = Task("t", noise(30, 3), torch.arange(30) % 3, ("a", "b", "c"))
    tasks = screen(Tasks((), task.select(slice(2)), task.select(slice(10, None))))
    assert "The class 'c' has no training example" in tasks.cautions[0]
    assert "with 20 rows" in tasks.cautions[1]
    assert "16.8%" in tasks.cautions[1]  # the tabulated Clopper-Pearson limit for 0 of 20
    assert tasks.caveats == ()  # a wide bracket is still a true one
