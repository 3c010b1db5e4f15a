"""Where and on how much a job runs. None of it changes the result."""

import math
import os
from dataclasses import dataclass
from pathlib import Path

_CGROUPS, _OWN_CGROUP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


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
    for limit in cgroup_limits("cpu.max"):
        quota, period = map(int, limit.split())
        cores = max(1, min(cores, quota // period))
    return cores


def cgroup_limits(name: str) -> list[str]:
    """The limits of this name on the process's cgroup and those above it, as in a Slurm job."""
    lines = _OWN_CGROUP.read_text().splitlines() if _OWN_CGROUP.exists() else []
    own = Path(next((line.removeprefix("0::/") for line in lines if line.startswith("0::/")), ""))
    files = (_CGROUPS / group / name for group in (own, *own.parents))
    limits = (file.read_text().strip() for file in files if file.exists())
    return [limit for limit in limits if not limit.startswith("max")]
