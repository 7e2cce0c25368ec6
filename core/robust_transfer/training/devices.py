"""A process's device and its place among the ranks."""

from robust_transfer.training.distributed import World

__all__ = ["World"]
