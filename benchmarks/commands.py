"""Runs a command, and watches its memory. That is read from /proc, so it needs Linux."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import psutil


@dataclass
class Usage:
    """Peaks of private memory, which leaves out mapped files and shared memory."""

    seconds: float = 0.0
    driver: int = 0
    worker: int = 0
    output: str = ""


def _private(process: psutil.Process) -> int:
    memory = process.memory_info()
    return memory.rss - memory.shared


def python(*arguments: object, kill_when: Callable[[], bool] = lambda: False) -> Usage:
    usage, start, actors, looked = Usage(), time.perf_counter(), [], 0.0
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, *map(str, arguments)]
        process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT, env=environment)
        is_killed = False
        while process.poll() is None:
            with suppress(psutil.Error):
                usage.driver = max(usage.driver, _private(process))
                if time.perf_counter() - looked > 1:
                    actors = [p for p in process.children(True) if "ray::Actor" in p.name()]
                    looked = time.perf_counter()
                    if is_killed := kill_when():
                        process.kill()
                usage.worker = max([usage.worker, *map(_private, actors)])
            time.sleep(0.02)
        log.seek(0)
        usage.seconds, usage.output = time.perf_counter() - start, log.read()
    if process.returncode and not is_killed:
        raise RuntimeError(usage.output)
    return usage


def landscape(*arguments: object, **settings: object) -> Usage:
    changes = [f"--set={key.replace('__', '.')}={value}" for key, value in settings.items()]
    return python("-m", "landscape_service", *arguments, *changes)
