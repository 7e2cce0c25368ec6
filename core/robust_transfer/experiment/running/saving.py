"""The model that a run stores, with what is needed to use it again."""

import logging
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from robust_transfer.attacking import at_rest
from robust_transfer.auxiliary.overlap import SeenRows
from robust_transfer.auxiliary.recipes import rebuild
from robust_transfer.config.convert import Converter
from robust_transfer.contracts import Representation
from robust_transfer.evaluation.subject import placement
from robust_transfer.experiment.prepare.job import Job
from robust_transfer.experiment.reuse.description import describe_model
from robust_transfer.experiment.reuse.threshold import Decision
from robust_transfer.nn import Opaque, UnknownLayer
from robust_transfer.nn.storage import save_model, storable

_BUILDERS = {"huggingface": "transformers", "timm": "timm"}
_log = logging.getLogger("robust_transfer")


def store_model(
    folder: Path, job: Job, model: nn.Module, decision: Decision | None = None, trained: bool = True
) -> None:
    from robust_transfer.tracking.pyfunc import describe_as_mlflow_model  # slow to import

    description = describe_model(job, decision)
    try:
        model = storable_model(job, model)
    except UnknownLayer as error:  # the run's figures and the weights are still worth keeping
        _log.warning("The model's weights are stored, but it will not load: %s.", error)
        model = Opaque(model, {"live": type(model).__name__, "obstacle": str(error)})
    save_model(folder, model, description)
    (SeenRows.of(job.tasks, trained) + job.library.seen).save(folder)
    store_plugin_files(folder, job)
    packages = [owner.name for owner in job.registry.owners if not owner.path]
    origins = {key for part in model.modules() if isinstance(part, Opaque) for key in part.recipe}
    packages += [package for origin, package in _BUILDERS.items() if origin in origins]
    describe_as_mlflow_model(folder, description, packages)


def storable_model(job: Job, model: nn.Module) -> nn.Module:
    def factory(recipe: Mapping[str, Any]) -> nn.Module:
        if "representation" not in recipe:
            return rebuild(recipe)
        convert = Converter(job.registry).component
        built: Representation = convert(recipe["representation"], "representation", "model")
        return built.build(tuple(recipe["shape"]))

    x = job.tasks.train.inputs(slice(8))
    with at_rest(model):
        return storable(model, x.to(*placement(model, x)), factory)


def store_plugin_files(folder: Path, job: Job) -> None:
    """Copies that travel with the model's folder. They run only if the user passes them."""
    for path in (owner.path for owner in job.registry.owners if owner.path):
        (folder / "plugins").mkdir(exist_ok=True)
        shutil.copy(path, folder / "plugins")
