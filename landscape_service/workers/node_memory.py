"""Tensors that a node's workers make together, and hold once.

They lie in a temporary file with no name, which the others find among its holders' open files. The
system frees it when the last of them ends, however that happens. Without /proc, as on macOS, each
worker has a file of its own.
"""

import glob
import os
import tempfile
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from typing import IO

import numpy as np
import torch
from torch import Tensor

from landscape_service.core.errors import scratch_space
from landscape_service.core.scratch import reserve

_ALIGNMENT = 64
_MADE = 1 << 32


def shared_tensors(
    key: str,
    like: Mapping[str, Tensor],
    fill: Callable[[str, Tensor], int],
    threads: int,
    held: ExitStack,
) -> tuple[dict[str, Tensor], list[int]]:
    """Returns tensors like `like` that the node's workers share, and the checksums of `fill`.

    Each is filled by whoever comes first.
    """
    import fcntl  # Windows lacks it, and must still be able to import this package.

    sizes = [8 * len(like), *(tensor.nbytes for tensor in like.values())]
    starts = np.cumsum([0, *(size + -size % _ALIGNMENT for size in sizes)]).tolist()
    with scratch_space():
        file = held.enter_context(_opened(f"landscape-{key}-", starts[-1]))
    memory = torch.from_numpy(np.memmap(file, np.uint8, "r+"))
    marks, names = memory[: sizes[0]].view(torch.int64), list(like)
    tensors = {
        name: memory[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        for (name, tensor), start in zip(like.items(), starts[1:], strict=False)
    }

    def make(flags: int, index: int) -> None:
        with suppress(BlockingIOError, PermissionError):  # Another worker is at it.
            fcntl.lockf(file, fcntl.LOCK_EX | flags, 1, index)
            try:
                if not marks[index]:
                    marks[index] = _MADE + fill(names[index], tensors[names[index]])
            finally:
                fcntl.lockf(file, fcntl.LOCK_UN, 1, index)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(partial(make, fcntl.LOCK_NB), range(len(names))))
    for index in range(len(names)):  # Waits for the others, and redoes what a dead one began.
        make(0, index)
    return tensors, (marks - _MADE).tolist()


def _opened(prefix: str, length: int) -> IO[bytes]:
    """Opens the nameless file that another worker holds under this prefix, or else makes it."""
    import fcntl

    folder = os.open(tempfile.gettempdir(), os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)  # Or two that start together would each make one.
        for link in glob.iglob("/proc/[0-9]*/fd/*"):
            with suppress(OSError):
                if prefix in os.readlink(link) and os.stat(link).st_uid == os.getuid():
                    return open(link, "r+b")
        descriptor, path = tempfile.mkstemp(prefix=prefix)
        os.unlink(path)
        with ExitStack() as failure:
            file = failure.enter_context(open(descriptor, "r+b"))
            reserve(file, length)
            failure.pop_all()
        return file
    finally:
        os.close(folder)
