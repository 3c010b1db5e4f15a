"""Memory for kernels to fill. Large blocks are used again, since fresh pages fault in slowly."""

import math
import weakref
from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from landscape_service.evaluate.native.language import Buffer, Count, Pointer, thread_number

LINE = 16  # Floats in a line of the cache.
_SMALLEST, _LARGEST = 17, 24  # Powers of two: half a megabyte, and 64.
_spare: dict[int, deque[NDArray[np.float32]]] = {
    power: deque(maxlen=min(16, max(1, (1 << 23) >> power)))
    for power in range(_SMALLEST, _LARGEST + 1)
}
allocated: ContextVar[list[Tensor] | None] = ContextVar("allocated", default=None)
"""While a replay is recorded, what `floats` returns is added to this list."""
tables = weakref.WeakValueDictionary[int, Tensor]()
"""By their `id`, the tensors that kernels read and that depend on shapes alone."""


def table(make: Callable[..., NDArray[Any]]) -> Callable[..., Tensor]:
    """The latest that `make` has made are kept, until `release`."""
    return partial(_table, make)


@lru_cache(96)
def _table(make: Callable[..., NDArray[Any]], *sizes: Any) -> Tensor:
    tensor = torch.from_numpy(make(*sizes))
    tables[id(tensor)] = tensor
    return tensor


def floats(*shape: int) -> Tensor:
    """Whatever torch's default type and device are."""
    tensor = _floats(shape)
    if (log := allocated.get()) is not None:
        log.append(tensor)
    return tensor


def _floats(shape: tuple[int, ...]) -> Tensor:
    count = math.prod(shape)
    if (power := (count - 1).bit_length()) < _SMALLEST:
        return torch.empty(shape, dtype=torch.float32, device="cpu")
    if power > _LARGEST:
        return torch.from_numpy(_block(count).reshape(shape))
    try:
        block = _spare[power].pop()
    except IndexError:
        block = _block(1 << power)
    weakref.finalize(part := block[:count].reshape(shape), _spare[power].append, block)
    return torch.from_numpy(part)


def _block(count: int) -> NDArray[np.float32]:
    """NumPy asks for huge pages."""
    memory = np.empty(count + LINE, np.float32)
    return memory[-memory.ctypes.data // 4 % LINE :][:count]


class Scratch(NamedTuple):
    """A row for each of a kernel's threads."""

    rows: Buffer
    size: Count

    @classmethod
    def of(cls, size: int) -> "Scratch":
        return cls(floats(torch.get_num_threads(), size), size)

    def own_row(self) -> Pointer:
        row: Pointer = self.rows + thread_number() * self.size
        return row


def release() -> None:
    _table.cache_clear()
    for blocks in _spare.values():
        blocks.clear()
