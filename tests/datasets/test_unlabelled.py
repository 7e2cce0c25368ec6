"""Unlabelled rows never include labelled ones, and say what they do to the guarantees."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset

from robust_transfer.auxiliary.overlap import SeenRows
from robust_transfer.errors import InputError
from robust_transfer.experiment.prepare import prepare
from robust_transfer.experiment.prepare.checks import every_task
from robust_transfer.experiment.prepare.provenance import fingerprint
from small import learn

RANDOM = np.random.default_rng(0)
X, MORE = RANDOM.random((2, 120, 3), dtype=np.float32)
Y = (X.sum(axis=1) > 1.5) * 1
FRAME = pd.DataFrame(X, columns=list("abc")).assign(y=Y)
OTHERS = pd.DataFrame(MORE, columns=list("abc"))
BYTES = RANDOM.integers(256, size=(120, 5, 5), dtype=np.uint8)
SIZES = {"train_size": 20, "validation_size": 10, "test_size": 30}
THREAT = {"name": "linf", "eps": 0.01}


def tasks_of(**data):
    config = {"data": {**SIZES, **data}, "threat": THREAT, "algorithm": "scratch"}
    return prepare({**config, "baselines": {}}).tasks


def arrays(**data):
    return tasks_of(**{"name": "arrays", "x": X, "y": Y, **data})


def table(frame=FRAME, **data):
    return tasks_of(name="table", frame=frame, label_column="y", **data)


def rows(*parts):
    tensors = (p.inputs() if hasattr(p, "inputs") else torch.as_tensor(p) for p in parts)
    return {tuple(row) for x in tensors for row in x.flatten(1).tolist()}


def labelled(tasks):
    return rows(tasks.train, tasks.validation, tasks.test)


@pytest.mark.parametrize("load", [arrays, table])
def test_the_rest_is_what_the_split_leaves_and_does_not_change_the_split(load):
    tasks = load(unlabelled="rest")
    assert rows(tasks.unlabelled) == rows(X) - labelled(tasks) and len(tasks.unlabelled) == 60
    assert rows(tasks.test) == rows(load().test) and tasks.unlabelled.y.isnan().all()
    assert rows(load(unlabelled="rest", unlabelled_size=7).unlabelled) < rows(tasks.unlabelled)
    with pytest.raises(InputError, match=r"leaves no rows.*test_size"):
        load(unlabelled="rest", test_size=None)


@pytest.mark.parametrize("form", ["array", "npy", "npz", "streamed", "dataset", "csv", "frame"])
def test_copies_of_labelled_rows_are_left_out_and_counted(form):
    both = np.concatenate([MORE, X])
    np.save("more.npy", both)
    np.savez("more.npz", both)
    frame = pd.concat([OTHERS, FRAME])[["c", "y", "a", "b"]]
    frame.to_csv("more.csv", index=False)
    tasks = {
        "array": lambda: arrays(unlabelled=both),
        "npy": lambda: arrays(unlabelled="more.npy"),
        "npz": lambda: arrays(unlabelled="more.npz"),
        "streamed": lambda: arrays(unlabelled="more.npy", stream=True),
        "dataset": lambda: arrays(unlabelled=TensorDataset(torch.tensor(both))),
        "csv": lambda: table(unlabelled="more.csv"),
        "frame": lambda: table(unlabelled=frame),
    }[form]()
    assert rows(tasks.unlabelled) == rows(both) - labelled(tasks)
    assert bool(tasks.unlabelled.lazy) == (form == "streamed")
    counts = "20 equal a training row, 10 equal a validation row, 30 equal a test row"
    assert any(f"60 of the 240 unlabelled rows are left out: {counts}" in w for w in tasks.warnings)
    assert tasks.doubtful_share == 0 and not any("unlabelled" in c for c in tasks.caveats)


@pytest.mark.parametrize("stream", [False, True])
def test_images_come_from_any_folder_and_copies_are_found_by_their_pixels(tmp_path, stream):
    pixels = RANDOM.integers(256, size=(75, 4, 4, 3), dtype=np.uint8)
    for index, image in enumerate(pixels):
        names = [f"more/{index}.bmp"] + [f"set/{'ab'[index % 2]}/{index}.png"] * (index < 64)
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(name)
    tasks = tasks_of(name="images", path="set", unlabelled="more", stream=stream)
    everything = rows(torch.tensor(pixels).permute(0, 3, 1, 2) / 255)
    assert rows(tasks.unlabelled) == everything - labelled(tasks) and len(tasks.unlabelled) == 15
    assert (
        len(tasks_of(name="images", path="set", unlabelled="rest", stream=stream).unlabelled) == 4
    )


def test_rows_with_an_empty_label_are_unlabelled_on_request():
    frame = pd.concat([FRAME[:60], OTHERS])
    with pytest.raises(InputError, match=r"data.unlabelled=rest"):
        table(frame)
    tasks = table(frame, unlabelled="rest")
    assert rows(tasks.unlabelled) == rows(MORE) and labelled(tasks) == rows(X[:60])
    assert any("missing at random" in caution for caution in tasks.cautions)


def test_rows_of_a_held_out_group_or_of_another_task_stay_out():
    frame = FRAME.assign(ward=np.arange(120) // 2, site="north")
    more = OTHERS.assign(ward=np.arange(120.0), site=["North"] * 110 + ["south"] * 10)
    roles = {"group_column": "ward", "task_column": "site", "target_task": "north"}
    tasks = table(frame, unlabelled=more, **roles)
    held_out = torch.cat([tasks.positions["test"], tasks.positions["validation"]]) // 2
    assert rows(tasks.unlabelled) == rows(np.delete(MORE[:110], held_out.numpy(), axis=0))
    unknown = table(frame, unlabelled=OTHERS, **roles), arrays(group=frame.ward, unlabelled=MORE)
    assert all(any("groups of the unlabelled" in c for c in each.caveats) for each in unknown)


def test_a_subject_with_a_test_row_stays_out_without_being_declared():
    tasks = table(
        FRAME.assign(patient_id=range(120)), unlabelled=OTHERS.assign(patient_id=range(120))
    )
    held_out = torch.cat([tasks.positions["test"], tasks.positions["validation"]]).numpy()
    assert rows(tasks.unlabelled) == rows(np.delete(MORE, held_out, axis=0))
    nameless = table(FRAME.assign(patient_id=range(120)), unlabelled=OTHERS.assign(a=1000))
    assert all(text in str(nameless.warnings) for text in ("no column 'patient_id'", "far outside"))


@pytest.mark.parametrize("load", ["arrays", "table"])
def test_rows_marked_for_testing_stay_out_even_if_they_are_not_used(load):
    marks = ["train"] * 60 + ["test"] * 60
    if load == "table":
        tasks = table(FRAME.assign(use=marks), split_column="use", unlabelled="rest")
    else:
        tasks = arrays(split=marks, unlabelled="rest")
    assert rows(tasks.unlabelled) == rows(X[:60]) - labelled(tasks)


def test_rows_that_equal_test_rows_by_chance_void_the_guarantee_aloud():
    x = RANDOM.integers(2, size=(600, 7)).astype(np.float32)
    tasks = arrays(x=x, y=x[:, 0], unlabelled="rest")
    assert not rows(tasks.unlabelled) & rows(tasks.test)
    (caveat,) = [c for c in tasks.caveats if "by chance" in c]
    assert caveat in tasks.warnings


def test_the_run_remembers_its_unlabelled_rows():
    first, second = arrays(unlabelled=MORE), arrays(unlabelled=MORE[1:])
    assert fingerprint(every_task(first)) != fingerprint(every_task(second))
    assert SeenRows.of(first).count(second.unlabelled, first.inputs) == 119


def test_only_adapt_gets_them_and_only_if_the_algorithm_asks():
    seen = []

    class Spy:
        uses_unlabelled = True

        def pretrain(self, sources, fit):
            seen.append(fit.setup.unlabelled)

        def adapt(self, transferred, target_train, fit):
            seen.append(len(fit.setup.unlabelled))
            return torch.nn.Linear(3, 1)

    config = {"data": {"name": "arrays", "x": X, "y": Y, "unlabelled": MORE}, "threat": THREAT}
    learn({**config, "algorithm": Spy()})
    assert seen == [None, 120]
    job = prepare({**config, "algorithm": "scratch"})
    assert job.setup.unlabelled is None
    assert any("does not use the unlabelled rows. Use algorithm=distill" in w for w in job.warnings)


@pytest.mark.parametrize(
    ("load", "data", "message"),
    [
        (arrays, {"unlabelled": MORE[:, :2]}, r"data.unlabelled has shape \(120, 2\)"),
        (arrays, {"unlabelled": MORE * np.nan}, "data.unlabelled is nan"),
        (arrays, {"unlabelled": X, "test_size": None}, "only copies of labelled rows"),
        (arrays, {"x": BYTES.astype(float), "unlabelled": BYTES}, "labelled rows run from 0 to 25"),
        (arrays, {"unlabelled": "gone.npy"}, "gone.npy"),
        (arrays, {"unlabelled_size": 5}, "goes with unlabelled"),
        (table, {"unlabelled": OTHERS[["a", "b"]]}, "data.unlabelled.*'c'"),
        (table, {"unlabelled": OTHERS.assign(a=[np.nan, *range(119)])}, "data.missing=impute"),
    ],
)
def test_mistakes_are_explained(load, data, message):
    with pytest.raises(InputError, match=message):
        load(**data)
