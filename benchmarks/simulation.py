"""The real scheduler and store, with workers that are only simulated."""

import heapq
import tempfile
import time

import numpy as np

from landscape_service.core.grid import Axis, Grid
from landscape_service.core.space import Space
from landscape_service.core.tally import Tally
from landscape_service.store.location import Location
from landscape_service.store.metadata import Header, State
from landscape_service.store.ownership import leased
from landscape_service.store.writable import WritableStore
from landscape_service.store.writer import Writer
from landscape_service.sweeps.order import missing_cells
from landscape_service.workers.pool import Done, Event, Ready, Request, request
from landscape_service.workers.scheduler import Computation, Scheduler
from landscape_service.workers.tiling import Speed

WORKERS, BATCHES = 256, 16
CALL_SECONDS = 0.0003  # Charged to the driver for each tile, in place of Ray's own work.
JOBS = {
    "a small model": (321, Speed(0.05, fixed_seconds=0.001)),
    "a large model": (41, Speed(5.0, fixed_seconds=1.0)),
}


class SimulatedPool:
    """Each worker finishes its tiles in order, in real time. Every tile has the fixed cost."""

    starting = 0

    def __init__(self, speed: Speed) -> None:
        self._speed, self._free_at = speed, [0.0] * WORKERS
        self._finishing: list[tuple[float, int, int, float]] = []
        self._news: list[Event] = list(map(Ready, range(WORKERS)))

    def submit(self, worker: int, work: Request[object]) -> None:
        (tile,) = work.arguments
        time.sleep(CALL_SECONDS)
        share, points = len(tile.batches or range(BATCHES)) / BATCHES, len(tile.cells)
        seconds = points * (self._speed.fixed_seconds + share * self._speed.seconds_on_data)
        self._free_at[worker] = max(self._free_at[worker], time.monotonic()) + seconds
        heapq.heappush(self._finishing, (self._free_at[worker], worker, points, seconds))

    def poll(self, timeout: float) -> list[Event]:
        news, self._news = self._news, []
        if not news:
            time.sleep(min(timeout, max(0, self._finishing[0][0] - time.monotonic())))
        while self._finishing and self._finishing[0][0] <= time.monotonic():
            _, worker, points, seconds = heapq.heappop(self._finishing)
            tally = Tally(np.random.rand(points, 2), np.ones((1, 2)), np.ones(2, bool))
            news.append(Done(worker, tally, seconds))
        return news

    def dismiss(self, worker: int) -> None:
        pass

    def expect(self, most_workers: int, seconds_of_work: float) -> None:
        pass


def efficiency(side: int, speed: Speed) -> float:
    """The time that a perfect division of the work would take, over the time that it took."""
    grid, space = Grid((Axis(-1, 1, side),) * 2), Space("random", ["x", "y"], [0, 0])
    header = Header(grid, space, ["a_loss", "a_accuracy"], ["a_loss"], {}, None, None, {})
    with tempfile.TemporaryDirectory() as folder, leased(location := Location(folder)) as guard:
        store = WritableStore.create(location, guard, header, {}, State())
        speeds, start = dict.fromkeys(range(WORKERS), speed), time.monotonic()
        computation = Computation(lambda tile: request(None, tile), batches=BATCHES, speeds=speeds)
        scheduler = Scheduler(SimulatedPool(speed), 0, WORKERS)
        with Writer(store) as writer:
            for cells, tally in scheduler.run(computation, missing_cells(store), grid.size):
                writer.add(cells, tally.values)
        return store.evaluated * speed.seconds_per_point / WORKERS / (time.monotonic() - start)


def main() -> None:
    print(f"\nsimulation: {WORKERS} workers")
    for name, (side, speed) in JOBS.items():
        print(f"  {name}: {efficiency(side, speed):.1%} of perfect")
