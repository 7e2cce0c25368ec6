"""The slow imports of a run. The process that workers are forked from makes them once."""

import torch._dynamo  # noqa: F401 (an optimiser imports it on first use)

import robust_transfer.experiment
import robust_transfer.tracking.store  # noqa: F401
from robust_transfer.registry import discover

discover()
