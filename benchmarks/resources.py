"""Time and peak memory of whole commands. Peaks are read from /proc, so this needs Linux."""

import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

JOBS = Path(__file__).parents[1] / "jobs"


def peak_bytes(pid: int) -> int:
    with suppress(OSError):
        if found := re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text()):
            return int(found[1]) * 1024
    return 0


def measure(*arguments: object, **settings: object) -> tuple[float, int, int]:
    """The command's seconds, its own peak memory, and its largest worker's."""
    changes = [f"--set={key.replace('__', '.')}={value}" for key, value in settings.items()]
    command = [sys.executable, "-m", "landscape_service", *map(str, arguments), *changes]
    start, own, worker = time.perf_counter(), 0, 0
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT)
        while process.poll() is None:
            own = max(own, peak_bytes(process.pid))
            with suppress(psutil.Error):
                actors = [p for p in process.children(recursive=True) if "ray::Actor" in p.name()]
                worker = max([worker, *(peak_bytes(actor.pid) for actor in actors)])
            time.sleep(0.05)
        if process.returncode:
            log.seek(0)
            raise RuntimeError(log.read())
    return time.perf_counter() - start, own, worker


def square(points: int) -> dict[str, int]:
    return {"grid__x__points": points, "grid__y__points": points}


def show(label: str, seconds: float, memory: int, _: int) -> None:
    print(f"  {label:<40}{seconds:>6.1f} s {memory / 1e6:>7,.0f} MB", flush=True)


def main() -> None:
    print("\nresources: whole commands, and the peak memory of the command's own process")
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "out.zarr")
        fresh = "--output", store, "--overwrite"
        for side in (4097, 12_957):
            found = measure(
                "run", JOBS / "logistic.toml", *fresh, data__train__args__samples=20, **square(side)
            )
            show(f"run, exact, {side} x {side}", *found)
        found = measure("run", JOBS / "kmeans.toml", *fresh, grid__tolerance=0.001, **square(8193))
        show("run, tolerance 0.001, 8193 x 8193", *found)
        show("plot of that", *measure("plot", store, "-o", Path(folder, "a.png")))
        show("analyze of that", *measure("analyze", store))
        show("status of that", *measure("status", store))
        show("--help", *measure("--help"))

        # GPT-2 at distilgpt2's size and at nearly none, on too few tokens for activations to count.
        (job := Path(folder, "job.toml")).write_text(_LANGUAGE_JOB)
        Path(folder, "language.py").write_text(_LANGUAGE_CODE)
        full, bare = (
            measure("run", job, *fresh, model__args__width=width)[2] for width in (768, 12)
        )
        weights = 4 * 81_912_576
        print(
            f"  A worker's peak beyond the bare interpreter: {(full - bare) / weights:.2f}x "
            "distilgpt2's weights"
        )


_LANGUAGE_JOB = """
model.call = "language:model"
data.test.call = "language:batches"
execution.workers = 1
grid.x = { min = -1, max = 1, points = 15 }
grid.y = { min = -1, max = 1, points = 15 }
"""
_LANGUAGE_CODE = """
import torch, transformers

def model(width):
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6, n_embd=width))

def batches():
    return [dict.fromkeys(["input_ids", "labels"], torch.arange(4)[None])]
"""
