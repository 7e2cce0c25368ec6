"""A run that is ready to start."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from robust_transfer.auxiliary import Library
from robust_transfer.config.layers import Layer
from robust_transfer.config.schema import Config
from robust_transfer.contracts import ClaimsResults, RunOutline, Setup, Tasks
from robust_transfer.registry import Registry


@dataclass(frozen=True, eq=False)
class Job:
    """The checked config, with its data and its components."""

    config: Config
    layer: Layer
    """The settings as the user gave them."""
    tasks: Tasks
    setup: Setup
    registry: Registry
    warnings: tuple[str, ...] = ()
    baselines: Mapping[str, "Job"] = field(default_factory=dict)
    library: Library = field(default_factory=Library)
    """The auxiliary models, and what is known of them."""
    threat_saw_target: bool = False
    """Whether the threat's settings may depend on the target's training rows."""

    def outline(self, facts: Mapping[str, Any] | None = None) -> RunOutline:
        algorithm = self.config.algorithm
        return RunOutline(
            algorithm=self.registry.name_of(algorithm),
            setup=self.setup,
            kind=self.tasks.train.kind,
            sources=len(self.tasks.sources),
            delta=self.config.evaluation.delta,
            tolerance=self.config.evaluation.tolerance,
            sampling=self.tasks.sampling,
            facts=facts or {},
            shape=self.tasks.train.shape,
            claims=frozenset(algorithm.claims if isinstance(algorithm, ClaimsResults) else ()),
            held_out_tasks=len(self.tasks.held_out_tasks),
        )
