"""Trained models from outside a run, made to take the target's inputs and give its outputs."""

from robust_transfer.auxiliary.library import Library, gather

__all__ = ["Library", "gather"]
