"""Writes results in the background, so that evaluation never waits for the disk."""

import threading
from collections import defaultdict
from itertools import groupby
from operator import itemgetter

from landscape_service.core.grid import Floats, Integers
from landscape_service.store.tallies import Tallies, TallyRows
from landscape_service.store.writable import WritableStore

FLUSH_SECONDS = 1.0
_FLUSH_POINTS = 1 << 21  # This many are written at once. Twice as many make `add` wait.


class Writer:
    """A thread that writes results. Those that arrive within a second are written together."""

    def __init__(self, store: WritableStore) -> None:
        self._store = store
        self._changed = threading.Condition()
        self._waiting: list[tuple[Integers, Floats]] = []
        self._partial: list[tuple[Tallies, TallyRows]] = []
        self._unwritten = 0
        self._closed = False
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._write_until_closed, name="writer", daemon=True)
        self._thread.start()

    def add(self, cells: Integers, values: Floats) -> None:
        """Queue the values [cells, metrics] of some cells.

        It blocks only while the disk is far behind.
        """
        with self._changed:
            self._waiting.append((cells, values))
            self._unwritten += len(cells)
            if self._unwritten >= _FLUSH_POINTS:
                self._changed.notify_all()
            self._changed.wait_for(lambda: self._unwritten < 2 * _FLUSH_POINTS or self._error)
        self.check()

    def add_partial(self, tallies: Tallies, rows: TallyRows) -> None:
        """Queue rows that were measured on a subset of the data."""
        with self._changed:
            self._partial.append((tallies, rows))
        self.check()

    def check(self) -> None:
        """Raise the error that stopped the thread, if there was one."""
        if self._error:
            raise self._error

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, *_: object) -> None:
        """Return once everything is stored."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._thread.join()
        self.check()

    def _write_until_closed(self) -> None:
        try:
            while not self._closed or self._waiting or self._partial:
                with self._changed:
                    self._changed.wait_for(
                        lambda: self._closed or self._unwritten >= _FLUSH_POINTS, FLUSH_SECONDS
                    )
                    results, self._waiting = self._waiting, []
                    partial, self._partial = self._partial, []
                for tallies, group in groupby(partial, itemgetter(0)):
                    tallies.append([rows for _, rows in group], self._store.guard)
                self._write(results)
        except BaseException as error:
            with self._changed:
                self._error = error
                self._changed.notify_all()

    def _write(self, results: list[tuple[Integers, Floats]]) -> None:
        """Store results, one chunk at a time."""
        by_chunk = defaultdict(list)
        for cells, values in results:
            for chunk, span in self._store.grid.runs(cells):
                by_chunk[chunk].append((cells[span], values[span]))
        for chunk, pieces in by_chunk.items():
            self._store.put(chunk, pieces)
            with self._changed:
                self._unwritten -= sum(len(cells) for cells, _ in pieces)
                self._changed.notify_all()
