"""Faults of workers and nodes, on a real cluster."""

import threading
from collections import Counter

import pytest
from servers import free_port, kill_tree, wait_until
from support import assert_bowl, cli, stored_count

from landscape_service.sweeps import scheduler as loop
from landscape_service.workers import resources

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


def workers_of(folder):
    """The GPUs that each process saw, for those that measured grid points."""
    counted = folder.evaluations()
    return {process: gpus for process, x, y, gpus in folder.calls() if (x, y) in counted}


def test_each_actor_is_given_its_own_gpu(folder, go):
    go(folder.scripted(delay=0.06), gpus=None)
    assert sorted(workers_of(folder).values()) == ["0", "1"]
    assert_bowl(folder.store)
    assert max(folder.evaluations().values()) == 1


def test_workers_can_share_a_gpu(folder, go):
    go(folder.scripted(delay=0.06), "--workers", 2, gpus=0.5)
    assert sorted(workers_of(folder).values()) == ["0", "0"]


def test_a_killed_worker_is_replaced_and_its_tile_redone(folder, go):
    assert "Lost a worker" in go(folder.scripted(f"die once {POINT}", delay=0.005), "--workers", 1)
    assert_bowl(folder.store)
    counts = folder.evaluations()
    assert counts[0.25, -1.5] == max(counts.values()) == 2
    assert Counter(counts.values())[2] < 153 / 3
    assert len(workers_of(folder)) == 2


def test_a_frozen_worker_is_replaced(folder, go, monkeypatch):
    monkeypatch.setattr(loop, "PATIENCE_SECONDS", 3)
    assert "stopped answering" in go(folder.scripted(f"freeze once {POINT}"), "--workers", 1)
    assert_bowl(folder.store)
    assert folder.evaluations()[0.25, -1.5] == 2


def test_a_straggler_is_duplicated(folder, go, monkeypatch):
    monkeypatch.setattr(loop, "PATIENCE_SECONDS", 1000)
    assert "Lost a worker" not in go(folder.scripted(f"freeze once {POINT}"), "--workers", 2)
    assert_bowl(folder.store)
    assert folder.evaluations()[0.25, -1.5] == max(folder.evaluations().values()) == 2


def test_a_point_that_kills_workers_is_isolated(folder, go):
    # The delay keeps tiles small enough that one split leaves the point alone, on any machine.
    job = folder.scripted("die always 0.5 -1.0", delay=0.01, x=5, y=5, execution={"retries": 1})
    assert "Workers kept dying at (x = 0.5, y = -1)" in go(job, status=1)
    stored = assert_bowl(folder.store, complete=False)
    assert len(stored) == 24
    assert (0.5, -1) not in stored
    assert folder.evaluations()[0.5, -1] in (2, 3)


def test_a_workers_exception_comes_back_with_its_traceback(folder, go):
    message = go(folder.scripted(f"raise always {POINT}"), status=1)
    assert "x = 0.25, y = -1.5" in message
    assert "raise ArithmeticError" in message


def test_a_resource_that_can_never_come_is_named(folder, go, monkeypatch):
    monkeypatch.setattr(resources, "GRACE_SECONDS", 0.5)
    assert "Each worker needs 3 GPU" in go(folder.scripted(), gpus=3, status=2)
    assert not folder.store.exists()


def test_an_address_where_nothing_listens(folder):
    result = cli("run", folder.write(), "--address", f"127.0.0.1:{free_port()}")
    assert result.exit_code == 2
    assert "Cannot reach a Ray cluster" in result.stderr


def test_nodes_are_taken_up_as_they_join_if_they_compute_rightly(folder, go, cluster):
    nodes = []

    def join_and_leave():
        wait_until(lambda: stored_count(folder.store))
        nodes.append(cluster.add_node(environment={"BROKEN_NODE": "1"}))
        nodes.append(cluster.add_node())
        wait_until(lambda: len(workers_of(folder)) == 3)
        kill_tree(nodes[1].pid)
        (folder.path / "next").write_text("0")
        (folder.path / "next").rename(folder.path / "delay")

    meddler = threading.Thread(target=join_and_leave)
    meddler.start()
    try:
        log = go(folder.scripted(delay=0.5, x=17, y=33))
    finally:
        meddler.join()
        kill_tree(nodes[0].pid)
    assert "Its results will not be used" in log
    assert_bowl(folder.store)
    assert len(workers_of(folder)) == 3
    assert max(folder.evaluations().values()) <= 2
