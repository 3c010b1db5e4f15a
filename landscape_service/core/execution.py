"""Where and on how much a job runs. None of it changes the result."""

import math
import os
from dataclasses import dataclass
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUP = Path("/proc/self/cgroup")


@dataclass(frozen=True)
class Execution:
    """A job's `[execution]` table, as a plain object."""

    workers: int | None = None
    gpus_per_worker: float | None = None
    cpus_per_worker: float | None = None
    retries: int = 2
    node_timeout: float = 900

    def logical_cpus(self) -> int:
        """How many CPUs an embedded cluster must offer for every worker to get a place."""
        return max(usable_cores(), math.ceil((self.workers or 1) * (self.cpus_per_worker or 1)))


def usable_cores() -> int:
    """How many cores the process's affinity and cgroups allow. Ray's own count ignores affinity."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else (os.cpu_count() or 1)
    for limit in cgroup_limits("cpu.max"):
        quota, period = map(int, limit.split())
        cores = max(1, min(cores, quota // period))
    return cores


def cgroup_limits(name: str) -> list[str]:
    """The limits of this name on the process's cgroup and those above it, as in a Slurm job."""
    lines = _OWN_CGROUP.read_text().splitlines() if _OWN_CGROUP.exists() else []
    unified = (line.removeprefix("0::/") for line in lines if line.startswith("0::/"))  # cgroup v2
    own = Path(next(unified, ""))
    files = (_CGROUPS / group / name for group in (own, *own.parents))
    limits = (file.read_text().strip() for file in files if file.exists())
    return [limit for limit in limits if not limit.startswith("max")]
