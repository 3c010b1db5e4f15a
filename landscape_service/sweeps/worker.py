"""What a worker does, whether it is a Ray actor or the driver's own process."""

import math
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch

from landscape_service.core.errors import RunError, user_traceback
from landscape_service.core.grid import Floats, Grid, Integers
from landscape_service.core.subspace import Subspace
from landscape_service.evaluate.autotune import hardware
from landscape_service.evaluate.evaluator import PointError, evaluator_of
from landscape_service.evaluate.plan import Plan
from landscape_service.evaluate.verify import probe_points
from landscape_service.objective.objective import Objective
from landscape_service.sweeps.budget import require_memory, worker_bytes
from landscape_service.sweeps.pool import Done, Event, Ready

_BLOCK = 1 << 15  # Coordinates are made in blocks that stay in the cache.


class WrongWorker(RunError):
    """A worker does not compute what the driver does."""


@dataclass(frozen=True)
class Task:
    objective: Objective
    subspace: Subspace
    grid: Grid
    known_point: Mapping[str, Any] | None = None

    @property
    def probes(self) -> Floats:
        return probe_points([(axis.min, axis.max) for axis in self.grid.axes])

    def quick_losses(self, point: Floats, device: torch.device) -> list[float] | None:
        """Each split's loss on its first batch, by the reference. None if the user's code fails."""
        objective = replace(self.objective.first_batches(), precision="float32")
        with evaluator_of(objective, self.subspace, device) as evaluator:
            try:
                values = evaluator(self.subspace.coefficients(point[None]))[0]
            except PointError:
                return None
        return [float(values[objective.columns.index(name)]) for name in objective.loss_columns]

    def measure_known_point(self, device: torch.device) -> dict[str, Any] | None:
        losses = self.quick_losses(self.probes[0], device)
        return None if losses is None else {"losses": losses, "device": device.type}

    def reproduces(self, found: Mapping[str, Any] | None) -> bool:
        known = self.known_point
        if known is None or (
            found and self.objective.random and found["device"] != known["device"]
        ):
            return True  # Each kind of device has its own random numbers.
        return bool(
            found and np.allclose(found["losses"], known["losses"], 1e-3, 0, equal_nan=True)
        )


class Worker:
    def __init__(self, task: Task, device: torch.device, memory_share: float = 1.0) -> None:
        self._task, self._device, self._resources = task, device, ExitStack()
        if device.type == "cuda":
            require_memory(worker_bytes(task.objective, task.subspace), device, "A worker")
        started = time.perf_counter()
        if task.known_point and not task.reproduces(found := task.measure_known_point(device)):
            raise WrongWorker(
                f"A worker on {hardware(device)} got {found} at a point where the driver got "
                f"{task.known_point}. Check its hardware, and that its libraries are the driver's."
            )
        batches = max(map(len, task.objective.splits.values()))
        self._rough_cost = (time.perf_counter() - started) * batches if task.known_point else 60.0
        self.evaluator = self._resources.enter_context(
            evaluator_of(task.objective, task.subspace, device, task.probes, memory_share)
        )

    def tune(self, number: int, points: int, plans: Mapping[str, Any]) -> Ready:
        """Get ready for a share of `points` points. `plans` are earlier choices, by hardware."""
        name = hardware(self._device)
        if points:
            self.evaluator.tune(points, Plan(**plans[name]["plan"]) if name in plans else None)
        choice = self.evaluator.choice
        record = {"path": str(choice.plan), "reason": choice.reason, "plan": asdict(choice.plan)}
        cost = (
            self._rough_cost if math.isnan(choice.seconds_per_point) else choice.seconds_per_point
        )
        return Ready(number, name, record, cost, choice.plan.points)

    def evaluate(self, cells: Integers) -> tuple[Floats, float]:
        """The cells' values, and the seconds that they took."""
        task, started = self._task, time.perf_counter()
        values = np.empty((len(cells), len(task.objective.columns)))
        step = max(_BLOCK, self.evaluator.choice.plan.points)
        for start in range(0, len(cells), step):
            block = cells[start : start + step]
            try:
                coefficients = task.subspace.coefficients(task.grid.coordinates(block))
                values[start : start + step] = self.evaluator(coefficients)
            except PointError as error:
                point, cause = task.grid.describe(block[error.index]), error.__cause__ or error
                raise RunError(f"Evaluation failed at {point}:\n{user_traceback(cause)}") from cause
        return values, time.perf_counter() - started

    def close(self) -> None:
        self._resources.close()


class InlinePool:
    """One worker in this process, which evaluates when it is polled."""

    def __init__(self, worker: Worker, ready: Ready) -> None:
        self._worker = worker
        self._news: list[Event] = [ready]
        self._tiles: deque[Integers] = deque()

    def submit(self, worker: int, tile: Integers) -> None:
        self._tiles.append(tile)

    def poll(self, timeout: float) -> list[Event]:
        news, self._news = self._news, []
        return news or [Done(0, *self._worker.evaluate(self._tiles.popleft()))]

    def dismiss(self, worker: int) -> None:
        raise RunError("The inline worker cannot be replaced.")

    def expect(self, most_workers: int, seconds_of_work: float) -> None:
        pass


@contextmanager
def inline_pool(
    task: Task, device: torch.device, points: int, plans: Mapping[str, Any]
) -> Iterator[InlinePool]:
    # The driver has just measured the known point, in this very process.
    worker = Worker(replace(task, known_point=None), device)
    try:
        yield InlinePool(worker, worker.tune(0, points, plans))
    finally:
        worker.close()
