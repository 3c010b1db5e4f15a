"""Runs beside a quiet worker. It imports little, so that it starts quickly on a busy node."""

import psutil


def is_running(pid: int) -> bool:
    """Whether a process computes or waits, and is neither stopped nor stuck in the kernel."""
    process = psutil.Process(pid)
    if process.status() == psutil.STATUS_DISK_SLEEP:
        return bool(process.cpu_percent(interval=1.0) > 1)
    return process.status() in (psutil.STATUS_RUNNING, psutil.STATUS_SLEEPING)
