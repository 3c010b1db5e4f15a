"""How much memory there is to work with."""

from collections.abc import Iterable
from pathlib import Path

import psutil
import torch

from landscape_service.console.units import size
from landscape_service.core.errors import JobError

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free = int(psutil.virtual_memory().available)
    if _CONTAINER_LIMIT.exists() and (limit := _CONTAINER_LIMIT.read_text().strip()) != "max":
        return min(free, int(limit) - int(psutil.Process().memory_info().rss))
    return free


def weight_bytes(tensors: Iterable[torch.Tensor]) -> int:
    """In float32 at least, as they are evaluated."""
    return sum(tensor.numel() * max(tensor.element_size(), 4) for tensor in tensors)


def require_memory(needed: int, device: torch.device, who: str) -> None:
    if needed > (free := free_memory(device)):
        raise JobError(
            f"{who} needs {size(needed)} of memory for this job's weights and directions, and "
            f"{size(free)} is available. Move fewer parameters with model.vary, or use a "
            "larger machine."
        )
