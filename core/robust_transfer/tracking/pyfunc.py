"""The files that make a stored model's folder an MLflow model."""

from importlib import metadata
from pathlib import Path

from mlflow.models import Model

LOADER = "robust_transfer.experiment.reuse.prediction"


def describe_as_mlflow_model(folder: Path) -> None:
    """MLflow calls the loader module's `_load_pyfunc` on the folder, so nothing is pickled."""
    model = Model(artifact_path=folder.name)
    model.add_flavor("python_function", loader_module=LOADER)
    model.save(str(folder / "MLmodel"))
    requirement = f"robust-transfer=={metadata.version('robust-transfer')}\n"
    (folder / "requirements.txt").write_text(requirement, encoding="utf-8")
