"""Making an ordinary PyTorch model look the same to the rest of the package.

`adapt` tries a model on some rows to learn how it must be called. What it returns takes any number
of float rows, leaves them unchanged, and gives one tensor.
"""

from robust_transfer.adapter.calling import Adapted, Calling, fixed_rows, input_dtype
from robust_transfer.adapter.modules import private_copy, set_eval
from robust_transfer.adapter.precision import full_precision
from robust_transfer.adapter.probing import adapt

__all__ = [
    "Adapted",
    "Calling",
    "adapt",
    "fixed_rows",
    "full_precision",
    "input_dtype",
    "private_copy",
    "set_eval",
]
