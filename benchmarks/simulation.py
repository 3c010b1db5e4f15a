"""The real scheduler and store, with workers that are only simulated."""

import heapq
import tempfile
import time

import numpy as np

from landscape_service.console.progress import Progress
from landscape_service.core.grid import Axis, Grid, Integers
from landscape_service.core.space import Space
from landscape_service.core.tally import Tally
from landscape_service.store.location import Location
from landscape_service.store.metadata import Header, State
from landscape_service.store.writable import WritableStore, leased
from landscape_service.store.writer import Writer
from landscape_service.sweeps.measuring import Measuring
from landscape_service.workers.pool import Done, Event, Ready
from landscape_service.workers.scheduler import Computation, Scheduler
from landscape_service.workers.tiling import Speed

WORKERS, POINT_SECONDS, SIDE = 256, 0.05, 321
CALL_SECONDS = 0.0003  # Charged to the driver for each tile, in place of Ray's own work.


class SimulatedPool:
    """Each worker finishes its tiles in order, in real time."""

    starting = 0

    def __init__(self) -> None:
        self._free_at = [0.0] * WORKERS
        self._finishing: list[tuple[float, int, int]] = []
        self._news: list[Event] = list(map(Ready, range(WORKERS)))

    def submit(self, worker: int, _: None, tile: Integers) -> None:
        time.sleep(CALL_SECONDS)
        start = max(self._free_at[worker], time.monotonic())
        self._free_at[worker] = start + len(tile) * POINT_SECONDS
        heapq.heappush(self._finishing, (self._free_at[worker], worker, len(tile)))

    def poll(self, timeout: float) -> list[Event]:
        news, self._news = self._news, []
        if not news:
            time.sleep(min(timeout, max(0, self._finishing[0][0] - time.monotonic())))
        while self._finishing and self._finishing[0][0] <= time.monotonic():
            _, worker, count = heapq.heappop(self._finishing)
            tally = Tally(np.random.rand(count, 2), np.ones((1, 2)), np.ones(2, bool))
            news.append(Done(worker, tally, count * POINT_SECONDS))
        return news

    def dismiss(self, worker: int) -> None:
        pass

    def expect(self, most_workers: int, seconds_of_work: float) -> None:
        pass


def main() -> None:
    grid, space = Grid((Axis(-1, 1, SIDE),) * 2), Space("random", ["x", "y"], [0, 0])
    header = Header(grid, space, ["a_loss", "a_accuracy"], ["a_loss"], {}, None, None, {})
    with tempfile.TemporaryDirectory() as folder, leased(location := Location(folder)) as guard:
        store, progress = WritableStore.create(location, guard, header, {}, State()), Progress()
        speeds, start = {n: Speed(POINT_SECONDS) for n in range(WORKERS)}, time.monotonic()
        computation = Computation(lambda tile: (None, tile.cells), speeds=speeds)
        with Writer(store) as writer:
            scheduler = Scheduler(SimulatedPool(), 0, WORKERS)
            Measuring(store, scheduler, computation, writer, progress).everything()
        busy = store.evaluated * POINT_SECONDS / WORKERS / (time.monotonic() - start)
    print(
        f"\nsimulation: {WORKERS} workers at {POINT_SECONDS * 1e3:.0f} ms a point were "
        f"{busy:.1%} busy"
    )
