"""Minima and their depths, from the basins of steepest descent and the passes between them."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from landscape_service.analysis.convexity import Window
from landscape_service.analysis.noise import ROUNDING, roughness
from landscape_service.core.grid import Floats, Integers

_FORWARD = ((0, 1), (1, -1), (1, 0), (1, 1))  # With their reverses, a cell's eight neighbours.


@dataclass(frozen=True)
class Minimum:
    """A dip that is deeper than noise would explain."""

    index: tuple[int, int]
    value: float
    depth: float | None
    """How far it lies below the lowest pass to a lower minimum. None if no path leads to one."""
    is_global: bool


def find_minima(values: Floats, error: float = 0.0) -> list[Minimum]:
    """The minima of a plane or of a one-column line, lowest first.

    `error` is the values' relative error.
    """
    heights = np.where(np.isfinite(values), values, np.inf)
    flat = heights.ravel()
    basins = _basins(heights)
    bottoms = np.flatnonzero((basins == np.arange(len(flat))) & np.isfinite(flat))
    noise = roughness(values).ravel()[bottoms] + (ROUNDING + error) * np.abs(flat[bottoms])
    allowance = dict(zip(bottoms.tolist(), noise.tolist(), strict=True))
    height = dict(zip(bottoms.tolist(), flat[bottoms].tolist(), strict=True))
    depths = _depths(_passes(heights, basins), height, allowance)
    order = sorted(depths, key=lambda bottom: (height[bottom], bottom))
    # Between grid points, a minimum may reach lower than its cell shows.
    floor = _valley_floor(heights, creased=False).ravel()
    return [
        Minimum(
            index=divmod(bottom, values.shape[1]),
            value=height[bottom],
            depth=depths[bottom],
            is_global=bool(floor[bottom] - height[order[0]] <= allowance[bottom]),
        )
        for bottom in order
    ]


def _depths(
    passes: Iterable[tuple[int, int, float, float]],
    height: Mapping[int, float],
    allowance: Mapping[int, float],
) -> dict[int, float | None]:
    """The depth of each basin that is deeper than its allowance, by the cell at its bottom.

    Water rises through the passes. The shallower of two lakes that meet is the one that ends.
    """
    parent = {bottom: bottom for bottom in height}
    depths: dict[int, float | None] = dict.fromkeys(height)

    def lake_of(bottom: int) -> int:
        """The lowest bottom in the lake that now covers this one."""
        while parent[bottom] != bottom:
            parent[bottom] = parent[parent[bottom]]
            bottom = parent[bottom]
        return bottom

    for first, second, least_height, measured_height in passes:
        lakes = lake_of(first), lake_of(second)
        lower, upper = sorted(lakes, key=lambda bottom: (height[bottom], bottom))
        if lower == upper:
            continue
        parent[upper] = lower
        if least_height - height[upper] > allowance[upper]:
            depths[upper] = measured_height - height[upper]
        else:
            del depths[upper]
    return depths


def _neighbours(shape: tuple[int, ...]) -> Iterator[tuple[Window, Window]]:
    """For each of four directions, the cells that have a neighbour there, and those neighbours."""
    for offset in _FORWARD:
        steps = list(zip(offset, shape, strict=True))
        here = tuple(slice(max(-step, 0), size - max(step, 0)) for step, size in steps)
        there = tuple(slice(max(step, 0), size - max(-step, 0)) for step, size in steps)
        yield here, there


def _basins(heights: Floats) -> Integers:
    """The cell where steepest descent from each cell ends. Ties go to the earlier cell."""
    cells = np.arange(heights.size).reshape(heights.shape)
    target = cells.copy()
    lowest = heights.copy()
    for first, second in _neighbours(heights.shape):
        for here, there in ((first, second), (second, first)):
            tied = (heights[there] == lowest[here]) & (cells[there] < target[here])
            better = (heights[there] < lowest[here]) | tied
            np.copyto(target[here], cells[there], where=better)
            np.copyto(lowest[here], heights[there], where=better)
    ends = target.ravel()
    # Each round doubles the number of steps that have been followed.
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
        tilt = np.abs(before - after)
        bend = before + after - 2 * middle
        drop = tilt / 2 if creased else tilt**2 / (8 * bend)
        in_valley = (middle <= before) & (middle <= after) & np.isfinite(drop)
        np.minimum(lowered[1:-1], middle - drop, out=lowered[1:-1], where=in_valley)
    return floor


def _passes(heights: Floats, basins: Integers) -> Iterator[tuple[int, int, float, float]]:
    """Each pair of touching basins, with the least possible and the measured height of their pass.

    The lowest pass comes first.
    """
    basin_of = basins.reshape(heights.shape)
    floor = _valley_floor(heights, creased=True)
    crossings = []
    for here, there in _neighbours(heights.shape):
        top = np.maximum(heights[here], heights[there])
        crosses = (basin_of[here] != basin_of[there]) & np.isfinite(top)
        sides = basin_of[here][crosses], basin_of[there][crosses]
        pair = np.minimum(*sides) * heights.size + np.maximum(*sides)  # Two basins in one number.
        top_of_floor = np.maximum(floor[here], floor[there])
        crossings.append((pair, top_of_floor[crosses], top[crosses]))
    crossed_pairs, floors, tops = map(np.concatenate, zip(*crossings, strict=True))
    pairs, pair_index = np.unique(crossed_pairs, return_inverse=True)
    least = np.full(len(pairs), math.inf)
    np.minimum.at(least, pair_index, floors)
    measured = np.full(len(pairs), math.inf)
    np.minimum.at(measured, pair_index, tops)
    order = np.argsort(least, kind="stable")
    first, second = np.divmod(pairs[order], heights.size)
    return zip(
        first.tolist(),
        second.tolist(),
        least[order].tolist(),
        measured[order].tolist(),
        strict=True,
    )
