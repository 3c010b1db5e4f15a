"""Ray's own autoscaler, from no worker node at all. Its nodes are processes on this machine."""

import threading

import pytest
from servers import Cluster, wait_until
from support import assert_bowl, cli, finish, spawn

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def elastic():
    running = Cluster(dashboard=True, most_nodes=2)
    try:
        yield running
    finally:
        running.close()


@pytest.mark.slow
def test_a_long_run_grows_from_zero_and_lets_its_nodes_go(folder, elastic, monkeypatch):
    for name, value in elastic.client_environment.items():
        monkeypatch.setenv(name, value)
    assert elastic.worker_nodes() == 0

    def hurry_once_two_are_at_work():
        try:
            wait_until(lambda: len(folder.workers()) == 2, 150)
            nodes.append(elastic.worker_nodes())
        finally:
            folder.set_delay(0)

    nodes, job = [], folder.scripted(delay=0.3, x=33, y=65)
    (watcher := threading.Thread(target=hurry_once_two_are_at_work)).start()
    result = cli("run", job, "--address", elastic.address)
    watcher.join()
    assert result.exit_code == 0, result.stderr
    assert "for a node with 1 GPU and 1 CPU" in result.stderr
    assert nodes == [2]
    assert_bowl(folder.store)
    wait_until(lambda: elastic.worker_nodes() == 0, what="the nodes to go")


@pytest.mark.slow
def test_a_submitted_job_gets_the_one_node_that_it_needs(folder, elastic):
    wait_until(lambda: elastic.worker_nodes() == 0)
    job = folder.write(output=str(folder.store))
    finish(spawn("submit", job, "--address", elastic.url, environment=elastic.client_environment))
    assert elastic.worker_nodes() <= 1
    assert cli("status", folder.store).stdout.startswith("complete")
    assert "Path on CPU" not in cli("status", folder.store).stdout
