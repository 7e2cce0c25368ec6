"""Streamed rows, held against the same rows in memory."""

import pickle
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import robust_transfer
from robust_transfer.auxiliary.overlap import SeenRows
from robust_transfer.bounds.independence import repeated_rows
from robust_transfer.contracts import LazyRows, Stage, Task, Training
from robust_transfer.errors import InputError
from robust_transfer.evaluation import chunks
from robust_transfer.experiment.prepare import prepare
from robust_transfer.experiment.prepare.checks import every_task
from robust_transfer.experiment.prepare.provenance import fingerprint
from robust_transfer.experiment.prepare.streamed import UNCHECKED, after_reading
from robust_transfer.lazy import ArrayRows, rows
from robust_transfer.training.batches import Batches
from robust_transfer_plugins.datasets import holding
from small import learn
from streamed import LABELS, PIXELS, RANDOM, TASKS, config, folder


def zipped():
    return {**folder(), "path": shutil.make_archive("images", "zip", "images")}


def npy(x=PIXELS):
    np.save("x.npy", x)
    return {"name": "arrays", "x": "x.npy", "y": LABELS, "task": TASKS}


def dataset():
    items = list(zip(map(Image.fromarray, PIXELS), LABELS, TASKS, strict=True))
    return {"name": "arrays", "dataset": DataLoader(items, shuffle=True)}


@pytest.mark.parametrize(("data", "workers"), [(folder, 0), (zipped, 2), (npy, 0), (dataset, 2)])
def test_streamed_rows_train_the_model_of_rows_in_memory(data, workers):
    settings = config({**data(), "augment": {"flip": True, "noise": 0.1}})
    held, model = learn(settings)
    streamed, same = learn(settings, "data.stream=true", f"trainer.workers={workers}")
    ours, theirs = streamed.job.tasks, held.job.tasks
    assert all(isinstance(task.x, LazyRows) for task in every_task(ours))
    assert all(isinstance(task.x, torch.Tensor) for task in every_task(theirs))
    torch.testing.assert_close(same.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert fingerprint(every_task(ours), complete=True) == fingerprint(every_task(theirs))
    assert SeenRows.of(ours).digests.equal(SeenRows.of(theirs).digests)


def test_only_what_does_not_fit_is_streamed(monkeypatch):
    monkeypatch.setattr(holding, "STREAMED_BYTES", 16 * 5 * PIXELS[0].size)
    tasks = prepare(config({**folder(), "train_size": 5})).tasks
    assert isinstance(tasks.train.x, torch.Tensor)
    assert all(task.lazy for task in (*tasks.sources, tasks.test))


def test_copies_are_unchecked_until_every_row_is_read():
    x = PIXELS.copy()
    x[:30] = x[100:130]
    job, held = (prepare(config({**npy(x), "stream": s})) for s in (True, False))
    assert job.tasks.caveats == (UNCHECKED,)
    assert "also occur in the source data" in held.tasks.caveats[0]
    assert after_reading(job).tasks.caveats == held.tasks.caveats


@pytest.mark.parametrize(
    ("value", "message"), [(7.0, "outside threat.domain"), (np.nan, r"Row \d+ .* NaN")]
)
def test_a_value_that_the_sample_missed_is_found(value, message):
    x = np.tile(PIXELS[:, 0, :, 0] / 255, (20, 1))
    data = {"name": "arrays", "x": x, "y": np.tile(LABELS, 20), "stream": True, "test_size": 4000}
    job = prepare(config({**data, "target_task": None}, algorithm="scratch"))
    x[job.tasks.test.x.rows[1]] = value
    with pytest.raises(InputError, match=message):
        after_reading(job)


def test_repeated_rows_are_found_between_streamed_and_held_rows():
    x = torch.tensor([[0.0, 1.0], [2.0, 3.0], [-0.0, 1.0], [4.0, 5.0]])
    held = Task("t", x, torch.zeros(4), None)
    lazy = replace(held, x=LazyRows(ArrayRows(x.numpy()), torch.arange(4)))
    earlier = [held.select(slice(1)), lazy.select(slice(3, 4)), lazy.select(slice(0))]
    assert repeated_rows(lazy, earlier).tolist() == [True, False, True, True]


def test_a_view_of_a_memory_map_travels_as_its_name():
    np.save("x.npy", whole := RANDOM.normal(size=(5000, 4, 3)))
    view = np.load("x.npy", mmap_mode="r")[4000:10:-3].transpose(0, 2, 1)
    packed = pickle.dumps(ArrayRows(view))
    assert len(packed) < 1000
    expected = whole[4000:10:-3].transpose(0, 2, 1)[[5, 0]].astype("f4")
    assert np.array_equal(pickle.loads(packed).read([5, 0], 0), expected)


def test_each_rank_reads_only_its_share():
    read = []

    class Counted(ArrayRows):
        def read(self, rows, seed):
            read.extend(rows)
            return super().read(rows, seed)

    def noisy(x, generator):
        return x + torch.rand(x.shape, generator=generator)

    held = Task("t", torch.tensor(PIXELS), torch.tensor(LABELS), ("a", "b"), noisy)
    lazy = replace(held, x=LazyRows(Counted(PIXELS), torch.arange(240)))
    for rank in range(3):
        ours, theirs = (
            Batches(Stage("s", nn.Identity(), [t], Training(batch_size=50)), 0, False, rank, 3)
            for t in (lazy, held)
        )
        assert all(ours[n].x.equal(theirs[n].x) for n in range(ours.per_epoch))
        assert len(read) == 80 * (rank + 1)
    assert sorted(read) == list(range(240))
    read.clear()
    assert [len(batch.x) for batch in ours.whole(40)] == [40, 40]
    assert read == [*range(80, 120), *range(200, 240)]


@pytest.mark.parametrize(
    "use",
    [lambda x: x.mean(0), lambda x: torch.cat([x, x]), lambda x: x / 2, np.asarray, lambda x: x[:]],
)
def test_code_that_needs_a_tensor_is_told_so(use, monkeypatch):
    monkeypatch.setattr(rows, "MOST_VALUES", 1000)
    with pytest.raises(InputError, match=r"are streamed.*data.stream=false"):
        use(LazyRows(ArrayRows(PIXELS), torch.arange(240)))


@pytest.mark.parametrize("keep", [False, True])
def test_evaluating_a_dataset_in_chunks_gives_the_closed_form(keep, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_ROWS", (1, 50))
    torch.manual_seed(0)
    model, x, y = nn.Linear(5, 1), torch.randn(230, 5), torch.arange(230) % 2
    threat = {"name": "linf", "eps": 0.1}
    report = robust_transfer.evaluate(
        model, TensorDataset(x, y), threat=threat, keep_adversarial=keep
    )
    margins = ((2 * y - 1) * model(x)[:, 0] - 0.1 * model.weight.abs().sum()).detach()
    assert report.broken.equal(margins <= 0)
    assert report.certified.equal(margins > 0)
    assert report.attacked_error == int((margins <= 0).sum()) / 230
    assert len(report.adversarial) == (230 if keep else chunks.KEPT_ROWS)
    assert (report.adversarial - x[report.kept_rows]).abs().max() <= 0.1 + 1e-6


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(50, 4), nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.table(x.long()).mean(dim=1))


def test_integer_tokens_are_refused():
    x, y = torch.randint(50, (240, 7)), torch.tensor(LABELS)
    with pytest.raises(InputError, match="integer tokens"):
        robust_transfer.evaluate(Tokens(), x, y, threat={"name": "linf", "eps": 0.1})
    for items in (TensorDataset(x, y), [{"input_ids": row, "labels": 0} for row in x]):
        with pytest.raises(InputError, match="Tokens cannot be changed"):
            prepare(config({"name": "arrays", "dataset": DataLoader(items)}))


def test_a_model_of_series_points_to_the_layout():
    series = nn.Sequential(nn.Conv1d(3, 2, 5), nn.Flatten(), nn.Linear(16, 1))
    data = {"name": "arrays", "x": torch.randn(240, 3, 12), "y": LABELS}
    settings = {
        "data": data,
        "threat": {"name": "linf", "eps": 0.1},
        "auxiliary": {"model": series},
    }
    with pytest.raises(InputError, match="layout: as_is"):
        prepare(settings)
    assert prepare(settings, ["data.layout=as_is"]).tasks.train.shape == (3, 12)
