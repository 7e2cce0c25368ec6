"""All that a run logs, appended to a file before it is sent, so that no crash loses it."""

import json
import threading
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from robust_transfer.errors import require_format

FORMAT = 1


@dataclass
class Outbox:
    """What the store has not taken yet."""

    params: list[tuple[str, str]] = field(default_factory=list)
    tags: list[tuple[str, str]] = field(default_factory=list)
    metrics: list[tuple[str, float, int, int]] = field(default_factory=list)
    """Key, value, time and step."""

    def __bool__(self) -> bool:
        return bool(self.params or self.tags or self.metrics)


class Journal:
    """One JSON object a line. Reading them in order gives the state."""

    def __init__(self, file: Path) -> None:
        self._file, self._guard = file, threading.Lock()
        self._unwritten: deque[str] = deque()
        self.outbox = Outbox()
        self.notes: dict[str, Any] = {}
        """The latest `status`, and for a run that began offline, how to `create` it."""
        self.params: set[str] = set()
        self.points: dict[tuple[str, int], float] = {}
        if not file.exists():
            self.add(format=FORMAT)
            return
        for line in file.read_bytes().splitlines():
            try:
                entry = json.loads(line)
            except ValueError:  # cut short by a crash
                continue
            if "format" in entry:
                require_format(entry["format"], FORMAT, str(file))
            self._apply(entry)

    def add(self, **entry: Any) -> None:
        with self._guard:
            self._apply(entry)
            self._unwritten.append("\n" + json.dumps(entry))
            with suppress(OSError):  # on a full disk the queue in memory can still reach a server
                while self._unwritten:
                    with self._file.open("a", encoding="utf-8") as file:
                        file.write(self._unwritten[0])
                    self._unwritten.popleft()

    def _apply(self, entry: dict[str, Any]) -> None:
        for name, value in entry.items():
            if name == "sent":
                for queue, count in value.items():
                    del getattr(self.outbox, queue)[:count]
            elif name in ("params", "tags", "metrics"):
                getattr(self.outbox, name).extend(map(tuple, value))
            else:
                self.notes[name] = value
        self.params.update(key for key, _ in entry.get("params", ()))
        self.points.update({(key, step): v for key, v, _, step in entry.get("metrics", ())})
