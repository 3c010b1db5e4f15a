"""A worker, whether it is a Ray actor or the driver's own process."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from landscape_service.core.errors import JobError
from landscape_service.evaluate.replica import replica_of
from landscape_service.objective.objective import Objective


class Worker:
    """Owns the model on its device. Any function that takes a worker can run on it."""

    def __init__(self, objective: Objective, device: torch.device, memory_share: float) -> None:
        self.resources = ExitStack()
        self.replica = self.resources.enter_context(replica_of(objective, device, memory_share))
        self.held: Any = None
        """What one function leaves for the next, such as an evaluator."""
        self.kept: dict[str, Any] = {}
        """What outlasts that, such as directions."""

    def run(self, function: Callable[..., Any], *args: Any) -> tuple[Any, float]:
        """The function's result, and the seconds that it took."""
        started = time.perf_counter()
        return function(self, *args), time.perf_counter() - started

    def close(self) -> None:
        self.held, self.kept = None, {}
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
