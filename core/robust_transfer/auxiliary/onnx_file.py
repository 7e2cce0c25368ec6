"""Reading an ONNX file, and confirming with onnxruntime that it was read correctly."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robust_transfer.auxiliary.onnx_model import OnnxModel
from robust_transfer.auxiliary.onnx_operators import OPERATORS
from robust_transfer.errors import InputError, require

_DOMAINS = ("", "ai.onnx", "ai.onnx.ml")
_FLOATS = {1: np.float32, 11: np.float64}  # by ONNX's codes
_LINKS = ("Softmax", "LogSoftmax", "Sigmoid")
# What x is multiplied by, from the last step to the first.
_GATES: dict[Any, str] = {
    (("Sigmoid",),): "Swish",
    (("Add", 1), ("Erf",), ("Div", 1.414214)): "TwiceGelu",
}


@dataclass(frozen=True)
class Node:
    operator: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]


class OnnxFile:
    """With `to_logits`, the last steps that turn logits into probabilities are left out."""

    def __init__(self, path: Path, to_logits: bool) -> None:
        self.path, self._model = path, _read(path)
        graph = self._model.graph
        self._constants = {tensor.name: _value(tensor) for tensor in graph.initializer}
        self._nodes = [self._node(node) for node in graph.node]
        self._maker = {name: node for node in self._nodes for name in node.outputs}
        self._inputs = [given for given in graph.input if given.name not in self._constants]
        self.inputs = {given.name: self._shape(given) for given in self._inputs}
        require(
            len(self.inputs) == 1 or {tuple(s[1:]) for s in self.inputs.values()} == {(1,)},
            f"{path.name} must have one input, or one for each column of a table.",
        )
        scores = [  # and not a predicted label, which has no gradient
            output.name
            for output in graph.output
            if output.type.HasField("sequence_type") or output.type.tensor_type.elem_type in _FLOATS
        ]
        scores = [name for name in scores if name.lower() == "logits"] or scores
        require(
            len(scores) == 1,
            f"{path.name} must have one output of 32- or 64-bit floats, or one that is named "
            f"logits. Its outputs are {', '.join(output.name for output in graph.output)}.",
        )
        if (last := self._maker.get(scores[0])) and last.operator == "ZipMap":
            scores = last.inputs
        logits = self._before_link(scores[0]) if to_logits else None
        self.output, self.gives_logits = logits or scores[0], logits is not None
        self._link = self._behind(scores[0]) if logits else None

    def module(self) -> OnnxModel:
        needed, nodes = {self.output}, list[Node]()
        for node in map(self._fused, reversed(self._nodes)):
            if needed.intersection(node.outputs) and node.operator != "Constant":
                needed.update(node.inputs)
                nodes.insert(0, node)
        if unknown := sorted({node.operator for node in nodes} - OPERATORS.keys()):
            raise InputError(
                f"{self.path.name} uses operators that are not supported: {', '.join(unknown)}. "
                "If you have the model in PyTorch, give its factory and weights instead."
            )
        arrays = {name: array for name, array in self._constants.items() if name in needed}
        weights = {name: array for name, array in arrays.items() if array.dtype.kind == "f"}
        module = OnnxModel(
            {
                "nodes": [list(vars(node).values()) for node in nodes],
                "inputs": self.inputs,
                "weights": {name: array.shape for name, array in weights.items()},
                "integers": {k: v.tolist() for k, v in arrays.items() if k not in weights},
                "output": self.output,
            }
        )
        tensors = map(torch.tensor, weights.values())
        module.load_state_dict({f"weight{index}": t for index, t in enumerate(tensors)})
        return module

    @property
    def shape(self) -> tuple[int, ...] | None:
        """That of one row, unless a size is free."""
        first, *others = self.inputs.values()
        shape: list[Any] = [len(self.inputs)] if others else first[1:] or first
        return None if None in shape else tuple(shape)

    @property
    def classes(self) -> tuple[str, ...] | None:
        """skl2onnx keeps them in an attribute, or in a constant that it looks the label up in."""
        for node in self._nodes:
            labels = [v for k, v in node.attributes.items() if k.startswith("classlabels_")]
            if node.operator == "ArrayFeatureExtractor" and node.inputs[0] in self._constants:
                labels = [self._constants[node.inputs[0]].tolist()]
            if labels:
                return tuple(map(str, labels[0]))
        return None

    def check(self, model: nn.Module, x: Tensor) -> None:
        """Compare the model with onnxruntime, on these rows and on others around them."""
        x = torch.cat([x, x + 0.5 * x.std(0).nan_to_num().add(0.01) * torch.randn_like(x)])
        expected, found = self._run(x, self.output), model(x.clone()).reshape(len(x), -1).double()
        gap = float((found - expected).abs().max()) if found.shape == expected.shape else np.inf
        require(
            gap <= 1e-4 * max(1, float(expected.abs().max())),
            f"{self.path.name} was not read correctly: its outputs differ from onnxruntime's by "
            f"{gap:.3g}. Its operators are {', '.join(sorted({n.operator for n in self._nodes}))}.",
        )
        if self._link and self._link.operator.endswith("Softmax"):
            given = self._run(x, self._link.outputs[0])
            shares = given if self._link.operator == "Softmax" else given.exp()
            require(
                torch.allclose(shares, expected.softmax(dim=1), atol=1e-3),
                f"The last softmax of {self.path.name} does not run over all of a row's classes, "
                "so its logits do not give its predictions. Export it with the right axis.",
            )

    def _run(self, x: Tensor, output: str) -> Tensor:
        import onnxruntime  # optional

        del self._model.graph.output[:]
        self._model.graph.output.add().name = output
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        size, *others = next(iter(self.inputs.values()))
        rows, results = (size or 1) if others else 1, []
        try:
            session = onnxruntime.InferenceSession(
                self._model.SerializeToString(), options, ["CPUExecutionProvider"]
            )
            for row in x.numpy():
                batch = np.stack([row] * rows) if others else row
                parts = np.split(batch, len(self._inputs), axis=-1)
                feed = {
                    given.name: part.astype(_FLOATS[given.type.tensor_type.elem_type])
                    for given, part in zip(self._inputs, parts, strict=True)
                }
                results.append(session.run(None, feed)[0].reshape(rows, -1)[0])
        except Exception as error:  # its errors have no common class
            raise InputError(f"onnxruntime cannot run {self.path.name}: {error}") from error
        return torch.tensor(np.stack(results)).double()

    def _node(self, node: Any) -> Node:
        from onnx.helper import get_attribute_value  # optional

        attributes = {each.name: _value(get_attribute_value(each)) for each in node.attribute}
        if node.op_type == "Constant":
            self._constants[node.output[0]] = np.asarray(next(iter(attributes.values())))
            attributes = {}
        if node.op_type == "Split":
            attributes["num_outputs"] = len(node.output)
        attributes = {k: v.tolist() if hasattr(v, "tolist") else v for k, v in attributes.items()}
        name = node.op_type if node.domain in _DOMAINS else f"{node.domain}.{node.op_type}"
        return Node(name, list(node.input), list(node.output), attributes)

    def _shape(self, given: Any) -> list[int | None]:
        tensor = given.type.tensor_type
        require(
            tensor.elem_type in _FLOATS and tensor.shape.dim,
            f"The input {given.name!r} of {self.path.name} must hold 32- or 64-bit floats.",
        )
        return [size.dim_value if size.dim_value > 0 else None for size in tensor.shape.dim]

    def _before_link(self, output: str) -> str | None:
        """The logits, if the output is seen to be made from some."""
        node = self._behind(output)
        if node and node.operator == "Concat" and len(node.inputs) == 2:  # [1 − p, p]
            first, node = map(self._behind, node.inputs)
            if not (first and first.operator == "Sub" and self._behind(first.inputs[1]) is node):
                return None
            if np.ravel(self._constants.get(first.inputs[0], [])).tolist() != [1]:
                return None
        if node and node.operator == "LinearClassifier":
            self._to_raw_scores(node)
            return node.outputs[1]
        return node.inputs[0] if node and node.operator in _LINKS else None

    def _to_raw_scores(self, node: Node) -> None:
        """Two logistic scores are −z and z, so they are halved to make their difference z."""
        settings = node.attributes
        halved = settings.get("post_transform") == "LOGISTIC" and len(settings["intercepts"]) == 2
        for attribute in self._model.graph.node[self._nodes.index(node)].attribute:
            if attribute.name == "post_transform":
                attribute.s = b"NONE"
            if attribute.name in ("coefficients", "intercepts") and halved:
                attribute.floats[:] = settings[attribute.name] = [v / 2 for v in attribute.floats]

    def _behind(self, name: str) -> Node | None:
        """The node that makes a value, past those that keep its numbers in their order."""
        node = self._maker.get(name)
        while node and node.operator in ("Identity", "Normalizer", "Flatten", "Reshape"):
            node = self._maker.get(node.inputs[0])
        return node

    def _fused(self, node: Node) -> Node:
        """SiLU and GELU may be exported as a product, which has no layer rule."""
        for x, gate in (node.inputs, node.inputs[::-1]) if node.operator == "Mul" else ():
            steps: list[tuple[Any, ...]] = []
            while gate != x and len(steps) < 3 and (step := self._maker.get(gate)) and step.inputs:
                others = (np.ravel(self._constants.get(name, np.nan)) for name in step.inputs[1:])
                steps.append((step.operator, *(round(float(v), 6) for c in others for v in c[:2])))
                gate = step.inputs[0]
            if gate == x and tuple(steps) in _GATES:
                return Node(_GATES[tuple(steps)], [x], node.outputs, {})
        return node


def _read(path: Path) -> Any:
    try:
        import onnx.inliner  # optional
        import onnxruntime  # noqa: F401
    except ImportError as error:
        raise InputError(
            f"ONNX files need an extra ({error}). Run: pip install 'robust-transfer[onnx]'"
        ) from error
    try:
        model = onnx.inliner.inline_local_functions(onnx.load(path, format="protobuf"))
    except Exception as error:  # a file has many ways to be missing or damaged
        raise InputError(f"{path} cannot be read as an ONNX file: {error}") from error
    require(model.graph.node, f"{path} holds no ONNX graph.")
    return model


def _value(value: Any) -> Any:
    """An attribute or a tensor as plain values or an array."""
    import onnx  # optional

    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    if isinstance(value, list):
        return list(map(_value, value))
    return value.decode() if isinstance(value, bytes) else value
