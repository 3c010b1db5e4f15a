"""A live bar on a terminal, and a plain line now and then anywhere else."""

import logging
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, TextColumn
from rich.progress import Progress as Bar

from landscape_service.console.units import duration, per_second

_LINE_SECONDS = 10.0  # Between plain lines.
_RATE_SECONDS = 30.0  # The rate is averaged over this long.
_SILENT_SECONDS = 2.0  # A shorter activity is not announced.
_REMINDER_SECONDS = 20.0  # Between reminders of a long one.

log = logging.getLogger(__name__)
_outer = threading.Lock()  # Held while `outer_progress` shows.


class Progress:
    """Counts finished work, and shows it with its rate and the time that is left."""

    def __init__(self, unit: str = "points", bar: Bar | None = None) -> None:
        self._unit = unit
        self._bar = bar
        self._task = bar.add_task("") if bar else None
        self._done = 0
        self._total = 0
        self.stage = ""
        self._counted = 0  # Over all stages, for the rate.
        self._history: deque[tuple[float, int]] = deque()
        self._last_line = time.monotonic()

    def begin(self, done: int, total: int, stage: str = "") -> None:
        """Start a stage, of whose `total` units `done` are finished already."""
        self._done = done
        self._total = total
        self.stage = stage

    def advance(self, count: int) -> None:
        self._done += count
        self._counted += count

    def show(self, workers: int | None = None) -> None:
        """Update the bar, or log a line if one is due."""
        now = time.monotonic()
        if workers != 0:
            self._history.append((now, self._counted))
        while len(self._history) > 2 and self._history[1][0] < now - _RATE_SECONDS:
            self._history.popleft()
        if self._bar and self._task is not None:
            self._bar.update(
                self._task, total=self._total, completed=self._done, description=self._text(workers)
            )
        else:
            self._print(self._text(workers), now)

    def _print(self, text: str, now: float) -> None:
        """Log a line, unless the last one is recent."""
        if now - self._last_line > _LINE_SECONDS:
            self._last_line = now
            log.info("%s", text)

    @property
    def rate(self) -> float | None:
        """Units a second, lately. None until some have been finished."""
        if len(self._history) < 2:
            return None
        (start, before), (end, after) = self._history[0], self._history[-1]
        return (after - before) / (end - start) if after > before else None

    @property
    def seconds_left(self) -> float | None:
        """For the rest of this stage, at that rate."""
        rate = self.rate
        return max(1, round((self._total - self._done) / rate)) if rate else None

    def _text(self, workers: int | None) -> str:
        """The line to show: the stage, the count, the rate, the time left and the workers."""
        parts = [self.stage, f"{self._done:,} of {self._total:,} {self._unit}"]
        if (rate := self.rate) and self.seconds_left:
            parts += [per_second(rate, self._unit), f"{duration(self.seconds_left)} left"]
        if workers is not None:
            parts.append("1 worker" if workers == 1 else f"{workers} workers")
        return ", ".join(filter(None, parts))


class _NotebookProgress(Progress):
    """A line that rewrites itself, which needs no widgets."""

    _width = 0

    def _print(self, text: str, now: float) -> None:
        if now - self._last_line > 1:
            self._last_line = now
            self._width = max(self._width, len(text))
            print(f"\r{text:<{self._width}}", end="", flush=True)

    def clear(self) -> None:
        if self._width:
            print(f"\r{'':<{self._width}}\r", end="", flush=True)


@contextmanager
def progress_display(unit: str = "points") -> Iterator[Progress]:
    """Show progress in the way that suits stderr: a bar, a notebook's line, or logged lines."""
    console = Console(stderr=True)
    if _outer.locked() or not (console.is_terminal or console.is_jupyter):
        yield Progress(unit)
    elif console.is_jupyter:
        line = _NotebookProgress(unit)
        yield line
        line.clear()
    else:
        columns = BarColumn(bar_width=20), TextColumn("{task.description}", markup=False)
        with Bar(*columns, console=console, transient=True, refresh_per_second=4) as bar:
            yield Progress(unit, bar)


@contextmanager
def outer_progress(unit: str) -> Iterator[Progress]:
    """Show the progress of a whole run. Meanwhile any other progress is shown as plain lines."""
    with progress_display(unit) as progress, _outer:
        yield progress


@contextmanager
def announced(activity: str) -> Iterator[None]:
    """Say what is going on if it takes over two seconds, and again while it lasts."""
    is_over = threading.Event()
    started = time.monotonic()

    def report() -> None:
        if is_over.wait(_SILENT_SECONDS):
            return
        log.info("%s...", activity)
        while not is_over.wait(_REMINDER_SECONDS):
            log.info("%s, for %s now...", activity, duration(time.monotonic() - started))

    threading.Thread(target=report, daemon=True).start()
    try:
        yield
    finally:
        is_over.set()
