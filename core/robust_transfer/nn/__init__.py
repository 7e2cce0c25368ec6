"""Layers that can be stored as a graph and certified, and the functions that walk them."""

from robust_transfer.nn.graph import UnknownLayer, chain, is_affine, unknown_layers
from robust_transfer.nn.interval import Box, enclose, interval_lower_bounds
from robust_transfer.nn.layers import CustomLeaf, Frozen, Normalize, Opaque, Sum
from robust_transfer.nn.multitask import MultiTask
from robust_transfer.nn.norms import limit_layer_norms, lipschitz_bound, operator_norm
from robust_transfer.nn.tracing import as_graph

__all__ = [
    "Box",
    "CustomLeaf",
    "Frozen",
    "MultiTask",
    "Normalize",
    "Opaque",
    "Sum",
    "UnknownLayer",
    "as_graph",
    "chain",
    "enclose",
    "interval_lower_bounds",
    "is_affine",
    "limit_layer_norms",
    "lipschitz_bound",
    "operator_norm",
    "unknown_layers",
]
