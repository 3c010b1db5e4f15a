"""`make chaos`: kills workers, nodes and the driver at random, while a reader checks the store."""

import random
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

import psutil
from servers import Cluster, kill_tree, wait_until
from support import Folder, assert_bowl, finish, spawn, stored_count

POINT_SECONDS = 0.02


class Reader(threading.Thread):
    """No marked cell may be wrong, and none that was marked may go."""

    def __init__(self, store):
        super().__init__(daemon=True)
        self.store, self.seen, self.reads = store, set(), 0
        self.failure, self.stop = None, threading.Event()

    def run(self):
        try:
            while not self.stop.wait(0.25):
                now = assert_bowl(self.store, complete=False)
                assert self.seen <= now, f"lost {self.seen - now}"
                self.seen, self.reads = now, self.reads + 1
        except BaseException as failure:
            self.failure = failure


def chaos(folder, cluster, kills):
    choice = random.Random(0)
    # Random kills are not the fault of the point that they happen to meet.
    job = folder.scripted(
        delay=POINT_SECONDS, x=257, y=513, execution={"gpus_per_worker": 0, "retries": 20}
    )
    nodes = [cluster.add_node() for _ in range(3)]

    def start(**options):
        return spawn(
            "run",
            job,
            "--address",
            cluster.address,
            environment=cluster.client_environment,
            **options,
        )

    def active_workers():
        """Those that evaluate something in the next moment."""
        before = len(folder.calls())
        time.sleep(0.2)
        assert driver.poll() is None, "the driver gave up"
        return sorted(
            {row[0] for row in folder.calls()[before:] if psutil.pid_exists(row[0])} - {driver.pid}
        )

    quiet = {"stdout": subprocess.DEVNULL, "stderr": (folder.path / "driver.log").open("w")}
    driver, victims, killed = start(**quiet), {}, Counter()
    wait_until(lambda: stored_count(folder.store))
    (reader := Reader(folder.store)).start()
    for number in range(kills):
        # Results must flow again first, or most kills would only meet workers that are starting.
        stored = len(reader.seen)
        wait_until(lambda stored=stored: reader.failure or len(reader.seen) > stored)
        time.sleep(choice.uniform(0, 1.5))
        workers = wait_until(active_workers)
        kind = choice.choices(["worker", "node", "driver"], [7, 2, 1])[0]
        hit = [choice.choice(workers)]
        if kind == "worker":
            kill_tree(hit[0])
        elif kind == "node":
            with suppress(psutil.NoSuchProcess):
                ancestors = {parent.pid for parent in psutil.Process(hit[0]).parents()}
                nodes.remove(node := next(node for node in nodes if node.pid in ancestors))
                kill_tree(node.pid)
                nodes.append(cluster.add_node())
        else:
            driver.kill()
            driver.wait()
            hit, driver = [row[0] for row in folder.calls()], start(**quiet)
        victims = dict.fromkeys(hit, kind) | victims
        killed[kind] += 1
        assert not reader.failure, reader.failure
        print(f"kill {number + 1}: {kind}; {len(reader.seen):,} points stored", flush=True)

    driver.terminate()
    driver.wait()
    redone = work_redone(folder.calls(), victims, folder.verification_point())
    folder.scripted(x=257, y=513, execution={"gpus_per_worker": 0})
    finish(start())
    reader.stop.set()
    reader.join()
    assert not reader.failure, reader.failure
    assert_bowl(folder.store)
    print(f"No wrong cell and no lost point in {reader.reads} live reads. Work redone per kill:")
    for kind, count in killed.items():
        print(
            f"  {kind} ({count} kills): {redone[kind] * POINT_SECONDS / count:.2f} worker-seconds"
        )


def work_redone(calls, victims, verification_point):
    """Each repeated evaluation is put down to the kill that ended the process that came before."""
    evaluators = defaultdict(list)
    for process, x, y, _ in calls:
        if (
            (x * 1024).is_integer()
            and (x, y) not in ((0, 0), verification_point)
            and (abs(x), abs(y)) != (1, 2)
        ):
            evaluators[x, y].append(process)
    return Counter(
        victims.get(process) for earlier in evaluators.values() for process in earlier[:-1]
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        running = Cluster()
        try:
            chaos(Folder(Path(scratch, "job")), running, int(sys.argv[1]) if sys.argv[1:] else 100)
        finally:
            running.close()
