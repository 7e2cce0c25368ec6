"""Inputs that stay where they are stored, and are read a batch at a time."""

from robust_transfer.lazy.rows import LazyRows, NotInMemory, RowSource
from robust_transfer.lazy.sources import ArrayRows, DatasetRows

__all__ = ["ArrayRows", "DatasetRows", "LazyRows", "NotInMemory", "RowSource"]
