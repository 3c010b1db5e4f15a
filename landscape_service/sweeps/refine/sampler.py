"""Chooses how much data a node gets.

A node's *surplus* is its value less the prediction from the coarser level. It is nearly the same
on a subset as on all the data, if the prediction is made from that subset too. So each subset has
a surface of its own here, and a node goes on to larger subsets until its surplus has settled.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from scipy.spatial import KDTree

from landscape_service.core.grid import Floats, Grid, Integers, Mask, level_with, levels
from landscape_service.sweeps.refine.fit import STARTING_NODES
from landscape_service.sweeps.refine.scale import Scale, scales_for
from landscape_service.sweeps.refine.stencil import Stencil
from landscape_service.sweeps.refine.strictness import Strictness

EXACT_NODES = 9
"""Along each axis, these get all the data."""

_SETTLED = 0.3
"""Of the tolerance: how little a surplus must change from one subset to the next."""
_NEIGHBOUR_SHARE = 0.7
_FADING = 0.25
"""How much of a change is expected to show again one level finer."""
_SHARE_NOISE = 0.5

Measure = Callable[[Integers, int, str], Floats]
"""From cells, a subset and a few words on the stage, to their values [cells, metrics] on it."""


@dataclass(frozen=True)
class Measurements:
    """Where values come from."""

    measure: Measure
    losses: Sequence[int]
    shares: Sequence[int] = ()
    """The metrics that cannot leave the range from 0 to 1."""
    sizes: Sequence[int] = (1,)
    """The number of samples in each subset. The last is all the data."""


@dataclass
class _Level:
    nodes: tuple[Integers, ...]
    stencils: tuple[Stencil, ...]
    keys: Integers = field(default_factory=lambda: np.empty(0, dtype=np.int64))
    """Of the nodes that it has measured, sorted."""
    values: Floats = field(default_factory=lambda: np.empty(0))
    """[nodes, subsets, metrics]"""
    changes: Floats = field(default_factory=lambda: np.empty(0))
    """[nodes, subsets]: how much each subset changed the surplus, or is expected to."""

    def key(self, rows: Integers, columns: Integers) -> Integers:
        return rows * len(self.nodes[1]) + columns


def least_subsets(subsets: int, level: Integers | int, starting_level: int) -> Integers:
    """The subset that a node gets in any case, `level` levels beyond the exact nodes."""
    tapered = np.where(level > 0, np.minimum(subsets - 2 - level, starting_level + 1 - level), 99)
    return np.asarray(np.where(level > starting_level, 0, tapered).clip(0, subsets - 1))


class Sampler:
    def __init__(
        self, grid: Grid, source: Measurements, tolerance: float, strict: Strictness
    ) -> None:
        self._grid, self._source, self._tolerance, self._strict = grid, source, tolerance, strict
        self._subsets, self._scales = len(source.sizes), list[Scale]()
        base = level_with(grid.shape, EXACT_NODES)
        self._starting_level = level_with(grid.shape, STARTING_NODES) - base
        self._coming = (nodes for i, nodes in enumerate(levels(grid.shape)) if i >= base)
        self._crosses_zero = False
        """Near zero, no error is small enough for a relative tolerance."""
        self._levels: list[_Level] = []
        self.exact = np.empty(0, dtype=np.int64)
        """The cells that got all the data."""

    def _level(self, number: int) -> _Level:
        while len(self._levels) <= number:
            nodes = next(self._coming)
            coarser = self._levels[-1].nodes if self._levels else ()
            self._levels.append(_Level(nodes, tuple(map(Stencil.between, coarser, nodes))))
        return self._levels[number]

    @np.errstate(all="ignore")
    def __call__(self, cells: Integers, stage: str) -> Floats:
        """The values on all the data, measured or inferred. A level's cells come in one call."""
        if self._subsets == 1 or not len(cells):
            self.exact = np.concatenate([self.exact, cells])
            return self._source.measure(cells, self._subsets - 1, stage)
        left, number, found, order = np.arange(len(cells)), 0, [], []
        while len(left):
            nodes, indices = self._level(number).nodes, self._grid.indices(cells[left])
            places = list(map(np.searchsorted, nodes, indices))
            own = (nodes[0][places[0]] == indices[0]) & (nodes[1][places[1]] == indices[1])
            if own.any():
                rows, columns = places[0][own], places[1][own]
                found.append(self._add(number, cells[left[own]], rows, columns, stage))
                order.append(left[own])
            left, number = left[~own], number + 1
        return np.concatenate(found)[np.argsort(np.concatenate(order))]

    def _add(
        self, number: int, cells: Integers, rows: Integers, columns: Integers, stage: str
    ) -> Floats:
        values, changes = (
            self._settled(number, cells, rows, columns, stage)
            if number
            else self._exact(cells, stage)
        )
        level = self._levels[number]
        order = np.argsort(keys := level.key(rows, columns))
        level.keys, level.values, level.changes = keys[order], values[order], changes[order]
        return np.stack([s.decode(values[:, -1, m]) for m, s in enumerate(self._scales)], axis=1)

    def _encoded(self, values: Floats) -> Floats:
        return np.stack([s.encode(values[..., m]) for m, s in enumerate(self._scales)], axis=-1)

    def _exact(self, cells: Integers, stage: str) -> tuple[Floats, Floats]:
        source, self.exact = self._source, cells
        found = np.stack([source.measure(cells, k, stage) for k in range(self._subsets)], axis=1)
        wholes = enumerate(found[:, -1].T)
        self._scales = [scales_for(whole, m in source.shares)[-1] for m, whole in wholes]
        for metric in set(source.losses) - set(source.shares):
            # Only in logarithms does a node inherit no more than a relative error.
            self._scales[metric] = replace(self._scales[metric], logarithmic=True)
            self._crosses_zero |= {-1, 1} <= set(np.sign(found[:, -1, metric]))
        values = self._encoded(found)
        # With nothing coarser to predict from, a subset's part is compared with its usual size.
        steps = np.diff(values, axis=1, prepend=values[:, :1])
        steps -= np.median(np.nan_to_num(steps, posinf=0, neginf=0), axis=0)
        return values, _FADING * np.nan_to_num(self._largest(steps), posinf=0)

    def _largest(self, changes: Floats) -> Floats:
        """Among the losses."""
        return np.asarray(np.abs(changes[..., self._source.losses]).max(-1))

    def _settled(
        self, number: int, cells: Integers, rows: Integers, columns: Integers, stage: str
    ) -> tuple[Floats, Floats]:
        predicted, changes = self._predicted(number, rows, columns)
        steps = self._strict.at(*self._grid.indices(cells))
        limit = _SETTLED * self._tolerance / 2.0**steps + np.zeros(len(cells))
        expected = np.where(changes > limit[:, None], np.arange(self._subsets), 0).max(1)
        least = np.maximum(
            least_subsets(self._subsets, number - steps, self._starting_level), expected
        )
        least[:] = self._subsets - 1 if self._crosses_zero else least
        values, surplus = predicted.copy(), np.zeros(predicted[:, 0].shape)
        going = np.arange(len(cells))
        for subset in range(self._subsets):
            measured = self._encoded(self._source.measure(cells[going], subset, stage))
            before, surplus[going] = surplus[going], measured - predicted[going, subset]
            # What is not finite on some of the data is not finite on all of it.
            values[going, subset:] = np.where(
                np.isfinite(measured)[:, None],
                predicted[going, subset:] + self._trusted(surplus[going], subset)[:, None],
                measured[:, None],
            )
            values[going, subset] = measured
            change = self._largest(surplus[going] - before)
            changes[going, subset] = change = np.nan_to_num(change, posinf=0)
            if subset == self._subsets - 1:
                self.exact = np.concatenate([self.exact, cells[going]])
                break
            is_unknown = (np.isfinite(measured) & ~np.isfinite(values[going, -1])).any(1)
            is_moving = _nearby(change, rows[going], columns[going]) > limit[going]
            if not len(going := going[is_moving | is_unknown | (least[going] > subset)]):
                break
        return values, changes

    def _trusted(self, surplus: Floats, subset: int) -> Floats:
        """One sample moves a small subset's accuracy by a step, which would show as specks."""
        noise = np.zeros(surplus.shape[1])
        noise[list(self._source.shares)] = _SHARE_NOISE / np.sqrt(self._source.sizes[subset])
        return np.where(np.abs(surplus) < noise, 0, surplus)

    def _predicted(self, number: int, rows: Integers, columns: Integers) -> tuple[Floats, Floats]:
        """Each subset's value at these places of a level, and the changes to expect there."""
        (down, by_row, is_near_row), (across, by_column, is_near_column) = map(
            Stencil.around, self._levels[number].stencils, (rows, columns)
        )
        coarser = self._levels[number - 1]
        keys, which = np.unique(coarser.key(down[:, :, None], across[:, None]), return_inverse=True)
        known, seen = self._known(number - 1, keys)
        values, changes = (
            np.zeros((len(rows), *known.shape[1:])),
            np.zeros((len(rows), self._subsets)),
        )
        for i, j in np.ndindex(which.shape[1:]):
            parents, weight = which[:, i, j], (by_row[:, i] * by_column[:, j])[:, None, None]
            values += np.where(weight == 0, 0, weight * known[parents])
            is_near = (is_near_row[:, i] & is_near_column[:, j])[:, None]
            changes = np.maximum(changes, is_near * _FADING * seen[parents])
        return values, changes

    def _known(self, number: int, keys: Integers) -> tuple[Floats, Floats]:
        level = self._levels[number]
        is_own: Mask = np.isin(keys, level.keys)
        values = np.empty((len(keys), self._subsets, len(self._scales)))
        changes = np.empty(values.shape[:2])
        if is_own.any():
            at = np.searchsorted(level.keys, keys[is_own])
            values[is_own], changes[is_own] = level.values[at], level.changes[at]
        if not is_own.all():
            places = np.divmod(keys[~is_own], len(level.nodes[1]))
            values[~is_own], changes[~is_own] = self._predicted(number, *places)
        return values, changes


def _nearby(changes: Floats, rows: Integers, columns: Integers) -> Floats:
    """A change can be small by chance, so the neighbours' count too."""
    pairs = KDTree(np.stack([rows, columns], 1)).query_pairs(2, np.inf, output_type="ndarray")
    sums, counts = changes**2, np.ones(len(changes))
    for one, other in (pairs.T, pairs.T[::-1]):
        sums = sums + np.bincount(one, changes[other] ** 2, len(changes))
        counts += np.bincount(one, minlength=len(changes))
    return np.asarray(np.maximum(changes * _NEIGHBOUR_SHARE, np.sqrt(sums / counts)))
