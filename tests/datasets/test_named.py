import bz2
import gzip
import pickle
import shutil
import socket
import struct
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace
from urllib.error import URLError

import numpy as np
import pytest
import torch
from PIL import Image

from robust_transfer import InputError
from robust_transfer.experiment.prepare import prepare
from robust_transfer_plugins.datasets.omniglot import Omniglot

RANDOM = np.random.default_rng(0)
GREY = RANDOM.integers(256, size=(20, 28, 28), dtype="u1")
COLOUR = RANDOM.integers(256, size=(1200, 3072), dtype="u1")


def write_idx(folder):
    Path(folder).mkdir(parents=True)
    for prefix, rows in (("train", range(12)), ("t10k", range(12, 20))):
        images = struct.pack(">4I", 0x803, len(rows), 28, 28) + GREY[rows].tobytes()
        labels = struct.pack(">2I", 0x801, len(rows)) + bytes(row % 2 for row in rows)
        Path(folder, f"{prefix}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
        Path(folder, f"{prefix}-labels-idx1-ubyte").write_bytes(labels)


@pytest.fixture
def torchvision(monkeypatch, tmp_path):
    """A stand-in for torchvision.datasets, and an empty cache."""
    datasets = SimpleNamespace()
    monkeypatch.setitem(sys.modules, "torchvision", SimpleNamespace(datasets=datasets))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return datasets


def test_a_download_happens_once_and_keeps_stdout_clean(load, in_file_order, torchvision, capsys):
    def download(root, download):
        print("Downloading")
        write_idx(Path(root, "FashionMNIST/raw"))  # fails if it is called again

    torchvision.FashionMNIST = download
    load("fashion_mnist")
    tasks = load("fashion_mnist")
    x, labels = in_file_order(tasks)
    assert np.array_equal(x[:, 0], GREY)
    assert (labels[:2], len(tasks.test)) == (["T-shirt/top", "Trouser"], 8)
    assert capsys.readouterr().out == ""


def test_without_a_network_the_message_says_what_goes_where(load, torchvision, monkeypatch):
    def offline(root, **arguments):
        assert socket.getdefaulttimeout() <= 5
        raise URLError("no route")

    torchvision.USPS = offline
    with pytest.raises(InputError, match=r"no route.*Put usps\.bz2 .* in .*cache/robust-transfer"):
        load("usps")
    assert socket.getdefaulttimeout() is None
    monkeypatch.setitem(sys.modules, "torchvision", None)
    with pytest.raises(InputError, match=r"\[vision\].*images_background\.zip"):
        load("omniglot")


def test_one_set_is_never_taken_for_its_twin(load):
    write_idx("data/FashionMNIST/raw")
    with pytest.raises(InputError, match=r"does not hold .*images-idx3-ubyte"):
        load("mnist", path="data")


def test_usps_from_libsvm_with_mnist_as_its_source(load, in_file_order):
    write_idx("mnist")
    pixels = GREY[:, :16, :16]
    lines = [
        f"{row % 3 + 1} "
        + " ".join(f"{i + 1}:{v / 127.5 - 1:.6f}" for i, v in enumerate(image.flat))
        for row, image in enumerate(pixels)
    ]
    for name, part in (("usps.bz2", lines[:10]), ("usps.t.bz2", lines[10:])):
        Path(name).write_bytes(bz2.compress("\n".join(part).encode()))
    tasks = load("usps", path=".", source={"name": "mnist", "path": "mnist", "crop": 16})
    x, labels = in_file_order(tasks)
    assert np.array_equal(x[:, 0], pixels)
    assert labels[:4] == ["0", "1", "2", "0"]
    assert np.array_equal(tasks.sources[0].x[:, 0], GREY[:12, 6:22, 6:22])
    assert [(task.name, len(task)) for task in tasks.source_tests] == [("mnist", 8)]


class Trap:
    def __reduce__(self):
        return open, ("unpickled", "w")


@pytest.mark.parametrize("protocol", [2, 4])
def test_cifar_pickles_are_read_but_never_run(load, in_file_order, protocol):
    Path("cifar-100-python").mkdir()
    contents = {"meta": {"fine_label_names": ["ape", "bee", "cat"], "coarse_label_names": ["x"]}}
    for name, rows in (("train", range(1100)), ("test", range(1100, 1200))):
        labels = {"fine_labels": [row % 3 for row in rows], "coarse_labels": [0] * len(rows)}
        contents[name] = {**labels, "data": COLOUR[rows], "trap": Trap()}
    for name, content in contents.items():
        Path("cifar-100-python", name).write_bytes(pickle.dumps(content, protocol))
    x, labels = in_file_order(load("cifar100", path="."))
    assert np.array_equal(x.flatten(1), COLOUR)
    assert labels == ["ape", "bee", "cat"] * 400
    assert not Path("unpickled").exists()


def test_cifar_binary_archive(load, in_file_order):
    folder = Path("cifar-10-batches-bin")
    folder.mkdir()
    (folder / "batches.meta.txt").write_text("airplane\nautomobile\n\n")
    table = np.column_stack([np.arange(12, dtype="u1") % 2, COLOUR[:12]])
    names = [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]
    for name, rows in zip(names, np.split(table, 6), strict=True):
        (folder / f"{name}.bin").write_bytes(rows.tobytes())
    shutil.make_archive("packed/cifar-10-binary", "gztar", ".", folder)
    x, labels = in_file_order(load("cifar10", path="packed"))
    assert np.array_equal(x.flatten(1), COLOUR[:12])
    assert labels == ["airplane", "automobile"] * 6


@pytest.fixture(scope="module")
def alphabets(tmp_path_factory):
    """A small Omniglot. The top row of a drawing spells its alphabet, character and number."""
    root = tmp_path_factory.mktemp("omniglot")
    for half, numbers in (("images_background", range(4)), ("images_evaluation", range(4, 6))):
        for alphabet, character, drawing in (
            (a, *rest) for a in numbers for rest in np.ndindex(4, 5)
        ):
            pixels = np.zeros((28, 28), "u1")
            pixels[0, :3] = alphabet, character, drawing
            folder = root / half / f"A{alphabet}" / f"c{character}"
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(255 - pixels).save(folder / f"{drawing}.png")
    return root


def drawings(task):
    return [tuple(row) for row in task.x[:, 0, 0, :3].tolist()]


def test_episodes_leave_the_sources_alone(load, alphabets):
    settings = {"path": alphabets, "ways": 3, "shots": 2, "sources": 2, "rotations": True}
    episodes = [load("omniglot", **settings, episode=episode) for episode in range(4)]
    for tasks in episodes:
        assert tasks.train.y.bincount().tolist() == [2, 2, 2]
        assert len(set(drawings(tasks.train) + drawings(tasks.test))) == 15
        spelt = [
            (f"A{alphabet}", f"c{character}") for alphabet, character, _ in drawings(tasks.test)
        ]
        assert spelt == [(tasks.test.name, tasks.test.classes[y]) for y in tasks.test.y]
        pairs = zip(tasks.sources, episodes[0].sources, strict=True)
        assert all(torch.equal(ours.x, theirs.x) for ours, theirs in pairs)
    assert len({frozenset(drawings(tasks.train)) for tasks in episodes}) == 4
    assert {tasks.train.name for tasks in episodes} == {"A4", "A5"}
    assert len(tasks.sources) == 8
    assert torch.equal(tasks.sources[2].x, tasks.sources[0].x.flip(2, 3))
    x, _ = Omniglot.read_inputs(
        alphabets / "images_background" / tasks.sources[0].name, tasks.inputs
    )
    assert torch.equal(x, tasks.sources[0].x)


def test_held_out_alphabets_are_targets_and_never_sources(load, alphabets):
    settings = {"path": alphabets, "ways": 2, "shots": 1, "held_out": 2, "targets": "held_out"}
    for seed in range(3):
        tasks = load("omniglot", **settings, seed=seed)
        assert [task.name for task in tasks.sources] == ["A1", "A3"]
        assert tasks.train.name in ("A0", "A2")
    with pytest.raises(InputError, match="5 drawings"):
        load("omniglot", **settings | {"shots": 5})


def test_real_digits(load, test_data):
    source = {"name": "mnist", "path": test_data / "mnist", "crop": 20}
    tasks = load("usps", path=test_data / "usps", train_size=50, source=source)
    # The published class counts of the two test sets.
    assert tasks.test.y.bincount().tolist() == [359, 264, 198, 166, 200, 160, 170, 147, 166, 177]
    assert tasks.sources[0].y.bincount()[:3].tolist() == [980, 1135, 1032]


def test_shipped_wine(test_data):
    path = f"data.path={test_data / 'wine_quality'}"
    frame = np.loadtxt(
        test_data / "wine_quality/winequality-red.csv", "f4", delimiter=";", skiprows=1
    )
    tasks = prepare("wine", [path, "data.duplicates=keep"]).tasks
    assert np.array_equal(tasks.test.x, frame[tasks.positions["test"], :-1])
    assert np.array_equal(tasks.test.y, frame[tasks.positions["test"], -1] >= 7)
    assert "also occur" in tasks.caveats[0]
    assert "also occur" not in " ".join(prepare("wine", [path]).tasks.caveats)


def test_shipped_parkinsons(test_data):
    path = f"data.path={test_data / 'parkinsons/parkinsons_updrs.data'}"
    tasks = prepare("parkinsons", [path]).tasks
    assert (len(tasks.sources), tasks.train.kind) == (41, "regression")
    assert "motor_UPDRS" not in tasks.inputs.names
    caveats = " ".join(
        prepare("parkinsons", [path, "data.time_column=null", "data.drop=[]"]).tasks.warnings
    )
    assert "'motor_UPDRS' all but equals the label" in caveats
    assert "ordered or clustered" in caveats


def test_shipped_omniglot(test_data):
    tasks = prepare("omniglot-small", [f"data.path={test_data}/omniglot", "data.sources=1"]).tasks
    with zipfile.ZipFile(test_data / "omniglot/images_evaluation.zip") as archive:
        assert any(f"/{tasks.train.name}/" in name for name in archive.namelist())
    assert (len(tasks.train), len(tasks.test), tasks.train.shape) == (50, 150, (1, 28, 28))
    assert 0.03 < tasks.train.inputs().mean() < 0.15
