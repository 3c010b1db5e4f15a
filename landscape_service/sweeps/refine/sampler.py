"""Chooses how much data a node gets.

A node's *surplus* is its value less the prediction from the coarser level. It is nearly the same
on a subset as on all the data, if the prediction is made from that subset too. So each subset has
a surface of its own here, and a node goes on to larger subsets until its surplus has settled.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np
from scipy.spatial import KDTree

from landscape_service.core.grid import Floats, Grid, Integers, Mask, level_with, levels
from landscape_service.sweeps.refine.fit import STARTING_NODES
from landscape_service.sweeps.refine.scale import Scale, scales_for
from landscape_service.sweeps.refine.stencil import Stencil
from landscape_service.sweeps.refine.strictness import Strictness

EXACT_NODES = 9
"""The nodes along each axis of the coarsest level, which gets all the data."""

_SETTLED = 0.3
"""A surplus has settled once a larger subset changes it by only this share of the tolerance."""
_OWN_SHARE = 0.7
"""How much of a node's own change counts, however little its neighbours change."""
_FADING = 0.25
"""How much of a change is expected to show again one level finer."""
_SHARE_NOISE = 0.5
"""The largest standard deviation that a value between 0 and 1 can have."""

Measure = Callable[[Integers, int, str], Floats]
"""From cells, a subset and a few words on the stage, to their values [cells, metrics] on it."""


@dataclass(frozen=True)
class Measurements:
    """The source of a surface's values, and what its metrics and subsets are."""

    measure: Measure
    losses: Sequence[int]
    """The metrics that the tolerance applies to."""
    shares: Sequence[int] = ()
    """The metrics that cannot leave the range from 0 to 1."""
    sizes: Sequence[int] = (1,)
    """The number of samples in each subset. The last is all the data."""


@dataclass
class _Level:
    """One level's nodes, and what has been measured at them."""

    nodes: tuple[Integers, ...]
    """The grid's rows, and its columns, that the level has."""
    stencils: tuple[Stencil, ...]
    """For each axis, the stencil from the level before."""
    keys: Integers = field(default_factory=lambda: np.empty(0, dtype=np.int64))
    """The keys of the nodes that it has measured, sorted."""
    values: Floats = field(default_factory=lambda: np.empty(0))
    """[nodes, subsets, metrics]"""
    changes: Floats = field(default_factory=lambda: np.empty(0))
    """[nodes, subsets]: how much each subset changed the surplus, or is expected to."""

    def key(self, rows: Integers, columns: Integers) -> Integers:
        """Numbers the level's nodes, row by row."""
        return rows * len(self.nodes[1]) + columns


def least_subsets(subsets: int, level: Integers | int, starting_level: int) -> Integers:
    """The subset that a node gets in any case, `level` levels beyond the exact nodes."""
    largest = subsets - 1
    tapered = np.minimum(largest - 1 - level, starting_level + 1 - level)
    least = np.where(level > 0, tapered, largest)
    least = np.where(level > starting_level, 0, least)
    return np.asarray(least.clip(0, largest))


class Sampler:
    """Gives cells their values on all the data, while measuring most of them only on subsets.

    Inside it, values are in their metric's scale, and rows and columns count a level's nodes.
    """

    def __init__(
        self, grid: Grid, source: Measurements, tolerance: float, strictness: Strictness
    ) -> None:
        self._grid = grid
        self._source = source
        self._tolerance = tolerance
        self._strictness = strictness
        self._subsets = len(source.sizes)
        self._scales: list[Scale] = []
        exact_level = level_with(grid.shape, EXACT_NODES)
        self._starting_level = level_with(grid.shape, STARTING_NODES) - exact_level
        self._coming_nodes = islice(levels(grid.shape), exact_level, None)
        self._levels: list[_Level] = []
        self._crosses_zero = False
        """Whether a loss changes sign. Near zero, no error is small in relative terms."""
        self.exact = np.empty(0, dtype=np.int64)
        """The cells that got all the data."""

    def _level(self, number: int) -> _Level:
        """Returns a level, which is made when it is first needed. Level 0 has the exact nodes."""
        while len(self._levels) <= number:
            nodes = next(self._coming_nodes)
            coarser = self._levels[-1].nodes if self._levels else ()
            stencils = tuple(map(Stencil.between, coarser, nodes))
            self._levels.append(_Level(nodes, stencils))
        return self._levels[number]

    @np.errstate(all="ignore")
    def __call__(self, cells: Integers, stage: str) -> Floats:
        """The values on all the data, measured or inferred. A level's cells come in one call."""
        if self._subsets == 1 or not len(cells):
            self.exact = np.concatenate([self.exact, cells])
            return self._source.measure(cells, self._subsets - 1, stage)
        # Each cell belongs to the coarsest level that has it.
        pending = np.arange(len(cells))
        values = []
        positions = []
        number = 0
        while len(pending):
            down, across = self._level(number).nodes
            grid_rows, grid_columns = self._grid.indices(cells[pending])
            rows = np.searchsorted(down, grid_rows)
            columns = np.searchsorted(across, grid_columns)
            is_node = (down[rows] == grid_rows) & (across[columns] == grid_columns)
            if is_node.any():
                taken = pending[is_node]
                values.append(
                    self._measure_level(
                        number, cells[taken], rows[is_node], columns[is_node], stage
                    )
                )
                positions.append(taken)
            pending = pending[~is_node]
            number += 1
        order = np.argsort(np.concatenate(positions))
        return np.concatenate(values)[order]

    def _measure_level(
        self, number: int, cells: Integers, rows: Integers, columns: Integers, stage: str
    ) -> Floats:
        """Measures and records a level's cells. Returns their decoded values on all the data."""
        if number == 0:
            values, changes = self._measure_exactly(cells, stage)
        else:
            values, changes = self._measure_until_settled(number, cells, rows, columns, stage)
        level = self._levels[number]
        keys = level.key(rows, columns)
        order = np.argsort(keys)
        level.keys = keys[order]
        level.values = values[order]
        level.changes = changes[order]
        return self._decoded(values[:, -1])

    def _encoded(self, values: Floats) -> Floats:
        """Puts values [..., metrics] into each metric's scale."""
        columns = [scale.encode(values[..., metric]) for metric, scale in enumerate(self._scales)]
        return np.stack(columns, axis=-1)

    def _decoded(self, values: Floats) -> Floats:
        """Takes values [..., metrics] out of each metric's scale."""
        columns = [scale.decode(values[..., metric]) for metric, scale in enumerate(self._scales)]
        return np.stack(columns, axis=-1)

    def _measure_exactly(self, cells: Integers, stage: str) -> tuple[Floats, Floats]:
        """Measures level 0 on every subset. Returns the `values` and `changes` of a `_Level`."""
        self.exact = cells
        by_subset = [self._source.measure(cells, subset, stage) for subset in range(self._subsets)]
        measured = np.stack(by_subset, axis=1)
        self._choose_scales(measured[:, -1])
        values = self._encoded(measured)
        # With nothing coarser to predict from, a subset's part is compared with its usual size.
        steps = np.diff(values, axis=1, prepend=values[:, :1])
        steps -= np.median(np.nan_to_num(steps, posinf=0, neginf=0), axis=0)
        return values, _FADING * self._largest_in_losses(steps)

    def _choose_scales(self, values: Floats) -> None:
        """Sets each metric's scale, and `_crosses_zero`, from exact values [cells, metrics]."""
        self._scales = []
        for metric, column in enumerate(values.T):
            is_share = metric in self._source.shares
            scale = scales_for(column, is_share)[-1]
            if metric in self._source.losses and not is_share:
                # Only in logarithms does a node inherit no more than a relative error.
                scale = replace(scale, logarithmic=True)
                if (column < 0).any() and (column > 0).any():
                    self._crosses_zero = True
            self._scales.append(scale)

    def _largest_in_losses(self, changes: Floats) -> Floats:
        """The largest size among the losses of changes [..., metrics], or 0 if not finite."""
        largest = np.abs(changes[..., self._source.losses]).max(-1)
        return np.asarray(np.nan_to_num(largest, posinf=0))

    def _measure_until_settled(
        self, number: int, cells: Integers, rows: Integers, columns: Integers, stage: str
    ) -> tuple[Floats, Floats]:
        """Measures each cell on ever larger subsets, until its surplus has settled.

        Returns the `values` and `changes` of a `_Level`. On the subsets that a cell did not get,
        its value is the prediction plus its last surplus.
        """
        predicted, changes = self._predicted(number, rows, columns)
        steps = self._strictness.at(*self._grid.indices(cells))
        limit = np.broadcast_to(_SETTLED * self._tolerance / 2.0**steps, len(cells))
        least = self._least_subsets(number - steps, changes, limit)
        values = predicted.copy()
        surplus = np.zeros(predicted[:, 0].shape)
        active = np.arange(len(cells))
        for subset in range(self._subsets):
            measured = self._encoded(self._source.measure(cells[active], subset, stage))
            new_surplus = measured - predicted[active, subset]
            change = self._largest_in_losses(new_surplus - surplus[active])
            surplus[active] = new_surplus
            changes[active, subset] = change

            inferred = (
                predicted[active, subset:] + self._without_noise(new_surplus, subset)[:, None]
            )
            # What is not finite on some of the data is not finite on all of it.
            is_finite = np.isfinite(measured)
            values[active, subset:] = np.where(is_finite[:, None], inferred, measured[:, None])
            values[active, subset] = measured
            if subset == self._subsets - 1:
                self.exact = np.concatenate([self.exact, cells[active]])
                break

            is_unknown = (is_finite & ~np.isfinite(values[active, -1])).any(1)
            is_moving = _with_neighbours(change, rows[active], columns[active]) > limit[active]
            active = active[is_moving | is_unknown | (least[active] > subset)]
            if not len(active):
                break
        return values, changes

    def _least_subsets(self, level: Integers, expected_changes: Floats, limit: Floats) -> Integers:
        """The subset that each node must reach: its level's, or the last that should change it."""
        if self._crosses_zero:
            return np.full(len(limit), self._subsets - 1)
        should_change = expected_changes > limit[:, None]
        last_to_change = np.where(should_change, np.arange(self._subsets), 0).max(1)
        by_level = least_subsets(self._subsets, level, self._starting_level)
        return np.asarray(np.maximum(by_level, last_to_change))

    def _without_noise(self, surplus: Floats, subset: int) -> Floats:
        """Zeroes a share's surplus where it is within the subset's sampling noise.

        One sample moves a small subset's accuracy by a step, which would show as specks.
        """
        noise = np.zeros(surplus.shape[1])
        noise[list(self._source.shares)] = _SHARE_NOISE / np.sqrt(self._source.sizes[subset])
        return np.where(np.abs(surplus) < noise, 0, surplus)

    def _predicted(self, number: int, rows: Integers, columns: Integers) -> tuple[Floats, Floats]:
        """Interpolates each subset's value at some nodes of a level, and the changes to expect."""
        row_stencil, column_stencil = self._levels[number].stencils
        coarse_rows, row_weights, is_adjacent_row = row_stencil.around(rows)
        coarse_columns, column_weights, is_adjacent_column = column_stencil.around(columns)
        coarser = self._levels[number - 1]
        all_keys = coarser.key(coarse_rows[:, :, None], coarse_columns[:, None])
        keys, key_index = np.unique(all_keys, return_inverse=True)
        coarse_values, coarse_changes = self._recorded_or_predicted(number - 1, keys)

        values = np.zeros((len(rows), *coarse_values.shape[1:]))
        changes = np.zeros((len(rows), self._subsets))
        for i, j in np.ndindex(key_index.shape[1:]):
            parents = key_index[:, i, j]
            weight = (row_weights[:, i] * column_weights[:, j])[:, None, None]
            values += np.where(weight == 0, 0, weight * coarse_values[parents])  # 0 x NaN is NaN.
            is_adjacent = (is_adjacent_row[:, i] & is_adjacent_column[:, j])[:, None]
            inherited = np.where(is_adjacent, _FADING * coarse_changes[parents], 0)
            changes = np.maximum(changes, inherited)
        return values, changes

    def _recorded_or_predicted(self, number: int, keys: Integers) -> tuple[Floats, Floats]:
        """The values and changes at some nodes of a level, predicted where it has none recorded."""
        level = self._levels[number]
        is_recorded: Mask = np.isin(keys, level.keys)
        values = np.empty((len(keys), self._subsets, len(self._scales)))
        changes = np.empty(values.shape[:2])
        if is_recorded.any():
            positions = np.searchsorted(level.keys, keys[is_recorded])
            values[is_recorded] = level.values[positions]
            changes[is_recorded] = level.changes[positions]
        if not is_recorded.all():
            rows, columns = np.divmod(keys[~is_recorded], len(level.nodes[1]))
            values[~is_recorded], changes[~is_recorded] = self._predicted(number, rows, columns)
        return values, changes


def _with_neighbours(changes: Floats, rows: Integers, columns: Integers) -> Floats:
    """Pools each change with those within two nodes of it, since one can be small by chance."""
    tree = KDTree(np.stack([rows, columns], 1))
    pairs = tree.query_pairs(r=2, p=np.inf, output_type="ndarray")
    squares = changes**2
    counts = np.ones(len(changes))
    for one, other in (pairs.T, pairs.T[::-1]):
        squares = squares + np.bincount(one, changes[other] ** 2, len(changes))
        counts += np.bincount(one, minlength=len(changes))
    return np.asarray(np.maximum(changes * _OWN_SHARE, np.sqrt(squares / counts)))
