"""torch Datasets, DataLoaders and data modules, above all those with random transforms."""

import random
from dataclasses import replace

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    SubsetRandomSampler,
    TensorDataset,
)

from robust_transfer.contracts import Stage, Training
from robust_transfer.errors import InputError
from robust_transfer.experiment.prepare import prepare
from robust_transfer.experiment.prepare.streamed import RANDOM
from robust_transfer.training.batches import Batches
from small import learn
from streamed import Noisy, X, Y, noisy_config


def epoch_of(task, epoch, ranks=1):
    """The inputs that an epoch trains on, sorted by row."""
    stage = Stage("s", nn.Identity(), [task], Training(epochs=2, batch_size=25))
    shares = [Batches(stage, 0, False, rank, ranks) for rank in range(ranks)]
    x = torch.cat([share[4 * epoch + n].x for share in shares for n in range(4)])
    return x[x[:, 0].argsort()]


@pytest.mark.parametrize("stream", [None, True])
def test_transforms_run_in_every_epoch_whatever_the_ranks(stream):
    tasks = prepare(noisy_config(Noisy(), stream=stream)).tasks
    assert isinstance(tasks.train.x, torch.Tensor) == (stream is None)
    state = torch.get_rng_state(), random.getstate()
    first, second = epoch_of(tasks.train, 0), epoch_of(tasks.train, 1)
    assert torch.get_rng_state().equal(state[0])
    assert random.getstate() == state[1]
    assert first[:, 0].equal(second[:, 0])
    assert (first[:, 1:] != second[:, 1:]).all()
    assert len((first[:, 1:] - X[(256 * first[:, 0]).long()]).unique()) > 290
    assert epoch_of(tasks.train, 1, ranks=3).equal(second)
    assert tasks.test.inputs().equal(tasks.test.inputs())
    assert any("one fixed draw, also of the test rows" in note for note in tasks.notes)
    assert RANDOM in tasks.caveats


def test_workers_and_streaming_do_not_change_the_model():
    settings = (["trainer.workers=0"], ["trainer.workers=2", "data.stream=true"])
    first, second = (learn(noisy_config(Noisy()), *each)[1].state_dict() for each in settings)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    frozen, model = learn(noisy_config(Noisy(), stream=False))
    assert any("the same draw" in warning for warning in frozen.job.warnings)
    assert any(not value.equal(first[key]) for key, value in model.state_dict().items())


class OneByOne(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return (self.rows[row] for row in range(len(self.rows)))


@pytest.mark.parametrize("given", [lambda rows: rows, OneByOne], ids=["held", "iterable"])
def test_one_draw_of_random_transforms_hides_copies_too(given):
    def caveats(rows):
        return prepare(noisy_config(given(rows), stream=False)).tasks.caveats

    assert RANDOM in caveats(Noisy())
    assert not caveats(TensorDataset(X, Y))


def test_comparing_streamed_inputs_with_a_number_is_refused():
    x = prepare(noisy_config(TensorDataset(X, Y), stream=True)).tasks.train.x
    for compare in (lambda: x == 0, lambda: x != 0.5):
        with pytest.raises(InputError, match="are streamed"):
            compare()


def test_other_inputs_are_not_redrawn_from_the_dataset():
    task = prepare(noisy_config(Noisy())).tasks.train
    assert task.select(slice(10)).is_random
    assert task.converted(task.x.double()).redrawn.draw(torch.arange(2), 1).dtype == torch.float64
    assert not replace(task, x=2 * task.x).is_random


def test_a_transform_that_changes_labels_is_refused():
    class Relabelled(Noisy):
        def __getitem__(self, row):
            return X[row], random.randrange(2)

    with pytest.raises(InputError, match=r"Item \d+ of data.dataset has another label"):
        learn(noisy_config(Relabelled()), "trainer.workers=0")


def test_listed_labels_save_reading_every_item():
    read = set()

    class Listed(Dataset):
        targets = np.arange(100_000) % 2

        def __len__(self):
            return len(self.targets)

        def __getitem__(self, row):
            read.add(row)
            return torch.full((1, 80, 80), row % 7 / 7), row % 2

    assert prepare(noisy_config(Listed()), ["trainer.workers=0"]).tasks.train.lazy
    assert len(read) < 5000


def test_a_data_module_keeps_its_split():
    class Module(pl.LightningDataModule):
        def setup(self, stage):
            self.rows = TensorDataset(X, Y)

        def train_dataloader(self):
            return DataLoader(self.rows, 8, sampler=SubsetRandomSampler(range(50, 200)))

        def val_dataloader(self):
            return [DataLoader(self.rows, 8, sampler=SubsetRandomSampler(range(50)))]

    tasks = prepare(noisy_config(Module())).tasks
    assert sorted(tasks.train.x.tolist()) == sorted(X[50:].tolist())
    assert sorted(tasks.test.x.tolist()) == sorted(X[:50].tolist())
    assert not tasks.caveats


def test_hooks_and_samplers_that_are_not_used_are_named():
    class Plain(pl.LightningDataModule):
        def train_dataloader(self):
            return DataLoader(TensorDataset(X, Y), 8, shuffle=True)

    class Particular(Plain):
        def train_dataloader(self):
            half = torch.utils.data.SequentialSampler(range(100))
            return DataLoader(TensorDataset(X, Y), 8, sampler=half)

        def on_after_batch_transfer(self, batch, index):
            return 2 * batch[0], batch[1]

    plain, particular = (" ".join(prepare(noisy_config(m())).warnings) for m in (Plain, Particular))
    assert "not used" not in plain
    assert "on_after_batch_transfer is not used" in particular
    assert "sampler yields 100 rows, but it is not used: all 200 rows" in particular
