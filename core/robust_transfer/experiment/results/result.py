"""What a run returns, prints with `--json`, and stores as `result.json`."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from robust_transfer.errors import require_format

FORMAT = 1


@dataclass(frozen=True)
class Result:
    run_id: str
    metrics: dict[str, float]
    bounds: list[dict[str, Any]] = field(default_factory=list)
    baselines: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For each label, its nested run's `run_id` and `metrics`."""
    warnings: list[str] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)
    """What the figures refer to: the task, the threat, the attacks, and the run's link."""

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, **_strict(asdict(self))}, indent=2, default=str)

    @classmethod
    def read(cls, path: Path) -> "Result":
        document = json.loads(path.read_bytes())
        require_format(document.get("format"), FORMAT, "The run's result")
        return cls(**{f.name: document[f.name] for f in fields(cls) if f.name in document})


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, Mapping):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
