import io
import re
from pathlib import Path

import pandas as pd
import pytest

import tutorials
from services import served_model
from tutorials import commands, follow, page

pytestmark = pytest.mark.slow


def test_the_table_tutorial_leads_to_a_served_model(test_data, capsys, no_pictures):
    pytest.importorskip("onnxruntime")
    heart = pd.read_csv(test_data / "tables" / "heart.csv", dtype=str, keep_default_na=False)
    published = heart.rename(columns={"gender": "sex", "hospital": "dataset", "disease": "num"})
    published.replace({"num": {"1": "3"}}).to_csv("heart_disease_uci.csv", index_label="id")
    exec(re.search(r"```python\n(.*?)```", page("table.md"), re.S)[1])
    assert pd.read_csv("heart.csv", dtype=str, keep_default_na=False).equals(heart)
    printed = follow("table.md", capsys)["predict"]
    from_run, from_folder = (pd.read_csv(io.StringIO(t), keep_default_na=False) for t in printed)
    pd.testing.assert_frame_equal(from_run.drop(columns="radius"), from_folder)
    assert from_run.label.tolist()[:2] == [0, 1] and from_run.notes[2] == "far: age"

    (serve,) = (words[3:] for words in commands("table.md") if words[0] == "mlflow")
    with served_model(serve[: serve.index("--host")]) as ask:
        (answer,) = ask(Path("patient.json").read_text())["predictions"]
    assert answer == pytest.approx(from_folder.drop(columns="row").iloc[1].to_dict())


def test_the_attack_tutorial_ranks_a_strong_attack_over_two_models(capsys, no_pictures):
    printed = follow("attack.md", capsys)
    assert printed["plugins"][0].startswith("ok")
    assert "Over the 2 models" in printed["evaluate"][1]
    for out in printed["evaluate"]:
        (row,) = (line.split() for line in out.splitlines() if line.startswith("momentum"))
        error, _, behind_the_best = (float(cell.rstrip("%")) for cell in row[1:4])
        assert error > 20 and behind_the_best < 5


def test_the_pretrained_tutorial_leads_to_a_student(test_data, capsys, monkeypatch, no_pictures):
    """With a sample of CIFAR-10 and one tiny random model, so that nothing is downloaded."""
    hf = pytest.importorskip("transformers")
    pytest.importorskip("onnxruntime")
    settings = hf.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], num_labels=1000)
    hf.ResNetForImageClassification(settings).save_pretrained("tiny")
    hf.ConvNextImageProcessorPil(size={"shortest_edge": 32}).save_pretrained("tiny")
    text = re.sub(r"huggingface: [\w/-]+", "huggingface: tiny", tutorials.page("pretrained.md"))
    images = f"name: images, path: {test_data / 'cifar10_jpeg' / 'images.zip'}"
    monkeypatch.setattr(tutorials, "page", lambda _: text.replace("name: cifar10", images))
    short = ["data.test_size=4", "data.unlabelled_size=20", "data.shots=2", "baselines={}"]
    printed = follow("pretrained.md", capsys, [*short, "algorithm.target.epochs=1"])
    assert "The model is tiny" in printed["evaluate"][0]
    assert "No certifier applied" not in printed["evaluate"][1]
    assert list(Path("student").glob("*.onnx"))
