import gzip
import struct
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from robust_transfer import InputError
from robust_transfer_plugins.datasets import limits
from robust_transfer_plugins.datasets.arrays import Arrays
from robust_transfer_plugins.datasets.digits import Digits
from robust_transfer_plugins.datasets.synthetic import Synthetic

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(30, 2)).astype("f4"), np.arange(30) % 3 * 10 - 10
PIXELS = RANDOM.integers(256, size=(30, 5, 6, 3), dtype="u1")


def test_tasks_keep_their_own_classes_and_share_equal_inputs(load):
    y = np.concatenate([Y, Y > 0, Y[:20] + 1])
    task = np.repeat(["a", "b", "01"], [30, 30, 20])
    np.savez("d.npz", x=np.concatenate([X, X, X[:20] + 1]), y=y, task=task)
    tasks = load("arrays", path="d.npz", target_task="01", train_size=8)
    assert [t.classes for t in tasks.sources] == [("-10", "0", "10"), ("0", "1")]
    assert tasks.train.classes == ("-9", "1", "11")
    assert tasks.sources[0].x is tasks.sources[1].x


@pytest.mark.parametrize(
    "settings",
    [
        {"x": X.astype(">f8"), "y": Y.astype(float)[:, None]},
        {"x": torch.tensor(X, requires_grad=True), "y": torch.tensor(Y)},
        {"x": pd.DataFrame(X), "y": pd.Series(Y).astype(str)},
        {"x": X.tolist(), "y": Y.astype("S3")},
        {"dataset": torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))},
    ],
)
def test_live_objects(load, in_file_order, settings):
    x, labels = in_file_order(load("arrays", **settings))
    assert np.array_equal(x, X)
    assert labels == list(map(str, Y))


def test_the_kind_is_inferred_reported_and_can_be_set(load):
    tasks = load("arrays", x=X, y=X[:, 0])
    assert tasks.train.kind == "regression"
    assert "read as regression" in tasks.notes[0]
    assert load("arrays", x=X, y=Y, kind="regression").train.kind == "regression"
    assert load("arrays", x=X, y=np.eye(3)[np.arange(30) % 3]).train.classes == ("0", "1", "2")


def test_bytes_with_channels_last(load, in_file_order):
    halves = {"x_train": PIXELS[:20], "y_train": Y[:20], "x_test": PIXELS[20:], "y_test": Y[20:]}
    np.savez_compressed("d.npz", **halves)
    tasks = load("arrays", path="d.npz")
    expected = torch.tensor(PIXELS).permute(0, 3, 1, 2)
    assert torch.equal(in_file_order(tasks)[0], expected)
    assert (len(tasks.train), tasks.train.x.dtype) == (20, torch.uint8)
    np.save("new.npy", PIXELS)
    assert torch.equal(Arrays.read_inputs(Path("new.npy"), tasks.inputs)[0], expected)
    np.save("new.npy", PIXELS.astype(float))
    with pytest.raises(InputError, match="takes pixels"):
        Arrays.read_inputs(Path("new.npy"), tasks.inputs)


def test_idx(load, in_file_order):
    images = struct.pack(">4I", 0x803, 30, 5, 6) + PIXELS[..., 0].tobytes()
    Path("x.gz").write_bytes(gzip.compress(images))
    Path("y").write_bytes(struct.pack(">2I", 0xB01, 30) + Y.astype(">i2").tobytes())
    x, labels = in_file_order(load("arrays", x="x.gz", y="y"))
    assert np.array_equal(x[:, 0], PIXELS[..., 0])
    assert labels == list(map(str, Y))
    Path("x.gz").write_bytes(gzip.compress(images[:-1]))
    with pytest.raises(InputError, match="does not hold the 900 bytes"):
        load("arrays", x="x.gz", y="y")


@pytest.mark.parametrize("dataset", [Digits(sources=0), Synthetic()])
def test_built_in_data_read_new_rows(dataset):
    tasks = dataset.load(torch.Generator().manual_seed(0))
    np.savez("new.npz", x=tasks.test.x.squeeze(1), y=tasks.test.y)
    x, names = dataset.read_inputs(Path("new.npz"), tasks.inputs)
    assert torch.equal(x, tasks.test.x)
    assert len(names) == len(x)
    np.save("new.npy", X)
    with pytest.raises(InputError, match="rows of shape"):
        dataset.read_inputs(Path("new.npy"), tasks.inputs)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X, "y": Y.astype(object)}, "'y' holds Python objects"),
        ({"x": np.where(np.arange(2) & (X[7] == X), np.inf, X), "y": Y}, r"inf at index \[7, 1\]"),
        ({"x": X, "y": np.where(Y == 0, np.nan, Y)}, "y is nan at index 1"),
        ({"x": X, "y": Y[1:]}, "each of the 30 rows"),
        ({"x": X, "labels": Y}, "no array 'y', only 'x', 'labels'"),
        ({"x": X[:0], "y": Y[:0]}, "empty"),
        ({"x": X.astype(str), "y": Y}, "real numbers"),
        ({"x": np.zeros((30, 3, 5, 3)), "y": Y}, "data.layout"),
    ],
)
def test_bad_arrays(load, arrays, message):
    np.savez("d.npz", **arrays)
    with pytest.raises(InputError, match=message):
        load("arrays", path="d.npz")


def test_damaged_files(load):
    np.savez("d.npz", x=X, y=Y)
    whole = Path("d.npz").read_bytes()
    for damaged in (b"", whole[:200], whole[:200] + bytes(20) + whole[220:], b"x,y\n1,2\n"):
        Path("d.npz").write_bytes(damaged)
        with pytest.raises(InputError, match=r"d\.npz"):
            load("arrays", path="d.npz")


def test_sizes_are_refused_before_memory_is_taken(load, monkeypatch):
    with zipfile.ZipFile("d.npz", "w") as archive:
        for name in ("x.npy", "y.npy"):
            with archive.open(name, "w") as file:
                header = {"descr": "<f4", "fortran_order": False, "shape": (10**12,)}
                np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(InputError, match="cut short"):
        load("arrays", path="d.npz")
    np.savez_compressed("d.npz", x=np.zeros((30, 10_000)), y=Y)
    monkeypatch.setattr(limits, "FREE_EXPANSION_BYTES", 1000)
    with pytest.raises(InputError, match="expands to"):
        load("arrays", path="d.npz")


def test_shifts_and_flips_move_whole_pixels(load):
    tasks = load("arrays", x=PIXELS, y=Y, augment={"shift": 1, "flip": True})
    assert tasks.test.augment is None
    image = tasks.train.inputs(slice(1))
    padded = torch.nn.functional.pad(image, [1] * 4, mode="replicate")
    moves = [padded[..., i : i + 5, j : j + 6] for i in range(3) for j in range(3)]
    moves = torch.cat([*moves, *(move.flip(-1) for move in moves)])
    results = tasks.train.augment(image.expand(300, -1, -1, -1), torch.Generator().manual_seed(0))
    distances, nearest = (results[:, None] - moves).abs().flatten(2).amax(2).min(dim=1)
    assert distances.max() < 1e-5
    assert len(nearest.unique()) == 18


def test_rotation_keeps_the_distance_from_the_centre(load):
    x = np.zeros((30, 1, 21, 31), "f4")
    x[:, 0, 9:12, 21:24] = 1
    train = load("arrays", x=x, y=Y, augment={"rotate": 90}).train
    turned = train.augment(train.x, torch.Generator().manual_seed(0))[:, 0]
    weights = turned / turned.sum((1, 2), keepdim=True)
    down, right = weights.sum(2) @ torch.arange(-10.0, 11), weights.sum(1) @ torch.arange(-15.0, 16)
    assert torch.hypot(down, right).sub(7).abs().max() < 0.1
    assert down.min() < -3 < 3 < down.max()


SPLITS = {"x_train": X[:12], "y_train": Y[:12], "x_test": X[18:], "y_test": Y[18:]}


@pytest.mark.parametrize(
    ("arrays", "unused"),
    [
        ({"x": X, "y": Y, "x_test": X, "y_test": Y}, "'x_test', 'y_test'"),
        ({"X": X, "Y": Y, "tasks": Y, "groups": Y}, "'tasks', 'groups'"),
        ({**SPLITS, "task_train": Y[:12], "x_valid": X}, "'task_train', 'x_valid'"),
    ],
)
def test_unused_arrays_are_named(load, arrays, unused):
    np.savez("d.npz", **arrays)
    assert f"not used: {unused}. data.keys" in load("arrays", path="d.npz").warnings[0]


@pytest.mark.parametrize("use", ["val", "valid", "validation"])
def test_splits_are_joined(load, in_file_order, use):
    np.savez("d.npz", **SPLITS, **{f"x_{use}": X[12:18], f"y_{use}": Y[12:18, None] * 1.0})
    tasks = load("arrays", path="d.npz")
    assert (len(tasks.validation), tasks.warnings) == (6, ())
    assert in_file_order(tasks)[1] == list(map(str, Y))


def test_splits_with_different_labels_are_refused(load):
    for labels in (Y[18:].astype(str), np.eye(12), Y[17:]):
        np.savez("d.npz", **SPLITS | {"y_test": labels})
        with pytest.raises(InputError, match=r"disagree in shape or type: .*y_test"):
            load("arrays", path="d.npz")


@pytest.mark.parametrize("missing", ["", " ", "nan"])
@pytest.mark.parametrize("kind", ["U", "S"])
def test_missing_text_labels_are_refused(load, missing, kind):
    y = np.array(["cat", "dog"] * 10 + [missing] * 10, kind)
    np.savez("d.npz", x=X, y=y)
    with pytest.raises(InputError, match=r"y has a missing value, .*, at index 20"):
        load("arrays", path="d.npz")
    np.savez("d.npz", **SPLITS | {"y_train": y[:12], "y_test": y[18:]})
    with pytest.raises(InputError, match=r"y_test has a missing value, .*, at index 2\."):
        load("arrays", path="d.npz")
