"""The driver's loop: keeps every worker fed, and redoes what is lost. It knows nothing of Ray."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from landscape_service.core.errors import RunError, WrongWorker, listed
from landscape_service.core.grid import Integers
from landscape_service.workers.backlog import Backlog, Tile
from landscape_service.workers.pool import Done, Lost, Pool, Ready
from landscape_service.workers.tiling import QUEUE_DEPTH, TILE_SECONDS, Speed, tile_size

_STRAGGLER_SECONDS = 3.0
_LARGEST_TILE = 1 << 20
_MOST_FATAL_POINTS = 10
_MOST_FAILED_SETUPS = 6

log = logging.getLogger(__name__)

Call = tuple[Any, ...]
"""A function that takes a worker, and then its other arguments."""


class WorkersDied(RunError):
    """Some work killed every worker that took it."""


@dataclass(eq=False)
class Computation:
    """What to compute for each tile. It may be run many times."""

    call: Callable[[Tile], Call]
    setup: Callable[[], Call] | None = None
    """Each worker runs this first. It may return a `WrongWorker`, which is then not used."""
    on_setup: Callable[[Any], Speed] = lambda _: Speed()
    batches: int = 1
    """Into how many parts a point can be cut. Their results are added."""
    largest_tile: int = _LARGEST_TILE
    points_to_follow: int = 0
    """Like work that comes after this, and is worth asking for nodes now."""
    speeds: dict[int, Speed] = field(default_factory=dict)
    fatal: dict[int, str] = field(default_factory=dict)
    """The cells that kept killing their workers, with the last cause."""
    describe: Callable[[int], str] | None = None

    def give_up(self) -> WorkersDied:
        where = outcome = ""
        if describe := self.describe:
            where = (
                f" at {listed((f'({describe(cell)})' for cell in self.fatal), _MOST_FATAL_POINTS)}"
            )
            outcome = "These points are left unmeasured, and what else was measured is stored. "
        return WorkersDied(
            f"Workers kept dying{where}: {next(iter(self.fatal.values()))}\n{outcome}Fix the "
            "cause, such as too little memory, and run the job again."
        )


@dataclass
class _Worker:
    queue: deque[tuple[Computation, Tile | None]] = field(default_factory=deque)
    """A setup has no tile."""
    since: float = 0.0
    """When it began the first of these."""
    last_cell: int | None = None
    """The point whose weights it still holds."""


class Scheduler:
    def __init__(self, pool: Pool, retries: int, most_workers: int) -> None:
        self._pool, self._retries, self._most_workers = pool, retries, most_workers
        self._workers: dict[int, _Worker] = {}
        self._now, self._backlog = Computation(lambda _: ()), Backlog()
        self._out: set[Tile] = set()
        self._failed_setups = 0
        self._trusted: set[int] = set()
        self._wrong: list[WrongWorker] = []
        self.on_tick: Callable[[int], None] = lambda _: None
        """Called often, with the number of workers."""

    @property
    def workers(self) -> int:
        """Those that are ready, or soon will be."""
        return max(1, len(self._workers) + self._pool.starting)

    @property
    def ready(self) -> int:
        return max(1, len(self._workers))

    def run(
        self, computation: Computation, cells: Iterable[Integers], count: int, last: bool = False
    ) -> Iterator[tuple[Integers, Any]]:
        """Each cell's result, once. With `last`, workers are let go as the work runs out."""
        self._now, self._out = computation, set()
        self._backlog = Backlog(cells, count, computation.batches)
        while self._backlog or self._out:
            self._feed()
            self._resize(last)
            for event in self._pool.poll(0.2):
                if isinstance(event, Ready):
                    self._workers[event.worker] = _Worker()
                elif isinstance(event, Done):
                    yield from self._finish(event)
                else:
                    self._recover(event)
            if len(computation.fatal) >= _MOST_FATAL_POINTS:
                raise computation.give_up()
            self._require_agreement()
            self.on_tick(len(self._workers))

    def _feed(self) -> None:
        for depth in range(QUEUE_DEPTH):
            for number, worker in self._workers.items():
                if not self._backlog or len(worker.queue) > depth:
                    continue
                if number not in self._now.speeds and self._now.setup:
                    if not worker.queue:
                        self._assign(number, None, self._now.setup())
                # The last points wait for whoever is free first.
                elif not depth or self._backlog.points > len(self._workers):
                    speed = self._now.speeds.setdefault(number, Speed())
                    waiting, largest = self._backlog.points, self._now.largest_tile
                    size = tile_size(speed, waiting, self.workers, largest)
                    tile = self._backlog.take(size, speed.group_starts)
                    self._out.add(tile)
                    self._assign(number, tile, self._now.call(tile))
        if not self._backlog:
            self._duplicate_stragglers()

    def _assign(self, number: int, tile: Tile | None, call: Call) -> None:
        worker = self._workers[number]
        if not worker.queue:
            worker.since = time.monotonic()
        worker.queue.append((self._now, tile))
        self._pool.submit(number, *call)

    def _holders(self, tile: Tile) -> int:
        return sum((self._now, tile) in worker.queue for worker in self._workers.values())

    def _is_late(self, number: int) -> bool:
        worker, speed = self._workers[number], self._now.speeds.get(number)
        if not (worker.queue and speed and (tile := worker.queue[0][1])):
            return False
        expected = speed.fixed_seconds + speed.seconds_per_point * self._backlog.size(tile)
        spent = time.monotonic() - worker.since
        return spent > 3 * expected and spent > _STRAGGLER_SECONDS

    def _duplicate_stragglers(self) -> None:
        idle = [number for number, worker in self._workers.items() if not worker.queue]
        late = filter(self._is_late, self._workers) if idle else ()
        for _, tile in [entry for number in late for entry in self._workers[number].queue]:
            if idle and tile and tile in self._out and self._holders(tile) == 1:
                if (spare := idle.pop()) in self._now.speeds or not self._now.setup:
                    self._assign(spare, tile, self._now.call(tile))
                else:
                    self._assign(spare, None, self._now.setup())

    def _resize(self, last: bool) -> None:
        now, useful = self._now, self._most_workers
        costs = [s.seconds_per_point for s in now.speeds.values() if s.seconds_per_point > 0]
        work = (self._backlog.points + now.points_to_follow) * min(costs, default=0.0)
        if last:
            idle = [number for number, worker in self._workers.items() if not worker.queue]
            for number in idle[1:]:  # One spare stays, to take over from a straggler.
                del self._workers[number]
                self._pool.dismiss(number)
            parts = min(self._backlog.points * now.batches, work / TILE_SECONDS)
            waiting = math.ceil(max(self._backlog.points, parts, bool(self._backlog)))
            useful = waiting + len(self._out) + 1
        self._pool.expect(useful, work)

    def _finish(self, done: Done) -> list[tuple[Integers, Any]]:
        worker = self._workers[done.worker]
        (computation, tile), worker.since = worker.queue.popleft(), time.monotonic()
        if isinstance(done.result, WrongWorker):
            log.warning("%s Its results will not be used.", done.result)
            self._wrong.append(done.result)
            del self._workers[done.worker]
            self._pool.dismiss(done.worker, keep_place=True)
        elif tile is None:
            computation.speeds[done.worker] = computation.on_setup(done.result)
            self._trusted.add(done.worker)
            self._failed_setups = 0
        elif computation is self._now:
            self._learn_speed(done, tile)
            if tile in self._out:
                self._out.remove(tile)
                return self._backlog.completed(tile, done.result)
        return []

    def _learn_speed(self, done: Done, tile: Tile) -> None:
        worker, speeds = self._workers[done.worker], self._now.speeds
        speed, size = speeds.get(done.worker, Speed()), self._backlog.size(tile)
        if tile.batches:
            has_formed_weights = worker.last_cell != tile.cells[0]
            on_data = done.seconds - (speed.fixed_seconds if has_formed_weights else 0)
            cost = speed.fixed_seconds + max(on_data, done.seconds / 4) / size
        else:
            cost = done.seconds / (math.ceil(size / speed.points_per_call) * speed.points_per_call)
        speeds[done.worker], worker.last_cell = speed.updated(cost), int(tile.cells[-1])

    def _require_agreement(self) -> None:
        """The first worker sets the standard, so it must not be outvoted."""
        if not self._wrong or len(self._wrong) < len(self._trusted) or self._pool.starting:
            return
        if not any(tile is None for worker in self._workers.values() for _, tile in worker.queue):
            raise RunError(
                f"{self._wrong[-1]}\nAs many workers disagree as agree, so neither side can be "
                "trusted. Remove the nodes that are at fault, and run the job again."
            )

    def _recover(self, lost: Lost) -> None:
        log.warning("Lost a worker (%s). Its unfinished work will be redone.", lost.cause)
        for place, (_, tile) in enumerate(self._workers.pop(lost.worker).queue):
            if tile is None:
                self._failed_setups += 1
            if tile is None or tile not in self._out or self._holders(tile):
                continue
            self._out.remove(tile)
            if (cell := int(tile.cells[0])) in self._now.fatal:
                continue
            if place:  # It had not been started.
                self._backlog.give_back(tile)
            elif len(tile.cells) == 1 and tile.worker_deaths >= self._retries:
                self._now.fatal[cell] = lost.cause
                self._backlog.abandon(cell)
            else:
                self._backlog.give_back_in_parts(tile)
        if self._failed_setups >= _MOST_FAILED_SETUPS + 2 * len(self._workers):
            raise RunError(f"Workers keep dying as they prepare: {lost.cause}")
