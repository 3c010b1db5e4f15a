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
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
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
    """Around a trial that may fail. A lack of memory would say nothing about the model."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise


def private_memory() -> int:
    """Of this process, without the files and shared memory that it has mapped."""
    usage = psutil.Process().memory_info()
    return int(usage.rss - usage.shared)


def weight_bytes(tensors: Iterable[torch.Tensor], widened: bool = True) -> int:
    return sum(t.numel() * max(t.element_size(), 4 * widened) for t in tensors)


def require_memory(needed: int, device: torch.device, what: str, advice: str = ADVICE) -> None:
    if needed > (free := free_memory(device)):
        raise JobError(
            f"{what} needs {size(needed)} of memory, and {size(free)} is available. {advice}"
        )


def require_holdable(tensors: Iterable[torch.Tensor]) -> None:
    """A mapped file can be larger than any memory, and reading it through would take long."""
    held = weight_bytes((tensor for tensor in tensors if not tensor.is_cuda), widened=False)
    if held > (total := psutil.virtual_memory().total):
        raise JobError(
            f"The driver needs {size(held)} of memory for the model, and {size(total)} is "
            "available. Use a larger machine, or load the model in half precision."
        )
