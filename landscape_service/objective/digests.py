"""Fingerprints of contents."""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor

from landscape_service.objective import tree
from landscape_service.objective.batches import raw_bytes


def digest(value: Any) -> str:
    """Of tensors and plain values in any containers. An iterator is read one item at a time."""
    hasher = hashlib.sha256()
    for item in value if isinstance(value, Iterator) else [value]:
        for piece in _pieces(item, ()):
            hasher.update(piece)
    return hasher.hexdigest()


def _pieces(value: Any, parents: tuple[int, ...]) -> Iterator[bytes | memoryview]:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Tensor):
        yield f"{value.dtype}{list(value.shape)}".encode()
        yield raw_bytes(value)
    elif isinstance(value, str | bytes | int | float | None):
        yield f"{value!r};".encode()
    elif id(value) not in parents:
        entries = tree.children(value)
        yield b"("
        for key in sorted(
            entries, key=lambda key: (0, key) if isinstance(key, int) else (1, str(key))
        ):
            yield f"{key}:".encode()
            yield from _pieces(entries[key], (*parents, id(value)))
        yield b")"
