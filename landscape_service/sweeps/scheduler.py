"""The driver's loop: keeps every worker fed, and redoes what is lost."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from landscape_service.console.progress import Progress
from landscape_service.core.errors import RunError, listed
from landscape_service.core.grid import Floats, Grid, Integers
from landscape_service.sweeps.backlog import Backlog, Tile
from landscape_service.sweeps.pool import Done, Lost, Pool, Ready

TILE_SECONDS = 1.5
PATIENCE_SECONDS = 30.0
_SHORTEST_TILE_SECONDS = 0.02
_STRAGGLER_SECONDS = 3.0
_LARGEST_TILE = 1 << 20
_QUEUE_DEPTH = 2
_MOST_FATAL_POINTS = 10

log = logging.getLogger(__name__)


@dataclass
class _Worker:
    seconds_per_point: float
    points_per_call: int
    tiles: deque[Tile] = field(default_factory=deque)
    since: float = 0.0
    """When it began the first of its tiles."""

    def is_late(self, factor: float, least: float) -> bool:
        expected = self.seconds_per_point * len(self.tiles[0].cells)
        return time.monotonic() - self.since > max(least, factor * expected)


class Driver:
    def __init__(
        self,
        pool: Pool,
        grid: Grid,
        retries: int,
        progress: Progress,
        on_ready: Callable[[Ready], None],
        on_tick: Callable[[], None],
    ) -> None:
        self._pool, self._grid, self._retries, self._progress = pool, grid, retries, progress
        self._on_ready, self._on_tick = on_ready, on_tick
        self._workers: dict[int, _Worker] = {}
        self._backlog = Backlog()
        self._out: set[Tile] = set()
        self.fatal: dict[int, str] = {}
        """The cells that kept killing their workers, with the last cause."""

    def measure(
        self,
        cells: Iterable[Integers],
        count: int,
        deliver: Callable[[Integers, Floats], None],
        last: bool = False,
    ) -> None:
        """Deliver each cell's values once. With `last`, workers are let go as the work runs out."""
        self._backlog = Backlog(cells, count)
        while self._backlog or self._out:
            self._feed()
            self._resize(last)
            events = self._pool.poll(0.2)
            # Straight after a poll, so that a pause of the driver is not blamed on the workers.
            self._end_frozen_workers(heard={event.worker for event in events})
            for event in events:
                if isinstance(event, Ready):
                    self._workers[event.worker] = _Worker(
                        event.seconds_per_point, event.points_per_call
                    )
                    self._on_ready(event)
                elif isinstance(event, Done):
                    self._finish(event, deliver)
                else:
                    self._recover(event)
            self._progress.show(len(self._workers))
            self._on_tick()

    def require_no_fatal_points(self) -> None:
        if self.fatal:
            points = listed(
                (f"({self._grid.describe(cell)})" for cell in self.fatal), _MOST_FATAL_POINTS
            )
            raise RunError(
                f"Workers kept dying at {points}: {next(iter(self.fatal.values()))}\nThese points "
                "are left unmeasured, and what else was measured is stored. Fix the cause, such "
                "as too little memory, and run the job again."
            )

    def _feed(self) -> None:
        for depth in range(_QUEUE_DEPTH):
            for number, worker in self._workers.items():
                # The last points wait for whoever is free first.
                has_room = len(worker.tiles) <= depth and (
                    not depth or self._backlog.count > len(self._workers)
                )
                if self._backlog and has_room:
                    self._assign(number, self._backlog.take(self._tile_size(worker)))
        if not self._backlog:
            self._duplicate_stragglers()

    def _tile_size(self, worker: _Worker) -> int:
        cost, unit = max(worker.seconds_per_point, 1e-9), worker.points_per_call
        # Shrinking tiles let the workers end together.
        share = self._backlog.count / (2 * _QUEUE_DEPTH * len(self._workers))
        size = min(TILE_SECONDS / cost, max(share, _SHORTEST_TILE_SECONDS / cost), _LARGEST_TILE)
        return max(1, int(size // unit)) * unit

    def _assign(self, number: int, tile: Tile) -> None:
        worker = self._workers[number]
        if not worker.tiles:
            worker.since = time.monotonic()
        worker.tiles.append(tile)
        self._out.add(tile)
        self._pool.submit(number, tile.cells)

    def _holders(self, tile: Tile) -> int:
        return sum(tile in worker.tiles for worker in self._workers.values())

    def _duplicate_stragglers(self) -> None:
        idle = [number for number, worker in self._workers.items() if not worker.tiles]
        late = [w for w in self._workers.values() if w.tiles and w.is_late(3, _STRAGGLER_SECONDS)]
        for tile in [tile for worker in late for tile in worker.tiles]:
            if idle and tile in self._out and self._holders(tile) == 1:
                self._assign(idle.pop(), tile)

    def _resize(self, last: bool) -> None:
        costs = [worker.seconds_per_point for worker in self._workers.values()]
        work = self._backlog.count * min(costs, default=0.0)
        if not last:
            self._pool.expect(self._grid.size, work)
            return
        # One spare stays, to take over from a straggler.
        useful = max(self._backlog.count, bool(self._backlog)) + len(self._out) + 1
        idle = [number for number, worker in self._workers.items() if not worker.tiles]
        for number in idle[1:]:
            del self._workers[number]
            self._pool.dismiss(number)
        self._pool.expect(useful, work)

    def _finish(self, done: Done, deliver: Callable[[Integers, Floats], None]) -> None:
        worker = self._workers[done.worker]
        tile, worker.since = worker.tiles.popleft(), time.monotonic()
        calls = math.ceil(len(tile.cells) / worker.points_per_call)
        cost = done.seconds / (calls * worker.points_per_call)
        # Quick to believe that points have become dearer, since long tiles risk more in a kill.
        worker.seconds_per_point = max(cost, math.sqrt(cost * worker.seconds_per_point))
        if tile in self._out:
            self._out.remove(tile)
            deliver(tile.cells, done.values)
            self._progress.advance(len(tile.cells))

    def _end_frozen_workers(self, heard: set[int]) -> None:
        for number, worker in list(self._workers.items()):
            if worker.tiles and number not in heard:
                # A point may really be slow, so it gets longer each time.
                allowance = 4 ** worker.tiles[0].losses
                if worker.is_late(10 * allowance, PATIENCE_SECONDS * allowance):
                    self._pool.dismiss(number)
                    self._recover(Lost(number, "it stopped answering"))

    def _recover(self, lost: Lost) -> None:
        log.warning("Lost a worker (%s). Its unfinished points will be redone.", lost.cause)
        for place, tile in enumerate(self._workers.pop(lost.worker).tiles):
            if tile not in self._out or self._holders(tile):
                continue
            self._out.remove(tile)
            if place:  # It had not been started.
                self._backlog.give_back(tile)
            elif len(tile.cells) == 1 and tile.losses >= self._retries:
                self.fatal[int(tile.cells[0])] = lost.cause
            else:
                self._backlog.give_back_in_parts(tile)
        if len(self.fatal) >= _MOST_FATAL_POINTS:
            self.require_no_fatal_points()
