"""How much memory there is to work with."""

from pathlib import Path

import psutil
import torch

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free = int(psutil.virtual_memory().available)
    if _CONTAINER_LIMIT.exists() and (limit := _CONTAINER_LIMIT.read_text().strip()) != "max":
        return min(free, int(limit) - int(psutil.Process().memory_info().rss))
    return free
