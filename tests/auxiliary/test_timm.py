"""A real timm model, downloaded by name. It needs the extra `vision` and the model hub."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import robust_transfer
from robust_transfer.errors import InputError
from robust_transfer.experiment.prepare import prepare
from robust_transfer.experiment.running.saved_job import (
    ORDER,
    input_digests,
    read_order,
    write_order,
)

timm = pytest.importorskip("timm", reason="the extra `vision` is not installed")
pytestmark = pytest.mark.slow

NAME = "resnet18.a1_in1k"
X = torch.rand(12, 3, 16, 16, generator=torch.Generator().manual_seed(0))


def config(**auxiliary):
    y = np.array(["frog", "ship"] * 6)
    return {
        "data": {"name": "arrays", "x": X.numpy(), "y": y, "shots": 2},
        "threat": {"name": "linf", "eps": "1/255", "domain": [0, 1]},
        "auxiliary": {"timm": NAME, **auxiliary},
    }


def logits(x, size):
    """What timm's own model says, with ImageNet's published statistics."""
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
    x = torch.nn.functional.interpolate(x, size, mode="bilinear")
    return timm.create_model(NAME, pretrained=True).eval()((x - mean) / std)


@pytest.mark.parametrize("sides", [(32, 32), (300, 401)])
def test_its_own_crop_and_interpolation_go_inside(sides):
    pixels = np.random.default_rng(0).integers(0, 256, (12, *sides, 3), dtype=np.uint8)
    settings = config(outputs={"frog": [30], "ship": [510]})
    settings["data"]["x"] = pixels.transpose(0, 3, 1, 2)
    (model,) = prepare(settings).setup.auxiliary
    published = timm.data.resolve_model_data_config(timm.create_model(NAME))
    expected = timm.data.create_transform(**published)(Image.fromarray(pixels[0]))
    found = model.inputs(torch.tensor(settings["data"]["x"][:1]) / 255)[0]
    torch.testing.assert_close(found, expected, atol=2 / 255 / 0.224, rtol=0)


def test_bilinear_resizing_keeps_the_whole_image():
    settings = config(resize="bilinear", outputs={"frog": [30], "ship": [510]})
    (model,) = prepare(settings).setup.auxiliary
    expected = logits(X[:2], 224)
    found = model.head(model.body(model.inputs(X[:2])))[:, 0]
    torch.testing.assert_close(found, expected[:, 510] - expected[:, 30], atol=1e-3, rtol=0)


def test_a_run_that_began_without_the_publishers_crop_resumes_without_it():
    settings = config(size=32, resize="bilinear", outputs={"frog": [30], "ship": [510]})
    np.savez("rows.npz", x=settings["data"].pop("x"), y=settings["data"].pop("y"))
    settings["data"]["path"] = "rows.npz"
    write_order(Path(), job := prepare(settings))
    order = json.loads(Path(ORDER).read_text())
    del order["values"]["auxiliary"]["resize"], order["settings"]["auxiliary"][0]["resize"]
    order["inputs"] = input_digests(job, order["settings"])
    assert read_order(json.dumps(order), "old", [], []).config.auxiliary[0].resize == "bilinear"


def test_mismatches_are_explained():
    with pytest.raises(InputError, match="it has 1000 classes, but the target has 2"):
        prepare(config(size=32))
    with pytest.raises(InputError, match="timm has no model 'resnet81'"):
        prepare(config(timm="resnet81"))


def test_a_run_loads_without_the_downloaded_weights(store, monkeypatch):
    settings = config(size=32, resize="bilinear", outputs={"frog": [30], "ship": [510]}) | {
        "algorithm": {"biased": True, "lam": 1, "target": {"epochs": 2}},
        "attack": "fgsm",
        "evaluation": {"attacks": ["fgsm"], "certifiers": []},
        "baselines": {},
    }
    result = robust_transfer.run(settings, [store])
    features = timm.create_model(NAME, pretrained=True, num_classes=0).eval()
    create = timm.create_model

    def offline(name, pretrained):
        assert not pretrained
        return create(name)

    monkeypatch.setattr(timm, "create_model", offline)
    model = robust_transfer.load(result.run_id, tracking_uri=store.partition("=")[2])
    mean, std = (torch.tensor(features.pretrained_cfg[k]).view(3, 1, 1) for k in ("mean", "std"))
    resized = torch.nn.functional.interpolate(X, 32, mode="bilinear")
    expected = model[-1](features((resized - mean) / std))
    torch.testing.assert_close(model(X), expected, atol=1e-3, rtol=0)
