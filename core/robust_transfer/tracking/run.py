"""One run being written. Everything is kept on disk or in a queue until the store has taken it."""

import json
import logging
import math
import re
import shutil
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag

from robust_transfer.errors import require_format
from robust_transfer.tracking.location import redact

FORMAT = 1
FLUSH_SECONDS = 5.0
_log = logging.getLogger("robust_transfer")


@dataclass
class Outbox:
    """What the store has not taken yet."""

    params: dict[str, str] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)
    metrics: list[tuple[str, float, int, int]] = field(default_factory=list)
    status: str | None = None


def safe_key(key: str) -> str:
    """MLflow takes only short keys of a few kinds of character."""
    return re.sub(r"[^\w\-./ ]", "_", key)[:250]


def _text(value: Any, limit: int) -> str:
    return redact(value if isinstance(value, str) else json.dumps(value))[:limit]


class TrackedRun:
    def __init__(self, client: MlflowClient, run_id: str, folder: Path, link: str = "") -> None:
        self.client, self.id, self.folder, self.link = client, run_id, folder, link
        self.artifacts = folder / "artifacts"
        """Files put here reach the store when the run ends."""
        self.artifacts.mkdir(parents=True, exist_ok=True)
        self.outbox = Outbox()
        self._flushed = time.monotonic()

    def log_params(self, params: Mapping[str, Any]) -> None:
        self.outbox.params.update({safe_key(k): _text(v, 6000) for k, v in params.items()})

    def set_tags(self, tags: Mapping[str, Any]) -> None:
        self.outbox.tags.update({safe_key(k): _text(v, 5000) for k, v in tags.items()})

    def log_metrics(self, metrics: Mapping[str, float], step: int = 0) -> None:
        """Queue the finite values. MLflow would store infinity as a number that looks real."""
        now = int(time.time() * 1000)
        finite = ((key, value) for key, value in metrics.items() if math.isfinite(value))
        self.outbox.metrics += [(safe_key(key), value, now, step) for key, value in finite]
        if time.monotonic() - self._flushed > FLUSH_SECONDS:
            self.flush()

    def flush(self) -> bool:
        """Try to send the queue. A store that is down costs nothing but a later try."""
        try:
            self._send()
        except Exception as error:
            _log.debug("The store did not answer: %s", redact(str(error)))
            return False
        finally:
            self._flushed = time.monotonic()
        return True

    def _send(self) -> None:
        box = self.outbox
        while box.params or box.tags or box.metrics:
            params, tags = list(box.params.items())[:100], list(box.tags.items())[:100]
            self.client.log_batch(
                self.id,
                [Metric(*row) for row in box.metrics[:800]],
                [Param(*pair) for pair in params],
                [RunTag(*pair) for pair in tags],
            )
            box.params, box.tags = (dict(list(d.items())[100:]) for d in (box.params, box.tags))
            del box.metrics[:800]

    def end(self, status: str) -> None:
        """Send everything and set the status. If that fails, the next command sends it."""
        self.outbox.status = status
        try:
            self._send()
            self.client.log_artifacts(self.id, str(self.artifacts))
            self.client.set_terminated(self.id, status)
        except Exception as error:
            document = {"format": FORMAT, **asdict(self.outbox)}
            (self.folder / "outbox.json").write_text(json.dumps(document), encoding="utf-8")
            _log.warning(
                "The store did not take run %s (%s). It is safe in %s, and the next command that "
                "reaches the store will send it.",
                *(self.id, redact(str(error))[:200], self.folder),
            )
            return
        (self.folder / "outbox.json").unlink(missing_ok=True)
        if status == "FINISHED":  # an unfinished run keeps its checkpoints
            shutil.rmtree(self.folder)


def deliver_waiting(client: MlflowClient, work: Path) -> None:
    """Send what earlier runs could not."""
    for file in sorted(work.glob("*/outbox.json")):
        document = json.loads(file.read_bytes())
        require_format(document.pop("format", None), FORMAT, str(file))
        run = TrackedRun(client, file.parent.name, file.parent)
        run.outbox = Outbox(**document)
        run.end(document["status"])
