"""The driver's loop against scripted pools."""

import random
from collections import Counter, deque

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ray.exceptions import OutOfMemoryError

from landscape_service import RunError
from landscape_service.console.progress import Progress
from landscape_service.core.grid import Axis, Grid
from landscape_service.sweeps.pool import Done, Lost, Ready
from landscape_service.sweeps.scheduler import Driver
from landscape_service.workers import ray_pool as ray_pool
from landscape_service.workers import resources


class ScriptedPool:
    def __init__(self, size, seed=0, risk=0.0, fatal=()):
        self.size, self.risk, self.fatal, self.random = size, risk, fatal, random.Random(seed)
        self.queues, self.started, self.tiles, self.deepest = {}, 0, [], 0

    def submit(self, worker, tile):
        self.queues[worker].append(tile)
        self.tiles.append(len(tile))
        self.deepest = max(self.deepest, len(self.queues[worker]))

    def poll(self, timeout):
        if len(self.queues) < self.size:
            self.started += 1
            self.queues[self.started] = deque()
            return [Ready(self.started, "", {}, 0.01)]
        worker = self.random.choice([number for number, queue in self.queues.items() if queue])
        tile = self.queues[worker].popleft()
        if np.isin(tile, self.fatal).any() or self.random.random() < self.risk:
            del self.queues[worker]
            return [Lost(worker, "scripted")]
        return [Done(worker, tile[:, None] * 2.0, 0.01 * len(tile))]

    def dismiss(self, worker):
        del self.queues[worker]

    def expect(self, most_workers, seconds_of_work):
        pass


def drive(pool, points, retries=2):
    driver = Driver(
        pool, Grid((Axis(0, 1, points),)), retries, Progress(), lambda _: None, lambda: None
    )
    delivered = Counter()

    def deliver(cells, values):
        np.testing.assert_array_equal(values[:, 0], cells * 2)
        delivered.update(cells.tolist())

    driver.measure(np.array_split(np.arange(points), 7), points, deliver)
    return driver, delivered


@settings(max_examples=30)
@given(
    st.integers(1, 6),
    st.integers(1, 3000),
    st.integers(0, 999),
    st.sets(st.integers(0, 3000), max_size=3),
)
def test_every_point_is_delivered_once_unless_it_is_fatal(workers, points, seed, fatal):
    driver, delivered = drive(ScriptedPool(workers, seed, 0.05, list(fatal)), points, retries=6)
    assert delivered == Counter(set(range(points)) - fatal)
    assert driver.fatal.keys() == fatal & set(range(points))


def test_tiles_take_seconds_are_queued_ahead_and_shrink_at_the_end():
    pool = ScriptedPool(4)
    drive(pool, 20_000)
    assert pool.tiles[0] == pytest.approx(150, abs=1)
    assert max(pool.tiles[-8:]) <= 2
    assert pool.deepest == 2


def test_a_run_in_which_every_point_is_fatal_gives_up():
    with pytest.raises(RunError, match="kept dying"):
        drive(ScriptedPool(2, risk=1), 10**6)


class TestRayPool:
    """What a single machine cannot stage: Ray's memory monitor and an autoscaler."""

    @pytest.fixture
    def pool(self, monkeypatch):
        class Handle:
            def __getattr__(self, _):
                return self

            def __call__(self, *args, **kwargs):
                return self

        monkeypatch.setattr(ray_pool, "_RemoteActor", Handle())
        monkeypatch.setattr(ray_pool.ray, "kill", lambda _: None)
        monkeypatch.setattr(resources, "present_nodes", lambda: [{"CPU": 8, "GPU": 2}])
        monkeypatch.setattr(resources, "possible_nodes", lambda: [({"CPU": 8, "GPU": 2}, 5)])
        return ray_pool.RayPool(None, resources.Shape(1, 1), None, None, 10**6, {})

    def test_it_asks_for_nodes_as_long_as_the_work_is_worth_it(self, pool):
        for seconds, actors in [(60, 2), (3000, 5), (10**6, 10), (60, 2)]:
            pool.expect(10**6, seconds)
            pool._staff()
            assert len(pool._members) == actors

    def test_a_worker_that_runs_out_of_memory_counts_as_lost(self, pool, monkeypatch):
        def get(_):
            raise OutOfMemoryError("The node ran low on memory.")

        monkeypatch.setattr(ray_pool.ray, "get", get)
        pool._staff()
        pool.submit(0, np.arange(3))
        assert pool._receive(0) == Lost(0, "OutOfMemoryError: The node ran low on memory.")
