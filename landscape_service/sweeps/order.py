"""The order of an exact run: coarse to fine at first, then chunk by chunk."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from landscape_service.core.grid import Grid, Integers, levels
from landscape_service.store.writable import WritableStore

_COARSE_SHARE = 0.02

Nodes = tuple[Integers, ...]


def missing_cells(store: WritableStore) -> Iterator[Integers]:
    """Yields every cell that the store lacks now, once, without an array the size of the grid."""
    grid, counts = store.grid, store.counts.copy()
    unfinished = [chunk for chunk in grid.chunks if counts[chunk] < grid.points_in(chunk)]
    # Each level rewrites every chunk, which is cheap only while there are few points.
    most = max(grid.size * _COARSE_SHARE, grid.chunk_size)
    coarse = itertools.takewhile(
        lambda nodes: math.prod(map(len, nodes)) <= most, levels(grid.shape)
    )
    previous: Nodes | None = None
    for nodes in [*coarse, None]:
        for chunk in unfinished:
            if nodes is None:
                offsets = _rest(grid, chunk, previous)
            else:
                offsets = _offsets(grid, chunk, nodes)
                if previous and len(offsets):
                    offsets = np.setdiff1d(
                        offsets, _offsets(grid, chunk, previous), assume_unique=True
                    )
            if counts[chunk] and len(offsets):
                offsets = offsets[~store.mask(chunk)[offsets]]
            yield offsets + chunk * grid.chunk_size
        previous = nodes


def _offsets(grid: Grid, chunk: int, nodes: Nodes) -> Integers:
    """Where a level's points lie within a chunk."""
    rows, columns = (
        kept[slice(*np.searchsorted(kept, [span.start, span.stop]))] - span.start
        for kept, span in zip(nodes, grid.window(chunk), strict=True)
    )
    return np.ravel(rows[:, None] * grid.chunk_shape[1] + columns)


def _rest(grid: Grid, chunk: int, nodes: Nodes | None) -> Integers:
    """The offsets of a chunk's points that are not among a level's `nodes`."""
    rows, columns = grid.window(chunk)
    wanted = np.zeros(grid.chunk_shape, dtype=bool)
    wanted[: rows.stop - rows.start, : columns.stop - columns.start] = True
    if nodes:
        wanted.ravel()[_offsets(grid, chunk, nodes)] = False
    return np.flatnonzero(wanted)
