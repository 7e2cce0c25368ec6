"""Progress on stderr: a bar on a terminal, and one line for each step elsewhere."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console
from rich.markup import escape


class Progress:
    def __init__(self, bars: progress.Progress | None = None) -> None:
        self._bars = bars
        self._current: tuple[str, progress.TaskID] | None = None

    def say(self, line: str) -> None:
        if self._bars:
            self._bars.console.print(line, markup=False, highlight=False, soft_wrap=True)

    def show(self, label: str, done: int = 0, total: int | None = None) -> None:
        """Report on one step. A new label ends the step before it."""
        if self._bars is None:
            return
        if self._current is None or self._current[0] != label:
            if self._current:
                self._bars.update(self._current[1], total=1, completed=1)
            self._current = (label, self._bars.add_task(escape(label), total=total))
            if self._bars.disable:
                self.say(label)
        self._bars.update(self._current[1], completed=done, total=total)


@contextmanager
def showing(enabled: bool) -> Iterator[Progress]:
    if not enabled:
        yield Progress()
        return
    console = Console(stderr=True)
    columns = (
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
    )
    bars = progress.Progress(
        *columns,
        console=console,
        transient=True,
        refresh_per_second=4,
        disable=not console.is_terminal,
    )
    with bars:
        yield Progress(bars)
