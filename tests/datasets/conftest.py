import pytest
import torch

from robust_transfer.config.convert import Converter
from robust_transfer.contracts import Dataset
from robust_transfer.experiment.prepare.checks import check_tasks
from robust_transfer.registry import discover


@pytest.fixture(scope="session")
def load():
    """Load a dataset from its settings, as a run would."""
    converter = Converter(discover(()))

    def load(name, seed=0, **settings):
        dataset = converter.convert({"name": name, **settings}, Dataset, "data")
        tasks = dataset.load(torch.Generator().manual_seed(seed))
        check_tasks(tasks, name)
        return tasks

    return load


@pytest.fixture(scope="session")
def in_file_order():
    """The target's inputs and labels, put back in the order of the data."""

    def in_file_order(tasks):
        parts = [getattr(tasks, use) for use in tasks.positions]
        order = torch.cat(list(tasks.positions.values())).argsort()
        x, y = (torch.cat([getattr(part, name) for part in parts])[order] for name in "xy")
        classes = tasks.train.classes
        return x, [classes[index] for index in y] if classes else y.tolist()

    return in_file_order
