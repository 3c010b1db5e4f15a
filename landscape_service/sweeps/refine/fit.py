"""A surface built level by level: interpolate the level before, then put in what was measured.

The gap between each measurement and its prediction says how far to trust the next level nearby.
Any window can be computed by itself, so nothing here is the size of the grid.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.ndimage import maximum_filter, minimum_filter

from landscape_service.core.grid import Floats, Grid, Integers, Mask, level_with, levels
from landscape_service.sweeps.refine.scale import Scale, scales_for
from landscape_service.sweeps.refine.stencil import Stencil, interpolated, largest_around
from landscape_service.sweeps.refine.strictness import Strictness

STARTING_NODES = 65

# Beside a cliff or a crease, the error that remains can be twice the miss that was seen.
_SAFETY = 2.0
_NEIGHBOUR_SHARE = 0.5
_WINDOW_POINTS = 1 << 20

Window = tuple[slice, slice]


@dataclass(frozen=True)
class _Field:
    values: Floats
    known: Mask
    doubt: Floats
    """The likely error of each value that is not known."""
    miss: Floats
    """How far off the prediction was, at the nodes that this level measured."""


class Fit:
    def __init__(self, grid: Grid, shares: Sequence[int] = ()) -> None:
        """`shares` are the metrics that cannot leave the range from 0 to 1."""
        self.grid, self._shares = grid, shares
        every, base = list(levels(grid.shape)), level_with(grid.shape, STARTING_NODES)
        self._starting = every[: base + 1]
        # Level 0 is coarser than the starting grid, so that the start has misses to learn from.
        self._nodes = [every[max(base - 1, 0)], *every[base:]]
        self._stencils = [
            tuple(map(Stencil.between, coarse, fine))
            for coarse, fine in zip(self._nodes, self._nodes[1:], strict=False)
        ]
        self._measured: list[tuple[Integers, Integers, Floats]] = []
        self._scales: list[Scale] = []
        self.largest_doubt = 0.0
        """The likely relative error at the worst finite point, as of `doubtful_cells`."""

    @property
    def level(self) -> int:
        """The next to be measured."""
        return max(len(self._measured), 1)

    @property
    def last_level(self) -> int:
        return len(self._nodes) - 1

    @property
    def floors(self) -> list[float]:
        return [scale.floor for scale in self._scales]

    def starting_cells(self) -> Integers:
        """The whole starting grid, coarse to fine."""
        blocks = [np.sort(self.grid.cells(*np.ix_(*nodes)), axis=None) for nodes in self._starting]
        cells = np.concatenate(blocks)
        return cells[np.sort(np.unique(cells, return_index=True)[1])]

    def add(self, cells: Integers, values: Floats) -> None:
        """Take the next level's measurements [cells, metrics]."""
        rows, columns = self.grid.indices(cells)
        if self._measured:
            self._append(rows, columns, values)
            return
        coarse = np.isin(rows, self._nodes[0][0]) & np.isin(columns, self._nodes[0][1])
        self._append(rows[coarse], columns[coarse], values[coarse])
        self._append(rows[~coarse], columns[~coarse], values[~coarse])
        self._scales = [
            self._better_scale(metric, column) for metric, column in enumerate(values.T)
        ]

    def _append(self, rows: Integers, columns: Integers, values: Floats) -> None:
        down, across = self._nodes[len(self._measured)]
        order = np.argsort(rows, kind="stable")
        positions = np.searchsorted(down, rows[order]), np.searchsorted(across, columns[order])
        self._measured.append((*positions, values[order]))

    @np.errstate(all="ignore")
    def _better_scale(self, metric: int, values: Floats) -> Scale:
        def typical_miss(scale: Scale) -> float:
            whole = slice(0, len(self._nodes[1][0])), slice(0, len(self._nodes[1][1]))
            field = self._field(1, whole, metric, scale)
            return float(
                np.nanmean(np.sqrt(np.minimum(scale.relative(field.miss, field.values), 1)))
            )

        return min(scales_for(values, metric in self._shares), key=typical_miss)

    @np.errstate(all="ignore")
    def doubtful_cells(
        self, losses: Sequence[int], tolerance: float, strict: Strictness
    ) -> Integers:
        """What the next level must measure."""
        down, across = self._nodes[self.level]
        marked = [
            np.searchsorted(n, i)
            for n, i in zip((down, across), self.grid.indices(strict.suspects), strict=True)
        ]
        found, self.largest_doubt = [], 0.0
        for window in _windows(len(down), len(across)):
            rows, columns = (np.arange(span.start, span.stop) for span in window)
            steps = strict.at(down[rows, None], across[columns])
            wanted = np.full((len(rows), len(columns)), steps >= self.level)
            for row, column in zip(*marked, strict=True):
                wanted[np.ix_(abs(rows - row) <= 3, abs(columns - column) <= 3)] = True
            for metric in losses:
                scale = self._scales[metric]
                field = self._field(self.level, window, metric, scale)
                doubt = scale.relative(field.doubt, field.values)
                wanted |= np.isinf(field.doubt) | (doubt > tolerance / _SAFETY / 2.0**steps)
                self.largest_doubt = doubt.max(where=np.isfinite(doubt), initial=self.largest_doubt)
            at_rows, at_columns = np.nonzero(wanted & ~field.known)
            found.append(self.grid.cells(down[rows[at_rows]], across[columns[at_columns]]))
        return np.sort(np.concatenate(found))

    @np.errstate(all="ignore")
    def estimate(self, window: Window, metric: int) -> Floats:
        scale = self._scales[metric]
        values = scale.decode(self._field(self.last_level, window, metric, scale).values)
        return values.clip(0, 1) if metric in self._shares else values

    def _field(self, level: int, window: Window, metric: int, scale: Scale) -> _Field:
        if level:
            (down, rows), (across, columns) = map(Stencil.window, self._stencils[level - 1], window)
            field = _predicted(self._field(level - 1, (rows, columns), metric, scale), down, across)
        else:
            shape = [span.stop - span.start for span in window]
            field = _Field(np.zeros(shape), np.zeros(shape, bool), np.zeros(shape), np.zeros(shape))
        if level < len(self._measured):
            at_rows, at_columns, values = self._measured[level]
            band = slice(*np.searchsorted(at_rows, [window[0].start, window[0].stop]))
            inside = (at_columns[band] >= window[1].start) & (at_columns[band] < window[1].stop)
            where = (
                at_rows[band][inside] - window[0].start,
                at_columns[band][inside] - window[1].start,
            )
            truth = scale.encode(values[band][inside, metric])
            if level:  # Where either is not finite, the rule for borders applies instead.
                field.miss[where] = np.nan_to_num(np.abs(truth - field.values[where]), posinf=0)
            field.values[where], field.known[where], field.doubt[where] = truth, True, 0
        return field


def _predicted(coarse: _Field, down: Stencil, across: Stencil) -> _Field:
    nearby = np.maximum(coarse.miss, _NEIGHBOUR_SHARE * maximum_filter(coarse.miss, 3))
    doubt = largest_around(np.maximum(coarse.doubt, nearby), down, across)
    nearest = np.ix_(down.left, across.left)
    known = (
        coarse.known[nearest] & (down.left == down.right)[:, None] & (across.left == across.right)
    )
    values = interpolated(coarse.values, down, across)
    if not np.isfinite(coarse.values).all():
        kind = (
            np.isnan(coarse.values)
            + 2 * np.isposinf(coarse.values)
            + 3 * np.isneginf(coarse.values)
        )
        on_border = largest_around(maximum_filter(kind, 3) != minimum_filter(kind, 3), down, across)
        within = (kind[nearest] > 0) & ~on_border
        doubt[on_border | ~np.isfinite(values)] = np.inf
        values[within], doubt[within] = coarse.values[nearest][within], 0
    doubt[known] = 0
    return _Field(values, known, doubt, np.zeros(values.shape))


def _windows(rows: int, columns: int) -> Iterator[Window]:
    width = min(columns, max(1024, _WINDOW_POINTS // rows))
    height = _WINDOW_POINTS // width
    for top in range(0, rows, height):
        for left in range(0, columns, width):
            yield slice(top, min(top + height, rows)), slice(left, min(left + width, columns))
