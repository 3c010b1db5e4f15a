"""Ray actors against the same loop inline, in steady state, each writing a real store."""

import tempfile
import time
from unittest import mock

import numpy as np

from benchmarks.workloads import build
from landscape_service import sweep
from landscape_service.console.progress import Progress

SIDES = {"tiny": 10_001, "mlp": 101, "resnet": 8}


def steady_rate(name: str, workers: int | None) -> float:
    """Points a second, fitted between a fifth and nine tenths of the run."""
    work, events = build(name), []
    axis = (-1, 1, round(SIDES[name] * (workers or 1) ** 0.5))

    def record(_: Progress, count: int) -> None:
        events.append((time.perf_counter(), count))

    with tempfile.TemporaryDirectory() as store, mock.patch.object(Progress, "advance", record):
        batches = [(work.inputs, work.targets)]
        sweep(
            work.model,
            batches,
            work.loss,
            x=axis,
            y=axis,
            output=store,
            workers=workers,
            gpus_per_worker=0,
        )
    times, counts = np.array(events).T
    done = counts.cumsum()
    steady = (done >= 0.2 * done[-1]) & (done <= 0.9 * done[-1])
    return float(np.polyfit(times[steady], done[steady], 1)[0])


def main() -> None:
    print("\nscaling, in points a second, one thread each")
    for name in SIDES:
        inline, two = steady_rate(name, None), steady_rate(name, 2)
        line = f"  {name:<7} inline {inline:.4g}, two actors {two:.4g}: "
        line += f"{two / inline / 2:.0%} of twice inline"
        if name == "resnet":
            line += f", {two / steady_rate(name, 1):.2f}x one actor"
        print(line, flush=True)
