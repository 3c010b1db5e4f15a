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

from landscape_service.console.units import duration

_LINE_SECONDS = 10.0
_RATE_SECONDS = 30.0
_SILENT_SECONDS = 2.0
_REMINDER_SECONDS = 20.0

log = logging.getLogger(__name__)
_outer = threading.Lock()


class Progress:
    def __init__(self, unit: str = "points", bar: Bar | None = None) -> None:
        self._unit, self._bar = unit, bar
        self._task = bar.add_task("") if bar else None
        self._done, self._total, self._stage = 0, 0, ""
        self._counted = 0
        self._history: deque[tuple[float, int]] = deque()
        self._last_line = time.monotonic()

    def begin(self, done: int, total: int, stage: str = "") -> None:
        self._done, self._total, self._stage = done, total, stage

    def advance(self, count: int) -> None:
        self._done += count
        self._counted += count

    def show(self, workers: int | None = None) -> None:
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
        if now - self._last_line > _LINE_SECONDS:
            self._last_line = now
            log.info("%s", text)

    def _text(self, workers: int | None) -> str:
        parts = [self._stage, f"{self._done:,} of {self._total:,} {self._unit}"]
        if len(self._history) > 1:
            (start, before), (end, after) = self._history[0], self._history[-1]
            if after > before:
                rate = (after - before) / (end - start)
                parts.append(f"{rate:,.{0 if rate >= 100 else 2}f} {self._unit}/s")
                parts.append(f"{duration(max(1, round((self._total - self._done) / rate)))} left")
        if workers is not None:
            parts.append(f"{workers} worker{'s' * (workers != 1)}")
        return ", ".join(filter(None, parts))


class _NotebookProgress(Progress):
    """A line that rewrites itself, which needs no widgets."""

    _width = 0

    def _print(self, text: str, now: float) -> None:
        if now - self._last_line > 1:
            self._last_line, self._width = now, max(self._width, len(text))
            print(f"\r{text:<{self._width}}", end="", flush=True)

    def clear(self) -> None:
        if self._width:
            print(f"\r{'':<{self._width}}\r", end="", flush=True)


@contextmanager
def progress_display(unit: str = "points") -> Iterator[Progress]:
    console = Console(stderr=True)
    if _outer.locked() or not (console.is_terminal or console.is_jupyter):
        yield Progress(unit)
    elif console.is_jupyter:
        yield (line := _NotebookProgress(unit))
        line.clear()
    else:
        columns = BarColumn(bar_width=20), TextColumn("{task.description}", markup=False)
        with Bar(*columns, console=console, transient=True, refresh_per_second=4) as bar:
            yield Progress(unit, bar)


@contextmanager
def outer_progress(unit: str) -> Iterator[Progress]:
    """While it shows, any other is plain lines."""
    with progress_display(unit) as progress, _outer:
        yield progress


@contextmanager
def announced(activity: str) -> Iterator[None]:
    """Says what is going on if it takes over two seconds, and again while it lasts."""
    is_over, started = threading.Event(), time.monotonic()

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
