"""A robust-transfer certifier. Its fields are its config keys."""

from dataclasses import dataclass

from robust_transfer import hookimpl
from robust_transfer.contracts import CertifyProblem, Enclosed
from robust_transfer.nn import Box, enclose, unknown_layers


@dataclass(frozen=True)
class ReleasedCertifierCertifier:
    """Bound each output by an interval, then combine the intervals."""

    def supports(self, model, threat):
        if unknown := unknown_layers(model):
            return f"it has no rule for {', '.join(unknown)}"
        return isinstance(threat, Enclosed)

    def lower_bounds(self, problem: CertifyProblem):
        outputs = enclose(problem.model, Box.around(problem.x, problem.threat))
        return outputs.smallest(problem.specification)


@hookimpl
def register_certifiers():
    return {"released_certifier": ReleasedCertifierCertifier}
