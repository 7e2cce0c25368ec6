"""An ONNX graph as a torch module. Its recipe holds the whole graph, so loading needs no extra."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from robust_transfer.auxiliary.onnx_operators import OPERATORS


class OnnxModel(nn.Module):
    """The weights start at zero. `graph` holds JSON values:

    - `nodes`: for each, in order, its operator, inputs, outputs and attributes;
    - `inputs`: for each name, its shape, with None for a size that is free;
    - `weights`: for each name, its shape; `integers`: for each name, its values;
    - `output`: the name of the result.
    """

    def __init__(self, graph: Mapping[str, Any]) -> None:
        super().__init__()
        self.graph = graph
        for index, shape in enumerate(graph["weights"].values()):
            if len(shape) > 1:
                self.register_parameter(f"weight{index}", nn.Parameter(torch.zeros(shape)))
            else:  # it may be a statistic or a constant, which no fine-tuning should change
                self.register_buffer(f"weight{index}", torch.zeros(shape))

    def forward(self, x: Tensor) -> Tensor:
        size, *others = next(iter(self.graph["inputs"].values()))
        if size == 1 or not others:  # the graph takes one row
            outputs = torch.vmap(self._run)(x[:, None] if others else x)
        elif size in (None, len(x)):
            outputs = self._run(x)
        else:
            raise RuntimeError(f"It takes batches of {size}.")
        result: Tensor = outputs.reshape(len(x), -1)
        return result

    def _run(self, x: Tensor) -> Tensor:
        graph = self.graph
        values = {name: getattr(self, f"weight{i}") for i, name in enumerate(graph["weights"])}
        values |= {k: torch.tensor(v, dtype=torch.long) for k, v in graph["integers"].items()}
        widths = [shape[-1] for shape in graph["inputs"].values()]
        values.update(zip(graph["inputs"], x.split(widths, 1) if widths[1:] else [x], strict=True))
        for operator, inputs, outputs, attributes in graph["nodes"]:
            try:
                found = OPERATORS[operator](*map(values.get, inputs), **attributes)
            except (TypeError, ValueError, IndexError, RuntimeError) as error:
                reason = str(error).partition("\n")[0]
                raise RuntimeError(f"The operator {operator} fails: {reason}") from error
            values.update(
                zip(outputs, found if isinstance(found, tuple) else [found], strict=False)
            )
        result: Tensor = values[graph["output"]]
        return result
