"""For each process that the tests start. With SIMULATED_GPU, each of a node's actors gets one."""

import atexit
import gc
import os
import sys
from pathlib import Path

ENTERED = []


class WhenAnActorStarts:
    """Ray's other processes need no torch."""

    @staticmethod
    def find_spec(name, path, target=None):
        if name == "landscape_service.workers.actor" and "default_worker.py" in str(sys.orig_argv):
            sys.path.append(str(Path(__file__).parents[1] / "helpers"))
            from simulated_gpu import simulated_gpu

            ENTERED.append(simulated_gpu())
            ENTERED[-1].__enter__()


if os.environ.get("SIMULATED_GPU"):
    sys.meta_path.insert(0, WhenAnActorStarts)

# Searching for garbage is a third of the time that importing torch and leaving again takes.
gc.set_threshold(100_000)
atexit.register(gc.freeze)
