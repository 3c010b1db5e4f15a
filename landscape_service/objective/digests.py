"""Fingerprints of contents."""

import hashlib
from collections.abc import Iterator

import numpy as np
from torch import Tensor

from landscape_service.core.tensors import row_blocks, wide
from landscape_service.objective import tree
from landscape_service.objective.batches import raw_bytes


def digest(value: object, widened: bool = False) -> str:
    """The SHA-256 of tensors and plain values in any containers.

    An iterator is read one item at a time. With `widened`, tensors in half precision count as
    they would in float32.
    """
    hasher = hashlib.sha256()
    items = value if isinstance(value, Iterator) else [value]
    for item in items:
        for piece in _pieces(item, (), widened):
            hasher.update(piece)
    return hasher.hexdigest()


def _pieces(value: object, parents: tuple[int, ...], widened: bool) -> Iterator[bytes | memoryview]:
    """Yields the bytes that stand for `value`. `parents` are the ids of its containers."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Tensor):
        dtype = wide(value.dtype) if widened else value.dtype
        dense = value.detach().to_dense()
        yield f"{dtype}{list(value.shape)}".encode()
        yield from (raw_bytes(dense[rows].to(dtype)) for rows in row_blocks(dense))
    elif isinstance(value, str | bytes | int | float | None):
        yield f"{value!r};".encode()
    elif id(value) not in parents:
        entries = tree.children(value)
        yield b"("
        for key in sorted(entries, key=_positions_then_names):
            yield f"{key}:".encode()
            yield from _pieces(entries[key], (*parents, id(value)), widened)
        yield b")"


def _positions_then_names(key: object) -> tuple[int, int | str]:
    """A sort key, so that the order of a dict's entries does not change its digest."""
    return (0, key) if isinstance(key, int) else (1, str(key))
