"""The driver's loop: keeps every worker fed, and redoes what is lost. It knows nothing of Ray."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from landscape_service.core.errors import RunError, WrongWorker, listed
from landscape_service.core.grid import Integers
from landscape_service.workers.backlog import Backlog, Tile, TileResult
from landscape_service.workers.pool import Done, Lost, Pool, Ready, Request
from landscape_service.workers.tiling import QUEUE_DEPTH, TILE_SECONDS, Speed, tile_size

_POLL_SECONDS = 0.2
_STRAGGLER_SECONDS = 3.0
_STRAGGLER_FACTOR = 3  # Times the expected duration of its tile.
_LEAST_SHARE_ON_DATA = 0.25  # Of a range's time, in case its fixed cost was overestimated.
_LARGEST_TILE = 1 << 20
_MOST_FATAL_POINTS = 10
_MOST_FAILED_SETUPS = 6

log = logging.getLogger(__name__)

Result = TypeVar("Result")
Prepared = TypeVar("Prepared")


class WorkersDied(RunError):
    """Some work killed every worker that took it."""


@dataclass(frozen=True)
class Setup(Generic[Prepared]):
    """What each worker runs before its first tile. One that returns a `WrongWorker` is not used."""

    request: Callable[[], Request[Prepared | WrongWorker]]
    speed_of: Callable[[Prepared], Speed] = lambda _: Speed()


@dataclass(eq=False)
class Computation(Generic[Result]):
    """What to compute for each tile. It may be run many times."""

    request_for: Callable[[Tile], Request[Result]]
    setup: Setup[Any] | None = None
    batches: int = 1
    """Into how many parts a point can be cut. Their results are added."""
    largest_tile: int = _LARGEST_TILE
    points_to_follow: int = 0
    """Like work that comes after this, and is worth asking for nodes now."""
    speeds: dict[int, Speed] = field(default_factory=dict)
    """For each worker that is set up."""
    fatal: dict[int, str] = field(default_factory=dict)
    """The cells that kept killing their workers, with the last cause."""
    describe: Callable[[int], str] | None = None
    """Names a cell for a message."""

    def give_up(self) -> WorkersDied:
        """Makes the error that reports the fatal cells."""
        where = outcome = ""
        if describe := self.describe:
            points = (f"({describe(cell)})" for cell in self.fatal)
            where = f" at {listed(points, _MOST_FATAL_POINTS)}"
            outcome = "These points are left unmeasured, and what else was measured is stored. "
        return WorkersDied(
            f"Workers kept dying{where}: {next(iter(self.fatal.values()))}\n{outcome}Fix the "
            "cause, such as too little memory, and run the job again."
        )


class _Assignment(NamedTuple):
    computation: Computation[TileResult]
    tile: Tile | None
    """None for the computation's setup."""


@dataclass
class _WorkerQueue:
    """What one worker has been given and has not finished."""

    assignments: deque[_Assignment] = field(default_factory=deque)
    since: float = 0.0
    """When it began the first of these."""
    last_cell: int | None = None
    """The point whose weights it still holds."""


class Scheduler:
    """Hands a computation's tiles to a pool's workers, and collects each point's result once."""

    _computation: Computation[TileResult]
    """The one that is running."""

    def __init__(self, pool: Pool, retries: int, most_workers: int) -> None:
        self._pool, self._retries, self._most_workers = pool, retries, most_workers
        self._queues: dict[int, _WorkerQueue] = {}
        self._backlog = Backlog()
        self._awaited: set[Tile] = set()
        self._failed_setups = 0
        self._trusted: set[int] = set()
        self._wrong: list[WrongWorker] = []
        self.worker_seconds = 0.0
        """What all the finished requests took."""
        self.on_tick: Callable[[int], None] = lambda _: None
        """Called often, with the number of workers."""

    @property
    def workers(self) -> int:
        """The number of workers that are ready, or soon will be."""
        return max(1, len(self._queues) + self._pool.starting)

    @property
    def ready(self) -> int:
        """The number of workers that are ready."""
        return max(1, len(self._queues))

    def run(
        self,
        computation: Computation[Result],
        cells: Iterable[Integers],
        count: int,
        last: bool = False,
    ) -> Iterator[tuple[Integers, Result]]:
        """Yields each of about `count` cells once, in groups, with their result.

        With `last`, workers are let go as the work runs out.
        """
        self._computation, self._awaited = computation, set()
        self._backlog = Backlog(cells, count, computation.batches)
        while self._backlog or self._awaited:
            self._feed()
            self._resize(last)
            for event in self._pool.poll(_POLL_SECONDS):
                if isinstance(event, Ready):
                    self._queues[event.worker] = _WorkerQueue()
                elif isinstance(event, Done):
                    yield from self._finish(event)
                else:
                    self._recover(event)
            if len(computation.fatal) >= _MOST_FATAL_POINTS:
                raise computation.give_up()
            self._require_agreement()
            self.on_tick(len(self._queues))

    def _feed(self) -> None:
        """Gives every worker one tile, and then a second to follow it."""
        for depth in range(QUEUE_DEPTH):
            for worker, queue in self._queues.items():
                if not self._backlog or len(queue.assignments) > depth:
                    continue
                if self._needs_setup(worker):
                    if not queue.assignments:
                        self._assign(worker, None)
                # The last points wait for whoever is free first.
                elif depth == 0 or self._backlog.points > len(self._queues):
                    self._assign(worker, self._next_tile(worker))
        if not self._backlog:
            self._duplicate_stragglers()

    def _needs_setup(self, worker: int) -> bool:
        return self._computation.setup is not None and worker not in self._computation.speeds

    def _next_tile(self, worker: int) -> Tile:
        """Takes a tile from the backlog that suits this worker's speed."""
        speed = self._computation.speeds.setdefault(worker, Speed())
        size = tile_size(speed, self._backlog.points, self.workers, self._computation.largest_tile)
        tile = self._backlog.take(size, speed.group_starts)
        self._awaited.add(tile)
        return tile

    def _assign(self, worker: int, tile: Tile | None) -> None:
        """Sends a worker this tile, or with none the computation's setup."""
        computation, queue = self._computation, self._queues[worker]
        if tile is None:
            assert computation.setup
            work = computation.setup.request()
        else:
            work = computation.request_for(tile)
        if not queue.assignments:
            queue.since = time.monotonic()
        queue.assignments.append(_Assignment(computation, tile))
        self._pool.submit(worker, work)

    def _holders(self, tile: Tile) -> int:
        """Counts the workers that have this tile."""
        assignment = _Assignment(self._computation, tile)
        return sum(assignment in queue.assignments for queue in self._queues.values())

    def _idle_workers(self) -> list[int]:
        return [worker for worker, queue in self._queues.items() if not queue.assignments]

    def _is_late(self, worker: int) -> bool:
        """Whether a worker has spent far longer on its tile than its speed suggests."""
        queue, speed = self._queues[worker], self._computation.speeds.get(worker)
        tile = queue.assignments[0].tile if queue.assignments else None
        if not (speed and tile):
            return False
        expected = speed.fixed_seconds + speed.seconds_per_point * self._backlog.size(tile)
        spent = time.monotonic() - queue.since
        return spent > _STRAGGLER_FACTOR * expected and spent > _STRAGGLER_SECONDS

    def _duplicate_stragglers(self) -> None:
        """Gives the tiles of late workers to idle ones too. The first result counts."""
        idle = self._idle_workers()
        late = list(filter(self._is_late, self._queues)) if idle else []
        tiles = [each.tile for worker in late for each in self._queues[worker].assignments]
        for tile in tiles:
            if idle and tile and tile in self._awaited and self._holders(tile) == 1:
                spare = idle.pop()
                self._assign(spare, None if self._needs_setup(spare) else tile)

    def _resize(self, last: bool) -> None:
        """Tells the pool how much work is left, and with `last` dismisses idle workers."""
        computation, waiting = self._computation, self._backlog.points
        costs = [speed.seconds_per_point for speed in computation.speeds.values()]
        least_cost = min((cost for cost in costs if cost > 0), default=0.0)
        seconds_of_work = (waiting + computation.points_to_follow) * least_cost
        useful = self._most_workers
        if last:
            for worker in self._idle_workers()[1:]:  # One spare stays, to take over a straggler's.
                del self._queues[worker]
                self._pool.dismiss(worker)
            ranges = min(waiting * computation.batches, seconds_of_work / TILE_SECONDS)
            tiles = math.ceil(max(waiting, ranges, 1 if self._backlog else 0))
            useful = tiles + len(self._awaited) + 1
        self._pool.expect(useful, seconds_of_work)

    def _finish(self, done: Done) -> list[tuple[Integers, TileResult]]:
        """Takes note of a finished request. Returns the cells that it completes, if any."""
        queue = self._queues[done.worker]
        computation, tile = queue.assignments.popleft()
        queue.since = time.monotonic()
        self.worker_seconds += done.seconds
        if isinstance(done.result, WrongWorker):
            log.warning("%s Its results will not be used.", done.result)
            self._wrong.append(done.result)
            del self._queues[done.worker]
            self._pool.dismiss(done.worker, keep_place=True)
        elif tile is None:
            assert computation.setup
            computation.speeds[done.worker] = computation.setup.speed_of(done.result)
            self._trusted.add(done.worker)
            self._failed_setups = 0
        elif computation is self._computation:
            self._learn_speed(done, tile)
            if tile in self._awaited:
                self._awaited.remove(tile)
                return self._backlog.completed(tile, done.result)
        return []

    def _learn_speed(self, done: Done, tile: Tile) -> None:
        """Updates a worker's speed from the time that a tile took."""
        queue, speeds = self._queues[done.worker], self._computation.speeds
        speed, size = speeds.get(done.worker, Speed()), self._backlog.size(tile)
        if tile.batches:
            has_formed_weights = queue.last_cell != tile.cells[0]
            on_data = done.seconds - (speed.fixed_seconds if has_formed_weights else 0)
            cost = speed.fixed_seconds + max(on_data, _LEAST_SHARE_ON_DATA * done.seconds) / size
        else:
            calls = math.ceil(size / speed.points_per_call)
            cost = done.seconds / (calls * speed.points_per_call)
        speeds[done.worker] = speed.updated(cost)
        queue.last_cell = int(tile.cells[-1])

    def _require_agreement(self) -> None:
        """Raises if as many workers disagree with the first one as agree with it."""
        if not self._wrong or len(self._wrong) < len(self._trusted) or self._pool.starting:
            return
        assignments = (each for queue in self._queues.values() for each in queue.assignments)
        if not any(each.tile is None for each in assignments):  # No setup can still tip the vote.
            raise RunError(
                f"{self._wrong[-1]}\nAs many workers disagree as agree, so neither side can be "
                "trusted. Remove the nodes that are at fault, and run the job again."
            )

    def _recover(self, lost: Lost) -> None:
        """Puts a lost worker's tiles back, or gives up a point that keeps killing workers."""
        log.warning("Lost a worker (%s). Its unfinished work will be redone.", lost.cause)
        for position, (_, tile) in enumerate(self._queues.pop(lost.worker).assignments):
            if tile is None:
                self._failed_setups += 1
            if tile is None or tile not in self._awaited or self._holders(tile):
                continue
            self._awaited.remove(tile)
            cell = int(tile.cells[0])
            if cell in self._computation.fatal:
                continue
            if position > 0:  # It had not been started.
                self._backlog.give_back(tile)
            elif len(tile.cells) == 1 and tile.worker_deaths >= self._retries:
                self._computation.fatal[cell] = lost.cause
                self._backlog.abandon(cell)
            else:
                self._backlog.give_back_in_parts(tile)
        if self._failed_setups >= _MOST_FAILED_SETUPS + 2 * len(self._queues):
            raise RunError(f"Workers keep dying as they prepare: {lost.cause}")
