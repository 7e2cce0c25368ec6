import numpy as np
import pytest
import torch

from robust_transfer.experiment.prepare import prepare

X = np.random.default_rng(0).integers(0, 256, (40, 3), dtype=np.uint8)


@pytest.mark.parametrize(
    ("threat", "divisor"),
    [
        ({"eps": 8, "domain": [0, 255]}, 1),
        ({"eps": 0.1, "domain": [0, 255], "units": "std"}, 1),
        ({"eps": 0.03, "domain": [0, 1]}, 255),
        ({"eps": 0.03}, 255),
    ],
)
def test_a_run_reads_bytes_in_the_units_of_the_domain(threat, divisor):
    data = {
        "name": "arrays",
        "x": X,
        "y": np.arange(40) % 2,
        "split": ["train", "train", "test", "test"] * 10,
    }
    tasks = prepare({"data": data, "threat": {"name": "linf", **threat}, "baselines": {}}).tasks
    for split in ("train", "test"):
        expected = torch.tensor(X)[tasks.positions[split]] / divisor
        assert torch.equal(getattr(tasks, split).inputs(), expected)
    assert (tasks.inputs.encoding["bytes"] == "as_is") == (divisor == 1)
