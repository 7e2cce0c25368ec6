"""Layers that can be stored and certified, and functions that bound a model made of them."""

from robust_transfer.nn.graph import UnknownLayer, chain, is_affine, unknown_layers
from robust_transfer.nn.interval import Box, enclose, interval_lower_bounds
from robust_transfer.nn.layers import CustomLeaf, Frozen, Normalize, Opaque, Sum
from robust_transfer.nn.multitask import MultiTask
from robust_transfer.nn.norms import limit_layer_norms, lipschitz_bound
from robust_transfer.nn.relaxations import Lines
from robust_transfer.nn.rules.base import AffineRule, LayerRule
from robust_transfer.nn.rules.elementwise import Curve, ElementwiseRule
from robust_transfer.nn.rules.weighted import operator_norm
from robust_transfer.nn.tracing import as_graph

__all__ = [
    "AffineRule",
    "Box",
    "Curve",
    "CustomLeaf",
    "ElementwiseRule",
    "Frozen",
    "LayerRule",
    "Lines",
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
