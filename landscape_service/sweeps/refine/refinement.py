"""Refines a fit until it passes an audit on points that took no part in it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from landscape_service.core.grid import Floats, Grid, Integers
from landscape_service.sweeps.refine.fit import STARTING_NODES, Fit

AUDIT_POINTS = 400

Measure = Callable[[Integers, str], Floats]
"""From cells, and a few words on the stage, to their values [cells, metrics]."""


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


def least_refined_points(grid: Grid) -> int:
    return min(grid.size, math.prod(min(n, STARTING_NODES) for n in grid.shape) + AUDIT_POINTS)


def refine(
    grid: Grid, losses: Sequence[int], shares: Sequence[int], tolerance: float, measure: Measure
) -> Refined:
    """Which cells are asked for depends only on their values, so a rerun asks for the same."""
    suspects = audited = np.empty(0, dtype=np.int64)
    attempt = 0
    while True:
        # Each retry is stricter, and from the second on starts finer, so the last measures all.
        fit = Fit(grid, shares, finer_start=max(attempt - 1, 0))
        cells = fit.starting_cells()
        fit.add(cells, measure(cells, f"level 1 of {fit.last_level}"))
        while fit.level <= fit.last_level:
            cells = fit.doubtful_cells(losses, tolerance / 2**attempt, suspects)
            stage = f"level {fit.level} of {fit.last_level}, error up to {fit.largest_doubt:.2%}"
            fit.add(cells, measure(cells, stage))
        used = np.union1d(fit.cells, audited)
        if grid.size - len(used) <= max(2 * AUDIT_POINTS, grid.size // 100):
            rest = np.setdiff1d(grid.cells(*np.ix_(*map(np.arange, grid.shape))), used)
            return Refined(fit, measure(rest, "the remaining points")[:0], attempt)
        cells = _fresh_cells(grid, used, attempt)
        errors = _errors(fit, cells, measure(cells, "audit"))
        failed = cells[(errors[:, losses] > tolerance).any(1)]
        if not len(failed):
            return Refined(fit, errors, attempt + 1)
        suspects, audited = np.union1d(suspects, failed), np.union1d(audited, cells)
        attempt += 1


def _fresh_cells(grid: Grid, used: Integers, attempt: int) -> Integers:
    generator = np.random.default_rng(attempt)
    cells = np.empty(0, dtype=np.int64)
    while len(cells) < AUDIT_POINTS:
        draws = generator.integers(grid.shape, size=(AUDIT_POINTS - len(cells), 2))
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
