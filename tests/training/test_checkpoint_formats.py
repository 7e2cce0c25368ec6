"""Format 2 of a checkpoint. tests/released resumes from one of format 1."""

from pathlib import Path

import torch

from robust_transfer.training.checkpoints import can_store, read_checkpoint

STORED = Path(__file__).with_name("checkpoint-format-2.safetensors")


def test_a_stored_checkpoint_keeps_its_callbacks_state():
    found = read_checkpoint(STORED)
    assert (found.format, found.steps, found.epoch_values, found.key) == (2, 3, [0.5], "key")
    assert found.weights.keys() == {"weight"} and found.optimizer.keys() == {"0.exp_avg"}
    average, other = found.state["callbacks"]
    assert torch.equal(average["average"]["weight"], torch.full((2,), 0.25))
    assert other == {"best": float("inf"), "by_epoch": {1: (0.5, None)}, "folder": Path("kept")}
    assert found.state["scaler"] == {"scale": 65536.0}


def test_other_objects_are_not_stored():
    assert not can_store({"callbacks": [{"model": torch.nn.ReLU()}]})
