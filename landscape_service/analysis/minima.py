"""Minima and their depths, from the basins of steepest descent and the passes between them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from landscape_service.analysis.noise import ROUNDING, roughness
from landscape_service.core.grid import Floats, Integers

_FORWARD = ((0, 1), (1, -1), (1, 0), (1, 1))

Pair = tuple[tuple[slice, ...], tuple[slice, ...]]


@dataclass(frozen=True)
class Minimum:
    index: tuple[int, int]
    value: float
    depth: float | None
    """Below the lowest pass to a lower minimum. None if no path leads to one."""
    is_global: bool


def find_minima(values: Floats, error: float = 0.0) -> list[Minimum]:
    """Lowest first. `values` is a plane or a one-column line, and `error` their relative error."""
    heights = np.where(np.isfinite(values), values, np.inf)
    flat, basin = heights.ravel(), _basins(heights)
    bottoms = np.flatnonzero((basin == np.arange(len(flat))) & np.isfinite(flat))
    noise = roughness(values).ravel()[bottoms] + (ROUNDING + error) * np.abs(flat[bottoms])
    allowance = dict(zip(bottoms.tolist(), noise.tolist(), strict=True))
    height = dict(zip(bottoms.tolist(), flat[bottoms].tolist(), strict=True))
    parent = {bottom: bottom for bottom in allowance}
    depths: dict[int, float | None] = dict.fromkeys(allowance)

    def root(bottom: int) -> int:
        while parent[bottom] != bottom:
            parent[bottom] = parent[parent[bottom]]
            bottom = parent[bottom]
        return bottom

    # As the water rises, the shallower of two lakes that meet is the one that ends.
    for first, second, lowest, measured in _passes(heights, basin):
        lower, upper = sorted((root(first), root(second)), key=lambda b: (height[b], b))
        if lower != upper:
            parent[upper] = lower
            if lowest - height[upper] > allowance[upper]:
                depths[upper] = measured - height[upper]
            else:
                del depths[upper]
    order = sorted(depths, key=lambda bottom: (height[bottom], bottom))
    # Between grid points, a minimum may reach lower than its cell shows.
    floor = _valley_floor(heights, creased=False).ravel()
    return [
        Minimum(
            divmod(bottom, values.shape[1]),
            height[bottom],
            depths[bottom],
            bool(floor[bottom] - height[order[0]] <= allowance[bottom]),
        )
        for bottom in order
    ]


def _neighbours(shape: tuple[int, ...]) -> Iterator[Pair]:
    """For each of four directions, the cells that have a neighbour there, and those neighbours."""
    for offset in _FORWARD:
        here = tuple(slice(max(-o, 0), n - max(o, 0)) for o, n in zip(offset, shape, strict=True))
        there = tuple(slice(max(o, 0), n - max(-o, 0)) for o, n in zip(offset, shape, strict=True))
        yield here, there


def _basins(heights: Floats) -> Integers:
    """The cell where steepest descent from each cell ends. Ties go to the earlier cell."""
    cells = np.arange(heights.size).reshape(heights.shape)
    target, lowest = cells.copy(), heights.copy()
    for pair in _neighbours(heights.shape):
        for here, there in (pair, pair[::-1]):
            tied = (heights[there] == lowest[here]) & (cells[there] < target[here])
            better = (heights[there] < lowest[here]) | tied
            np.copyto(target[here], cells[there], where=better)
            np.copyto(lowest[here], heights[there], where=better)
    ends = target.ravel()
    while not np.array_equal(further := ends[ends], ends):
        ends = further
    return ends


@np.errstate(all="ignore")
def _valley_floor(heights: Floats, creased: bool) -> Floats:
    """How low the surface may run between a cell and its neighbours, where it lies in a valley.

    The grid meets a slanted valley now at its floor and now on its wall, which looks like a chain
    of minima. The tilt of the two walls tells how far off the floor a cell is: exactly so for a
    `creased` valley, which is the worst case, and otherwise as for a parabola.
    """
    floor = heights.copy()
    for view, lowered in ((heights, floor), (heights.T, floor.T)):
        before, middle, after = view[:-2], view[1:-1], view[2:]
        tilt, bend = np.abs(before - after), before + after - 2 * middle
        drop = tilt / 2 if creased else tilt**2 / (8 * bend)
        in_valley = (middle <= before) & (middle <= after) & np.isfinite(drop)
        np.minimum(lowered[1:-1], middle - drop, out=lowered[1:-1], where=in_valley)
    return floor


def _passes(heights: Floats, basin: Integers) -> Iterator[tuple[int, int, float, float]]:
    """Each pair of touching basins, with the least and the measured height of their pass."""
    labels, floor = basin.reshape(heights.shape), _valley_floor(heights, creased=True)
    parts = []
    for here, there in _neighbours(heights.shape):
        top = np.maximum(heights[here], heights[there])
        crossing = (labels[here] != labels[there]) & np.isfinite(top)
        ends = labels[here][crossing], labels[there][crossing]
        pair = np.minimum(*ends) * heights.size + np.maximum(*ends)
        parts.append((pair, np.maximum(floor[here], floor[there])[crossing], top[crossing]))
    pairs, lowest, measured = map(np.concatenate, zip(*parts, strict=True))
    unique, which = np.unique(pairs, return_inverse=True)
    least = np.full((2, len(unique)), math.inf)
    np.minimum.at(least[0], which, lowest)
    np.minimum.at(least[1], which, measured)
    order = np.argsort(least[0], kind="stable")
    columns = (*np.divmod(unique[order], heights.size), *least[:, order])
    return zip(*(column.tolist() for column in columns), strict=True)
