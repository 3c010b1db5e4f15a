"""On a node's PYTHONPATH, this gives each of its actors a simulated GPU."""

import sys
from pathlib import Path

ENTERED = []


class WhenAnActorStarts:
    """Ray's other processes need no torch."""

    @staticmethod
    def find_spec(name, path, target=None):
        if name == "landscape_service.workers.actor" and "default_worker.py" in str(sys.orig_argv):
            sys.path.append(str(Path(__file__).parents[1]))
            from simulated_gpu import simulated_gpu

            ENTERED.append(simulated_gpu())
            ENTERED[-1].__enter__()


sys.meta_path.insert(0, WhenAnActorStarts)
