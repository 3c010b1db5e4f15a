"""A surface built level by level: interpolate the level before, then put in what was measured.

The gap between each measurement and its prediction says how far to trust the next level nearby.
Any window can be computed by itself, so nothing here is the size of the grid.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.ndimage import maximum_filter, minimum_filter

from landscape_service.core.grid import Floats, Grid, Integers, Mask, level_with, levels
from landscape_service.sweeps.refine.scale import Scale, scales_for
from landscape_service.sweeps.refine.stencil import Stencil, interpolated, largest_around
from landscape_service.sweeps.refine.strictness import Strictness

STARTING_NODES = 65
"""The nodes along each axis of the starting grid, which is measured in full."""

# Beside a cliff or a crease, the error that remains can be twice the miss that was seen.
_SAFETY = 2.0
_NEIGHBOUR_SHARE = 0.5  # How much of a miss counts against the nodes next to it.
_SUSPECT_REACH = 3  # Nodes this near to a failed audit are measured at every level.
_WINDOW_POINTS = 1 << 20  # Bounds the memory of a level's arrays.

Window = tuple[slice, slice]
"""Some rows and columns of one level's nodes."""


@dataclass(frozen=True)
class _Field:
    """One metric in a window of one level, in the metric's scale."""

    values: Floats
    known: Mask
    doubt: Floats
    """The likely error of each value that is not known."""
    miss: Floats
    """How far off the prediction was, at the nodes that this level measured."""


class _MeasuredNodes(NamedTuple):
    """What one level measured, sorted by row. Rows and columns count that level's nodes."""

    rows: Integers
    columns: Integers
    values: Floats
    """[nodes, metrics]"""


class Fit:
    """A surface that is interpolated from measurements, and says which cells to measure next."""

    def __init__(self, grid: Grid, shares: Sequence[int] = ()) -> None:
        """`shares` are the metrics that cannot leave the range from 0 to 1."""
        self.grid = grid
        self._shares = shares
        all_levels = list(levels(grid.shape))
        start = level_with(grid.shape, STARTING_NODES)
        self._starting_levels = all_levels[: start + 1]
        # Level 0 is coarser than the starting grid, so that the start has misses to learn from.
        self._nodes = [all_levels[max(start - 1, 0)], *all_levels[start:]]
        self._stencils = [
            tuple(map(Stencil.between, coarse, fine)) for coarse, fine in pairwise(self._nodes)
        ]
        self._measured: list[_MeasuredNodes] = []
        self._scales: list[Scale] = []
        self.largest_doubt = 0.0
        """The likely relative error at the worst finite point, as of `doubtful_cells`."""

    @property
    def level(self) -> int:
        """The level that is to be measured next."""
        return max(len(self._measured), 1)

    @property
    def last_level(self) -> int:
        """The level that has every point of the grid."""
        return len(self._nodes) - 1

    @property
    def floors(self) -> list[float]:
        """For each metric, the least size that an error is relative to."""
        return [scale.floor for scale in self._scales]

    def starting_cells(self) -> Integers:
        """The cells of the whole starting grid, coarse to fine."""
        by_level = [self.grid.cells(*np.ix_(*nodes)) for nodes in self._starting_levels]
        cells = np.concatenate([np.sort(level, axis=None) for level in by_level])
        _, first_occurrences = np.unique(cells, return_index=True)
        return cells[np.sort(first_occurrences)]

    def add(self, cells: Integers, values: Floats) -> None:
        """Takes the next level's measurements [cells, metrics].

        The first call brings the starting grid, which makes levels 0 and 1 and decides the scales.
        """
        rows, columns = self.grid.indices(cells)
        if self._measured:
            self._append_level(rows, columns, values)
            return
        coarse_rows, coarse_columns = self._nodes[0]
        is_coarse = np.isin(rows, coarse_rows) & np.isin(columns, coarse_columns)
        self._append_level(rows[is_coarse], columns[is_coarse], values[is_coarse])
        self._append_level(rows[~is_coarse], columns[~is_coarse], values[~is_coarse])
        self._scales = [self._best_scale(metric, column) for metric, column in enumerate(values.T)]

    def _append_level(self, rows: Integers, columns: Integers, values: Floats) -> None:
        """Records the next level's values, at these rows and columns of the grid."""
        down, across = self._nodes[len(self._measured)]
        order = np.argsort(rows, kind="stable")
        node_rows = np.searchsorted(down, rows[order])
        node_columns = np.searchsorted(across, columns[order])
        self._measured.append(_MeasuredNodes(node_rows, node_columns, values[order]))

    @np.errstate(all="ignore")
    def _best_scale(self, metric: int, values: Floats) -> Scale:
        """The scale in which level 0 best predicts the rest of the starting grid."""
        down, across = self._nodes[1]
        whole = slice(0, len(down)), slice(0, len(across))

        def typical_miss(scale: Scale) -> float:
            field = self._field(1, whole, metric, scale)
            misses = np.minimum(scale.relative(field.miss, field.values), 1)
            return float(np.nanmean(np.sqrt(misses)))

        return min(scales_for(values, metric in self._shares), key=typical_miss)

    @np.errstate(all="ignore")
    def doubtful_cells(
        self, losses: Sequence[int], tolerance: float, strictness: Strictness
    ) -> Integers:
        """The cells that the next level must measure. This also sets `largest_doubt`.

        They are those where a loss may be off by more than `tolerance`, or an audit has failed.
        """
        down, across = self._nodes[self.level]
        suspect_rows, suspect_columns = self.grid.indices(strictness.suspects)
        suspect_rows = np.searchsorted(down, suspect_rows)
        suspect_columns = np.searchsorted(across, suspect_columns)
        self.largest_doubt = 0.0
        cells = []
        for window in _windows(len(down), len(across)):
            rows, columns = (np.arange(span.start, span.stop) for span in window)
            steps = strictness.at(down[rows, None], across[columns])
            limit = tolerance / _SAFETY / 2.0**steps
            wanted = np.full((len(rows), len(columns)), steps >= self.level)
            for row, column in zip(suspect_rows, suspect_columns, strict=True):
                near_rows = abs(rows - row) <= _SUSPECT_REACH
                near_columns = abs(columns - column) <= _SUSPECT_REACH
                wanted[np.ix_(near_rows, near_columns)] = True
            for metric in losses:
                scale = self._scales[metric]
                field = self._field(self.level, window, metric, scale)
                doubt = scale.relative(field.doubt, field.values)
                wanted |= np.isinf(field.doubt) | (doubt > limit)
                self.largest_doubt = doubt.max(where=np.isfinite(doubt), initial=self.largest_doubt)
            at_rows, at_columns = np.nonzero(wanted & ~field.known)
            cells.append(self.grid.cells(down[rows[at_rows]], across[columns[at_columns]]))
        return np.sort(np.concatenate(cells))

    @np.errstate(all="ignore")
    def estimate(self, window: Window, metric: int) -> Floats:
        """A metric's values in a window of the grid, measured or interpolated."""
        scale = self._scales[metric]
        field = self._field(self.last_level, window, metric, scale)
        values = scale.decode(field.values)
        return values.clip(0, 1) if metric in self._shares else values

    def _field(self, level: int, window: Window, metric: int, scale: Scale) -> _Field:
        """Predicts a window of a level from the coarser levels, and puts in its measurements."""
        rows, columns = window
        if level:
            row_stencil, column_stencil = self._stencils[level - 1]
            down, coarse_rows = row_stencil.window(rows)
            across, coarse_columns = column_stencil.window(columns)
            coarse = self._field(level - 1, (coarse_rows, coarse_columns), metric, scale)
            field = _predicted(coarse, down, across)
        else:
            shape = rows.stop - rows.start, columns.stop - columns.start
            field = _Field(np.zeros(shape), np.zeros(shape, bool), np.zeros(shape), np.zeros(shape))
        if level < len(self._measured):
            places, values = _within(self._measured[level], window, metric)
            truth = scale.encode(values)
            if level:  # Where either is not finite, the rule for borders applies instead.
                field.miss[places] = np.nan_to_num(np.abs(truth - field.values[places]), posinf=0)
            field.values[places] = truth
            field.known[places] = True
            field.doubt[places] = 0
        return field


def _within(
    measured: _MeasuredNodes, window: Window, metric: int
) -> tuple[tuple[Integers, Integers], Floats]:
    """The measured nodes inside a window: their rows and columns in it, and a metric's values."""
    rows, columns = window
    band = slice(*np.searchsorted(measured.rows, [rows.start, rows.stop]))
    band_columns = measured.columns[band]
    inside = (band_columns >= columns.start) & (band_columns < columns.stop)
    places = measured.rows[band][inside] - rows.start, band_columns[inside] - columns.start
    return places, measured.values[band][inside, metric]


def _predicted(coarse: _Field, down: Stencil, across: Stencil) -> _Field:
    """Interpolates a field to the next level, where its misses become doubt.

    Inside a region of NaN or of infinity that value goes on. On its border, doubt is infinite.
    """
    nearby_miss = np.maximum(coarse.miss, _NEIGHBOUR_SHARE * maximum_filter(coarse.miss, 3))
    doubt = largest_around(np.maximum(coarse.doubt, nearby_miss), down, across)
    nearest = np.ix_(down.left, across.left)
    is_coarse_row = down.left == down.right
    is_coarse_column = across.left == across.right
    known = coarse.known[nearest] & is_coarse_row[:, None] & is_coarse_column
    values = interpolated(coarse.values, down, across)
    if not np.isfinite(coarse.values).all():
        cases = [np.isnan(coarse.values), np.isposinf(coarse.values), np.isneginf(coarse.values)]
        kind = np.select(cases, [1, 2, 3], default=0)
        kinds_meet = maximum_filter(kind, 3) != minimum_filter(kind, 3)
        on_border = largest_around(kinds_meet, down, across)
        doubt[on_border | ~np.isfinite(values)] = np.inf
        in_region = (kind[nearest] > 0) & ~on_border
        values[in_region] = coarse.values[nearest][in_region]
        doubt[in_region] = 0
    doubt[known] = 0
    return _Field(values, known, doubt, np.zeros(values.shape))


def _windows(rows: int, columns: int) -> Iterator[Window]:
    """Covers a level with windows of at most `_WINDOW_POINTS` nodes."""
    square_side = math.isqrt(_WINDOW_POINTS)
    width = min(columns, max(square_side, _WINDOW_POINTS // rows))
    height = _WINDOW_POINTS // width
    for top in range(0, rows, height):
        for left in range(0, columns, width):
            yield slice(top, min(top + height, rows)), slice(left, min(left + width, columns))
