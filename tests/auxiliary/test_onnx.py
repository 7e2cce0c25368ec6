"""ONNX files from three kinds of exporter, against the models that they were made from."""

import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier
from torch import nn

from robust_transfer.auxiliary import gather
from robust_transfer.auxiliary.onnx_operators import OPERATORS
from robust_transfer.auxiliary.recipes import rebuild
from robust_transfer.config.auxiliary import AuxiliaryConfig
from robust_transfer.contracts import Inputs, Task, Tasks
from robust_transfer.errors import InputError
from robust_transfer.nn import unknown_layers
from robust_transfer.nn.storage import load_model, read_description, save_model

onnx = pytest.importorskip("onnx", reason="the extra `onnx` is not installed")
RANDOM = np.random.default_rng(0)
IMAGES = torch.tensor(RANDOM.random((20, 3, 7, 7), dtype=np.float32))
ROWS = torch.tensor(RANDOM.normal(3, 2, (20, 4)).astype(np.float32))


def loaded(path, x, classes=("0", "1", "2"), names=None):
    """The model on raw inputs, and the warnings."""
    task = Task("target", x, torch.zeros(len(x)), classes)
    tasks = Tasks((), task, task, inputs=Inputs(tuple(x.shape[1:]), names))
    library = gather([AuxiliaryConfig(onnx=path)], tasks, None, [])
    (model,) = library.models
    return nn.Sequential(model.inputs, model.body, model.head), library.warnings + library.if_kept


def exported(path, model, x, **settings):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model.eval(), (x,), path, input_names=["x"], dynamo=False, **settings)
    return path


def written(path, shape, nodes, **arrays):
    """As old converters write: opset 9, with the weights listed among the inputs."""
    helper = onnx.helper
    tensors = [onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()]
    inputs = [("x", 1, shape), *((t.name, t.data_type, t.dims) for t in tensors)]
    graph = helper.make_graph(
        [helper.make_node(op, list(ins), [out], **more) for op, ins, out, more in nodes],
        "net",
        [helper.make_tensor_value_info(*given) for given in inputs],
        [helper.make_tensor_value_info("y", 1, None)],
        tensors,
    )
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 9)], ir_version=4), path
    )
    return path


def normal(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.SiLU(), nn.BatchNorm2d(4))
        self.block = nn.Sequential(nn.ZeroPad2d((0, 1, 1, 0)), nn.Conv2d(4, 4, 2), nn.ReLU6())
        self.pool = nn.Sequential(nn.GELU(), nn.MaxPool2d(2), nn.AvgPool2d(2, 1))
        self.last = nn.Linear(16, 3)

    def forward(self, x):
        x = self.first((x - 0.5) / 0.25)
        x = self.pool(x + self.block(x))
        return self.last(x.view(x.size(0), -1))


@pytest.mark.parametrize("rows", [1, 4, None])
def test_torch_exports_become_known_layers_that_give_logits(tmp_path, rows):
    network, free = Residual(), {} if rows else {"dynamic_axes": {"x": {0: "rows"}}}
    with_softmax = nn.Sequential(network, nn.Softmax(1))
    path = exported(
        tmp_path / "net.onnx", with_softmax, IMAGES[: rows or 2], opset_version=17, **free
    )
    model, doubts = loaded(path, IMAGES)
    assert not doubts and not unknown_layers(model)
    torch.testing.assert_close(model(IMAGES), network(IMAGES))


def test_a_competition_network_of_one_row_with_its_channels_last(tmp_path):
    mean, kernel, weight, bias = normal(1, 3, 1, 1), normal(2, 3, 2, 2), normal(32, 3), normal(3)
    nodes = [
        ("Transpose", "x", "a", {"perm": [0, 3, 1, 2]}),
        ("Sub", "am", "b", {}),
        ("Conv", "bk", "c", {"strides": [2, 2], "auto_pad": "SAME_UPPER"}),
        ("Relu", "c", "d", {}),
        ("Reshape", "ds", "e", {}),
        ("MatMul", "ew", "f", {}),
        ("Add", "fv", "y", {}),
    ]
    arrays = {"m": mean, "k": kernel, "w": weight, "v": bias, "s": np.array([1, -1])}
    model, _ = loaded(written(tmp_path / "net.onnx", [1, 7, 7, 3], nodes, **arrays), IMAGES)
    padded = nn.functional.pad(IMAGES - torch.tensor(mean), (0, 1, 0, 1))
    features = nn.functional.conv2d(padded, torch.tensor(kernel), stride=2).relu().flatten(1)
    assert not unknown_layers(model)
    torch.testing.assert_close(model(IMAGES), features @ torch.tensor(weight) + torch.tensor(bias))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("classes", [None, ("yes", "no"), ("c", "a", "b")])
@pytest.mark.parametrize("hidden", [True, False])
def test_scikit_learn_pipelines_keep_their_class_names(tmp_path, classes, hidden):
    skl2onnx = pytest.importorskip("skl2onnx")
    if classes is None:
        last, y = MLPRegressor(hidden_layer_sizes=(5,) * hidden, max_iter=5), ROWS[:, 0].numpy()
    else:
        last = MLPClassifier((5,), max_iter=5) if hidden else LogisticRegression()
        y = np.resize(classes, len(ROWS))
    pipeline = make_pipeline(StandardScaler(), last).fit(x := ROWS.numpy(), y)
    onnx.save(skl2onnx.to_onnx(pipeline, x[:1]), tmp_path / "net.onnx")
    model, doubts = loaded(tmp_path / "net.onnx", ROWS, classes)
    assert not doubts and not unknown_layers(model)
    found = model(ROWS)
    if classes is None:
        expected = pipeline.predict(x)[:, None]
    else:
        found = nn.functional.pad(found, (len(classes) - found.shape[1], 0)).softmax(1)
        expected = pipeline.predict_proba(x)[:, np.searchsorted(pipeline.classes_, classes)]
    np.testing.assert_allclose(found.detach(), expected, atol=1e-5)


def test_an_operator_without_a_layer_rule_is_named_and_stored(tmp_path):
    network = nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.Linear(6, 3))
    model, (doubt,) = loaded(exported(tmp_path / "net.onnx", network, ROWS[:1]), ROWS)
    assert "layer_norm" in doubt and unknown_layers(model)
    save_model(tmp_path / "model", model, {})
    assert read_description(tmp_path / "model")["format"] == 3
    torch.testing.assert_close(load_model(tmp_path / "model", rebuild)(ROWS), network(ROWS))


def test_a_graph_stored_in_format_3_still_loads():
    model = load_model(Path(__file__).parent / "format3" / "onnx", rebuild)
    assert model(torch.eye(1, 4))[0].tolist() == pytest.approx([0.1806, 0.7795, 0.9803], abs=1e-4)


def test_what_cannot_be_read_is_refused(tmp_path, monkeypatch):
    path = tmp_path / "net.onnx"
    path.write_text("not a model")
    with pytest.raises(InputError, match="cannot be read as an ONNX file"):
        loaded(path, ROWS)
    with pytest.raises(InputError, match="not supported: Sin"):
        loaded(written(path, [1, 4], [("Sin", "x", "y", {})]), ROWS)
    across_rows = nn.Sequential(nn.Linear(4, 3), nn.Softmax(0))
    with pytest.raises(InputError, match="does not run over all of a row's classes"):
        loaded(exported(path, across_rows, ROWS[:1], opset_version=17), ROWS)
    monkeypatch.setitem(OPERATORS, "Tanh", torch.sigmoid)
    with pytest.raises(InputError, match="differ from onnxruntime's"):
        loaded(written(path, [1, 4], [("Tanh", "x", "y", {})]), ROWS, None)
    tree = DecisionTreeClassifier().fit(ROWS.numpy(), np.arange(20) % 3)
    onnx.save(pytest.importorskip("skl2onnx").to_onnx(tree, ROWS.numpy()), path)
    with pytest.raises(InputError, match="not supported: TreeEnsembleClassifier"):
        loaded(path, ROWS)
