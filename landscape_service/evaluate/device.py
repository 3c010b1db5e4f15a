"""The device that a worker computes on."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

# After these, a process's CUDA context is broken, or the card is.
_FAULT = re.compile(
    r"CUDA (driver )?error|CUBLAS_STATUS_|CUDNN_STATUS_(INTERNAL|EXECUTION|ALLOC|NOT_INIT)"
)


def hardware(device: torch.device) -> str:
    """Machines that share this name can share a plan."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} thread(s)"


def is_device_fault(error: BaseException | None) -> bool:
    """Whether this error, or one that led to it, calls for a fresh process."""
    if error is None:
        return False
    is_fault = isinstance(error, RuntimeError) and _FAULT.search(str(error)) is not None
    return is_fault or is_device_fault(error.__cause__)


@contextmanager
def current(device: torch.device) -> Iterator[None]:
    """Streams, graphs and timings all belong to the current GPU."""
    if device.type != "cuda":
        yield
        return
    before = torch.cuda.current_device()
    torch.cuda.set_device(before if device.index is None else device.index)
    try:
        yield
    finally:
        torch.cuda.empty_cache()  # Another process may be next to need the memory.
        torch.cuda.set_device(before)
