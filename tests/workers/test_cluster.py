"""Faults of workers and nodes, on a real cluster."""

import threading
from collections import Counter

import pytest
from servers import Cluster, free_port, kill_tree, wait_until
from support import assert_bowl, cli, stored_count

from landscape_service.workers import ray_pool

POINT = "0.25 -1.5"


@pytest.fixture
def go(cluster, monkeypatch):
    for name, value in cluster.client_environment.items():
        monkeypatch.setenv(name, value)

    def go(job, *options, gpus=0, status=0):
        setting = [] if gpus is None else ["--set", f"execution.gpus_per_worker={gpus}"]
        result = cli("run", job, "--address", cluster.address, *setting, *options)
        assert result.exit_code == status, result.stderr
        return result.stderr

    return go


def test_each_actor_is_given_its_own_gpu(folder, go):
    go(folder.scripted(delay=0.06), gpus=None)
    assert sorted(folder.workers().values()) == ["0", "1"]
    assert_bowl(folder.store)
    assert max(folder.evaluations().values()) == 1


@pytest.mark.slow
def test_workers_can_share_a_gpu(folder, go):
    go(folder.scripted(delay=0.06), "--workers", 2, gpus=0.5)
    assert sorted(folder.workers().values()) == ["0", "0"]


def test_a_killed_worker_is_replaced_and_its_tile_redone(folder, go):
    assert "Lost a worker" in go(folder.scripted(f"die once {POINT}", delay=0.005), "--workers", 1)
    assert_bowl(folder.store)
    counts = folder.evaluations()
    assert counts[0.25, -1.5] == max(counts.values()) == 2
    assert Counter(counts.values())[2] < 153 / 3
    assert len(folder.workers()) == 2


def test_a_frozen_worker_is_replaced(folder, go, monkeypatch):
    monkeypatch.setattr(ray_pool, "PATIENCE_SECONDS", 3)
    assert "stopped answering" in go(folder.scripted(f"freeze once {POINT}"), "--workers", 1)
    assert_bowl(folder.store)
    assert folder.evaluations()[0.25, -1.5] == 2


@pytest.mark.slow
def test_a_slow_point_is_not_taken_for_a_frozen_worker(folder, go, monkeypatch):
    monkeypatch.setattr(ray_pool, "PATIENCE_SECONDS", 5)
    assert "Lost a worker" not in go(folder.scripted(f"dawdle always {POINT}"), "--workers", 1)
    assert folder.evaluations()[0.25, -1.5] == 1


def test_a_straggler_is_duplicated(folder, go, monkeypatch):
    monkeypatch.setattr(ray_pool, "PATIENCE_SECONDS", 1000)
    assert "Lost a worker" not in go(folder.scripted(f"freeze once {POINT}"), "--workers", 2)
    assert_bowl(folder.store)
    assert folder.evaluations()[0.25, -1.5] == max(folder.evaluations().values()) == 2


@pytest.mark.parametrize("point", [(-0.5, 1.0), (0.5, -1.0)], ids=["any", "the verification point"])
def test_a_point_that_kills_workers_is_isolated(folder, go, point):
    # The delay keeps tiles small enough that one split leaves the point alone, on any machine.
    script = "die always {} {}".format(*point)
    job = folder.scripted(script, delay=0.01, x=5, y=5, execution={"retries": 1})
    assert "Workers kept dying at (x = {:g}, y = {:g})".format(*point) in go(job, status=1)
    stored = assert_bowl(folder.store, complete=False)
    assert len(stored) == 24
    assert point not in stored
    assert sum((x, y) == point for _, x, y, _ in folder.calls()) in (2, 3)


def test_a_workers_exception_comes_back_with_its_traceback(folder, go):
    message = go(folder.scripted(f"raise always {POINT}"), "--workers", 1, status=1)
    assert "x = 0.25, y = -1.5" in message
    assert "raise ArithmeticError" in message


def test_a_node_that_does_not_come_is_waited_for_and_then_named(folder, go):
    job = folder.scripted(execution={"cpus_per_worker": 3, "node_timeout": 2})
    message = go(job, gpus=1, status=2)
    assert "Waiting up to 2 s for a node with 1 GPU and 3 CPU" in message
    assert "Each worker needs 1 GPU and 3 CPU, and no such node came within 2 s" in message
    assert not folder.store.exists()


def test_an_address_where_nothing_listens(folder):
    result = cli("run", folder.write(), "--address", f"127.0.0.1:{free_port()}")
    assert result.exit_code == 2
    assert "Cannot reach a Ray cluster" in result.stderr


@pytest.mark.slow
def test_nodes_are_taken_up_as_they_join_if_they_compute_rightly(folder, go, cluster):
    nodes = []

    def join_and_leave():
        wait_until(lambda: stored_count(folder.store))
        wait_until(lambda: len(folder.workers()) == 2)
        nodes.append(cluster.add_node(environment={"BROKEN_NODE": "raise"}))
        nodes.append(cluster.add_node())
        wait_until(lambda: len(folder.workers()) == 3)
        kill_tree(nodes[1].pid)
        folder.set_delay(0)

    meddler = threading.Thread(target=join_and_leave)
    meddler.start()
    try:
        log = go(folder.scripted(delay=0.5, x=17, y=33))
    finally:
        meddler.join()
        kill_tree(nodes[0].pid)
    assert "Its results will not be used" in log
    assert "OSError: this node lacks a library" in log
    assert_bowl(folder.store)
    assert len(folder.workers()) == 3
    assert max(folder.evaluations().values()) <= 2


@pytest.mark.slow
def test_two_workers_that_disagree_end_the_run(folder, monkeypatch):
    divided = Cluster()
    try:
        for environment in ({}, {"BROKEN_NODE": "1"}):
            divided.add_node(environment=environment)
        for name, value in divided.client_environment.items():
            monkeypatch.setenv(name, value)
        job = folder.scripted(delay=0.5, execution={"gpus_per_worker": 0})
        result = cli("run", job, "--address", divided.address)
    finally:
        divided.close()
    assert result.exit_code == 1
    assert "at a point where the first got" in result.stderr
