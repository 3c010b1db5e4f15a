"""Where and on how much a job runs. None of it changes the result."""

import math
import os
from dataclasses import dataclass
from pathlib import Path

_CONTAINER_QUOTA = Path("/sys/fs/cgroup/cpu.max")


@dataclass(frozen=True)
class Execution:
    workers: int | None = None
    gpus_per_worker: float | None = None
    cpus_per_worker: float | None = None
    retries: int = 2
    node_timeout: float = 900

    def logical_cpus(self) -> int:
        """What an embedded cluster must offer for every worker to get a place."""
        return max(usable_cores(), math.ceil((self.workers or 1) * (self.cpus_per_worker or 1)))


def usable_cores() -> int:
    """Ray's own count ignores affinity."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    quota, period = (
        _CONTAINER_QUOTA.read_text().split() if _CONTAINER_QUOTA.exists() else ("max", "")
    )
    return cores if quota == "max" else max(1, min(cores, int(quota) // int(period)))
