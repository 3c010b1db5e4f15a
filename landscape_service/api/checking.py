"""A dry run: what a job would sweep, and what that would cost."""

import math
import time
from dataclasses import dataclass

import numpy as np
import torch

from landscape_service.core.errors import JobError, user_traceback
from landscape_service.core.execution import Execution, usable_cores
from landscape_service.core.grid import Grid
from landscape_service.core.space import Space
from landscape_service.evaluate.evaluator import PointError
from landscape_service.job.file import JobFile
from landscape_service.job.loading import opened
from landscape_service.job.schema import SweepJob
from landscape_service.job.sweeps import load_sweep
from landscape_service.objective import tree
from landscape_service.objective.snapshot import best_device
from landscape_service.store.location import Location
from landscape_service.store.store import Store
from landscape_service.store.writable import require_ours
from landscape_service.sweeps.budget import local_workers, process_bytes, worker_bytes
from landscape_service.sweeps.refine.refinement import least_refined_points
from landscape_service.sweeps.sweep import require_same_job, tolerance_advice
from landscape_service.sweeps.worker import Task, Worker

_RAY_START_SECONDS = 7.0
_WRITE_SECONDS_PER_VALUE = 2e-8
_TIMING_SECONDS = 1.5


@dataclass(frozen=True)
class Forecast:
    grid: Grid
    space: Space
    weights: int
    moving_weights: int
    samples: dict[str, int]
    origin: dict[str, float]
    path: str
    reason: str
    seconds_per_point: float
    workers: int
    device: str
    points_left: int
    seconds: float
    memory: int
    warnings: list[str]


def forecast(file: JobFile[SweepJob]) -> Forecast:
    started, notes = time.perf_counter(), []
    location = Location(file.output())
    require_ours(location)
    store = Store.find(location)
    with opened(file) as inputs:
        sweep = load_sweep(file, inputs, store)
        task = sweep.task()
        left = task.grid.size
        if store:
            try:
                require_same_job(store, sweep)
                left -= store.status().evaluated
            except JobError as error:
                notes.append(str(error))
        if sweep.tolerance:
            left = min(left, least_refined_points(task.grid))
            notes.append("With a tolerance this is the least: a rougher surface needs more points.")
        objective, subspace = task.objective, task.subspace
        workers, cpus, gpus = local_workers(
            Execution(**file.job.execution.model_dump()), objective, subspace
        )
        device = best_device() if gpus else torch.device("cpu")
        threads = torch.get_num_threads()
        torch.set_num_threads(math.ceil(cpus))
        worker = Worker(task, device, 1 / workers)
        try:
            ready = worker.tune(0, math.ceil(max(left, 1) / workers), {})
            setup = time.perf_counter() - started + _RAY_START_SECONDS
            origin = _at_origin(worker, task)
            cost = _cost(worker, task, ready.seconds_per_point, ready.points_per_call)
        finally:
            worker.close()
            torch.set_num_threads(threads)
    writing = len(objective.columns) * _WRITE_SECONDS_PER_VALUE
    parallel = workers if gpus else min(workers, max(1, usable_cores() // math.ceil(cpus)))
    data = sum(tree.byte_count(batch) for split in sweep.data.splits.values() for batch in split)
    seconds = setup + left * (cost / parallel + writing)
    if not sweep.tolerance and (advice := tolerance_advice(task.grid, seconds)):
        notes.append(advice)
    return Forecast(
        task.grid,
        subspace.space,
        sum(tensor.numel() for tensor in objective.model.parameters()),
        sum(int(stack[1:].ne(0).any(0).sum()) for stack in subspace.stacks.values()),
        {name: sum(map(tree.rows, split)) for name, split in objective.splits.items()},
        origin,
        ready.choice["path"],
        ready.choice["reason"],
        cost,
        workers,
        ready.hardware,
        left,
        seconds,
        # The driver and the object store each hold the job once.
        2 * (worker_bytes(objective, subspace) + data)
        + (workers + 1) * process_bytes(objective, subspace),
        notes,
    )


def _at_origin(worker: Worker, task: Task) -> dict[str, float]:
    try:
        values = worker.evaluator(
            task.subspace.coefficients(np.array([task.subspace.space.centre]))
        )
    except PointError as error:
        cause = error.__cause__ or error
        raise JobError(f"Evaluation failed at the origin:\n{user_traceback(cause)}") from cause
    return dict(zip(task.objective.columns, values[0].tolist(), strict=True))


def _cost(worker: Worker, task: Task, estimate: float, points_per_call: int) -> float:
    """Seconds per point, measured at points spread over the grid."""
    calls = max(1, int(min(_TIMING_SECONDS / estimate, task.grid.size, 1 << 20) / points_per_call))
    generator = np.random.default_rng(0)
    rows, columns = (generator.integers(n, size=calls * points_per_call) for n in task.grid.shape)
    return worker.evaluate(task.grid.cells(rows, columns))[1] / len(rows)
