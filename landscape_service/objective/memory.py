"""How much memory there is to work with."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import psutil
import torch

from landscape_service.console.units import size
from landscape_service.core.errors import JobError
from landscape_service.core.execution import cgroup_limits

ADVICE = 'Use a larger machine, or for a model in half precision set numerics.precision = "native".'


def free_memory(device: torch.device) -> int:
    """The bytes that this process can still use on `device`, within its container's limit."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        unreserved, _ = torch.cuda.mem_get_info(device)
        return unreserved + cached
    free = int(psutil.virtual_memory().available)
    for limit in cgroup_limits("memory.max"):
        free = min(free, int(limit) - int(psutil.Process().memory_info().rss))
    return free


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether this error, or one that led to it, is a lack of memory."""
    if error is None:
        return False
    return isinstance(error, torch.OutOfMemoryError) or is_out_of_memory(error.__cause__)


@contextmanager
def suppress_but_memory() -> Iterator[None]:
    """Suppresses a trial's errors, except a lack of memory, which says nothing about the model."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise


def private_memory() -> int:
    """The bytes that this process holds, without the files and shared memory that it maps."""
    usage = psutil.Process().memory_info()
    return int(usage.rss - getattr(usage, "shared", 0))  # Only Linux tells.


def weight_bytes(tensors: Iterable[torch.Tensor], widened: bool = True) -> int:
    """The size of some tensors. With `widened`, no element counts as smaller than float32."""
    smallest = torch.float32.itemsize if widened else 0
    return sum(tensor.numel() * max(tensor.element_size(), smallest) for tensor in tensors)


def require_memory(needed: int, device: torch.device, what: str, advice: str = ADVICE) -> None:
    """Raises unless `needed` bytes are free on `device`. `what` starts the message."""
    free = free_memory(device)
    if needed > free:
        raise JobError(
            f"{what} needs {size(needed)} of memory, and {size(free)} is available. {advice}"
        )


def require_holdable(tensors: Iterable[torch.Tensor]) -> None:
    """Raises if the tensors on the host are larger than all its memory.

    A mapped file can be, and reading it through would take long.
    """
    needed = weight_bytes((tensor for tensor in tensors if not tensor.is_cuda), widened=False)
    total = psutil.virtual_memory().total
    if needed > total:
        raise JobError(
            f"The driver needs {size(needed)} of memory for the model, and {size(total)} is "
            "available. Use a larger machine, or load the model in half precision."
        )
