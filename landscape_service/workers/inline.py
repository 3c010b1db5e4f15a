"""One worker in the driver's own process."""

import math
from collections import deque

import torch

from landscape_service.core.errors import RunError
from landscape_service.core.execution import Execution
from landscape_service.objective.objective import Objective
from landscape_service.workers.pool import Done, Event, Ready, Request
from landscape_service.workers.worker import Worker, usable_gpu


class InlinePool:
    """A pool of one worker, which computes when it is polled."""

    starting = 0

    def __init__(self, objective: Objective, execution: Execution) -> None:
        gpus, first = execution.gpus_per_worker, next(objective.model.parameters())
        device = torch.device("cpu")
        wants_gpu = torch.cuda.is_available() if gpus is None else gpus > 0
        if wants_gpu:
            device = usable_gpu(first.device.index if first.is_cuda else None)
        self._worker = Worker(objective, device, gpus or 1.0)
        self._threads = torch.get_num_threads()
        torch.set_num_threads(math.ceil(execution.cpus_per_worker or self._threads))
        self._news: list[Event] = [Ready(0)]
        self._requests: deque[Request[object]] = deque()

    def submit(self, worker: int, work: Request[object]) -> None:
        self._requests.append(work)

    def poll(self, timeout: float) -> list[Event]:
        news, self._news = self._news, []
        return news or [Done(0, *self._worker.run(self._requests.popleft()))]

    def dismiss(self, worker: int, keep_place: bool = False) -> None:
        raise RunError("The inline worker cannot be replaced.")

    def expect(self, most_workers: int, seconds_of_work: float) -> None:
        pass

    def close(self) -> None:
        torch.set_num_threads(self._threads)
        self._worker.close()
