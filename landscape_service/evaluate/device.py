"""The device that a worker computes on."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

# After these, a process's CUDA context is broken, or the card is.
_FAULT = re.compile(
    r"CUDA (driver )?error|CUBLAS_STATUS_|CUDNN_STATUS_(INTERNAL|EXECUTION|ALLOC|NOT_INIT)"
)
# These reject one call, and leave the context as it was.
_REJECTION = re.compile(
    r"invalid (configuration )?argument|too many resources requested|out of memory|captur"
    r"|CUBLAS_STATUS_(NOT_SUPPORTED|INVALID_VALUE)"
)
_LARGEST_KEPT_BLOCK = 31 << 20  # Just under the 32 MiB at which glibc stops adapting.

Result = TypeVar("Result")


def hardware(device: torch.device) -> str:
    """The name of the device's hardware. Machines that share it can share a plan."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} thread(s)"


def is_device_fault(error: BaseException | None) -> bool:
    """Whether this error, or one that led to it, calls for a fresh process."""
    if error is None:
        return False
    if isinstance(error, RuntimeError):
        message = headline(error)
        if _FAULT.search(message) and not _REJECTION.search(message):
            return True
    return is_device_fault(error.__cause__)


def headline(error: BaseException) -> str:
    """The first line of an error's message."""
    return str(error).strip().partition("\n")[0]


@contextmanager
def current(device: torch.device) -> Iterator[None]:
    """Sets the process up to compute on `device`. Streams and graphs belong to the current GPU."""
    if device.type != "cuda":
        # glibc keeps freed blocks only up to the size of the largest that it has seen freed.
        # Until then, each call's activations are given back to the system and paged in again.
        torch.empty(_LARGEST_KEPT_BLOCK, dtype=torch.uint8, device=device)
        yield
        return
    before = torch.cuda.current_device()
    torch.cuda.set_device(before if device.index is None else device.index)
    try:
        yield
    finally:
        torch.cuda.empty_cache()  # Another process may be next to need the memory.
        torch.cuda.set_device(before)


def timed(device: torch.device, call: Callable[[], Result]) -> tuple[Result, float]:
    """The call's result, and the seconds until the device has done its work."""
    started = time.perf_counter()
    result = call()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return result, time.perf_counter() - started
