"""Refines a fit until it passes an audit on points that took no part in it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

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

_EVEN_AUDIT_POINTS = {False: 400, True: 120}  # With subsets, the audit is much of the cost.
_AUDIT_POINTS_NEAR_MINIMA = 40
_NEAR = 0.08  # Of each axis.


@dataclass(frozen=True)
class Refined:
    fit: Fit
    errors: Floats
    """Of each audited point, in each metric. There are none once every point is measured."""
    audits: int

    def audit(self, metrics: Sequence[str]) -> dict[str, Any]:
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
    return _EVEN_AUDIT_POINTS[subsets > 1] + _AUDIT_POINTS_NEAR_MINIMA


def least_passes(grid: Grid, costs: Sequence[float] = (1.0,)) -> float:
    """What a smooth surface takes. `costs` are those of each subset, given the one before."""
    first, last = level_with(grid.shape, EXACT_NODES), level_with(grid.shape, STARTING_NODES)
    counts = [math.prod(map(len, nodes)) for nodes in islice(levels(grid.shape), first, last + 1)]
    subsets = least_subsets(len(costs), np.arange(len(counts)), last - first)
    passes = float(np.diff(counts, prepend=0) @ np.cumsum(costs)[subsets])
    points = audit_points(len(costs))
    return grid.size if grid.size - passes <= 2 * points else passes + points


def refine(grid: Grid, source: Measurements, tolerance: float) -> Refined:
    """Which cells are asked for depends only on their values, so a rerun asks for the same."""
    strict, audited, audits = Strictness(grid), np.empty(0, dtype=np.int64), 0
    whole, points = len(source.sizes) - 1, audit_points(len(source.sizes))
    while True:
        fit, sampler = Fit(grid, source.shares), Sampler(grid, source, tolerance, strict)
        cells = fit.starting_cells()
        fit.add(cells, values := sampler(cells, f"level 1 of {fit.last_level}"))
        minima = cells[np.nan_to_num(values[:, source.losses], nan=np.inf).argmin(0)]
        while fit.level <= fit.last_level:
            cells = fit.doubtful_cells(source.losses, tolerance, strict)
            stage = f"level {fit.level} of {fit.last_level}, error up to {fit.largest_doubt:.2%}"
            fit.add(cells, sampler(cells, stage))
        used = np.union1d(sampler.exact, audited)
        if grid.size - len(used) <= max(2 * points, grid.size // 100):
            rest = np.setdiff1d(grid.cells(*np.ix_(*map(np.arange, grid.shape))), used)
            return Refined(fit, source.measure(rest, whole, "the remaining points")[:0], audits)
        cells = _audit_cells(grid, used, minima, points, np.random.default_rng(audits))
        errors, audits = _errors(fit, cells, source.measure(cells, whole, "audit")), audits + 1
        worst = errors[:, source.losses].max(1)
        if not (failed := worst > tolerance).any():
            return Refined(fit, errors, audits)
        strict.tighten(cells[failed], worst[failed].clip(max=1) / tolerance)
        audited = np.union1d(audited, cells)


def _audit_cells(
    grid: Grid, used: Integers, minima: Integers, points: int, generator: np.random.Generator
) -> Integers:
    """Fresh ones: most from anywhere, and the rest from near the minima, where errors gather."""
    cells, spread = used[:0], _NEAR * np.array(grid.shape)
    centres = np.stack(grid.indices(minima), axis=1)
    while missing := points - len(cells):
        if missing > _AUDIT_POINTS_NEAR_MINIMA:
            draws = generator.integers(grid.shape, size=(missing - _AUDIT_POINTS_NEAR_MINIMA, 2))
        else:
            draws = np.rint(generator.normal(generator.choice(centres, missing), spread)).astype(
                int
            )
            draws = draws[((draws >= 0) & (draws < grid.shape)).all(1)]
            spread = np.minimum(1.1 * spread, grid.shape)  # All that is near may be measured.
        drawn = grid.cells(*draws.T)
        cells = np.union1d(cells, drawn[used[np.searchsorted(used, drawn) % len(used)] != drawn])
    return cells


@np.errstate(all="ignore")
def _errors(fit: Fit, cells: Integers, truth: Floats) -> Floats:
    windows = [
        (slice(row, row + 1), slice(column, column + 1))
        for row, column in zip(*fit.grid.indices(cells), strict=True)
    ]
    metrics = range(truth.shape[1])
    estimates = np.array([[fit.estimate(window, m)[0, 0] for m in metrics] for window in windows])
    errors = np.abs(estimates - truth) / np.fmax(np.abs(truth), fit.floors)
    same = (estimates == truth) | (np.isnan(estimates) & np.isnan(truth))
    return np.where(same, 0, np.nan_to_num(errors, nan=np.finfo(float).max))
