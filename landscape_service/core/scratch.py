"""Arrays that may be too large for memory."""

import math
import os
import tempfile
from typing import IO, TypeVar

import numpy as np
from numpy.typing import NDArray

from landscape_service.core.errors import scratch_space

LARGE_BYTES = 100_000_000
"""Past this, an origin and its directions are never copied as a whole."""

_Scalar = TypeVar("_Scalar", bound=np.generic)


def scratch_array(shape: tuple[int, int], dtype: np.dtype[_Scalar]) -> NDArray[_Scalar]:
    """An uninitialised array. A large one lies in a temporary file, which can be paged out."""
    if (length := math.prod(shape) * dtype.itemsize) <= LARGE_BYTES:
        return np.empty(shape, dtype)
    with scratch_space(), tempfile.TemporaryFile() as file:
        reserve(file, length)
        return np.memmap(file, dtype, "r+", shape=shape)


def reserve(file: IO[bytes], length: int) -> None:
    """Gives a file its length on the disk now. Once it is mapped, a full disk ends the process."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file.fileno(), 0, length)
    else:  # macOS
        file.truncate(length)
