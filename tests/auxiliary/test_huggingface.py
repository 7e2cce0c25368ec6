"""Tiny random Hugging Face models in a folder, against transformers' own processors and models."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import robust_transfer
from robust_transfer.auxiliary.preprocessing import measure
from robust_transfer.errors import InputError
from robust_transfer.experiment.prepare import prepare
from robust_transfer.experiment.reuse.loading import load_folder, model_folder

hf = pytest.importorskip("transformers", reason="the extra `huggingface` is not installed")

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 3, 14, 19), dtype=np.uint8)
IMAGES = [Image.fromarray(image.transpose(1, 2, 0)) for image in PIXELS]
X = torch.tensor(PIXELS) / 255
TINY = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
TINY_VISION = {**TINY, "image_size": 16, "patch_size": 4}
SQUARE = {"height": 16, "width": 16}


def config(folder, domain=(0, 1), **auxiliary):
    return {
        "data": {"name": "arrays", "x": PIXELS, "y": np.array(["cat", "dog"] * 6), "shots": 2},
        "threat": {"name": "linf", "eps": domain[1] / 255, "domain": list(domain)},
        "auxiliary": {"huggingface": str(folder), **auxiliary},
        "algorithm": {"name": "finetune", "method": "lora", "target": {"epochs": 2}},
        "attack": "fgsm",
        "evaluation": {"attacks": ["fgsm"], "certifiers": []},
        "baselines": {},
    }


def auxiliary(*arguments, **settings):
    return prepare(config(*arguments, **settings)).setup.auxiliary[0]


def saved(folder, model, processor=None):
    model.eval().save_pretrained(folder)
    (processor or hf.ViTImageProcessorPil(size=SQUARE)).save_pretrained(folder)
    return model


@pytest.fixture
def vit(tmp_path):
    torch.manual_seed(0)
    labels = {0: "dog", 1: "fox", 2: "cat"}
    settings = hf.ViTConfig(**TINY_VISION, id2label=labels, initializer_range=0.3)
    return tmp_path / "vit", saved(tmp_path / "vit", hf.ViTForImageClassification(settings))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("ViT", {"size": SQUARE}),
        ("Bit", {"size": {"shortest_edge": 21}, "crop_size": SQUARE}),
        ("ConvNext", {"size": {"shortest_edge": 16}, "crop_pct": 0.875}),
        ("MobileViT", {"size": {"shortest_edge": 18}, "crop_size": SQUARE}),  # blue comes first
        ("Levit", {"size": {"shortest_edge": 16}, "crop_size": SQUARE}),
    ],
)
def test_inputs_are_those_of_the_publishers_processor(vit, name, settings):
    processor = getattr(hf, f"{name}ImageProcessorPil")(**settings)
    processor.save_pretrained(vit[0])
    expected = processor(IMAGES, return_tensors="pt").pixel_values
    grey_level = float(expected.max() - expected.min()) / 255
    torch.testing.assert_close(auxiliary(vit[0]).inputs(X), expected, atol=2 * grey_level, rtol=0)


def test_classes_pair_by_name_in_any_units(vit):
    folder, publishers = vit
    model, in_bytes = auxiliary(folder), auxiliary(folder, domain=(0, 255))
    logits = publishers(model.inputs(X)).logits
    found = model.head(model.body(model.inputs(X)))[:, 0]
    torch.testing.assert_close(found, logits[:, 0] - logits[:, 2])
    torch.testing.assert_close(in_bytes.inputs(255 * X), model.inputs(X))
    by_number = auxiliary(folder, outputs={"cat": [2], "dog": ["dog"]})
    torch.testing.assert_close(by_number.head.weight, model.head.weight)


def test_white_areas_keep_their_gradient_through_clipping(vit):
    hf.ViTImageProcessorPil(size=SQUARE, resample=3).save_pretrained(vit[0])
    white = torch.ones(1, 3, 14, 19, requires_grad=True)
    auxiliary(vit[0]).inputs(white).sum().backward()
    assert (white.grad > 0).all()


def test_feature_extractors(tmp_path):
    vision = hf.ViTModel(hf.ViTConfig(**TINY_VISION), add_pooling_layer=False)
    clip = hf.CLIPModel(hf.CLIPConfig(text_config=TINY, vision_config=TINY_VISION))
    for name, publishers, features in [
        ("vit", vision, lambda x: vision(x).last_hidden_state[:, 0]),
        ("clip", clip, lambda x: clip.vision_model(x).pooler_output),
    ]:
        saved(tmp_path / name, publishers)
        model = auxiliary(tmp_path / name)
        assert model.head is None and "feature extractor" in model.mismatch
        torch.testing.assert_close(model.body(model.inputs(X)), features(model.inputs(X)))


@pytest.mark.slow
def test_a_smaller_model_is_stored_and_loads_without_its_folder(vit, store):
    result = robust_transfer.run(config(vit[0], size=8), [store])
    shutil.rmtree(vit[0])
    model = robust_transfer.load(result.run_id, tracking_uri=store.partition("=")[2])
    with model_folder(result.run_id, store.partition("=")[2]) as (folder, _):
        assert f"transformers=={hf.__version__}" in (folder / "requirements.txt").read_text()
    assert model[0](X).shape == (12, 3, 8, 8)
    assert not any("LowRank" in type(part).__name__ for part in model.modules())
    test = prepare(config(None) | {"auxiliary": None, "algorithm": None}).tasks.test
    loss = torch.nn.functional.softplus((1 - 2 * test.y) * model(test.inputs())[:, 0]).mean()
    assert float(loss.detach()) == pytest.approx(result.metrics["target/test/clean_loss"], 1e-4)


def test_a_model_stored_in_format_3_still_loads():
    model = load_folder(Path(__file__).parent / "format3" / "huggingface")
    found = model(torch.eye(4).expand(1, 3, 4, 4))
    assert found[0].tolist() == pytest.approx([0.5539, -0.4851], abs=1e-4)


def test_nothing_is_unpickled_and_no_code_runs(vit, tmp_path):
    folder, model = vit
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    settings = json.loads((folder / "config.json").read_text())
    settings["auto_map"] = {"AutoConfig": "own.A", "AutoModelForImageClassification": "own.B"}
    (folder / "config.json").write_text(json.dumps(settings | {"model_type": "own"}))
    with pytest.raises(InputError, match="own code is never run"):
        auxiliary(folder)
    (folder / "config.json").write_text(json.dumps(settings))
    assert auxiliary(folder).head is not None
    assert not (tmp_path / "ran").exists()

    (folder / "config.json").write_text(json.dumps(settings | {"num_hidden_layers": 2}))
    with pytest.raises(InputError, match=r"The weights of .* lack"):
        auxiliary(folder)
    (folder / "model.safetensors").unlink()
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="safetensors"):
        auxiliary(folder)


def test_other_preprocessing_is_refused():
    def gamma(image):
        return (torch.tensor(np.array(image)).permute(2, 0, 1) / 255) ** 2.2

    with pytest.raises(InputError, match="does more to 9×9 images"):
        measure(gamma, 3, 9, 9)
