"""Arrays that may be too large for memory."""

import math
import os
import tempfile
from typing import TypeVar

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
        os.posix_fallocate(file.fileno(), 0, length)  # Later, a full disk would end the process.
        return np.memmap(file, dtype, "r+", shape=shape)
