"""Refines a fit until it passes an audit on points that took no part in it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from landscape_service.core.grid import Floats, Grid, Integers, level_with, levels
from landscape_service.sweeps.refine.fit import STARTING_NODES, Fit
from landscape_service.sweeps.refine.sampler import (
    EXACT_NODES,
    Measurements,
    Sampler,
    least_subsets,
)
from landscape_service.sweeps.refine.strictness import Strictness

_EVEN_AUDIT_POINTS = 400  # Drawn from anywhere on the grid.
_EVEN_AUDIT_POINTS_WITH_SUBSETS = 120  # With subsets, the audit is much of the cost.
_AUDIT_POINTS_NEAR_MINIMA = 40
_SPREAD_AROUND_MINIMA = 0.08  # A standard deviation, as a share of each axis.


@dataclass(frozen=True)
class Refined:
    """A finished fit, with the audit that it passed."""

    fit: Fit
    errors: Floats
    """The last audit's errors [points, metrics]. There are none once every point is measured."""
    audits: int
    """How many audits were made."""

    def audit(self, metrics: Sequence[str]) -> dict[str, dict[str, float]]:
        """For each metric: its largest error, their 99th percentile, and its scale's floor."""
        return {
            metric: {
                "max": float(errors.max()),
                "p99": float(np.quantile(errors, 0.99, method="higher")),
                "floor": floor,
            }
            for metric, errors, floor in zip(metrics, self.errors.T, self.fit.floors, strict=True)
            if len(errors)
        }


def audit_points(subsets: int) -> int:
    """How many points one audit measures, where the data has this many subsets."""
    even = _EVEN_AUDIT_POINTS_WITH_SUBSETS if subsets > 1 else _EVEN_AUDIT_POINTS
    return even + _AUDIT_POINTS_NEAR_MINIMA


def least_passes(grid: Grid, costs: Sequence[float] = (1.0,)) -> float:
    """The passes over the data that refining a smooth surface takes.

    `costs` are those of each subset, given the one before.
    """
    first = level_with(grid.shape, EXACT_NODES)
    last = level_with(grid.shape, STARTING_NODES)
    starting_levels = islice(levels(grid.shape), first, last + 1)
    node_counts = [math.prod(map(len, nodes)) for nodes in starting_levels]
    new_nodes = np.diff(node_counts, prepend=0)
    subsets = least_subsets(len(costs), np.arange(len(node_counts)), last - first)
    passes = float(new_nodes @ np.cumsum(costs)[subsets])
    points = audit_points(len(costs))
    if grid.size - passes <= 2 * points:  # So few points are left that they are all measured.
        return grid.size
    return passes + points


def refine(grid: Grid, source: Measurements, tolerance: float) -> Refined:
    """Fits and audits a surface, more strictly each time, until its losses are within `tolerance`.

    Which cells are asked for depends only on their values, so a rerun asks for the same.
    """
    strictness = Strictness(grid)
    all_data = len(source.sizes) - 1
    points = audit_points(len(source.sizes))
    audited = np.empty(0, dtype=np.int64)
    audits = 0
    while True:
        sampler = Sampler(grid, source, tolerance, strictness)
        fit, minima = _fit_all_levels(grid, source, sampler, tolerance, strictness)
        used = np.union1d(sampler.exact, audited)
        if grid.size - len(used) <= max(2 * points, grid.size // 100):
            all_cells = grid.cells(*np.ix_(*map(np.arange, grid.shape)))
            values = source.measure(np.setdiff1d(all_cells, used), all_data, "the remaining points")
            return Refined(fit, errors=values[:0], audits=audits)

        cells = _audit_cells(grid, used, minima, points, np.random.default_rng(audits))
        errors = _relative_errors(fit, cells, source.measure(cells, all_data, "audit"))
        audits += 1
        worst = errors[:, source.losses].max(1)
        failed = worst > tolerance
        if not failed.any():
            return Refined(fit, errors, audits)
        strictness.tighten(cells[failed], worst[failed].clip(max=1) / tolerance)
        audited = np.union1d(audited, cells)


def _fit_all_levels(
    grid: Grid, source: Measurements, sampler: Sampler, tolerance: float, strictness: Strictness
) -> tuple[Fit, Integers]:
    """Builds a fit level by level. Also returns each loss's lowest cell on the starting grid."""
    fit = Fit(grid, source.shares)
    cells = fit.starting_cells()
    values = sampler(cells, f"level 1 of {fit.last_level}")
    fit.add(cells, values)
    losses = np.nan_to_num(values[:, source.losses], nan=np.inf)
    minima = cells[losses.argmin(0)]
    while fit.level <= fit.last_level:
        cells = fit.doubtful_cells(source.losses, tolerance, strictness)
        stage = f"level {fit.level} of {fit.last_level}, error up to {fit.largest_doubt:.2%}"
        fit.add(cells, sampler(cells, stage))
    return fit, minima


def _audit_cells(
    grid: Grid, used: Integers, minima: Integers, points: int, generator: np.random.Generator
) -> Integers:
    """Draws cells that are not among `used`, which is sorted.

    Most come from anywhere, and the rest from near the minima, where errors gather.
    """
    cells = used[:0]
    spread = _SPREAD_AROUND_MINIMA * np.array(grid.shape)
    centres = np.stack(grid.indices(minima), axis=1)
    while missing := points - len(cells):
        if missing > _AUDIT_POINTS_NEAR_MINIMA:
            draws = generator.integers(grid.shape, size=(missing - _AUDIT_POINTS_NEAR_MINIMA, 2))
        else:
            scattered = generator.normal(generator.choice(centres, missing), spread)
            draws = np.rint(scattered).astype(int)
            is_on_grid = ((draws >= 0) & (draws < grid.shape)).all(1)
            draws = draws[is_on_grid]
            spread = np.minimum(1.1 * spread, grid.shape)  # All that is near may be measured.
        drawn = grid.cells(*draws.T)
        next_used = used[np.searchsorted(used, drawn) % len(used)]
        cells = np.union1d(cells, drawn[drawn != next_used])
    return cells


@np.errstate(all="ignore")
def _relative_errors(fit: Fit, cells: Integers, truth: Floats) -> Floats:
    """The fit's errors [cells, metrics]. A NaN or an infinity is either right or hugely wrong."""
    estimates = np.empty(truth.shape)
    for index, (row, column) in enumerate(zip(*fit.grid.indices(cells), strict=True)):
        window = slice(row, row + 1), slice(column, column + 1)
        for metric in range(truth.shape[1]):
            estimates[index, metric] = fit.estimate(window, metric)[0, 0]
    errors = np.abs(estimates - truth) / np.fmax(np.abs(truth), fit.floors)
    is_same = (estimates == truth) | (np.isnan(estimates) & np.isnan(truth))
    return np.where(is_same, 0, np.nan_to_num(errors, nan=np.finfo(float).max))
