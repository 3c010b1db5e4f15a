"""A worker, whether it is a Ray actor or the driver's own process."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import TypeVar

import torch

from landscape_service.core.errors import JobError
from landscape_service.core.subspace import Subspace
from landscape_service.evaluate.replica import replica_of
from landscape_service.objective.objective import Objective

State = TypeVar("State")
Result = TypeVar("Result")


class Worker:
    """Owns the model on its device. Any function that takes a worker can run on it."""

    def __init__(self, objective: Objective, device: torch.device, memory_share: float) -> None:
        self.resources = ExitStack()
        self.replica = self.resources.enter_context(replica_of(objective, device, memory_share))
        self._state: object = None
        self.subspaces: dict[str, Subspace] = {}
        """Those that this worker has made itself, by key. They outlast any state."""

    def set_state(self, state: object) -> None:
        """Keeps what one request leaves for the next, such as an evaluator, and nothing else."""
        self._state = state

    def find_state(self, kind: type[State]) -> State | None:
        """The state that the worker keeps, if it is of this kind."""
        return self._state if isinstance(self._state, kind) else None

    def state(self, kind: type[State]) -> State:
        """The state that the worker keeps, which must be of this kind."""
        assert isinstance(self._state, kind), "the worker has not been set up"
        return self._state

    def run(self, work: Callable[["Worker"], Result]) -> tuple[Result, float]:
        """Runs a request. Returns its result, and the seconds that it took."""
        started = time.perf_counter()
        result = work(self)
        return result, time.perf_counter() - started

    def close(self) -> None:
        """Frees the worker's memory, and gives the model back as it was."""
        self._state = None
        self.subspaces = {}
        self.resources.close()


def usable_gpu(index: int | None = None) -> torch.device:
    """The GPU that this process was told to use, or an error that says why it cannot."""
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device() if index is None else index)
    cause = f"its torch ({torch.__version__}) is built without CUDA"
    if torch.backends.cuda.is_built():
        cause = f"its torch, built for CUDA {torch.version.cuda}, finds no GPU or too old a driver"
    raise JobError(
        f"A worker is to run on a GPU, but {cause}. Install a torch that suits the node's driver, "
        "and check that the container is given the GPU. To run on CPUs, set "
        "execution.gpus_per_worker = 0."
    )
