"""Checked conversion of array arguments to float64."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from robust_transfer.theory.conditions import require

Floats = NDArray[np.float64]


def finite_array(values: ArrayLike, name: str) -> Floats:
    """Return `values` as float64, requiring every entry to be finite."""
    array = np.asarray(values, dtype=np.float64)
    require(bool(np.isfinite(array).all()), f"finite {name}")
    return array


def sign_array(values: ArrayLike, name: str) -> Floats:
    """Return `values` as float64, requiring -1 or +1 throughout so that 0/1 labels are caught."""
    array = np.asarray(values, dtype=np.float64)
    require(bool((np.abs(array) == 1).all()), f"{name} in {{-1, +1}}")
    return array
