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
    """What a run measured. `run --json` prints it, and the run stores it as `result.json`."""

    run_id: str
    """The id of the MLflow run, which `load`, `predict` and `resume` take."""
    metrics: dict[str, float]
    """Each metric by its name, such as `target/test/attacked_error`. One that was not computed is
    absent."""
    bounds: list[dict[str, Any]] = field(default_factory=list)
    """One record for each bound, with its value, its terms and the measurement that it bounds."""
    baselines: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For each baseline's label, the `run_id` and `metrics` of its nested run."""
    warnings: list[str] = field(default_factory=list)
    """Sentences about anything that makes the figures doubtful."""
    details: dict[str, Any] = field(default_factory=dict)
    """What the figures refer to: the task, the threat, the attacks, and the run's link."""

    def to_json(self) -> str:
        """The text of `result.json`. NaN and infinity become null."""
        return json.dumps({"format": FORMAT, **_strict(asdict(self))}, indent=2, default=str)

    @classmethod
    def read(cls, path: Path) -> "Result":
        """Read a `result.json` file, given as a `Path`."""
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
