"""The slow imports of a run. The process that workers are forked from makes them once."""

import gc

import matplotlib.backends.backend_agg  # noqa: F401
import torch._dynamo  # noqa: F401 (an optimiser imports it on first use)

import robust_transfer.studies.sweeps.points
import robust_transfer.training.trainer  # noqa: F401
from robust_transfer.registry import discover
from robust_transfer.tracking.database import preload

preload()
discover()
gc.freeze()  # or each worker's first full collection would copy all of this memory
