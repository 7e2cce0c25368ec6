"""A robust-transfer algorithm. Its fields are its config keys."""

import copy
from dataclasses import dataclass

from robust_transfer import hookimpl
from robust_transfer.contracts import Stage, Training
from robust_transfer.nn import MultiTask


@dataclass(frozen=True)
class ReleasedAlgorithmAlgorithm:
    """Train a representation on the sources, then go on training all of it on the target."""

    source: Training = Training(ramp=0.5)
    target: Training = Training(min_steps=100)

    def pretrain(self, sources, fit):
        model = MultiTask(fit.body(sources), sources, fit.setup.head)
        fit(Stage("source", model, sources, self.source))
        return model.body

    def adapt(self, transferred, target_train, fit):
        model = MultiTask(copy.deepcopy(transferred), [target_train], fit.setup.head)
        fit(Stage("target", model, [target_train], self.target))
        return model.task_model(0)


@hookimpl
def register_algorithms():
    return {"released_algorithm": ReleasedAlgorithmAlgorithm}
