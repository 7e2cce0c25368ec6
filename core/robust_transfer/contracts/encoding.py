"""What a dataset can tell those who use an exported model without this package."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from robust_transfer.contracts.data import Inputs


@runtime_checkable
class ExplainsEncoding(Protocol):
    """A dataset whose files need work before they become a model's inputs."""

    @staticmethod
    def explain_encoding(inputs: Inputs) -> Sequence[str]:
        """The steps from one raw example to one input, as sentences for `encoding.json`."""
