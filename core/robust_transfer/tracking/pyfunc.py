"""The files that make a stored model's folder an MLflow model."""

import platform
from collections.abc import Iterable, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml
from mlflow.models import Model, ModelSignature
from mlflow.types.schema import AnyType, ColSpec, ParamSchema, ParamSpec, Schema

LOADER = "robust_transfer.experiment.reuse.prediction"
_PINNED = ("robust-transfer", "mlflow", "numpy", "pandas", "torch")
_LABEL_TYPES = {bool: "boolean", int: "long", float: "double", str: "string"}


def describe_as_mlflow_model(
    folder: Path, description: Mapping[str, Any], packages: Iterable[str] = ()
) -> None:
    """MLflow calls the loader module's `_load_pyfunc` on the folder, so nothing is pickled.

    `packages` are the installed plugins, which the model's environment needs too.
    """
    options = [ParamSpec("certify", "boolean", True), ParamSpec("radius", "boolean", False)]
    options.append(ParamSpec("coverage", "double", 0.0))  # 0 asks for no conformal sets
    inputs = description["inputs"]
    model = Model(
        artifact_path=folder.name,
        signature=ModelSignature(_inputs(inputs), _outputs(description), ParamSchema(options)),
        metadata={"row_shape": list(inputs["shape"])},
    )
    environments = {"conda": "conda.yaml", "virtualenv": "python_env.yaml"}
    python = platform.python_version()
    model.add_flavor(
        "python_function", loader_module=LOADER, env=environments, python_version=python
    )
    model.save(str(folder / "MLmodel"))
    # A local suffix, such as +cpu, names a build that the usual index lacks.
    pins = [
        f"{name}=={metadata.version(name).partition('+')[0]}"
        for name in dict.fromkeys([*_PINNED, *packages])
    ]
    virtualenv = {
        "python": python,
        "build_dependencies": ["pip"],
        "dependencies": ["-r requirements.txt"],
    }
    conda = {
        "channels": ["conda-forge"],
        "dependencies": [f"python={python}", "pip", {"pip": pins}],
    }
    for name, text in {
        "requirements.txt": "\n".join([*pins, ""]),
        "python_env.yaml": yaml.safe_dump(virtualenv),
        "conda.yaml": yaml.safe_dump(conda),
    }.items():
        (folder / name).write_text(text, encoding="utf-8")


def _inputs(inputs: Mapping[str, Any]) -> Schema | None:
    """A table's columns. Types and absent columns are left to the model's own reader, since MLflow
    would refuse 63 for a column of doubles, and TRUE for one of text.

    Other models state no inputs: any schema would refuse their rows as a DataFrame or a list.
    """
    if not (columns := inputs["encoding"].get("columns")):
        return None
    # Rows may also come as an array, whose columns MLflow calls 0, 1 and so on. They come first,
    # since MLflow renames a column called 0 after its position. It drops the columns that it does
    # not know, so without one position to spare an array that is too wide would be cut to fit.
    positions = range(max(len(columns), *inputs["shape"]) + 1)
    either: list[Any] = [*positions, *(column["name"] for column in columns)]
    return Schema([ColSpec(AnyType(), name, required=False) for name in either])


def _outputs(description: Mapping[str, Any]) -> Schema:
    if classes := description["classes"]:
        label = _LABEL_TYPES[type((description.get("labels") or classes)[0])]
        columns: dict[str, Any] = {"label": label, "conformal_set": AnyType(), "stable": "boolean"}
        columns |= {f"probability_{name}": "double" for name in classes}
    else:
        columns = dict.fromkeys(
            ("prediction", "conformal_lower", "conformal_upper", "lower", "upper"), "double"
        )
    columns |= {"radius": "double", "notes": "string"}
    optional = ("stable", "lower", "upper", "radius", "conformal_")
    return Schema([ColSpec(kind, n, not n.startswith(optional)) for n, kind in columns.items()])
