import io
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from robust_transfer import InputError
from robust_transfer_plugins.datasets import limits
from robust_transfer_plugins.datasets.images import Images

# A black corner on white, which every mode can hold exactly.
CORNER = np.full((6, 8), 255, "u1")
CORNER[:2, :3] = 0


def save(name, image=None, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    (image or Image.fromarray(CORNER)).save(name, **options)


def fill(*folders):
    random = np.random.default_rng(0)
    for folder in folders:
        for index in range(3):
            pixels = random.integers(256, size=(6, 8, 3), dtype="u1")
            save(f"set/{folder}/{index}.png", Image.fromarray(pixels))


def test_every_mode_gives_the_same_pixels(load, in_file_order):
    plain = Image.fromarray(CORNER)
    for mode in ("1", "L", "LA", "P", "RGB", "RGBA"):
        save(f"set/a/{mode}.png", plain.convert(mode))
    save("set/b/deep.png", Image.fromarray(CORNER.astype("u2") * 257))
    save("set/b/print.TIF", plain.convert("CMYK"))
    save("set/b/clear.png", Image.fromarray(np.dstack([0 * CORNER] * 3 + [255 - CORNER])))
    exif = Image.Exif()
    exif[0x0112] = 6
    save("set/b/sideways.png", Image.fromarray(np.rot90(CORNER)), exif=exif)
    x, labels = in_file_order(load("images", path="set"))
    assert torch.equal(x, torch.tensor(CORNER).expand(10, 1, 6, 8))
    assert labels == ["a"] * 6 + ["b"] * 4


def test_a_cluttered_zip_equals_its_folder(load):
    fill("01/cat", "01/dog", "no/ant", "no/bee", "no/cow")
    save("set/no/ant/large.jpg", Image.new("RGB", (40, 30), (200, 0, 0)))
    settings = {"target_task": "01", "shots": 1}
    clean = load("images", path="set", **settings)
    shutil.make_archive("packed", "zip", ".", "set")
    with zipfile.ZipFile("packed.zip", "a") as archive:
        for name in ("set/.DS_Store", "__MACOSX/set/01/._0.png", "set/no/Thumbs.db", "../note.txt"):
            archive.writestr(name, "clutter")
    packed = load("images", path="packed.zip", **settings)
    assert (clean.train.shape, clean.sources[0].classes) == ((3, 6, 8), ("ant", "bee", "cow"))
    assert clean.sources[0].x[3, :, 0, 0].tolist() == pytest.approx([200, 0, 0], abs=2)
    assert torch.equal(packed.sources[0].x, clean.sources[0].x)
    assert torch.equal(packed.test.x, clean.test.x)
    assert packed.warnings == ("Files that are not images are left out: '../note.txt'.",)
    assert sorted(path.name for path in Path().iterdir()) == ["packed.zip", "set"]
    assert not Path("../note.txt").exists()


def test_train_and_test_folders_are_a_split(load):
    fill("train/a", "train/b", "Test/a")
    Path("set/train/a/loop").symlink_to(Path("set").resolve())
    tasks = load("images", path="set")
    assert (len(tasks.train), tasks.test.y.tolist(), tasks.sources) == (6, [0, 0, 0], ())


def test_new_images_get_the_same_crop_and_size(load, in_file_order):
    fill("a", "b")
    tasks = load("images", path="set", crop=4, size=2, channels=1)
    x, names = Images.read_inputs(Path("set"), tasks.inputs)
    assert torch.equal(x, in_file_order(tasks)[0])
    assert names[:2] == ["a/0.png", "a/1.png"]
    assert torch.equal(Images.read_inputs(Path("set/b/0.png"), tasks.inputs)[0], x[3:4])
    cropped = load("images", path="set", crop=4)
    expected = np.asarray(Image.open("set/a/0.png"))[1:5, 2:6]
    assert np.array_equal(in_file_order(cropped)[0][0].permute(1, 2, 0), expected)


def test_bad_images_are_named(load, monkeypatch):
    fill("a", "b")
    whole, postscript = Path("set/a/0.png").read_bytes(), io.BytesIO()
    Image.fromarray(CORNER).save(postscript, "EPS")
    for content in (b"", whole[:90], b"<html>", postscript.getvalue()):
        Path("set/a/0.png").write_bytes(content)
        with pytest.raises(InputError, match=r"a/0\.png cannot be read as an image"):
            load("images", path="set")
    save("set/a/0.png")
    with pytest.raises(InputError, match=r"data\.size: holding 6 images"):
        load("images", path="set", size=100_000)
    monkeypatch.setattr(limits, "MAX_PIXELS", 40)
    with pytest.raises(InputError, match="8×6 pixels, above the limit"):
        load("images", path="set")


def test_bad_layouts_are_named(load):
    fill("a", "b")
    with pytest.raises(InputError, match="in no class folder"):
        load("images", path="set/a")
    save("set/cover.png")
    with pytest.raises(InputError, match=r"cover\.png does not lie as deep"):
        load("images", path="set")
    Path("empty").mkdir()
    with pytest.raises(InputError, match="no image files"):
        load("images", path="empty")


def test_a_zip_may_have_unflagged_utf8_names(load):
    class Unflagged(zipfile.ZipInfo):
        def _encodeFilenameFlags(self):
            return self.filename.encode("cp437" if "ü" in self.filename else "utf-8"), 0

    fill("Käse", "Öl", "Tür")
    with zipfile.ZipFile("packed.zip", "w") as archive:
        for path in Path("set").glob("*/*"):
            archive.writestr(Unflagged(path.as_posix()), path.read_bytes())
    assert set(load("images", path="packed.zip").train.classes) == {"Käse", "Öl", "Tür"}


def test_splits_must_spell_their_classes_alike(load):
    fill("train/cat", "train/dog", "test/Cat", "test/dog")
    with pytest.raises(InputError, match="'Cat', 'cat' differ only in letter case"):
        load("images", path="set")


def test_a_split_may_stand_below_the_classes(load):
    fill("cat/train", "cat/test", "dog/train", "dog/test")
    tasks = load("images", path="set")
    assert (tasks.train.classes, len(tasks.train), tasks.sources) == (("cat", "dog"), 6, ())


def test_a_class_may_be_called_train(load):
    fill("car", "train")
    assert load("images", path="set").train.classes == ("car", "train")


def test_dim_deep_images_give_a_warning(load):
    fill("a", "b")
    for name in ("a/0", "a/1", "b/0", "b/1"):
        save(f"scans/{name}.png", Image.fromarray(CORNER.astype("u2") * 16))
    assert "reach only 6.2% of their range" in load("images", path="scans").warnings[0]
    source = {"name": "images", "path": "scans"}
    assert "4 source images" in load("images", path="set", source=source).warnings[0]
    save("scans/a/0.png", Image.fromarray(CORNER.astype("u2") * 257))
    assert not load("images", path="scans").warnings


def test_an_array_is_not_called_a_damaged_zip(load):
    np.save("x.npy", CORNER)
    with pytest.raises(InputError, match="not a folder, a zip or an image"):
        load("images", path="x.npy")
