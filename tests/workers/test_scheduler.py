"""The scheduler against scripted pools."""

import random
from collections import Counter, deque

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from landscape_service import RunError
from landscape_service.core.errors import WrongWorker
from landscape_service.workers.pool import Done, Lost, Ready, request
from landscape_service.workers.scheduler import Computation, Scheduler, Setup
from landscape_service.workers.tiling import Speed


class ScriptedPool:
    """A point's result is twice its cell for each batch, times a factor that names the batch."""

    def __init__(self, size, seed=0, risk=0.0, fatal=(), cost=0.01, batches=1, wrong=(), fixed=0):
        self.size, self.risk, self.fatal, self.random = size, risk, fatal, random.Random(seed)
        self.cost, self.batches, self.wrong = cost, batches, wrong
        self.fixed, self.formings, self.held = fixed, 0, {}
        self.queues, self.started, self.tiles, self.deepest = {}, 0, [], 0

    @property
    def starting(self):
        return self.size - len(self.queues)

    def submit(self, worker, work):
        (tile,) = work.arguments
        self.queues[worker].append(tile)
        self.tiles += [(worker, tile)] if tile else []
        self.deepest = max(self.deepest, len(self.queues[worker]))

    def poll(self, timeout):
        if self.starting:
            self.started += 1
            self.queues[self.started] = deque()
            return [Ready(self.started)]
        worker = self.random.choice([number for number, queue in self.queues.items() if queue])
        if not (tile := self.queues[worker].popleft()):
            return [Done(worker, WrongWorker("wrong") if worker in self.wrong else None, 0)]
        if np.isin(tile.cells, self.fatal).any() or self.random.random() < self.risk:
            del self.queues[worker]
            return [Lost(worker, "scripted")]
        batches = tile.batches or range(self.batches)
        formings = len(tile.cells) - (self.held.get(worker) == tile.cells[0])
        self.formings, self.held[worker] = self.formings + formings, tile.cells[-1]
        on_data = (self.cost - self.fixed) * len(tile.cells) * len(batches) / self.batches
        seconds = formings * self.fixed + on_data
        return [Done(worker, (tile.cells + 1) * sum(b * b + 1 for b in batches), seconds)]

    def dismiss(self, worker, keep_place=False):
        del self.queues[worker]
        self.size -= keep_place

    def expect(self, most_workers, seconds_of_work):
        pass


def drive(pool, points, retries=2, group_starts=()):
    speed = Speed(pool.cost, 1, pool.fixed, group_starts)
    computation = Computation(
        lambda tile: request(None, tile),
        Setup(lambda: request(None, None), lambda _: speed),
        pool.batches,
    )
    delivered, whole = Counter(), sum(b * b + 1 for b in range(pool.batches))
    blocks = np.array_split(np.arange(points), 7)
    for cells, values in Scheduler(pool, retries, 99).run(computation, blocks, points):
        np.testing.assert_array_equal(values, (cells + 1) * whole)
        delivered.update(cells.tolist())
    return computation, delivered


@settings(max_examples=60)
@given(
    st.integers(1, 6),
    st.sampled_from([(3000, 0.01, 1), (300, 0.01, 7), (12, 60, 50), (3, 2, 600)]),
    st.integers(0, 999),
    st.sets(st.integers(0, 14), max_size=3),
)
def test_every_batch_of_every_point_counts_once_unless_it_is_fatal(workers, job, seed, fatal):
    points, cost, batches = job
    pool = ScriptedPool(
        workers, seed, 0.05, list(fatal), cost, batches, fixed=cost * (seed % 3) / 4
    )
    computation, delivered = drive(pool, points := 1 + seed * 7 % points, retries=6)
    assert delivered == Counter(set(range(points)) - fatal)
    assert computation.fatal.keys() == fatal & set(range(points))


def test_tiles_take_seconds_are_queued_ahead_and_shrink_at_the_end():
    drive(pool := ScriptedPool(4, batches=10), 20_000)
    sizes = [len(tile.cells) for _, tile in pool.tiles]
    assert sizes[0] == pytest.approx(150, abs=1)
    assert max(sizes[-8:]) <= 2
    assert pool.deepest == 2
    assert not any(tile.batches for _, tile in pool.tiles)


@pytest.mark.parametrize("cost", [5, 50])
def test_a_slow_point_stays_whole_while_no_worker_would_idle(cost):
    drive(pool := ScriptedPool(1, cost=cost, batches=100, fixed=cost / 4), 10)
    assert [tile.batches for _, tile in pool.tiles] == [None] * 10
    drive(pool := ScriptedPool(4, cost=cost, batches=100, fixed=cost / 4), 20)
    assert {int(tile.cells[0]) for _, tile in pool.tiles if tile.batches} <= {17, 18, 19}
    assert pool.formings <= 20 + 3


def test_a_point_that_takes_minutes_is_cut_into_minutes_at_the_edges_of_groups():
    pool, starts = (
        ScriptedPool(1, cost=300, batches=1000, fixed=20),
        [range(0, 410, 8), range(410, 1000, 16)],
    )
    drive(pool, 2, group_starts=starts)
    assert len(pool.tiles) == 10
    assert max(len(tile.batches) for _, tile in pool.tiles) <= 200 + 16
    assert {tile.batches.start for _, tile in pool.tiles} <= {*starts[0], *starts[1]}
    assert pool.formings == 2


@pytest.mark.parametrize(("fixed", "workers"), [(0.1, 4), (9, 1)])
def test_idle_workers_share_a_point_unless_forming_its_weights_is_most_of_it(fixed, workers):
    drive(pool := ScriptedPool(4, cost=10, batches=100, fixed=fixed), 1)
    assert len({worker for worker, _ in pool.tiles}) <= workers
    assert (len(pool.tiles) > 1) == (workers > 1)


def test_a_point_that_must_stay_whole_does():
    drive(pool := ScriptedPool(3, cost=300), 2)
    assert [tile.batches for _, tile in pool.tiles] == [None, None]


def test_a_run_in_which_every_point_is_fatal_gives_up():
    with pytest.raises(RunError, match="kept dying"):
        drive(ScriptedPool(2, risk=1), 10**6)


def test_a_worker_that_disagrees_is_left_out_unless_it_may_be_the_right_one():
    drive(pool := ScriptedPool(3, wrong={2}), 5000)
    assert {worker for worker, _ in pool.tiles} == {1, 3}
    with pytest.raises(RunError, match="As many workers disagree as agree"):
        drive(ScriptedPool(2, wrong={2}), 5000)
